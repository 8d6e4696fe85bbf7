"""Nearest centers by float16 products on the tensor cores. `kernels/cuda/products.py` has the bounds."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gpu_birch.host.backends.cuda.context import BATCHES_PER_BUFFER, GpuContext
from gpu_birch.host.backends.matrices import get_padded_width
from gpu_birch.host.backends.records import Matrix
from gpu_birch.kernels.cuda import products as kernels
from gpu_birch.kernels.cuda.products import NormalizedHalfRows, Rounding
from gpu_birch.kernels.cuda.tiles import NearestArrays


class HalfProducts:
    """Encodes rows relative to one origin, and computes their dot products. All methods are asynchronous."""

    def __init__(self, context: GpuContext, centers: Matrix) -> None:
        """Derive the origin from `centers`. Later centers may differ, which only affects speed."""
        self._context, self._gpu = context, (gpu := context.gpu)
        width, dtype = centers.shape[1], centers.dtype
        # Two directions and their product are rounded to 11 bits. Tensor cores truncate their sums.
        # Centering, lengths, the tile and the scores round in the working precision.
        errors = (
            3.1 * 2.0**-11 + width * 2.0**-21,
            (width + 64) * np.finfo(dtype).eps,
            width * np.finfo(dtype).tiny,
        )
        self._origin, self._rounding = gpu.allocate_array((width,), dtype), Rounding(*map(dtype.type, errors))
        gpu.launch_kernel(
            kernels.find_origin, width // kernels.find_origin.n_threads + 1, centers, self._origin
        )

    def encode_rows(self, points: Matrix, rows: Any, n_rows: int) -> NormalizedHalfRows:
        """Encode `points[rows]`, padded to `n_rows` rows."""
        gpu = self._gpu
        encoded = NormalizedHalfRows(
            gpu.allocate_array((n_rows, points.shape[1]), np.uint16),
            gpu.allocate_array((n_rows,), points.dtype),
        )
        gpu.launch_kernel(
            kernels.normalize_to_half, n_rows, points, rows, self._origin, self._rounding, encoded
        )
        return encoded

    def encode_centers(self, centers: Matrix) -> NormalizedHalfRows:
        return self.encode_rows(
            centers, self._context.get_row_indices(len(centers)), get_padded_width(len(centers))
        )

    def count_batch_rows(self, centers: NormalizedHalfRows) -> int:
        """Return how many rows' directions, or their products with `centers`, fit in one table."""
        row_bytes, buffer_bytes = (
            2 * max(centers.directions.shape),
            BATCHES_PER_BUFFER * self._context.batch_bytes,
        )
        # A row is one block, so a very large k needs a larger table to occupy the GPU.
        return max(
            self._context.max_table_bytes // row_bytes,
            min(self._gpu.min_table_rows, buffer_bytes // row_bytes),
            1,
        )

    def iterate_tables(
        self, rows: NormalizedHalfRows, centers: NormalizedHalfRows
    ) -> Iterator[tuple[slice, Any]]:
        """Yield batches of rows with their float16 products [row, center]. Each overwrites the last."""
        n_rows, batch_size = len(rows.lengths), self.count_batch_rows(centers)
        buffer = self._gpu.allocate_array((min(batch_size, n_rows), len(centers.lengths)), np.uint16)
        for start in range(0, n_rows, batch_size):
            batch = slice(start, min(start + batch_size, n_rows))
            table = buffer[: batch.stop - start]
            self._gpu.multiply_matrices(rows.directions[batch], centers.directions, table)
            yield batch, table

    def search_centers(
        self,
        points: tuple[Matrix, Any, NormalizedHalfRows],
        centers: tuple[Matrix, NormalizedHalfRows],
        out: NearestArrays,
        excluded_labels: Any = None,
    ) -> None:
        """Fill `out` for (matrix, rows, their encoding). Row i skips the center `excluded_labels[i]`."""
        gpu, (matrix, rows, encoded_rows), (center_matrix, encoded_centers) = self._gpu, points, centers
        for batch, table in self.iterate_tables(encoded_rows, encoded_centers):
            if excluded_labels is not None:
                gpu.launch_per_item(kernels.exclude_centers, len(table), excluded_labels[batch], table)
            lengths, results = (
                (encoded_rows.lengths[batch], encoded_centers.lengths),
                tuple(a[batch] for a in out),
            )
            arguments = center_matrix, lengths, table.view(np.int64), self._rounding, results
            gpu.launch_kernel(kernels.select_nearest_centers, len(table), matrix, rows[batch], *arguments)

    def find_neighbors(self, centers: Matrix, out: Any) -> None:
        """Write uint32 `out[center, neighbor]`, as defined by the `find_neighbors` kernel."""
        encoded = self.encode_centers(centers)
        unpadded = NormalizedHalfRows(encoded.directions[: len(centers)], encoded.lengths[: len(centers)])
        for batch, table in self.iterate_tables(unpadded, encoded):
            arguments = batch.start, encoded.lengths, table, self._rounding, out[batch]
            self._gpu.launch_kernel(kernels.find_neighbors, len(table), centers, *arguments)
