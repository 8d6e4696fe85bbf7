"""Exhaustive nearest-center search on the CPU: a GEMM proposes labels, and the tile kernel verifies them."""

from functools import cached_property
from typing import Any

import numpy as np

from gpu_birch.host import tuning
from gpu_birch.host.backends.arrays import is_kernel_readable
from gpu_birch.host.backends.distances import CenterIndex
from gpu_birch.host.backends.matrices import (
    allocate_host_matrix,
    as_read_only,
    estimate_work,
    make_row_indices,
)
from gpu_birch.host.backends.records import Nearest
from gpu_birch.host.backends.validation import compute_value_limit
from gpu_birch.host.runtime import threads
from gpu_birch.host.runtime.interrupts import split_row_range
from gpu_birch.kernels.cpu import gemm
from gpu_birch.kernels.cpu.gemm import CENTERS_PER_PANEL, FEATURES_PER_SPAN, UNDECIDED, PackedCenters
from gpu_birch.kernels.cpu.memory import CACHE_LINE_BYTES
from gpu_birch.kernels.cpu.rows import find_nearest_centers

MAX_ROWWISE_ROWS = 6  # Up to this row count, a row-by-row search is faster than one row per SIMD lane.
_MAX_GEMM_WIDTH = 4096  # With more columns, the rounding error bound leaves too many rows undecided.
_PADDING_ROWS = 64  # Separates per-thread blocks, so that no core prefetches the block of another.


def _should_use_gemm(row_count: int, center_count: int, width: int) -> bool:
    """Return whether the GEMM is faster than the tile kernel. The terms are fitted, in units of 10 ps."""
    saving_per_row = center_count * (width + 200) - (64 * width + 2500)
    return width <= _MAX_GEMM_WIDTH and row_count * saving_per_row > 400 * center_count * width + 10**7


