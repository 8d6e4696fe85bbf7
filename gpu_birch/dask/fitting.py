"""Each task fits a model to a run of consecutive partitions, and a binary tree of tasks merges the models.

The runs and the tree depend only on the data, so scheduling cannot change the result. Tasks return pickled
models: bytes are immutable, which makes retries safe, and Dask can measure their size.
"""

import math
import pickle
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar
from uuid import uuid4

import numpy as np
from dask.base import get_scheduler
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef
from sklearn.base import clone

from gpu_birch.coreset import derive_seed
from gpu_birch.dask.partitions import Partition, PartitionLocation, is_frame, split_into_partitions
from gpu_birch.dask.workers import choose_client_device, choose_task_device, limit_task_threads
from gpu_birch.estimators.base import StreamClusterer
from gpu_birch.estimators.inputs import iterate_weighted_chunks
from gpu_birch.host.bico.sizes import Sizes

Model = TypeVar("Model", bound=StreamClusterer)

_MAX_RUNS = 256
_ROWS_PER_CF = 200  # Building and merging a coreset takes as long as ingesting about 75 rows per CF.
_FALLBACK_BUDGET = 4000  # The CF budget assumed for an estimator that has none.


def fit(estimator: Model, data: Any, sample_weight: Any = None, *, n_runs: int | None = None) -> Model:
    """Reset `estimator` and fit it on a Dask collection in one pass, with the current client or scheduler.

    Parameters
    ----------
    estimator : BICO, Birch or StreamKMPlusPlus
        It is fitted in place, and is unchanged if the fit fails. `half_life` must be None.
    data : Dask array of shape (n_samples, n_features), or Dask DataFrame or Series
        A column of lists is taken as the features. Partitions may be empty, and their sizes unknown.
    sample_weight : array of shape (n_samples,), or for a DataFrame the name of a column, optional
    n_runs : int, optional
        The number of tasks, each of which fits a run of consecutive partitions. By default up to 256; if
        the row count is known, few enough that each has 200 to 800 rows per CF of the budget. If partitions
        are persisted or depend on each other, each partition is a run.

    Returns
    -------
    estimator
        It has no `labels_`; see `predict`.

    Examples
    --------
    >>> import dask.array as da
    >>> from gpu_birch import BICO
    >>> data = da.from_array(np.array([[0.0], [1.0], [10.0], [11.0]]), chunks=2)
    >>> sorted(fit(BICO(n_clusters=2), data).cluster_centers_.ravel().tolist())
    [0.5, 10.5]
    """
    _check_arguments(estimator, n_runs)
    partitions, can_form_runs = split_into_partitions(data, sample_weight)
    n_values = math.nan if is_frame(data) else data.size
    if not can_form_runs:
        n_runs = len(partitions)
    elif n_runs is None and (n_rows := _estimate_row_count(data)) > 0:
        n_runs = _choose_run_count(int(n_rows), _estimate_model_size(estimator))
    return _fit_partitions(estimator, partitions, n_runs, n_values, get_scheduler(collections=[data]))


def fit_sources(
    estimator: Model,
    sources: Sequence[Callable[[], Iterable[Any]]],
    client: Any = None,
    *,
    n_runs: int | None = None,
) -> Model:
    """Like `fit`, but each worker reads its rows by calling `sources`.

    Parameters
    ----------
    estimator : BICO, Birch or StreamKMPlusPlus
    sources : sequence of callables
        Each is picklable, takes no argument and returns chunks, `X` or `(X, sample_weight)`. It is called
        again if a worker is lost.
    client : distributed.Client, optional
        By default the current client or scheduler.
    n_runs : int, optional
        By default one for each source, up to 256.

    Returns
    -------
    estimator
    """
    _check_arguments(estimator, n_runs)
    partitions = [
        Partition(PartitionLocation(f"source {i}"), partial(_read_source, source))
        for i, source in enumerate(sources)
    ]
    return _fit_partitions(estimator, partitions, n_runs, math.nan, client)


def _read_source(source: Any) -> Iterable[Any]:
    if not callable(source) or getattr(chunks := source(), "ndim", None) == 2:
        actual = "a function that returns one array" if callable(source) else type(source).__name__
        raise TypeError(
            "Each of sources must be a function that returns chunks, such as partial(read_chunks, path) or "
            f"lambda: [X], got {actual}."
        )
    return chunks


def _check_arguments(estimator: Any, n_runs: Any) -> None:
    if not isinstance(estimator, StreamClusterer):
        raise TypeError(
            f"estimator must be a BICO, Birch or StreamKMPlusPlus, got {type(estimator).__name__}."
        )
    estimator._check_params()
    if (half_life := getattr(estimator, "half_life", None)) is not None:
        raise ValueError(
            f"half_life cannot be used with Dask, which has no row order: expected None, got {half_life}."
        )
    if n_runs is not None and not (isinstance(n_runs, int | np.integer) and n_runs >= 1):
        raise ValueError(f"n_runs must be an integer >= 1, got {n_runs!r}.")


