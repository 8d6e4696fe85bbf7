"""The CPU back end. Each kernel's thread count is proportional to its work."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gpu_birch.errors import offset_row_errors
from gpu_birch.host import tuning
from gpu_birch.host.backends.arrays import is_kernel_readable, to_contiguous_rows
from gpu_birch.host.backends.base import Backend
from gpu_birch.host.backends.cpu.distances import CpuDistanceOperations
from gpu_birch.host.backends.cpu.kmeans import CpuKMeansSteps
from gpu_birch.host.backends.cpu.tree import CpuTreeOperations
from gpu_birch.host.backends.grouping.means import WeightedPoints
from gpu_birch.host.backends.matrices import (
    allocate_host_matrix,
    as_read_only,
    estimate_work,
    get_padded_width,
)
from gpu_birch.host.backends.records import AffineMaps, IndexedRows
from gpu_birch.host.backends.validation import create_invalid_row_error, get_input_decoding
from gpu_birch.host.runtime import threads
from gpu_birch.kernels.cpu import rows as cpu
from gpu_birch.kernels.cpu import sums as cpu_sums
from gpu_birch.kernels.lanes import ALIGNMENT


def _is_usable_in_place(X: Any, dtype: np.dtype, normalize: bool) -> bool:
    """Return whether `X` is a valid kernel matrix. A read-only one would make Numba recompile all kernels."""
    is_padded = not normalize and is_kernel_readable(X, dtype) and X.shape[1] == get_padded_width(X.shape[1])
    return is_padded and X.flags.writeable and X.ctypes.data % ALIGNMENT == 0


class CpuBackend(Backend):
    name, distances, tree = "cpu", CpuDistanceOperations(), CpuTreeOperations()

    def __init__(self) -> None:
        self._staging_buffer = np.empty((0, 0))

    def create_kmeans_steps(
        self, points: np.ndarray, weights: np.ndarray, is_spherical: bool
    ) -> CpuKMeansSteps:
        return CpuKMeansSteps(WeightedPoints(self, points, weights, is_spherical))

    def allocate_zeros(self, n_rows: int, n_columns: int, dtype: Any) -> np.ndarray:
        return allocate_host_matrix(n_rows, n_columns, dtype)

    def allocate_matrix(self, n_rows: int, n_columns: int, dtype: Any) -> np.ndarray:
        return allocate_host_matrix(n_rows, n_columns, dtype, np.empty)

    def get_batch_size(self, n_columns: int, dtype: np.dtype) -> int:
        n_rows = tuning.BATCH_BYTES * max(threads.get_thread_count() // 2, 1) // (n_columns * dtype.itemsize)
        return min(max(n_rows, 64), tuning.MAX_BATCH_ROWS)

    def is_one_batch(self, X: Any, dtype: np.dtype, normalize: bool) -> bool:
        if (
            _is_usable_in_place(X, dtype, normalize)
            and len(X) <= tuning.MAX_BATCH_ROWS
            and X.nbytes <= tuning.MAX_IN_PLACE_BYTES
        ):
            return True
        return super().is_one_batch(X, dtype, normalize)

    def stage_rows(self, X: Any, out: np.ndarray, normalize: bool) -> None:
        source = to_contiguous_rows(X)
        view_dtype, value_table, limit = get_input_decoding(source.dtype, out.dtype, source.shape[1])
        values = as_read_only(source if view_dtype is source.dtype else source.view(view_dtype))
        n_threads = threads.choose_thread_count(estimate_work(len(out), out.shape[1], tuning.MEMORY_COST))
        has_invalid_row = threads.run_kernel(
            cpu.stage_rows, n_threads, values, value_table, limit, out, source is not out
        )
        if has_invalid_row or (normalize and threads.run_kernel(cpu.normalize_rows, n_threads, out)):
            raise create_invalid_row_error(source, normalize)

    def iterate_batches(self, X: Any, dtype: np.dtype, normalize: bool) -> Iterator[tuple[int, np.ndarray]]:
        n_rows, n_columns, buffer = X.shape[0], get_padded_width(X.shape[1]), self._staging_buffer
        is_in_place = _is_usable_in_place(X, dtype, normalize)
        size = (
            max(n_rows, 1)
            if self.is_one_batch(X, dtype, normalize)
            else self.get_batch_size(n_columns, dtype)
        )
        fits_buffer = len(buffer) >= size and (buffer.dtype, buffer.shape[1]) == (dtype, n_columns)
        if not (is_in_place or fits_buffer):
            buffer = self._staging_buffer = self.allocate_matrix(size, n_columns, dtype)
        for start in range(0, n_rows, size):
            source = X[start : start + size]
            rows = source if is_in_place else buffer[: source.shape[0]]
            with offset_row_errors(start):
                self.stage_rows(source, rows, normalize)
            yield start, rows

    def to_device(self, array: np.ndarray, dtype: Any) -> np.ndarray:
        matrix = allocate_host_matrix(len(array), get_padded_width(array.shape[1]), dtype)
        matrix[:, : array.shape[1]] = array
        return matrix

    def to_host(self, matrix: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
        return matrix if rows is None else matrix.take(rows, axis=0)

    def copy_rows(self, source: IndexedRows, target: IndexedRows) -> None:
        n_threads = threads.choose_thread_count(
            estimate_work(len(source.rows), target.matrix.shape[1], 2 * tuning.MEMORY_COST)
        )
        threads.run_kernel(cpu.copy_rows, n_threads, *source, *target)

    def transform_rows(
        self, source: IndexedRows, group_ids: np.ndarray, moves: AffineMaps, out: np.ndarray
    ) -> None:
        n_threads = threads.choose_thread_count(
            estimate_work(len(group_ids), out.shape[1], 2 * tuning.MEMORY_COST)
        )
        threads.run_kernel(cpu_sums.transform_groups, n_threads, *source, group_ids, tuple(moves), out)
