"""The GPU center index. Tensor cores select candidates if that is faster; the tile kernel ranks them."""

import warnings
from collections import deque
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

import numpy as np

from gpu_birch.host.backends.cuda.context import GpuContext
from gpu_birch.host.backends.cuda.products import HalfProducts
from gpu_birch.host.backends.cuda.runtime import Gpu
from gpu_birch.host.backends.cuda.staging import iterate_slices, iterate_staged_batches, start_staging
from gpu_birch.host.backends.cuda.transfers import download_arrays, to_device, upload_vectors
from gpu_birch.host.backends.distances import CenterIndex, DistanceOperations
from gpu_birch.host.backends.matrices import make_row_indices
from gpu_birch.host.backends.records import Matrix, Nearest
from gpu_birch.kernels.cuda import tiles
from gpu_birch.kernels.cuda.products import NormalizedHalfRows, Rounding, find_neighbors
from gpu_birch.kernels.cuda.rows import select_smallest_entries
from gpu_birch.kernels.cuda.tiles import NearestArrays

_MAX_FEATURES = 8192  # With more features, the error bound excludes too few centers.


def should_use_products(gpu: Gpu, centers: Matrix) -> bool:
    (k, n_columns), (min_k, min_columns) = centers.shape, gpu.min_product_shape
    return k >= min_k and min_columns <= n_columns <= _MAX_FEATURES and not diagnose_tensor_cores(gpu)


def allocate_nearest_arrays(gpu: Gpu, n_rows: int, dtype: Any) -> NearestArrays:
    labels, min_distances, second_distances = (
        gpu.allocate_array((n_rows,), t) for t in (np.uint32, dtype, dtype)
    )
    return labels, min_distances, second_distances


