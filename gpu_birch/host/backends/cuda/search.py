"""Repeated nearest-center searches for one set of points, with a cached float16 copy."""

from typing import Any

import numpy as np

from gpu_birch.host.backends.cuda.context import GpuContext
from gpu_birch.host.backends.cuda.index import CudaIndex, allocate_nearest_arrays, should_use_products
from gpu_birch.host.backends.cuda.products import HalfProducts
from gpu_birch.host.backends.records import Matrix
from gpu_birch.kernels.cuda.products import NormalizedHalfRows
from gpu_birch.kernels.cuda.rows import copy_rows
from gpu_birch.kernels.cuda.tiles import NearestArrays


class PointSearch:
    """Asynchronous nearest-center searches for fixed points. Results stay on the device."""

    def __init__(self, context: GpuContext, points: Matrix) -> None:
        self._context, self._gpu = context, context.gpu
        self.points, self.max_table_bytes = points, context.max_table_bytes
        self._rows = context.get_row_indices(len(points))
        self._encoding: tuple[HalfProducts, NormalizedHalfRows] | None = None

    def with_points(self, points: Matrix) -> "PointSearch":
        return PointSearch(self._context, points)

    def create_index(self, centers: Matrix) -> CudaIndex:
        return CudaIndex(self._context, centers)

    def take_points(self, rows: Any) -> Matrix:
        """Return `points[rows]`, for uint32 `rows` on the device."""
        result = self._gpu.allocate_array((len(rows), self.points.shape[1]), self.points.dtype)
        self._gpu.launch_kernel(copy_rows, len(rows), self.points, rows, result, self._rows[: len(rows)])
        return result

    def find_labels(self, centers: Matrix) -> Any:
        """Return uint32 [row]: each point's nearest center."""
        labels, no_distances = self._gpu.allocate_array(self._rows.shape, np.uint32), centers[0, :0]
        if should_use_products(self._gpu, centers):
            self._search_by_products(centers, (labels, no_distances, no_distances))
        else:
            self.create_index(centers).search_by_tile(
                self.points, self._rows, (labels, no_distances, no_distances)
            )
        return labels

    def find_second_distances(self, centers: Matrix, labels: Any) -> Any:
        """Return each point's exact squared distance to its nearest center other than its label."""
        out = _, min_distances, second_distances = allocate_nearest_arrays(
            self._gpu, len(labels), centers.dtype
        )
        if should_use_products(self._gpu, centers):  # Products only bound the second distance.
            self._search_by_products(centers, out, excluded_labels=labels)
            return min_distances
        self.create_index(centers).search_by_tile(self.points, self._rows, out)
        return second_distances

    def find_neighbors(self, centers: Matrix, count: int) -> Any:
        """Return uint32 [center, count]: nearby centers, as the kernel `find_neighbors` defines them."""
        gpu, neighbors = self._gpu, self._gpu.allocate_array((len(centers), count), np.uint32)
        if should_use_products(gpu, centers):
            self._encode_points(centers)[0].find_neighbors(centers, neighbors)
        else:
            self.create_index(centers).find_neighbors_by_tile(neighbors)
        return neighbors

    def _encode_points(self, centers: Matrix) -> tuple[HalfProducts, NormalizedHalfRows]:
        if self._encoding is None:
            products = HalfProducts(self._context, centers)
            self._encoding = products, products.encode_rows(self.points, self._rows, len(self._rows))
        return self._encoding

    def _search_by_products(self, centers: Matrix, out: NearestArrays, excluded_labels: Any = None) -> None:
        products, encoded = self._encode_points(centers)
        encoded_centers = centers, products.encode_centers(centers)
        products.search_centers((self.points, self._rows, encoded), encoded_centers, out, excluded_labels)
