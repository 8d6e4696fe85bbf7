"""Assignment and Lloyd iterations on the CPU, with Hamerly's bounds to skip most distances.

For large k, a point is compared only with the neighbors of its assigned center (Agustsson, Timofte, Van Gool:
"k²-means for fast and accurate large scale clustering", 2017).
"""

from typing import NamedTuple

import numpy as np

from gpu_birch.host import tuning
from gpu_birch.host.backends.grouping.lists import find_nearest_in_lists, order_by_group
from gpu_birch.host.backends.grouping.means import Means, WeightedPoints, move_rows
from gpu_birch.host.backends.kmeans import LloydState, Partition
from gpu_birch.host.backends.matrices import estimate_work, make_row_indices
from gpu_birch.host.backends.records import AffineMaps, IndexedRows, Matrix, Nearest
from gpu_birch.kernels.arrays import Indices, Reals
from gpu_birch.kernels.compile import cpu_kernel

_BOUNDS_SAMPLE_SIZE = 256
# In d dimensions, a center's shift changes most distances by about 1 / √d of its length. With neighbor lists,
# which are approximate anyway, bounds are loosened by only this multiple of that.
_SHIFT_MARGIN = 2


class Bounds(NamedTuple):
    """The CPU's `Partition.state`: float64 bounds on distances, not squared."""

    upper: Reals  # Upper bound on the distance to the assigned center.
    lower: Reals  # Lower bound on the distances to all other candidate centers.


class CpuLloydState(LloydState):
    def __init__(self, problem: WeightedPoints, start: Partition) -> None:
        self._problem = problem
        bounds = Bounds(start.state.upper.copy(), start.state.lower.copy())
        self._partition = start._replace(labels=start.labels.copy(), state=bounds)
        self._means = self._previous_means = start.centers
        self._all_rows, self._negated_weights = make_row_indices(len(problem.points)), -problem.weights
        self._uses_bounds = (
            estimate_work(len(problem.points), problem.points.shape[1], len(start.centers))
            >= tuning.WORK_FOR_BOUNDS
        )
        self._changes: tuple[np.ndarray, np.ndarray] | None = None  # Rows, and their previous labels.

    def update_centers(self) -> float:
        problem, labels = self._problem, self._partition.labels
        needs_new_sums = self._changes is None or not self._uses_bounds
        if self._changes and self._uses_bounds:
            rows, previous_labels = self._changes
            if len(rows):
                self._sums.add_rows(problem.points, problem.weights, rows, labels[rows])
                np.maximum(self._peak_weights, self._sums.weights, out=self._peak_weights)
                self._sums.add_rows(problem.points, self._negated_weights, rows, previous_labels)
            # The rounding error of the removed weight could exceed a cluster's remaining weight.
            needs_new_sums = bool((self._sums.weights < 1e-6 * self._peak_weights).any())
        if needs_new_sums:
            self._sums: Means = Means(problem.backend, self._partition.centers, problem.is_spherical)
            self._sums.add_rows(problem.points, problem.weights, self._all_rows, labels)
            self._peak_weights: np.ndarray = self._sums.weights.copy()
        self._previous_means, (self._means, costs) = self._means, self._sums.compute_centers()
        return float(costs.sum())

    def compute_first_saving(self) -> float:
        labels = make_row_indices(len(self._means))
        shifts = self._problem.backend.distances.compute_assigned_distances(
            self._means, self._previous_means, labels
        )
        return float((self._sums.weights * shifts).sum())

    def reassign_points(self, momentum: float) -> int:
        problem, previous_centers, centers = self._problem, self._partition.centers, self._means
        if momentum:
            moves = AffineMaps(self._previous_means, centers, np.full(len(centers), momentum))
            centers = problem.project_centers(move_rows(problem.backend, centers, moves))
        self._partition = partition = self._partition._replace(centers=centers)
        rows = (
            _find_rows_to_reassign(problem, partition, previous_centers)
            if self._uses_bounds
            else self._all_rows
        )
        self._changes = reassign_rows(problem, partition, rows)
        return len(self._changes[0])

    def get_partition(self, needs_cost: bool) -> Partition:
        problem, partition = self._problem, self._partition
        if not needs_cost:
            return partition
        distances = problem.backend.distances.compute_assigned_distances(
            problem.points, partition.centers, partition.labels
        )
        return partition._replace(state=Bounds(np.sqrt(distances), partition.state.lower))


