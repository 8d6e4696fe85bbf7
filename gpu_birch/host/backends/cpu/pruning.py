"""Decides when a pruned search is faster than an exhaustive one, and builds its codes on demand."""

from functools import cached_property

import numpy as np

from gpu_birch.host.backends.cpu import search_costs
from gpu_birch.host.backends.cpu.center_codes import CenterCodes, choose_frame
from gpu_birch.host.backends.cpu.subspace import choose_subspace, list_axis_counts
from gpu_birch.host.backends.matrices import make_row_indices
from gpu_birch.kernels.cpu.code_products import LANE_COUNT
from gpu_birch.kernels.cpu.gemm import UNDECIDED

_MAX_WIDTH = 4096  # The encoder's sums of squared codes stay exact in float32, and its error bounds small.
MIN_PROBED_ROWS = 256  # A search with fewer rows reuses the result of the previous probe.
_MAX_SUBSPACE_WIDTH = 2048  # With more columns, the uninterruptible eigendecomposition takes seconds.
MAX_COUNT = 64  # Insertion into the sorted results takes time proportional to their count.
_MAX_COST_RATIO = 0.7  # Pruned search cost / exhaustive search cost, excluding candidate distances.
_PROBE_ROW_COUNT, _MAX_UNDECIDED_PROBE_ROWS = 32, 3
_SUBSPACE_SAMPLE_SIZE = 256


class PrunedSearch:
    """A cascade: codes in a subspace, then codes of all features for the rows with too many candidates."""

    def __init__(self, centers: np.ndarray) -> None:
        self._centers = centers
        self.is_effective: bool | None = None  # Whether the bounds excluded enough centers in the last probe.
        self._total_saving = self._scan_cost_since_choice = 0
        # Keyed by `count`, which sets the axis count.
        self._subspace_codes: dict[int, CenterCodes | None] = {}

    def estimate_saving(self, row_count: int, count: int, exhaustive_cost: int) -> int:
        """Return the time that one search saves against `exhaustive_cost` per row, or 0."""
        width, scan_cost = self._centers.shape[1], self._estimate_full_cost(count)
        if width > _MAX_WIDTH or count > MAX_COUNT or scan_cost > _MAX_COST_RATIO * exhaustive_cost:
            return 0
        lane_count = -(-row_count // LANE_COUNT) * LANE_COUNT
        return max(row_count * exhaustive_cost - lane_count * scan_cost - search_costs.CALL_COST, 0)

    def exceeds_setup_cost(self, saving: int) -> bool:
        return saving > search_costs.MIN_SAVING + search_costs.estimate_encoding_cost(*self._centers.shape)

    def record_demand(self, row_count: int, count: int, exhaustive_cost: int) -> bool:
        """Return whether to prune this search: true once the cumulative saving amortizes the setup cost."""
        saving = self.estimate_saving(row_count, count, exhaustive_cost)
        self._total_saving += saving
        return saving > 0 and self.exceeds_setup_cost(self._total_saving)

    def try_search(
        self, points: np.ndarray, rows: np.ndarray, count: int, exhaustive_cost: int
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """Return results as `CenterCodes.search_rows` does, or None if the bounds exclude too few centers."""
        (center_count, width), full_cost = self._centers.shape, self._estimate_full_cost(count)
        is_effective = self.is_effective
        if is_effective is None or len(rows) >= MIN_PROBED_ROWS:
            max_candidates = self._count_candidates_within_cost((exhaustive_cost - full_cost) // 2)
            sample = _sample_spaced_rows(rows, _PROBE_ROW_COUNT)
            labels = self._full_codes.search_rows(points, sample, count, max_candidates)[0]
            is_effective = self.is_effective = len(find_undecided_rows(labels)) <= _MAX_UNDECIDED_PROBE_ROWS
        if not is_effective:
            return None
        max_candidates = self._count_candidates_within_cost(exhaustive_cost)
        if count not in self._subspace_codes and len(rows) >= _PROBE_ROW_COUNT:
            self._scan_cost_since_choice += len(rows) * full_cost
            # A subspace typically halves the cost. If none does, the attempt has added at most a quarter.
            if self._scan_cost_since_choice > 4 * search_costs.estimate_subspace_cost(center_count, width):
                self._subspace_codes[count] = self._encode_in_subspace(points, rows, count, is_exact=True)
                self._scan_cost_since_choice = 0
        if (codes := self._subspace_codes.get(count)) is None:
            return self._full_codes.search_rows(points, rows, count, max_candidates)
        labels, distances = self.search_subspace(codes, points, rows, count)
        if len(undecided := find_undecided_rows(labels)):
            labels[undecided], distances[undecided] = self._full_codes.search_rows(
                points, rows[undecided], count, max_candidates
            )
        return labels, distances

    def search_subspace(
        self, codes: CenterCodes, points: np.ndarray, rows: np.ndarray, count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Search `points[rows]` with `codes`, except the rows for which full-dimensional codes are faster."""
        return codes.search_rows(
            points, rows, count, self._count_candidates_within_cost(self._estimate_full_cost(count))
        )

    def create_approximate_codes(self) -> CenterCodes | None:
        """Return codes with relaxed bounds, if they are faster. They depend only on the centers."""
        # Each center's nearest other center substitutes for a row's nearest center.
        return self._encode_in_subspace(
            self._centers, make_row_indices(len(self._centers)), 2, is_exact=False
        )

    def _encode_in_subspace(
        self, points: np.ndarray, rows: np.ndarray, count: int, is_exact: bool
    ) -> CenterCodes | None:
        center_count, width = self._centers.shape
        if width > _MAX_SUBSPACE_WIDTH or not list_axis_counts(center_count, width, count):
            return None
        sample = _sample_spaced_rows(rows, _SUBSPACE_SAMPLE_SIZE)
        labels, distances = self._full_codes.search_rows(points, sample, count, len(self._centers))
        is_decided = labels[:, 0] != UNDECIDED
        queries = points[sample[is_decided]]
        subspace = choose_subspace(self._centers, self._frame, queries, distances[is_decided], is_exact)
        return CenterCodes(self._centers, self._frame, *subspace) if subspace else None

    def _estimate_full_cost(self, count: int) -> int:
        center_count, width = self._centers.shape
        return search_costs.estimate_scan_cost(center_count, width, width, count)

    def _count_candidates_within_cost(self, cost: int) -> int:
        return cost // search_costs.estimate_candidate_cost(self._centers.shape[1])

    @cached_property
    def _frame(self) -> tuple[np.ndarray, float]:
        return choose_frame(self._centers)

    @cached_property
    def _full_codes(self) -> CenterCodes:
        return CenterCodes(self._centers, self._frame)


def find_undecided_rows(labels: np.ndarray) -> np.ndarray:
    return np.flatnonzero(labels[:, 0] == UNDECIDED)


def _sample_spaced_rows(rows: np.ndarray, max_count: int) -> np.ndarray:
    count = min(len(rows), max_count)
    return rows[np.arange(count) * len(rows) // count]
