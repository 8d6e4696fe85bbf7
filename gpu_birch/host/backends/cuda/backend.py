"""The CUDA back end. Matrices stay on the device; only vectors and searched rows are transferred."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from gpu_birch.host.backends.arrays import get_gpu_name
from gpu_birch.host.backends.base import Backend
from gpu_birch.host.backends.cuda.context import BATCHES_PER_BUFFER, GpuContext
from gpu_birch.host.backends.cuda.distances import CudaDistanceOperations
from gpu_birch.host.backends.cuda.gpus import open_gpu
from gpu_birch.host.backends.cuda.kmeans import CudaKMeansSteps
from gpu_birch.host.backends.cuda.search import PointSearch
from gpu_birch.host.backends.cuda.staging import iterate_slices, iterate_staged_batches
from gpu_birch.host.backends.cuda.transfers import copy_device_rows, download_rows, to_device, upload_vectors
from gpu_birch.host.backends.cuda.tree import CudaTreeOperations
from gpu_birch.host.backends.current_gpu import PEAK_MEMORY_RATIO
from gpu_birch.host.backends.matrices import get_padded_width
from gpu_birch.host.backends.records import AffineMaps, IndexedRows, Matrix
from gpu_birch.kernels.cuda.rows import transform_rows

_MAX_BATCH_ROWS = 1 << 18


class CudaBackend(Backend):
    def __init__(self, device_index: int) -> None:
        self._gpu = open_gpu(device_index)
        self.name, self._context = self._gpu.name, GpuContext(self._gpu)
        self.distances, self.tree = CudaDistanceOperations(self._context), CudaTreeOperations(self._context)
        self._available_bytes = 0  # The device memory available for models at the last query.

    def create_kmeans_steps(self, points: Matrix, weights: np.ndarray, is_spherical: bool) -> CudaKMeansSteps:
        return CudaKMeansSteps(self._gpu, PointSearch(self._context, points), weights, is_spherical)

    def activate_device(self) -> AbstractContextManager[Any]:
        return self._gpu.activate_device()

    def trace_phase(self, name: str) -> AbstractContextManager[Any]:
        return self._gpu.trace_phase(name)

    def check_device_memory(self, n_bytes: int, purpose: str) -> None:
        if (required_bytes := PEAK_MEMORY_RATIO * n_bytes) > self._available_bytes:
            self._available_bytes = self._gpu.get_free_bytes() + self._gpu.pool.allocated_bytes
        if required_bytes > self._available_bytes:
            raise MemoryError(
                f"{purpose} would require {required_bytes / 1e6:,.0f} MB, but {self.name} has "
                f"{self._available_bytes / 1e6:,.0f} MB. "
                "Free GPU memory, lower coreset_size or max_memory, or use device='cpu'."
            )

    def allocate_zeros(self, n_rows: int, n_columns: int, dtype: Any) -> Matrix:
        return self._gpu.allocate_zeros((n_rows, n_columns), dtype)

    def allocate_matrix(self, n_rows: int, n_columns: int, dtype: Any) -> Matrix:
        return self._gpu.allocate_array((n_rows, n_columns), dtype)

    def allocate_result(self, n_rows: int, n_columns: int, dtype: Any) -> Matrix:
        return self._gpu.allocate_array((n_rows, n_columns), dtype, is_result=True)

    def get_batch_size(self, n_columns: int, dtype: np.dtype) -> int:
        return min(max(self._context.batch_bytes // (n_columns * dtype.itemsize), 16), _MAX_BATCH_ROWS)

    def get_max_rollback_bytes(self, X: Any) -> int:
        # A second read of device rows has negligible cost, but host rows would be uploaded twice.
        return 0 if get_gpu_name(X) else max(super().get_max_rollback_bytes(X), self._context.batch_bytes)

    def stage_rows(self, X: Any, out: Matrix, normalize: bool) -> None:
        for _ in iterate_staged_batches(self._gpu, X, out, normalize):
            pass

    def iterate_batches(self, X: Any, dtype: np.dtype, normalize: bool) -> Iterator[tuple[int, Matrix]]:
        n_rows, n_columns = X.shape[0], get_padded_width(X.shape[1])
        size = self.get_batch_size(n_columns, dtype)
        # Nothing overlaps the first upload or the last batch's work, so host rows need many batches.
        size *= (
            BATCHES_PER_BUFFER if get_gpu_name(X) else min(max(n_rows // (16 * size), 1), BATCHES_PER_BUFFER)
        )
        if n_rows:
            buffer = self.allocate_matrix(min(size, n_rows), n_columns, dtype)
            yield from iterate_staged_batches(self._gpu, X, buffer, normalize)

    def to_device(self, array: np.ndarray, dtype: Any) -> Matrix:
        return to_device(self._gpu, array, dtype)

    def to_host(self, matrix: Matrix, rows: np.ndarray | None = None) -> np.ndarray:
        """Return `matrix[rows]` without allocating device memory, so that saving works on a full GPU."""
        gpu, n_columns = self._gpu, matrix.shape[1]
        result = np.empty((len(matrix if rows is None else rows), n_columns), matrix.dtype)
        if rows is None:
            gpu.copy_array(result, gpu.make_contiguous(matrix))
            gpu.synchronize()
        else:
            batch_size = max(gpu.max_mapped_bytes // (n_columns * result.itemsize), 1)
            for batch_rows, out in iterate_slices(batch_size, rows, result):
                out[:] = download_rows(gpu, matrix, batch_rows)
        return result

    def copy_rows(self, source: IndexedRows, target: IndexedRows) -> None:
        copy_device_rows(self._gpu, source, target)

    def transform_rows(
        self, source: IndexedRows, group_ids: np.ndarray, moves: AffineMaps, out: Matrix
    ) -> None:
        rows, group_ids, scales = upload_vectors(self._gpu, source.rows, group_ids, moves.scales)
        arguments = source.matrix, rows, group_ids, (moves.starts, moves.ends, scales), out
        self._gpu.launch_kernel(transform_rows, len(rows), *arguments)
