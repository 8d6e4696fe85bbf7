"""Weighted points on a device, and the means of groups of them. Centers are matrices on that device too."""

from typing import Any, NamedTuple

import numpy as np

from gpu_birch.host.backends.base import Backend
from gpu_birch.host.backends.groups import group_rows
from gpu_birch.host.backends.matrices import get_sums_width, make_row_indices, select_all_rows
from gpu_birch.host.backends.records import AffineMaps, Batch, IndexedRows, Matrix


class WeightedPoints(NamedTuple):
    backend: Backend
    points: Matrix
    weights: np.ndarray  # float64 [row], on the host
    is_spherical: bool = False  # Centers are unit vectors.
    sse: float = 0.0  # The SSE within the points, independent of the centers.
    unit: float = 1.0  # The original weight that corresponds to 1 in `weights`.
    origins: np.ndarray | None = None  # For sample-expanded points, the CF of each.

    @classmethod
    def from_batch(cls, backend: Backend, cfs: Batch, spherical: bool = False) -> "WeightedPoints":
        """Create a problem from `cfs`, with weights scaled to at most 1 so that no product overflows."""
        unit = float(cfs.weights.max())
        weights = np.maximum(cfs.weights / unit, 1e-200)
        return cls(backend, cfs.points, weights, spherical, float(cfs.sse.sum()) / unit, unit)

    def take_centers(self, index: np.ndarray) -> Matrix:
        return self.project_centers(self.backend.take_rows(self.points, index.astype(np.uint32, copy=False)))

    def project_centers(self, centers: Matrix) -> Matrix:
        """Return `centers`, projected onto the unit sphere if the problem is spherical."""
        return normalize_rows(self.backend, centers)[0] if self.is_spherical else centers


def compute_squared_norms(backend: Backend, rows: Matrix) -> np.ndarray:
    origin = backend.allocate_zeros(1, rows.shape[1], rows.dtype)
    return backend.distances.compute_assigned_distances(rows, origin, np.zeros(len(rows), np.uint32))


def normalize_rows(backend: Backend, rows: Matrix) -> tuple[Matrix, np.ndarray]:
    """Return `rows` scaled to length 1, and their float64 lengths. A zero row becomes the first axis."""
    lengths = np.sqrt(compute_squared_norms(backend, rows))
    origins = backend.allocate_zeros(len(rows), rows.shape[1], rows.dtype)
    unit_rows = move_rows(backend, rows, AffineMaps(origins, origins, 1 / np.where(lengths > 0, lengths, 1)))
    if len(zero_rows := np.flatnonzero(lengths == 0).astype(np.uint32)):
        axis = backend.to_device(np.eye(1, rows.shape[1]), rows.dtype)
        backend.copy_rows(IndexedRows(axis, 0 * zero_rows), IndexedRows(unit_rows, zero_rows))
    return unit_rows, lengths


def move_rows(backend: Backend, rows: Matrix, moves: AffineMaps) -> Matrix:
    """Return a new matrix, in which row i has been transformed by entry i of `moves`."""
    result = backend.allocate_matrix(len(rows), rows.shape[1], rows.dtype)
    backend.transform_rows(select_all_rows(rows), make_row_indices(len(rows)), moves, result)
    return result


def stack_matrices(backend: Backend, matrices: list[Matrix]) -> Matrix:
    result, start = (
        backend.allocate_matrix(sum(map(len, matrices)), matrices[0].shape[1], matrices[0].dtype),
        0,
    )
    for matrix in matrices:
        result[start : start + len(matrix)] = matrix
        start += len(matrix)
    return result


class Means:
    """The weighted means of groups, summed about fixed `origins` so that large offsets do not cancel."""

    def __init__(self, backend: Backend, origins: Matrix, is_spherical: bool = False) -> None:
        self._backend, self._origins, self._is_spherical = backend, origins, is_spherical
        self._sums = backend.allocate_zeros(len(origins), get_sums_width(origins.shape[1]), np.float64)
        self.weights = np.zeros(len(origins))

    def add_rows(self, points: Matrix, weights: np.ndarray, rows: np.ndarray, labels: np.ndarray) -> "Means":
        """Add `points[rows]` to the groups `labels`. `weights` is indexed by point, `labels` like `rows`."""
        n_groups = len(self.weights)
        groups = group_rows(labels, n_groups, rows, first_new=n_groups)
        self._backend.tree.accumulate_sums(points, weights, groups, self._origins, self._sums)
        self.weights += np.bincount(labels, weights[rows], n_groups)
        return self

    def compute_centers(self, dtype: Any = None) -> tuple[Matrix, np.ndarray]:
        """Return each group's optimal center and float64 cost. An empty group's center is its origin."""
        backend, origins, used = (
            self._backend,
            self._origins,
            np.flatnonzero(self.weights > 0).astype(np.uint32),
        )
        centers = backend.allocate_matrix(len(origins), origins.shape[1], dtype or origins.dtype)
        costs = np.zeros(len(origins))
        if len(used) < len(origins):
            centers[:] = origins
        costs[used] = backend.tree.compute_centroids(
            origins, self._sums, used, self.weights[used], IndexedRows(centers, used)
        )
        if self._is_spherical:
            centers, lengths = normalize_rows(backend, centers)
            costs += self.weights * np.square(1 - lengths)
        return centers, costs
