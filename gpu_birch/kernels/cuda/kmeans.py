"""Per-row k-means kernels, excluding the nearest-center search and the reductions."""

import math

import numpy as np

from gpu_birch.kernels.arrays import Counters, Distances, Indices, Matrix, Reals, Table
from gpu_birch.kernels.cuda.compiler import cuda, kernel
from gpu_birch.kernels.cuda.rows import ROW_THREADS, SUM_THREADS, sum_over_block
from gpu_birch.kernels.cuda.segments import Segments, project_to_sphere
from gpu_birch.kernels.cuda.tiles import (
    SHARED_ALIGNMENT,
    SHARED_TILE_SHAPE,
    TABLE_SHAPE,
    TILE_ROWS,
    TILE_THREADS,
    fill_table,
    get_nearest_position,
    update_nearest_from_table,
)
from gpu_birch.kernels.hashing import hash_to_uniform
from gpu_birch.kernels.lanes import ROWS_PER_BLOCK, add_product, get_lane
from gpu_birch.kernels.rules import compute_offset
from gpu_birch.kernels.tile import compute_distances_to_reference, init_nearest_state

# Candidate points per cluster for the second center of a split; one tile computes all their distances.
N_TRIALS = ROWS_PER_BLOCK
_ROW_MASK = 2**32 - 1
_MAX_LOG_KEY, _KEY_RESOLUTION = 2048.0, 2.0**19  # The logarithm of any float64 cost then fits in 31 bits.


@kernel(SUM_THREADS)
def gather_values(values: Indices, index: Indices, out: Indices) -> None:
    """Write `out[i] = values[index[i]]`, for vectors of any dtype."""
    for i in range(cuda.grid(1), len(out), cuda.gridsize(1)):
        out[i] = values[index[i]]


@kernel(SUM_THREADS)
def count_differences(labels: Indices, previous_labels: Indices, count: Reals) -> None:
    """Add the number of changed labels to `count[0]`. Sums of integers are exact in any order."""
    for start in range(cuda.blockIdx.x * SUM_THREADS, len(labels), cuda.gridsize(1)):
        row = start + cuda.threadIdx.x
        n_changed = cuda.syncthreads_count(
            np.int32(row < len(labels) and labels[row] != previous_labels[row])
        )
        if n_changed and cuda.threadIdx.x == 0:
            cuda.atomic.add(count, 0, np.float64(n_changed))


@kernel(TILE_THREADS)
def assign_to_neighbors(
    points: Matrix,
    segments: Segments,
    centers: Matrix,
    neighbors: Table,
    offsets: Reals,
    out: tuple[Indices, Distances],
) -> None:
    """Write each row's nearest center among `neighbors[its label]`, and its second smallest distance.

    A list has at most `TILE_REFERENCES` entries. `offsets[center]`, if not empty, is added to a distance.
    """
    shared_tile = cuda.shared.array(SHARED_TILE_SHAPE, points.dtype, alignment=SHARED_ALIGNMENT)
    table = cuda.shared.array(TABLE_SHAPE, points.dtype)
    labels, second_distances = out
    for label in range(cuda.blockIdx.x, len(segments.bounds) - 1, cuda.gridDim.x):
        members = segments.rows[segments.bounds[label] : segments.bounds[label + 1]]
        for start in range(0, len(members), TILE_ROWS):
            rows = members[start : start + TILE_ROWS]
            fill_table(points, rows, centers, neighbors[label], (shared_tile, table))
            if cuda.threadIdx.x < len(rows):
                for column in range(neighbors.shape[1] if len(offsets) else 0):
                    table[column, cuda.threadIdx.x] += offsets[neighbors[label, column]]
                nearest = update_nearest_from_table(
                    init_nearest_state(points), points, table, 0, neighbors.shape[1], 0
                )
                row = rows[cuda.threadIdx.x]
                labels[row] = neighbors[label, get_nearest_position(nearest)]
                second_distances[row] = get_lane(nearest[2], 0)


@kernel(ROW_THREADS)
def extrapolate_centers(
    previous: Matrix, means: Matrix, momentum: float, is_spherical: int, out: Matrix
) -> None:
    """Write `out = means + momentum * (means - previous)`, at unit length if `is_spherical`."""
    for label in range(cuda.blockIdx.x, len(out), cuda.gridDim.x):
        for column in range(cuda.threadIdx.x, out.shape[1], ROW_THREADS):
            mean = means[label, column]
            out[label, column] = add_product(mean, momentum, compute_offset(mean, previous[label, column]))
        if is_spherical:
            project_to_sphere(out, label)


