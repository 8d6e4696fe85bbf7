"""Splits a Dask collection into row partitions that one task can load sequentially."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
from dask.core import get_dependencies
from dask.delayed import Delayed
from dask.task_spec import Alias, DataNode, GraphNode, Task

from gpu_birch.errors import InvalidRowError

_BASIC_NODE_TYPES = (Task, Alias, DataNode)


class PartitionLocation(NamedTuple):
    """The position of a partition in the input. `first_row` is None if earlier sizes are unknown."""

    name: str
    first_row: int | None = None

    @contextmanager
    def translate_row_errors(self, offset: int = 0) -> Iterator[None]:
        """Make an InvalidRowError refer to the input. `offset` is the block's first row in the partition."""
        try:
            yield
        except InvalidRowError as error:
            cause = f"of {self.name} {error.cause}" if self.first_row is None else error.cause
            raise InvalidRowError((self.first_row or 0) + offset + error.row, cause, error.column) from None


class Partition(NamedTuple):
    """A partition of the input. `read` takes the values of `dependencies` and returns chunks."""

    location: PartitionLocation
    read: Callable[..., Iterable[Any]]
    dependencies: tuple[Delayed, ...] = ()


def is_frame(data: Any) -> bool:
    """Return whether `data` is a Dask DataFrame or Series."""
    return dask.is_dask_collection(data) and hasattr(data, "map_partitions")


def to_frame(data: Any) -> Any:
    return data.to_frame() if data.ndim == 1 else data


def rechunk_by_rows(data: Any) -> da.Array:
    """Return the 2-d Dask array `data`, rechunked so that each block contains all columns."""
    if dask.config.get("array.query-planning", False):
        raise ValueError(
            "Dask arrays are not supported with array.query-planning=True: unset that option before "
            "importing dask.array."
        )
    if not isinstance(data, da.Array):
        raise TypeError(f"data must be a Dask array or DataFrame, got {type(data).__name__}.")
    if data.ndim != 2:
        raise ValueError(f"data must be 2-dimensional (rows and columns), got shape {data.shape}.")
    return data if data.numblocks[1] == 1 else data.rechunk({1: -1}, method="tasks")


def locate_partitions(sizes: Iterable[float]) -> list[PartitionLocation]:
    """Return the location of each partition. `sizes` contains their row counts, NaN if unknown."""
    starts = np.cumsum([0, *sizes])[:-1]
    return [
        PartitionLocation(f"partition {i}", None if math.isnan(row) else int(row))
        for i, row in enumerate(starts)
    ]


def split_into_partitions(data: Any, sample_weight: Any) -> tuple[list[Partition], bool]:
    """Return the partitions, and whether every worker can load each of them independently."""
    unpack: Callable[[Any], list[Any]]
    if is_frame(data):
        data = to_frame(data)
        if sample_weight is not None and not (np.isscalar(sample_weight) and sample_weight in data.columns):
            raise ValueError(
                "For a DataFrame, sample_weight must be the name of one of its columns, got "
                f"{repr(sample_weight) if np.isscalar(sample_weight) else type(sample_weight).__name__}."
            )
        delayed_blocks = data.to_delayed()
        sizes, unpack = [math.nan] * len(delayed_blocks), partial(_unpack_frame, sample_weight)
    else:
        blocks = _attach_weights(rechunk_by_rows(data), sample_weight)
        delayed_blocks = blocks.to_delayed().ravel().tolist()
        sizes, unpack = blocks.chunks[0], _unpack_array_block

    graph = delayed_blocks[0].dask
    subgraphs = _split_graph(graph, [delayed_block.key for delayed_block in delayed_blocks])
    if subgraphs is None:
        pairs = zip(locate_partitions(sizes), delayed_blocks, strict=True)
        return [Partition(location, unpack, (delayed_block,)) for location, delayed_block in pairs], False
    layer = delayed_blocks[0].__dask_layers__()[0]
    dependencies = tuple(Delayed(key, graph, layer=layer) for key in subgraphs[0].inputs)
    return [
        Partition(location, partial(_load_partition, subgraph, unpack), dependencies)
        for location, subgraph in zip(locate_partitions(sizes), subgraphs, strict=True)
    ], True


