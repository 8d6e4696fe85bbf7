"""Compares rows with fixed centers, batch by batch."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from gpu_birch.errors import offset_row_errors
from gpu_birch.host import devices
from gpu_birch.host.backends.arrays import get_gpu_name
from gpu_birch.host.backends.base import Backend
from gpu_birch.host.backends.cpu.index import create_approximate_index
from gpu_birch.host.backends.distances import CenterIndex
from gpu_birch.host.backends.grouping.means import Means
from gpu_birch.host.backends.matrices import as_read_only, make_row_indices
from gpu_birch.host.backends.records import Matrix
from gpu_birch.host.backends.validation import FLOAT64, get_working_dtype
from gpu_birch.host.scaling import apply_scale, revert_scale, scale_rows_lazily

_MIN_APPROXIMATE_CENTERS = 4096  # With fewer centers, exact search is as fast.


class Assigner:
    """Centers [center, feature], with a lazily built index per device and dtype. Thread-safe.

    Under the cosine metric, rows and centers are unit vectors, and 1 - cos is half their squared distance.
    """

    def __init__(
        self, centers: np.ndarray, cosine: bool, scale: np.ndarray | None = None, is_exact: bool = True
    ) -> None:
        self.centers = as_read_only(centers)  # The indexes store copies, so `centers` must not change.
        self.cosine, self.scale, self._is_exact = cosine, scale, is_exact
        self._indexes: dict[tuple[str, np.dtype], CenterIndex] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Assigner, (self.centers, self.cosine, self.scale, self._is_exact)

    @cached_property
    def approximate(self) -> "Assigner":
        """An assigner with approximate search, or `self` if there are too few centers for a speedup."""
        is_exact = len(self.centers) < _MIN_APPROXIMATE_CENTERS
        return self if is_exact else Assigner(self.centers, self.cosine, self.scale, is_exact=False)

    def _choose_device(self, X: Any, device: str) -> str:
        work = devices.estimate_job_work(X.shape[1], labeled=X.shape[0], k=len(self.centers))
        return devices.choose_device(get_gpu_name(X) or device, work)

    def _get_index(self, device: str, dtype: np.dtype) -> CenterIndex:
        if (index := self._indexes.get((device, dtype))) is None:
            backend = devices.create_backend(device)
            with backend.activate_device():
                centers = backend.to_device(apply_scale(self.centers, self.scale), dtype)
                if self._is_exact or device != "cpu":  # On a GPU, exact search is the fastest.
                    index = backend.distances.create_index(centers, self.centers.shape[1])
                else:
                    index = create_approximate_index(backend, centers, self.centers.shape[1])
            self._indexes[device, dtype] = index
        return index

    def _iter_batches(self, backend: Backend, X: Any) -> Iterator[tuple[slice, Matrix, CenterIndex]]:
        dtype = max(get_working_dtype(X.dtype), self.centers.dtype)
        index = self._get_index(backend.name, dtype)
        for start, rows in backend.iterate_batches(scale_rows_lazily(X, self.scale), dtype, self.cosine):
            yield slice(start, start + len(rows)), rows, index

    def predict_labels(self, X: Any, device: str) -> np.ndarray:
        """Return each row's nearest center, as int32 [row] on the host."""
        device = self._choose_device(X, device)
        is_untransformed = not self.cosine and self.scale is None
        labels = (
            self._get_index(device, self.centers.dtype).try_label_raw_rows(X) if is_untransformed else None
        )
        return self.find_nearest_center(X, device)[0] if labels is None else labels

    def find_nearest_center(self, X: Any, device: str) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's nearest center (int32) and its cost at that center (float64), on the host."""
        labels, costs = self.rank_centers(X, device, 1)
        return labels.ravel(), costs.ravel()

    def rank_centers(self, X: Any, device: str, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return int32 labels and float64 costs [row, count] on the host, sorted by cost and then label."""
        backend = devices.create_backend(self._choose_device(X, device))
        labels, costs = np.empty((X.shape[0], count), np.int32), np.empty((X.shape[0], count))
        with backend.activate_device():
            for span, rows, index in self._iter_batches(backend, X):
                labels[span], costs[span] = index.rank_centers(backend.distances, rows, count)
        if self.cosine:
            costs /= 2
        return labels, costs

    def find_two_nearest_centers(self, X: Any, device: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each row's nearest center, its lowest cost, and a lower bound on its second-lowest cost."""
        backend = devices.create_backend(self._choose_device(X, device))
        labels = np.empty(X.shape[0], np.int32)
        costs = np.empty(X.shape[0])
        second_costs = np.empty(X.shape[0])
        with backend.activate_device():
            for span, rows, index in self._iter_batches(backend, X):
                labels[span], costs[span], second_costs[span] = index.find_nearest_center(rows)
        if self.cosine:
            costs /= 2
            second_costs /= 2
        return labels, costs, second_costs

    def predict_on_gpu(self, X: Any, with_distances: bool) -> tuple[Any, ...]:
        """For `X` on a GPU, return (labels,) or (labels, distances) on the same GPU."""
        index = self._get_index(
            devices.choose_device(str(get_gpu_name(X))), max(get_working_dtype(X.dtype), self.centers.dtype)
        )
        return index.predict_on_gpu(
            scale_rows_lazily(X, self.scale),
            self.cosine,
            self._convert_squared_distances if with_distances else None,
        )

    def _convert_squared_distances(self, squared_distances: Any) -> Any:
        return squared_distances / 2 if self.cosine else np.sqrt(squared_distances)

    def convert_costs_to_distances(self, costs: np.ndarray) -> np.ndarray:
        return costs if self.cosine else np.sqrt(costs)

    def compute_distances(self, X: Any, device: str) -> Any:
        """Return the distances [row, center], on the device of `X`."""
        backend = devices.create_backend(self._choose_device(X, device))
        shape, dtype = (X.shape[0], len(self.centers)), max(get_working_dtype(X.dtype), self.centers.dtype)
        with backend.activate_device():
            table = backend.allocate_result(*shape, dtype) if get_gpu_name(X) else np.empty(shape, dtype)
            for span, rows, index in self._iter_batches(backend, X):
                batch_distances = self._convert_squared_distances(
                    backend.distances.compute_table(rows, index.centers)
                )
                table[span] = batch_distances if get_gpu_name(X) else backend.to_host(batch_distances)
        return table

    def refine_centers(self, chunks: Iterable[tuple[int, Any, np.ndarray | None]], device: str) -> np.ndarray:
        """Return the centers after one Lloyd iteration over `chunks` of (first row index, rows, weights)."""
        backend = devices.create_backend(device)
        with backend.activate_device():
            means = Means(
                backend, backend.to_device(apply_scale(self.centers, self.scale), FLOAT64), self.cosine
            )
            n_rows = 0
            for start, X, weights in chunks:
                weights = np.ones(X.shape[0]) if weights is None else weights
                with offset_row_errors(start):
                    for span, rows, index in self._iter_batches(backend, X):
                        labels = index.rank_centers(backend.distances, rows, 1)[0].ravel()
                        means.add_rows(rows, weights[span].copy(), make_row_indices(len(rows)), labels)
                n_rows += X.shape[0]
            if not n_rows:
                raise ValueError("chunks must yield at least one row, got none. Is the iterator exhausted?")
            centers = backend.to_host(means.compute_centers()[0])[:, : self.centers.shape[1]]
            return revert_scale(centers, self.scale).astype(self.centers.dtype)
