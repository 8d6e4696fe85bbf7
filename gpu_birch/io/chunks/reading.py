"""`read_chunks`, the Python interface to the readers."""

import os
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import numpy as np

from gpu_birch.io.chunks.chunk import Chunk, Rows
from gpu_birch.io.chunks.chunk_array import ChunkArray
from gpu_birch.io.chunks.dataset import Dataset
from gpu_birch.io.chunks.row_hashes import HashedRows
from gpu_birch.io.errors import InputError
from gpu_birch.io.options import ReadOptions, to_string_list
from gpu_birch.io.sources.discovery import find_sources

PathName = str | os.PathLike[str]
Batch = ChunkArray | tuple[ChunkArray, np.ndarray]


class _BatchIterator(Iterator[Batch]):
    def __init__(self, dataset: Dataset) -> None:
        self._dataset, self._batches, self._is_started = dataset, _read_batches(dataset), False

    def __next__(self) -> Batch:
        self._is_started = True
        return next(self._batches)

    def close(self) -> None:
        self._batches.close()

    def reopen_inputs(self) -> "_BatchIterator | None":
        """Return an independent iterator over the same rows, or None if they cannot be read again."""
        dataset = self._dataset
        if self._is_started or any(source.is_pipe for source in dataset.sources):
            return None
        return _BatchIterator(Dataset(dataset.sources, dataset.options, dataset.id_columns))


def read_chunks(
    inputs: PathName | Iterable[PathName], *, id_column: str | None = None, **options: Any
) -> Iterator[Batch]:
    """Read files or a pipe as chunks of rows, in bounded memory, prefetching in a background thread.

    The inputs are opened and checked against each other immediately. The manual lists the formats.

    Parameters
    ----------
    inputs : path-like or iterable of path-like
        Files, directories, glob patterns, URLs, or "-" for standard input.
    columns, exclude : sequence of str, optional
        The columns to use or to exclude: names, 1-based indices, or ranges such as "2-9". By default the
        only list column is used, or else every numeric column but an id.
    weight_column : str, optional
        The column of sample weights.
    id_column : str, optional
        A column whose values are attached to each chunk, as ``X.ids``. Text formats give strings.
    na_values : sequence, optional
        Additional missing-value markers, such as -200.
    skip_invalid : bool, default=False
        Drop rows with a missing or invalid value, instead of raising.
    format : str, optional
        Overrides detection from the file's name and first bytes.
    dataset : str, optional
        The array to read from an .npz, safetensors, HDF5 or Zarr file that has several.
    dim : int, optional
    dtype : str, optional
        The length and the type of raw binary rows. Without `dtype`, `dim` is the row length of arrays that
        are not two-dimensional, and a `dtype` of "float32" or "float64" converts any input.
    delimiter, decimal, thousands, encoding : str, optional
    header, quotes : bool, optional
    skip_rows : int, default=0
        Options for text files, needed if detection is ambiguous.
    chunk_bytes : int, default=8 MiB
        The approximate size of a chunk.

    Returns
    -------
    iterator
        Of arrays X of shape (n_rows, n_features), or of (X, sample_weight) given `weight_column`.
        Binary formats keep their dtype, and text gives float64. Each X also has the attributes
        `feature_names`, `ids` and `kept`, by which a model checks the columns and indexes the rows.
        A model also records hashes of these rows, so that `merge` and `fit --update` detect repeats.

    Raises
    ------
    ValueError
        Naming the file and, for an invalid value, its row and column. Options are spelled as on the command
        line: ``--skip-invalid`` is `skip_invalid`.

    Examples
    --------
    >>> for X in read_chunks("shards/*.parquet", columns=["embedding"]):  # doctest: +SKIP
    ...     model.partial_fit(X)
    """
    sources, _ = find_sources([inputs] if isinstance(inputs, str | os.PathLike) else inputs)
    dataset = Dataset(sources, ReadOptions(**options), to_string_list(id_column), hash_rows=True)
    if len(dataset.first_selection.ids) > 1:
        dataset.close()
        raise InputError(f"id_column must name exactly one column, got {id_column!r}")
    return _BatchIterator(dataset)


def _read_batches(dataset: Dataset) -> Generator[Batch, None, None]:
    with dataset, dataset.prefetch_chunks() as chunks:
        yield from iterate_batches(dataset, chunks, "euclidean")


def iterate_batches(dataset: Dataset, chunks: Iterable[Chunk], metric: str) -> Iterator[Batch]:
    """Yield the valid rows of `chunks`. Only the last batch can be empty."""
    masks: list[np.ndarray] = []
    hashed_rows: list[HashedRows] = []
    for chunk in chunks:
        rows, valid_mask = chunk.filter_valid_rows(metric, dataset.options.skip_invalid)
        masks.append(valid_mask)
        # A long run of invalid rows is not retained, so it is not recorded as read.
        hashed_rows = list(filter(None, [*hashed_rows[-1:], chunk.hashed_rows]))
        if len(rows.X):
            yield _create_batch(dataset, chunk, rows, masks, hashed_rows)
            masks, hashed_rows = [], []
    if any(map(len, masks)):  # `predict` must return a label for trailing invalid rows too.
        yield _create_batch(dataset, chunk, rows, masks, hashed_rows)


def _create_batch(
    dataset: Dataset, chunk: Chunk, rows: Rows, masks: list[np.ndarray], hashed_rows: list[HashedRows]
) -> Batch:
    X, kept = rows.X.view(ChunkArray), np.concatenate(masks)
    X._hashed_rows = hashed_rows
    X.feature_names = list(dataset.first_selection.template.feature_names) or None
    X.kept = None if kept.all() else kept
    if dataset.id_columns:
        X.ids = _to_id_array(chunk.block.passthrough_table.column(0))[masks[-1]]
    return X if rows.weights is None else (X, rows.weights)


def _to_id_array(values: Any) -> np.ndarray:
    """Convert `values`, as objects if it has UUIDs or nulls: NumPy casts nullable integers to floats."""
    if values.null_count or hasattr(values.type, "storage_type"):
        return np.fromiter(values.to_pylist(), object)
    return values.to_numpy()