@kernel(SUM_THREADS)
def draw_trials(labels: Indices, weights: Reals, distances: Reals, seed: int, trials: Counters) -> None:
    """Draw `N_TRIALS` rows of each cluster in proportion to their cost, by the Gumbel-max method.

    `trials` is int64 [label, trial] and starts at zero. It receives the largest key, with the row in its low
    32 bits. An atomic maximum gives the same result in any order.
    """
    for task in range(cuda.grid(1), N_TRIALS * len(labels), cuda.gridsize(1)):
        row, trial, level = task // N_TRIALS, task % N_TRIALS, 0
        if distances[row] > 0:
            noise = -math.log(hash_to_uniform(np.uint64(seed), np.uint64(task))) + 2.0**-60
            key = math.log(weights[row]) + math.log(distances[row]) - math.log(noise)
            level = int((key + _MAX_LOG_KEY) * _KEY_RESOLUTION)
        if (level << 32) + row > trials[labels[row], trial]:
            cuda.atomic.max(trials, (labels[row], trial), (level << 32) + row)


@kernel(SUM_THREADS)
def compute_trial_savings(
    points: Matrix, segments: Segments, distances: Reals, trials: Counters, savings: Table
) -> None:
    """Write `savings[row, trial]`: the distance reduction from the row's center to that trial, or 0."""
    for i in range(cuda.grid(1), len(points), cuda.gridsize(1)):
        row = segments.rows[i]
        keys = trials[segments.labels[row]]
        rows = keys[0] & _ROW_MASK, keys[1] & _ROW_MASK, keys[2] & _ROW_MASK, keys[3] & _ROW_MASK
        to_trials = compute_distances_to_reference(points, rows, points, row)
        for trial in range(N_TRIALS):
            savings[row, trial] = max(distances[row] - get_lane(to_trials, trial), 0.0)


@kernel(ROW_THREADS)
def copy_best_trials(
    points: Matrix, trials: Counters, savings: Table, is_spherical: int, out: Matrix
) -> None:
    """Write the trial with the largest `savings[label, trial]` to `out[label]`."""
    for label in range(cuda.blockIdx.x, len(out), cuda.gridDim.x):
        best = 0
        for trial in range(1, N_TRIALS):
            best = trial if savings[label, trial] > savings[label, best] else best
        for column in range(cuda.threadIdx.x, out.shape[1], ROW_THREADS):
            out[label, column] = points[trials[label, best] & _ROW_MASK, column]
        if is_spherical:
            project_to_sphere(out, label)


@kernel(SUM_THREADS)
def assign_to_halves(points: Matrix, segments: Segments, halves: Matrix, out: Indices) -> None:
    """Write to `out[row]` the nearer of `halves[j]` and `halves[k + j]`, for a row of cluster j of k."""
    for i in range(cuda.grid(1), len(points), cuda.gridsize(1)):
        row = segments.rows[i]
        first = np.int64(segments.labels[row])
        second = first + len(halves) // 2
        distances = compute_distances_to_reference(halves, (first, second, first, second), points, row)
        out[row] = second if get_lane(distances, 1) < get_lane(distances, 0) else first


@kernel(ROW_THREADS)
def compute_relocation_gains(
    points: Matrix, weights: Reals, distances: Reals, sphere_tolerance: float, negated_gains: Reals
) -> None:
    """Write to `negated_gains` the negated cost reduction of each point if a center were moved to it.

    A positive `sphere_tolerance` restricts centers to the unit sphere, and is the rounding error of a length.
    """
    for row in range(cuda.blockIdx.x, len(points), cuda.gridDim.x):
        unavoidable = 0.0
        if sphere_tolerance > 0:
            for column in range(cuda.threadIdx.x, points.shape[1], ROW_THREADS):
                unavoidable += compute_offset(points[row, column], 0.0) ** 2
            unavoidable = (abs(1 - math.sqrt(sum_over_block(unavoidable))) + sphere_tolerance) ** 2
        negated_gains[row] = weights[row] * (unavoidable - distances[row])
