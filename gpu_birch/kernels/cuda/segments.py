"""Segmented reductions: weighted sums over the rows of each label, and the resulting centers.

Rows are sorted by label and split into chunks of equal length, so the parallelism does not depend on the
number of labels. No floating-point atomics are used, so results are bitwise reproducible.
"""

from typing import Any, NamedTuple

import numpy as np

from gpu_birch.kernels.arrays import Indices, Matrix, Reals, Table
from gpu_birch.kernels.cuda.compiler import cuda, device, inline_device, kernel
from gpu_birch.kernels.cuda.rows import ROW_THREADS, SUM_THREADS, normalize_row, sum_over_block
from gpu_birch.kernels.lanes import add_product
from gpu_birch.kernels.rules import compute_centroid_sse, compute_offset

# The rows of a statistics table: the weight, and the costs at the center and at the mean.
WEIGHT, COST, MEAN_COST, N_STATISTICS = range(4)


class Segments(NamedTuple):
    """The rows with label j are `rows[bounds[j] : bounds[j + 1]]`, in ascending order."""

    labels: Indices  # [row]
    rows: Indices
    bounds: Indices  # [label count + 1]


@kernel(SUM_THREADS)
def find_segments(order: Indices, segments: Segments) -> None:
    """Write `rows` and `bounds` from `order`, the int64 stable argsort of `labels`."""
    labels, rows, bounds = segments
    for i in range(cuda.grid(1), len(rows), cuda.gridsize(1)):
        rows[i] = order[i]
    for label in range(cuda.grid(1), len(bounds), cuda.gridsize(1)):
        low, high = 0, len(rows)
        while low < high:
            middle = (low + high) >> 1
            low, high = (middle + 1, high) if labels[order[middle]] < label else (low, middle)
        bounds[label] = low


@device
def _get_chunk_range(bounds: Indices, label: int, chunk_size: int) -> tuple[Any, Any]:
    """Return the first and the last chunk that contain rows of a non-empty `label`."""
    return np.int64(bounds[label]) // chunk_size, (np.int64(bounds[label + 1]) - 1) // chunk_size


@kernel(SUM_THREADS)
def sum_chunks(
    values: Table,
    weights: Reals,
    origins: Table,
    segments: Segments,
    chunk_size: int,
    out: tuple[Table, Table],
) -> None:
    """Write the sums over each label's rows in each chunk to `out`: float64 (partial sums, sums).

    With d = values[row] - origins[label], a row of sums is Σ w·d and Σ w·d² for each column, and then Σ w.
    """
    # A label within one chunk goes directly to `sums`. Of the others, a chunk continues one and starts one.
    (labels, rows, bounds), (partial_sums, sums), width = segments, out, values.shape[1]
    n_chunks = (len(rows) + chunk_size - 1) // chunk_size
    for task in range(cuda.grid(1), n_chunks * width, cuda.gridsize(1)):
        chunk, column = task // width, np.uint32(task % width)
        start, chunk_stop = chunk * chunk_size, min((chunk + 1) * chunk_size, len(rows))
        while start < chunk_stop:
            label = labels[rows[start]]
            stop, origin = min(chunk_stop, np.int64(bounds[label + 1])), origins[label, column]
            total = squares = weight = 0.0
            for i in range(start, stop):
                row = rows[np.uint32(i)]
                difference = compute_offset(values[row, column], origin)
                total += weights[row] * difference
                squares += weights[row] * difference * difference
                weight += weights[row]
            first_chunk, last_chunk = _get_chunk_range(bounds, label, chunk_size)
            target = (
                sums[label]
                if first_chunk == last_chunk
                else partial_sums[2 * chunk + int(chunk == first_chunk)]
            )
            target[column], target[width + column] = total, squares
            if column == 0:
                target[2 * width] = weight
            start = stop


@kernel(SUM_THREADS)
def sum_segments(partial_sums: Table, bounds: Indices, chunk_size: int, sums: Table) -> None:
    """Write `sums[label]` for the labels that are empty or span several chunks, from `partial_sums`."""
    width = sums.shape[1]
    for task in range(cuda.grid(1), len(sums) * width, cuda.gridsize(1)):
        label, column = task // width, np.uint32(task % width)
        first_chunk, last_chunk = _get_chunk_range(bounds, label, chunk_size)
        if bounds[label] == bounds[label + 1]:
            sums[label, column] = 0
        elif first_chunk < last_chunk:
            total = partial_sums[2 * first_chunk + 1, column]
            for chunk in range(first_chunk + 1, last_chunk + 1):
                total += partial_sums[np.uint32(2 * chunk), column]
            sums[label, column] = total


@inline_device
def project_to_sphere(centers: Matrix, label: int) -> float:
    """Scale a row to length 1 and return its previous length. A zero row becomes the first axis."""
    length = normalize_row(centers, label)
    if length == 0 and cuda.threadIdx.x == 0:
        centers[label, 0] = 1
    return length


@kernel(ROW_THREADS)
def compute_means(centers: Matrix, sums: Table, is_spherical: int, means: Matrix, statistics: Table) -> None:
    """Write the optimal center of each cluster to `means`, and float64 `statistics[:, label]`.

    `sums` are relative to `centers`. An empty cluster keeps its center.
    """
    width = centers.shape[1]
    for label in range(cuda.blockIdx.x, len(centers), cuda.gridDim.x):
        weight, cost, shift = sums[label, 2 * width], 0.0, 0.0
        scale = 1 / weight if weight > 0 else 0.0
        for column in range(cuda.threadIdx.x, width, ROW_THREADS):
            means[label, column] = add_product(centers[label, column], sums[label, column], scale)
            cost += sums[label, width + column]
            shift += (sums[label, column] * scale) ** 2
        cost = sum_over_block(cost)
        mean_cost = compute_centroid_sse(cost, weight, sum_over_block(shift))
        if is_spherical:
            mean_cost += weight * (1 - project_to_sphere(means, label)) ** 2
        if cuda.threadIdx.x == 0:
            statistics[WEIGHT, label], statistics[COST, label] = weight, cost
            statistics[MEAN_COST, label] = mean_cost


@kernel(ROW_THREADS)
def sum_rows(table: Table, totals: Reals) -> None:
    """Write the sum of each row of a float64 `table` to `totals`."""
    for row in range(cuda.blockIdx.x, len(table), cuda.gridDim.x):
        total = 0.0
        for column in range(cuda.threadIdx.x, table.shape[1], ROW_THREADS):
            total += table[row, column]
        totals[row] = sum_over_block(total)