def _attach_weights(blocks: da.Array, weights: Any) -> da.Array:
    """Return `blocks`, with each block replaced by (X, sample_weight) unless `weights` is None."""
    if weights is None:
        return blocks
    weights = da.asarray(weights)
    # Unlike `!=`, this comparison accepts an unknown (NaN) size.
    if weights.ndim != 1 or abs(weights.shape[0] - blocks.shape[0]) > 0:
        raise ValueError(
            f"sample_weight has shape {weights.shape}, but data has {blocks.shape[0]} rows. Expected shape "
            f"({blocks.shape[0]},)."
        )
    if not math.isnan(weights.shape[0] + blocks.shape[0]):
        weights = weights.rechunk((blocks.chunks[0],), method="tasks")
    elif weights.numblocks[0] != blocks.numblocks[0]:
        raise ValueError(
            "Chunk sizes are unknown, so sample_weight must be chunked like the rows of data: expected "
            f"{blocks.numblocks[0]} chunks, got {weights.numblocks[0]}."
        )
    return da.blockwise(
        _pair_with_weights, "ij", blocks, "ij", weights, "i", align_arrays=False, meta=blocks._meta
    )


def _pair_with_weights(X: Any, weights: Any) -> tuple[Any, Any]:
    return X, weights.astype(float)


def _unpack_array_block(block: Any) -> list[Any]:
    return [block]


def _unpack_frame(weight_column: Any, frame: Any) -> list[Any]:
    return [
        frame
        if weight_column is None
        else (frame.drop(columns=weight_column), frame[weight_column].astype(float))
    ]


class _Subgraph(NamedTuple):
    """The `tasks` that only the partition `key` requires, and the keys of their external `inputs`."""

    key: Any
    tasks: dict[Any, Any]
    inputs: tuple[Any, ...]


def _split_graph(graph: Any, keys: list[Any]) -> list[_Subgraph] | None:
    """Split `graph` into one subgraph for each of `keys`, so that one task can load them sequentially.

    If partitions were task dependencies, Dask would load them on any worker, transfer them and keep all in
    memory. Return None if they are bound to workers or to each other, as after a persist or a shuffle.
    """
    nodes = dict(graph)
    if any(layer.annotations for layer in graph.layers.values()):
        return None
    # Special tasks, such as a shuffle's barrier, must remain in the scheduler's graph.
    if any(isinstance(node, GraphNode) and type(node) not in _BASIC_NODE_TYPES for node in nodes.values()):
        return None
    dependencies = {key: get_dependencies(nodes, key) for key in nodes}
    dependent_counts = Counter(keys)
    dependent_counts.update(key for required_keys in dependencies.values() for key in required_keys)
    if any(key not in nodes for key in dependent_counts) or any(dependent_counts[key] > 1 for key in keys):
        return None

    subgraphs: list[_Subgraph] = []
    for key in keys:
        tasks, shared, pending = {}, set(), [key]
        while pending:
            task_key = pending.pop()
            tasks[task_key] = nodes[task_key]
            shared |= {
                dependency for dependency in dependencies[task_key] if dependent_counts[dependency] > 1
            }
            pending += dependencies[task_key] - shared
        inputs = subgraphs[0].inputs if subgraphs else tuple(shared)
        # A root task that all partitions depend on is a handle, such as a Zarr array, and can be shared.
        if shared != set(inputs) or any(dependencies[dependency] for dependency in shared):
            return None
        subgraphs.append(_Subgraph(key, tasks, inputs))
    return subgraphs


def _load_partition(subgraph: _Subgraph, unpack: Callable[[Any], list[Any]], *inputs: Any) -> list[Any]:
    input_nodes = {key: DataNode(key, value) for key, value in zip(subgraph.inputs, inputs, strict=True)}
    return unpack(dask.get(subgraph.tasks | input_nodes, subgraph.key))