def reassign_rows(
    problem: WeightedPoints, partition: Partition, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Overwrite the labels and bounds of `rows`. Return the rows that changed, and their previous labels."""
    backend, centers, labels = problem.backend, partition.centers, partition.labels
    if not len(rows):
        return rows, rows
    if partition.neighbors is None:
        nearest = backend.distances.create_index(centers).find_nearest_center(problem.points, rows)
    else:
        rows = rows[order_by_group(labels[rows], len(centers))]
        points = IndexedRows(problem.points, rows)
        nearest = find_nearest_in_lists(backend, points, labels[rows], centers, partition.neighbors)
    changed_rows, previous_labels = np.empty((2, len(rows)), np.uint32)
    count = _tighten_bounds(labels, partition.state, rows, nearest, (changed_rows, previous_labels))
    return changed_rows[:count], previous_labels[:count]


def _find_rows_to_reassign(
    problem: WeightedPoints, partition: Partition, previous_centers: Matrix
) -> np.ndarray:
    """Loosen the bounds by the centers' shifts, and return the rows whose label may have changed."""
    backend, centers, labels = problem.backend, partition.centers, partition.labels
    shifts = np.sqrt(
        backend.distances.compute_assigned_distances(
            centers, previous_centers, make_row_indices(len(centers))
        )
    )
    measured, no_distances = labels[:0], np.empty(0, centers.dtype)
    nearest = Nearest(measured, no_distances, no_distances)
    if partition.neighbors is not None:
        shifts *= min(_SHIFT_MARGIN / np.sqrt(centers.shape[1]), 1)
        other_shifts = shifts.astype(np.float32)[partition.neighbors.entries].max(axis=1).astype(np.float64)
    else:  # One large shift would loosen every lower bound, so compute distances to the most shifted centers.
        order = np.argsort(-shifts).astype(np.uint32)
        n_measured = _count_centers_to_measure(partition, shifts, shifts[order])
        if n_measured == len(centers):
            return make_row_indices(len(labels))
        measured, other_shifts = order[:n_measured], np.full(len(centers), shifts[order[n_measured]])
        if n_measured:
            nearest = backend.distances.create_index(
                backend.take_rows(centers, measured)
            ).find_nearest_center(problem.points)
    rows = np.empty(len(labels), np.uint32)
    return rows[: _loosen_bounds(labels, partition.state, (shifts, other_shifts), measured, nearest, rows)]


def _count_centers_to_measure(partition: Partition, shifts: np.ndarray, descending_shifts: np.ndarray) -> int:
    """Return the number of centers to measure that minimizes the distance count, estimated on a sample."""
    k, sample = len(shifts), slice(None, None, len(partition.labels) // _BOUNDS_SAMPLE_SIZE + 1)
    bounds, counts = partition.state, np.arange(k)
    margins = np.sort(bounds.lower[sample] - bounds.upper[sample] - shifts[partition.labels[sample]])
    # Reading a point takes about as long as four distances.
    n_distances = counts + 4 * (counts > 0) + (k + 4) * margins.searchsorted(descending_shifts) / len(margins)
    best = int(n_distances.argmin())
    return best if n_distances[best] <= k + 4 else k


@cpu_kernel
def _loosen_bounds(
    labels: Indices,
    bounds: Bounds,
    shifts: tuple[Reals, Reals],
    measured: Indices,
    nearest: Nearest,
    out: Indices,
) -> int:
    """Update `bounds`, write the rows to reassign to `out`, and return their count.

    `shifts` has each center's own shift, and the maximum over the centers that its points are compared with.
    That excludes the `measured` centers, whose distances are in `nearest`.
    """
    own_shifts, other_shifts = shifts
    count = 0
    for row in range(len(labels)):
        upper = bounds.upper[row] + own_shifts[labels[row]]
        lower = bounds.lower[row] - other_shifts[labels[row]]
        if len(measured):
            distance = np.sqrt(nearest.min_distances[row])
            if measured[nearest.labels[row]] == labels[row]:
                upper, distance = distance, np.sqrt(nearest.second_distances[row])
            lower = min(lower, distance)
        bounds.upper[row], bounds.lower[row] = upper, lower
        out[count] = row
        count += upper >= lower
    return count


@cpu_kernel
def _tighten_bounds(
    labels: Indices, bounds: Bounds, rows: Indices, nearest: Nearest, out: tuple[Indices, Indices]
) -> int:
    """Store `nearest` in `labels` and `bounds` at `rows`. Write the changed rows and old labels to `out`."""
    changed_rows, previous_labels = out
    count = 0
    for i in range(len(rows)):
        row = rows[i]
        changed_rows[count], previous_labels[count] = row, labels[row]
        count += labels[row] != nearest.labels[i]
        labels[row] = nearest.labels[i]
        bounds.upper[row], bounds.lower[row] = (
            np.sqrt(nearest.min_distances[i]),
            np.sqrt(nearest.second_distances[i]),
        )
    return count