class CudaIndex(CenterIndex):
    def __init__(self, context: GpuContext, centers: Matrix) -> None:
        super().__init__(centers)
        self._context, self._gpu, self._no_distances = context, context.gpu, centers[0, :0]

    def find_nearest_center(self, points: Matrix, rows: np.ndarray | None = None) -> Nearest:
        gpu = self._gpu
        indices = self._context.get_row_indices(len(points)) if rows is None else upload_vectors(gpu, rows)[0]
        out = allocate_nearest_arrays(gpu, len(indices), points.dtype)
        self._search_centers(points, indices, out)
        return Nearest(*download_arrays(gpu, *out))

    def rank_centers(
        self, operations: DistanceOperations, points: Matrix, count: int, rows: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The distance tables stay on the device, and only the result is downloaded."""
        if count == 1:
            return super().rank_centers(operations, points, count, rows)
        gpu, rows = self._gpu, make_row_indices(len(points)) if rows is None else rows
        labels, distances = (
            gpu.allocate_array((len(rows), count), dtype) for dtype in (np.uint32, points.dtype)
        )
        batch_size = max(self._context.max_table_bytes // (len(self.centers) * points.itemsize), 1)
        for batch, *out in iterate_slices(batch_size, rows, labels, distances):
            table = operations.compute_table(points, self.centers, batch)
            gpu.launch_kernel(select_smallest_entries, len(batch), table, *out)
        labels, distances = download_arrays(gpu, labels, distances)
        return labels, distances

    def predict_on_gpu(
        self, X: Any, normalize: bool, convert_distances: Callable[[Any], Any] | None
    ) -> tuple[Any, ...]:
        """Label the rows of `X`. The search is queued before validation ends, to synchronize only once."""
        gpu, n_columns, dtype, n_rows = self._gpu, self.centers.shape[1], self.centers.dtype, len(X)
        batch_size, invalid_flags = max(self._context.max_table_bytes // (n_columns * dtype.itemsize), 1), []
        with gpu.activate_device():
            labels = gpu.allocate_array((n_rows,), np.int32, is_result=True)
            buffer = gpu.allocate_array((min(batch_size, n_rows), n_columns), dtype)
            min_distances = second_distances = self._no_distances
            if convert_distances:
                min_distances, second_distances = gpu.allocate_array((2, n_rows), dtype)
            for source, *out in iterate_slices(
                batch_size, X, labels.view(np.uint32), min_distances, second_distances
            ):
                rows = buffer if len(source) == len(buffer) else buffer[: len(source)]
                invalid_flags.append(start_staging(gpu, gpu.make_contiguous(source), rows, normalize))
                self._search_centers(rows, self._context.get_row_indices(len(rows)), tuple(out))
            gpu.synchronize()
            if any(flag[0] for flag in invalid_flags):
                deque(
                    iterate_staged_batches(gpu, X, buffer, normalize), maxlen=0
                )  # Raises for the first invalid row.
            if not convert_distances:
                return (labels,)
            distances = gpu.allocate_array((n_rows,), np.float64, is_result=True)
            distances[:] = convert_distances(min_distances.astype(np.float64))
            return labels, distances

    def _search_centers(self, points: Matrix, rows: Any, out: NearestArrays) -> None:
        """Queue the work that fills `out` for `points[rows]`. Its distance vectors may be empty."""
        search = (
            self.search_by_products if should_use_products(self._gpu, self.centers) else self.search_by_tile
        )
        search(points, rows, out)

    def search_by_tile(self, points: Matrix, rows: Any, out: NearestArrays) -> None:
        arguments = points, rows, self.centers, self._context.get_row_indices(len(self.centers)), out
        self._gpu.launch_kernel(tiles.find_nearest_centers, len(rows) // tiles.TILE_ROWS + 1, *arguments)

    def find_neighbors_by_tile(self, out: Any) -> None:
        """Write uint32 `out[center, neighbor]`, measuring all pairs of centers."""
        gpu, centers = self._gpu, self.centers
        no_products = gpu.allocate_array((len(centers), 0), np.uint16), Rounding(*np.zeros(3, centers.dtype))
        gpu.launch_kernel(find_neighbors, len(centers), centers, 0, self._no_distances, *no_products, out)

    def search_by_products(self, points: Matrix, rows: Any, out: NearestArrays) -> None:
        products, encoded_centers = self._encoding
        for batch, *batch_out in iterate_slices(products.count_batch_rows(encoded_centers), rows, *out):
            encoded_rows = products.encode_rows(points, batch, len(batch))
            products.search_centers(
                (points, batch, encoded_rows), (self.centers, encoded_centers), tuple(batch_out)
            )
            del encoded_rows  # The next batch reuses the memory.

    @cached_property
    def _encoding(self) -> tuple[HalfProducts, NormalizedHalfRows]:
        products = HalfProducts(self._context, self.centers)
        encoded_centers = products.encode_centers(self.centers)
        self._gpu.synchronize()  # Another stream may read these arrays next.
        return products, encoded_centers


@cache
def diagnose_tensor_cores(gpu: Gpu) -> str | None:
    """Return why the tensor cores of `gpu` are unusable, or None if their results match the tile kernel."""
    try:
        _check_products(gpu)
    except MemoryError:
        raise
    except Exception as error:  # cuBLAS may be missing, or not match the driver.
        cause = f"{type(error).__name__}: {error}"
        warnings.warn(
            f"The tensor cores of {gpu.name} are not used, so a large k is slower: {cause}.", stacklevel=2
        )
        return cause
    return None


def _check_products(gpu: Gpu) -> None:
    """Test the tensor cores on rows far from the origin, centers equal in float16, and partial blocks."""
    (k, n_features), rng = (2 * size + 3 for size in gpu.min_product_shape), np.random.default_rng(0)
    values = 100 + rng.standard_normal((k, n_features))
    values[1:4] = values[0] + 1e-4 * rng.standard_normal((3, n_features))
    nearby_values = values[: k // 2] + 0.1 * rng.standard_normal((k // 2, n_features))
    points, centers = (to_device(gpu, array, np.float32) for array in (nearby_values, values))
    context = GpuContext(gpu)
    index, products, rows = (
        CudaIndex(context, centers),
        HalfProducts(context, centers),
        context.get_row_indices(k // 2),
    )
    by_products, by_tile, runners_up = (
        allocate_nearest_arrays(gpu, len(points), np.float32) for _ in range(3)
    )
    neighbors = gpu.allocate_array((2, k, 2), np.uint32)
    index.search_by_products(points, rows, by_products)
    index.search_by_tile(points, rows, by_tile)
    encoded_points = points, rows, products.encode_rows(points, rows, len(rows))
    products.search_centers(
        encoded_points, (centers, products.encode_centers(centers)), runners_up, by_tile[0]
    )
    products.find_neighbors(centers, neighbors[0])
    index.find_neighbors_by_tile(neighbors[1])
    actual, expected, second = (
        Nearest(*download_arrays(gpu, *out)) for out in (by_products, by_tile, runners_up)
    )
    checks = {
        "labels": actual.labels == expected.labels,
        "distances": (actual.min_distances == expected.min_distances)
        & (second.min_distances == expected.second_distances),
        "lower bounds": (actual.second_distances <= expected.second_distances)
        & (actual.second_distances >= 0.9 * expected.second_distances),
        "neighbors": np.equal(*download_arrays(gpu, neighbors)[0]),
    }
    for name, is_equal in checks.items():
        if not is_equal.all():
            raise ArithmeticError(
                f"the {name} of the GEMM self-test differ from those of the tile kernel in "
                f"{np.count_nonzero(~is_equal):,} of {is_equal.size:,} values, expected 0"
            )