def _estimate_row_count(data: Any) -> float:
    """Estimate the row count of `data`. A DataFrame's length is extrapolated from its first partition."""
    return len(data.partitions[0]) * data.npartitions if is_frame(data) else data.shape[0]


def _estimate_model_size(estimator: StreamClusterer) -> int:
    """Return the budget plus the row sample, counting three sampled rows as the work of one CF."""
    budget = estimator._check_params() or _FALLBACK_BUDGET
    return budget + (Sizes.from_budget(budget).n_sampled // 3 if estimator.algorithm == "BICO" else 0)


def _choose_run_count(n_rows: int, budget: int) -> int:
    """Return the run count: a power of two, which is more likely to be divisible by the worker count."""
    max_count = min(max(n_rows // (_ROWS_PER_CF * budget), 1), _MAX_RUNS)
    return 1 << (max_count.bit_length() - 1)


class _Job(NamedTuple):
    template: StreamClusterer
    seed: int
    n_runs: int
    n_values: float

    def choose_device(self) -> str:
        return choose_task_device(self.template.device, self.n_values)


def _fit_partitions(
    estimator: Model, partitions: list[Partition], n_runs: int | None, n_values: float, scheduler: Any
) -> Model:
    n_runs = min(n_runs or _MAX_RUNS, len(partitions))
    job = _Job(clone(estimator), derive_seed(estimator.random_state), n_runs, n_values)
    pickled_model = _build_merge_tree(job, partitions).compute(scheduler=scheduler) if partitions else None
    if pickled_model is None:
        raise ValueError("The input has no rows, expected at least one.")
    model = pickle.loads(pickled_model)
    model.device = choose_client_device(estimator.device)
    if hasattr(estimator.n_clusters, "fit"):
        model.n_clusters = estimator.n_clusters  # Birch must fit the caller's clusterer, not a copy.
    model._get_solution()
    estimator._import_state(*model._export_state())
    return estimator


def _build_merge_tree(job: _Job, partitions: list[Partition]) -> Delayed:
    token = uuid4().hex
    tasks: dict[Any, Task] = {}
    for run_index, indices in enumerate(np.array_split(np.arange(len(partitions)), job.n_runs)):
        key, run = (f"fit-{token}", run_index), [partitions[i] for i in indices]
        fit_run = partial(
            _fit_run, job, run_index, [(partition.location, partition.read) for partition in run]
        )
        tasks[key] = Task(key, fit_run, *(TaskRef(dependency.key) for dependency in run[0].dependencies))
    level: list[Any] = list(tasks)
    while len(level) > 1:
        pairs = [level[start : start + 2] for start in range(0, len(level), 2)]
        level = [(f"merge-{token}", len(tasks) + i) for i in range(len(pairs))]
        for key, pair in zip(level, pairs, strict=True):
            tasks[key] = Task(key, partial(_merge_models, job, len(pairs)), *map(TaskRef, pair))
    upstream: Any = partitions[0].dependencies[:1]  # All dependencies belong to one graph.
    return Delayed(level[0], HighLevelGraph.from_collections(token, tasks, upstream), layer=token)


def _fit_run(
    job: _Job, run_index: int, readers: list[tuple[PartitionLocation, Any]], *dependencies: Any
) -> bytes | None:
    model = clone(job.template).set_params(
        device=job.choose_device(), random_state=(job.seed + run_index) % 2**32
    )
    for location, read in readers:
        n_rows = 0
        for X, weights in iterate_weighted_chunks(read(*dependencies)):
            chunk_row_count = X.shape[0] if hasattr(X, "shape") else len(X)
            if chunk_row_count:
                with limit_task_threads(job.n_runs), location.translate_row_errors(n_rows):
                    # `Birch.partial_fit` would also copy the chunk for `labels_`.
                    StreamClusterer.partial_fit(model, X, sample_weight=weights)
            n_rows += chunk_row_count
    with limit_task_threads(job.n_runs):
        return pickle.dumps(model) if model.__sklearn_is_fitted__() else None


def _merge_models(job: _Job, n_tasks: int, *pickled_models: bytes | None) -> bytes | None:
    nonempty_models = [pickled_model for pickled_model in pickled_models if pickled_model is not None]
    if len(nonempty_models) < 2:
        return nonempty_models[0] if nonempty_models else None
    with limit_task_threads(n_tasks):
        model, other = map(pickle.loads, nonempty_models)
        return pickle.dumps(model.set_params(device=job.choose_device()).merge(other, allow_repeats=True))
