"""The distance interface of a back end. All distances are squared."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from gpu_birch.host import tuning
from gpu_birch.host.backends.matrices import make_row_indices
from gpu_birch.host.backends.records import IndexedRows, Lists, Matrix, Nearest

_MAX_ARGMIN_PASSES = 32  # For more centers per row, sorting is faster.


class CenterIndex(ABC):
    """Centers on a device, prepared once for many searches. Threads may share it."""

    def __init__(self, centers: Matrix) -> None:
        self.centers = centers

    @abstractmethod
    def find_nearest_center(self, points: Matrix, rows: np.ndarray | None = None) -> Nearest:
        """Return the nearest centers of `points[rows]`, or of all points if `rows` is None."""

    def rank_centers(
        self, operations: "DistanceOperations", points: Matrix, count: int, rows: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return uint32 labels and distances [row, count] on the host, for `points[rows]` or all points.

        They are the `count` nearest centers, sorted by distance and then by label. `count` must be in
        [1, len(centers)], and `operations` must belong to the back end of `points`.
        """
        if count == 1:
            nearest = self.find_nearest_center(points, rows)
            return nearest.labels[:, None], nearest.min_distances[:, None]
        rows, center_count = make_row_indices(len(points)) if rows is None else rows, len(self.centers)
        labels, distances = (
            np.empty((len(rows), count), np.uint32),
            np.empty((len(rows), count), points.dtype),
        )
        all_centers = Lists(make_row_indices(center_count)[None], np.array([center_count], np.uint32))
        batch_size = max(tuning.TABLE_ENTRIES // center_count, 1)
        for part in (slice(start, start + batch_size) for start in range(0, len(rows), batch_size)):
            batch, list_ids = IndexedRows(points, rows[part]), np.zeros(len(rows[part]), np.uint32)
            table = operations.compute_list_table(batch, list_ids, self.centers, all_centers)
            _select_smallest_entries(table, labels[part], distances[part])
        return labels, distances

    def try_label_raw_rows(self, X: Any) -> Any:
        """Return the labels of a user's unvalidated rows `X`, or None if they must be staged first."""
        return None

    def predict_on_gpu(
        self, X: Any, normalize: bool, convert_distances: Callable[[Any], Any] | None
    ) -> tuple[Any, ...]:
        """Return int32 labels on the GPU for a user's rows `X` on it. Raises InvalidRowError.

        With `convert_distances`, also return its result for the float64 squared distances.
        """
        raise NotImplementedError


def _select_smallest_entries(table: np.ndarray, columns: np.ndarray, values: np.ndarray) -> None:
    """Write each row's smallest entries to `columns` and `values`, in stable order. Overwrites `table`."""
    if columns.shape[1] > _MAX_ARGMIN_PASSES:
        columns[:] = table.argsort(axis=1, kind="stable")[:, : columns.shape[1]]
        values[:] = np.take_along_axis(table, columns, axis=1)
        return
    for rank in range(columns.shape[1]):
        columns[:, rank] = table.argmin(axis=1)
        entries = np.arange(len(table)), columns[:, rank]
        values[:, rank], table[entries] = table[entries], np.inf


class DistanceOperations(ABC):
    @abstractmethod
    def create_index(self, centers: Matrix, n_features: int | None = None) -> CenterIndex:
        """Create an index over `centers`. `n_features` (unpadded) is required by `try_label_raw_rows`."""

    def compute_table(self, points: Matrix, centers: Matrix, rows: np.ndarray | None = None) -> Matrix:
        """Return the unpadded distances [row, center] of `points[rows]` or all points, on the device."""
        rows = make_row_indices(len(points)) if rows is None else rows
        all_centers = Lists(make_row_indices(len(centers))[None], np.array([len(centers)], np.uint32))
        return self._compute_device_table(
            IndexedRows(points, rows), np.zeros(len(rows), np.uint32), centers, all_centers
        )

    def compute_list_table(
        self, points: IndexedRows, list_ids: np.ndarray, references: Matrix, lists: Lists
    ) -> np.ndarray:
        """Return a host table whose entry [i, j] is from point i to reference j of list `list_ids[i]`.

        Entries past the end of a list are infinite. It is fastest if equal `list_ids` are adjacent.
        """
        return self._compute_device_table(points, list_ids, references, lists)

    @abstractmethod
    def _compute_device_table(
        self, points: IndexedRows, list_ids: np.ndarray, references: Matrix, lists: Lists
    ) -> Matrix: ...

    def find_nearest_in_lists(
        self, points: IndexedRows, list_ids: np.ndarray, references: Matrix, lists: Lists
    ) -> Nearest | None:
        """Find each point's nearest listed reference. With None, the host uses `compute_list_table`."""
        return None

    @abstractmethod
    def compute_assigned_distances(self, points: Matrix, centers: Matrix, labels: np.ndarray) -> np.ndarray:
        """Return float64 [row] on the host: the distance from each point to `centers[labels[row]]`."""
