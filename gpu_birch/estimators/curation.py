"""Deduplication and balanced sampling of rows, with the clusters of a fitted model."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from numbers import Integral
from typing import Any

import numpy as np

from gpu_birch.coreset import derive_seed
from gpu_birch.errors import offset_row_errors
from gpu_birch.estimators import chunking
from gpu_birch.estimators.base import StreamClusterer
from gpu_birch.estimators.inputs import add_column_names_to_errors, is_stream
from gpu_birch.estimators.progress import show_ingest_progress
from gpu_birch.host.assignment import Solution
from gpu_birch.host.assignment.hierarchy import choose_levels
from gpu_birch.host.backends.arrays import get_gpu_name
from gpu_birch.host.deduplication import DuplicateFinder, Duplicates, concatenate_duplicates
from gpu_birch.io.output.grouping import BalancedSelector

_VALUES_PER_BATCH = 1 << 21


def find_duplicates(model: StreamClusterer, X: Any, similarity: float = 0.95) -> Duplicates:
    """Find the rows that are near-duplicates of an earlier kept row, in one pass and bounded memory.

    Two rows are compared if they share one of their nearest clusters, so a few duplicates are missed.
    For a large `X`, the kept rows are stored in the temporary directory. The search runs on the model's
    `device`, and shows a progress bar if the model is `verbose`.

    Parameters
    ----------
    model : fitted estimator
        Preferably with `metric="cosine"`, and about one cluster for every 500 rows of `X`.
    X : array, table, sparse matrix or tensor of shape (n_samples, n_features), or an iterable of chunks
        Weights are ignored. The indices also count the rows that `read_chunks` skips.
    similarity : float in (0, 1], default=0.95
        The minimum cosine similarity of a duplicate, whatever the model's metric.

    Returns
    -------
    Duplicates
        A named tuple of three arrays with an entry for each removed row, in input order: its index `row`,
        the index `duplicate_of` of an earlier row that is kept, and their cosine `similarity`.
    """
    return _find_duplicates(model, X, similarity)


@add_column_names_to_errors
def _find_duplicates(model: StreamClusterer, X: Any, similarity: float) -> Duplicates:
    centers, device = model._get_solution().centers, model._compute_device
    X = X if is_stream(X) else model._check_input(X)
    row_count, device = (None, device) if is_stream(X) else (X.shape[0], get_gpu_name(X) or device)
    results = []
    with closing(DuplicateFinder(centers, similarity, device, row_count)) as finder:
        for rows, row_indices in _iterate_batches(model, X):
            with offset_row_errors(int(row_indices[0])):
                staged_rows = finder.stage_rows(rows)
            results.append(finder.add_rows(staged_rows, row_indices))
        return concatenate_duplicates([*results, finder.decide_pending_rows()])


def sample_rows(
    model: StreamClusterer, X: Any, n: int, *, levels: Iterable[int] | None = None, random_state: Any = None
) -> np.ndarray:
    """Draw `n` rows, divided as evenly as possible among the clusters, in one pass.

    `n` is divided among the top groups of the model's hierarchy, each group's count among its children,
    and so on. A group with too few rows contributes all of them, and its siblings supply the rest. Within a
    cluster the sample is uniform. Memory is proportional to `n`.

    Parameters
    ----------
    model : fitted estimator
    X : array, table, sparse matrix or tensor of shape (n_samples, n_features), or an iterable of chunks
        Weights are ignored. The indices also count the rows that `read_chunks` skips.
    n : int
        At most the number of rows. Rows that `Birch` labels as noise are never drawn.
    levels : sequence of int, optional
        As for `build_hierarchy`. By default each level has an eighth as many groups as the one below, and
        at least 8. With `[]`, `n` is divided among the clusters directly.
    random_state : int, RandomState or Generator, optional

    Returns
    -------
    int64 array of shape (n,)
        The indices of the rows, in ascending order.
    """
    return _sample_rows(model, X, RowSampler(model, n, levels, random_state))


class RowSampler:
    """The incremental form of `sample_rows`. The result does not depend on the chunk sizes."""

    def __init__(
        self, model: StreamClusterer, n: int, levels: Iterable[int] | None, random_state: Any
    ) -> None:
        if isinstance(n, bool) or not isinstance(n, Integral) or n < 1:
            raise ValueError(f"n must be an integer >= 1, got {n!r}.")
        self._solution: Solution = model._get_solution()
        self._device: str = model._compute_device
        self._count: int = int(n)
        self._row_count: int = 0
        self._rng: np.random.Generator = np.random.default_rng(derive_seed(random_state))
        n_clusters = len(model.cluster_centers_)
        hierarchy = model.build_hierarchy(choose_levels(n_clusters) if levels is None else levels)
        self._selector: BalancedSelector = BalancedSelector(n_clusters, self._count, hierarchy, self._rng)
        # Birch's global step may produce nonconsecutive labels, and negative labels for noise.
        if (labels := self._solution.subcluster_labels) is not None:
            labels = np.where(labels < 0, -1, np.searchsorted(np.unique(labels[labels >= 0]), labels))
        self._cluster_indices: np.ndarray | None = labels

    def label_rows(self, X: Any) -> np.ndarray:
        """Return each row's index in `cluster_centers_`, or -1 for noise. Raises InvalidRowError."""
        labels = self._solution.assigner.predict_labels(X, self._device)
        return labels if self._cluster_indices is None else self._cluster_indices[labels]

    def add_candidates(self, labels: np.ndarray, row_indices: np.ndarray) -> np.ndarray:
        """Return the mask of the rows that are candidates for selection."""
        self._row_count += int(np.count_nonzero(labels >= 0))
        return self._selector.add_candidates(labels, self._rng.random(len(labels)), row_indices)

    def get_selected_rows(self) -> np.ndarray:
        check_sample_size(self._count, self._row_count)
        return np.sort(self._selector.get_selected_rows())


@add_column_names_to_errors
def _sample_rows(model: StreamClusterer, X: Any, sampler: RowSampler) -> np.ndarray:
    for rows, row_indices in _iterate_batches(model, X):
        with offset_row_errors(int(row_indices[0])):
            sampler.add_candidates(sampler.label_rows(rows), row_indices)
    return sampler.get_selected_rows()


def check_sample_size(n: int, row_count: int) -> None:
    if n > row_count:
        raise ValueError(f"n must be at most the number of valid rows, {row_count:,}, got {n:,}.")


def _iterate_batches(model: StreamClusterer, X: Any) -> Iterator[tuple[Any, np.ndarray]]:
    """Yield nonempty batches of `X` with the int64 index of each row, and report progress."""
    X, offset = X if is_stream(X) else model._check_input(X), 0
    with show_ingest_progress(model.verbose, None if is_stream(X) else X.shape[0]) as report_progress:
        for chunk, valid_mask in chunking.iterate_masked_chunks(X):
            with offset_row_errors(offset):
                rows = model._check_input(chunk)
            valid_mask = np.ones(rows.shape[0], bool) if valid_mask is None else valid_mask
            row_indices = offset + np.flatnonzero(valid_mask)
            batch_size = max(_VALUES_PER_BATCH // rows.shape[1], 1)
            for start in range(0, rows.shape[0], batch_size):
                batch_indices = row_indices[start : start + batch_size]
                yield rows[start : start + batch_size], batch_indices
                report_progress(int(batch_indices[-1]) + 1)
            offset += len(valid_mask)
