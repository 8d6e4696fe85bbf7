"""The CPU's center indexes. Each search selects the fastest algorithm for its size and data."""

from functools import cached_property
from typing import Any

import numpy as np

from gpu_birch.host.backends.base import Backend
from gpu_birch.host.backends.cpu import search_costs
from gpu_birch.host.backends.cpu.center_codes import CenterCodes
from gpu_birch.host.backends.cpu.exhaustive import MAX_ROWWISE_ROWS, ExhaustiveIndex
from gpu_birch.host.backends.cpu.pruning import MAX_COUNT, MIN_PROBED_ROWS, PrunedSearch, find_undecided_rows
from gpu_birch.host.backends.distances import CenterIndex, DistanceOperations
from gpu_birch.host.backends.grouping.center_tree import CenterTree
from gpu_birch.host.backends.matrices import make_row_indices
from gpu_birch.host.backends.records import Nearest

_MIN_TREE_SPEEDUP = 1.5  # `CenterTree` has a much lower recall than relaxed bounds.
_TYPICAL_AXIS_COUNT = 64


class CpuIndex(CenterIndex):
    """Exact search: pruned by int8 codes where that is faster, and otherwise exhaustive."""

    def __init__(self, centers: np.ndarray, n_features: int | None = None) -> None:
        super().__init__(centers)
        self._exhaustive = ExhaustiveIndex(centers, n_features)
        self._gemm_cost = search_costs.estimate_gemm_cost(*centers.shape)
        # Up to this row count, a search skips even the estimates, for the latency of small calls.
        self._max_unpruned_rows = max(MAX_ROWWISE_ROWS, search_costs.CALL_COST // self._gemm_cost)

    @cached_property
    def pruned(self) -> PrunedSearch:
        return PrunedSearch(self.centers)

    def find_nearest_center(self, points: np.ndarray, rows: np.ndarray | None = None) -> Nearest:
        rows = make_row_indices(len(points)) if rows is None else rows
        # The GEMM only bounds the second distance, so the path must not depend on earlier calls.
        if (
            len(rows) >= MIN_PROBED_ROWS
            and self.pruned.exceeds_setup_cost(self.pruned.estimate_saving(len(rows), 2, self._gemm_cost))
            and (result := self.pruned.try_search(points, rows, 2, self._gemm_cost))
        ):
            return _complete_nearest_pairs(self._exhaustive.search_by_tile, points, rows, *result)
        return self._exhaustive.find_nearest_center(points, rows)

    def rank_centers(
        self, operations: DistanceOperations, points: np.ndarray, count: int, rows: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        if len(points if rows is None else rows) <= self._max_unpruned_rows:
            return self._exhaustive.rank_centers(operations, points, count, rows)
        rows = make_row_indices(len(points)) if rows is None else rows
        cost = self._gemm_cost if count == 1 else search_costs.estimate_table_cost(*self.centers.shape)
        if self.pruned.record_demand(len(rows), count, cost) and (
            result := self.pruned.try_search(points, rows, count, cost)
        ):
            return _complete_ranking(self._exhaustive, operations, points, rows, *result)
        return self._exhaustive.rank_centers(operations, points, count, rows)

    def try_label_raw_rows(self, X: Any) -> np.ndarray | None:
        if (
            X.shape[0] > self._max_unpruned_rows
            and self.pruned.is_effective is not False
            and self.pruned.record_demand(X.shape[0], 1, self._gemm_cost)
        ):
            return None  # The pruned search reads staged rows.
        return self._exhaustive.try_label_raw_rows(X)


class RelaxedIndex(CenterIndex):
    """Approximate search with relaxed bounds. A row's result does not depend on the other rows."""

    def __init__(self, exact: CpuIndex, codes: CenterCodes) -> None:
        super().__init__(exact.centers)
        self._exact, self._codes = exact, codes

    def find_nearest_center(self, points: np.ndarray, rows: np.ndarray | None = None) -> Nearest:
        rows = make_row_indices(len(points)) if rows is None else rows
        result = self._exact.pruned.search_subspace(self._codes, points, rows, 2)
        return _complete_nearest_pairs(self._exact.find_nearest_center, points, rows, *result)

    def rank_centers(
        self, operations: DistanceOperations, points: np.ndarray, count: int, rows: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        if count > MAX_COUNT:
            return self._exact.rank_centers(operations, points, count, rows)
        rows = make_row_indices(len(points)) if rows is None else rows
        result = self._exact.pruned.search_subspace(self._codes, points, rows, count)
        return _complete_ranking(self._exact, operations, points, rows, *result)


def create_approximate_index(backend: Backend, centers: np.ndarray, n_features: int) -> CenterIndex:
    """Return a RelaxedIndex, a tree for very many centers, or the exact index if neither is faster."""
    (center_count, width), exact = centers.shape, CpuIndex(centers, n_features)
    max_cost = _MIN_TREE_SPEEDUP * search_costs.estimate_tree_cost(center_count, width)
    if search_costs.estimate_scan_cost(center_count, width, min(width, _TYPICAL_AXIS_COUNT), 1) < max_cost:
        codes = exact.pruned.create_approximate_codes()
        if (
            search_costs.estimate_scan_cost(center_count, width, codes.axis_count if codes else width, 1)
            < max_cost
        ):
            return RelaxedIndex(exact, codes) if codes else exact
    return CenterTree(backend, centers)


def _complete_ranking(
    fallback: CenterIndex,
    operations: DistanceOperations,
    points: np.ndarray,
    rows: np.ndarray,
    labels: np.ndarray,
    distances: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Compute the `labels` and `distances` of the rows that a pruned search left undecided."""
    if len(undecided := find_undecided_rows(labels)):
        labels[undecided], distances[undecided] = fallback.rank_centers(
            operations, points, labels.shape[1], rows[undecided]
        )
    return labels.view(np.uint32), distances


def _complete_nearest_pairs(
    search: Any, points: np.ndarray, rows: np.ndarray, labels: np.ndarray, distances: np.ndarray
) -> Nearest:
    """Complete the undecided rows of `labels` and `distances` with `search(points, rows)`."""
    if len(undecided := find_undecided_rows(labels)):
        labels[undecided, 0], distances[undecided, 0], distances[undecided, 1] = search(
            points, rows[undecided]
        )
    return Nearest(labels[:, 0].astype(np.uint32), *distances.T.copy())