class ExhaustiveIndex(CenterIndex):
    def __init__(self, centers: np.ndarray, n_features: int | None = None) -> None:
        super().__init__(centers)
        self._given_feature_count, self._all_centers = n_features, make_row_indices(len(centers))
        self._group_size = max(tuning.CENTER_GROUP_BYTES // (centers.shape[1] * centers.itemsize), 1024)

    def find_nearest_center(self, points: np.ndarray, rows: np.ndarray | None = None) -> Nearest:
        rows = make_row_indices(len(points)) if rows is None else rows
        row_count, (center_count, width) = len(rows), self.centers.shape
        uses_gemm = _should_use_gemm(row_count, center_count, width)
        if uses_gemm and self._group_size < center_count:
            return self._search_groups(points, rows)
        if not uses_gemm:
            return self.search_by_tile(points, rows)
        nearest = Nearest(np.empty(row_count, np.uint32), *np.empty((2, row_count), points.dtype))
        for part in split_row_range(row_count, width * (1 + center_count // 256)):
            labels, *distances = (array[part] for array in nearest)
            self._search_by_gemm(points, rows[part], (labels.view(np.int32), *distances))
        return nearest

    def search_by_tile(self, points: np.ndarray, rows: np.ndarray) -> Nearest:
        """Return the result of `find_nearest_center` for `points[rows]`, with exact second distances."""
        center_count, width = self.centers.shape
        nearest = Nearest(np.empty(len(rows), np.uint32), *np.empty((2, len(rows)), points.dtype))
        for part in split_row_range(len(rows), width * (1 + center_count // 256)):
            out = tuple(array[part] for array in nearest)
            thread_count = threads.choose_thread_count(estimate_work(len(out[0]), width, center_count + 4))
            threads.run_kernel(
                find_nearest_centers, thread_count, points, rows[part], self.centers, self._all_centers, out
            )
        return nearest

    def _search_groups(self, points: np.ndarray, rows: np.ndarray) -> Nearest:
        """Search one cache-sized group of centers at a time, since every block of rows reads all of it."""
        nearest = self._groups[0].find_nearest_center(points, rows)
        for group_index, group in enumerate(self._groups[1:], 1):
            nearest = nearest.merge_with(
                group.find_nearest_center(points, rows), group_index * self._group_size
            )
        return nearest

    @cached_property
    def _groups(self) -> list["ExhaustiveIndex"]:
        starts = range(0, len(self.centers), self._group_size)
        return [ExhaustiveIndex(self.centers[start : start + self._group_size]) for start in starts]

    def try_label_raw_rows(self, X: Any) -> np.ndarray | None:
        (center_count, width), row_count = self.centers.shape, X.shape[0]
        if not is_kernel_readable(X, self.centers.dtype) or (
            row_count > MAX_ROWWISE_ROWS
            and (width > _MAX_GEMM_WIDTH or not 1 < center_count <= self._group_size)
        ):
            return None
        labels, no_distances = np.empty(row_count, np.int32), np.empty(0, X.dtype)
        for part in split_row_range(row_count, (width + 56) * (1 + center_count // 256)):
            rows = make_row_indices(part.stop - part.start)
            if not self._search_by_gemm(X[part], rows, (labels[part], no_distances, no_distances)):
                return None
        return labels

    def _search_by_gemm(self, points: np.ndarray, rows: np.ndarray, out: tuple[np.ndarray, ...]) -> bool:
        """Write labels, and distances if `out` has entries for them. Return False for an invalid row."""
        (center_count, width), dtype, points = self.centers.shape, points.dtype, as_read_only(points)
        if len(rows) <= MAX_ROWWISE_ROWS:
            out[0].fill(UNDECIDED)
            thread_count = 1
        else:
            padded_count = len(self._packed.norms)
            thread_count = threads.choose_thread_count(estimate_work(len(rows), width, padded_count))
            shape = (
                thread_count,
                gemm.FIRST_SCORE_ROW + padded_count + _PADDING_ROWS,
                CACHE_LINE_BYTES // dtype.itemsize,
            )
            blocks = allocate_host_matrix(shape[0] * shape[1], shape[2], dtype, np.empty).reshape(shape)
            threads.run_kernel(
                gemm.propose_labels, thread_count, points, rows, self.centers, self._packed, blocks, out
            )
            if not (undecided_count := int(np.count_nonzero(out[0] == UNDECIDED))):
                return True
            thread_count = threads.choose_thread_count(
                estimate_work(undecided_count, width, 2 * center_count)
            )
        padded_rows = allocate_host_matrix(thread_count, width, dtype)
        arguments = points, rows, self._value_limit, self.centers, self._all_centers, padded_rows, out
        return (
            threads.run_kernel(gemm.resolve_undecided_rows, thread_count, *arguments)
            < gemm.INVALID_ROW_INCREMENT
        )

    @cached_property
    def _feature_count(self) -> int:
        """The GEMM's column count. By default it excludes trailing columns that are zero in all centers."""
        return self._given_feature_count or int(np.flatnonzero(self.centers.any(axis=0)).max(initial=0)) + 1

    @cached_property
    def _value_limit(self) -> Any:
        return compute_value_limit(self.centers.dtype, self._feature_count)

    @cached_property
    def _packed(self) -> PackedCenters:
        centers, precision = self.centers[:, : self._feature_count], np.finfo(self.centers.dtype)
        (center_count, feature_count), term_count = centers.shape, self.centers.shape[1] + 20
        panel_count, span_count = (
            -(-center_count // CENTERS_PER_PANEL),
            -(-feature_count // FEATURES_PER_SPAN),
        )
        shape = panel_count * CENTERS_PER_PANEL, span_count * min(FEATURES_PER_SPAN, feature_count)
        offsets = np.zeros(shape, centers.dtype)
        with np.errstate(all="ignore"):  # An overflow leaves rows undecided.
            sample = np.sort(centers[:: center_count // 16 + 1], axis=0)
            origin = sample[len(sample) // 2].copy()  # The median is robust to outliers.
            np.subtract(centers, origin, out=offsets[:center_count, :feature_count])
            norms = np.einsum("ij,ij->i", offsets, offsets)
            panels = offsets.reshape(panel_count, CENTERS_PER_PANEL, span_count, -1).transpose(2, 0, 3, 1)
            factors = np.multiply(panels, -2, order="C")
        max_center_norm, norms[center_count:] = float(norms.max()), np.inf
        max_row_norm = max(0.99 * float(self._value_limit) - float(np.abs(origin).max()), 0.0) ** 2
        # The 20 extra terms and the factor 1.5 cover the rounding of the offsets and of the reduction.
        errors = 1.5 * term_count * float(precision.eps), term_count * float(precision.tiny)
        return PackedCenters(origin, factors, norms, max_center_norm, max_row_norm, *errors)
