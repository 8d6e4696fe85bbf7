"""Ward's method on a GPU: each block merges one cell, then the lowest-cost merges are applied."""

import math
from typing import Any

import numpy as np

from gpu_birch.kernels.arrays import Indices, Matrix, Reals, Table
from gpu_birch.kernels.cuda.compiler import SIMULATED, cuda, device, kernel
from gpu_birch.kernels.cuda.rows import SUM_THREADS
from gpu_birch.kernels.cuda.segments import Segments
from gpu_birch.kernels.cuda.tiles import (
    SHARED_ALIGNMENT,
    SHARED_TILE_SHAPE,
    TABLE_SHAPE,
    TILE_REFERENCES,
    TILE_ROWS,
    TILE_THREADS,
    fill_table,
)
from gpu_birch.kernels.ward import build_cell_merger, compute_merge_cost

MAX_CELL_SIZE = 512
WINDOW_SIZE = 8 if SIMULATED else 64  # A block merges the cells that start within this many sorted rows.


@device
def _find_min_cost(costs: Reals, size: int, preferred: int) -> Any:
    values, columns = cuda.shared.array(TILE_THREADS, np.float64), cuda.shared.array(TILE_THREADS, np.int32)
    thread, best, minimum = cuda.threadIdx.x, preferred, costs[preferred]
    for column in range(thread, size, TILE_THREADS):
        if costs[column] < minimum:
            best, minimum = column, costs[column]
    values[thread], columns[thread] = minimum, best
    stride = TILE_THREADS // 2
    while stride:
        cuda.syncthreads()
        if thread < stride and values[thread + stride] < values[thread]:
            values[thread], columns[thread] = values[thread + stride], columns[thread + stride]
        stride //= 2
    cuda.syncthreads()
    cheapest = np.int64(columns[0])
    cuda.syncthreads()
    return cheapest


@device
def _get_columns(size: int) -> Any:
    return range(np.int64(cuda.threadIdx.x), size, TILE_THREADS)


@device
def _synchronize_threads() -> None:
    cuda.syncthreads()


_merge_cell = device(build_cell_merger(_find_min_cost, _get_columns, _synchronize_threads))


@device
def _fill_costs(points: Matrix, rows: Indices, weights: Reals, costs: Table) -> None:
    """Write the cost of merging each pair of `rows`, and infinity on the diagonal. `weights` is per point."""
    shared_tile = cuda.shared.array(SHARED_TILE_SHAPE, points.dtype, alignment=SHARED_ALIGNMENT)
    table = cuda.shared.array(TABLE_SHAPE, points.dtype)
    for top in range(0, len(rows), TILE_ROWS):
        for left in range(0, top + 1, TILE_REFERENCES):
            columns = rows[left : left + TILE_REFERENCES]
            fill_table(points, rows[top : top + TILE_ROWS], points, columns, (shared_tile, table))
            for item in range(cuda.threadIdx.x, TILE_ROWS * TILE_REFERENCES, TILE_THREADS):
                i, j = top + item // TILE_REFERENCES, left + item % TILE_REFERENCES
                if j <= i < len(rows):
                    cost = compute_merge_cost(table[j - left, i - top], weights[rows[i]], weights[rows[j]])
                    costs[i, j] = costs[j, i] = cost if j < i else math.inf
    cuda.syncthreads()


@kernel(TILE_THREADS)
def merge_cells(
    points: Matrix, weights: Reals, segments: Segments, workspace: Table, merges: tuple[Indices, Reals]
) -> None:
    """Merge each cell into one point. Write for each row the row that it merges into, and the cost.

    A segment is cut into equal cells of at most n rows. `workspace` is float64 [(n + 2) * blocks, n]. The
    cost is infinite for the first row of a cell, which remains.
    """
    chain, targets = (
        cuda.shared.array(MAX_CELL_SIZE, np.uint32),
        cuda.shared.array(MAX_CELL_SIZE, np.uint32),
    )
    (labels, sorted_rows, bounds), max_size = segments, workspace.shape[1]
    # In shared memory, the weights and heights would exceed the static limit of 48 KiB with float64 points.
    offset = cuda.blockIdx.x * (max_size + 2)
    for window in range(cuda.blockIdx.x * WINDOW_SIZE, len(points), cuda.gridDim.x * WINDOW_SIZE):
        position: Any = window
        while position < min(window + WINDOW_SIZE, len(points)):
            label = labels[sorted_rows[position]]
            first, end = np.int64(bounds[label]), np.int64(bounds[label + 1])
            size = (end - first - 1) // ((end - first - 1) // max_size + 1) + 1
            start = position - (position - first) % size
            position = min(start + size, end)
            if start >= window:
                rows = sorted_rows[start:position]
                costs = workspace[offset : offset + max_size]
                _fill_costs(points, rows, weights, costs)
                cell_weights, heights = workspace[offset + max_size], workspace[offset + max_size + 1]
                for i in _get_columns(len(rows)):
                    cell_weights[i], targets[i], heights[i] = weights[rows[i]], 0, math.inf
                cuda.syncthreads()
                _merge_cell(costs, cell_weights, chain, len(rows), targets, heights)
                for i in _get_columns(len(rows)):
                    merges[0][rows[i]], merges[1][rows[i]] = rows[targets[i]], heights[i]
                cuda.syncthreads()


@kernel(SUM_THREADS)
def mark_roots(order: Indices, n_merges: int, is_root: Indices) -> None:
    """Write 0 for the first `n_merges` rows of the int64 permutation `order`, and 1 for the others."""
    for i in range(cuda.grid(1), len(order), cuda.gridsize(1)):
        is_root[order[i]] = i >= n_merges


@kernel(SUM_THREADS)
def invert_order(order: Indices, ranks: Indices, last_rows: Indices) -> None:
    """Write the inverse of the int64 permutation `order` to `ranks`, and its last entries to `last_rows`."""
    n_skipped = len(order) - len(last_rows)
    for i in range(cuda.grid(1), len(order), cuda.gridsize(1)):
        ranks[order[i]] = i
        if i >= n_skipped:
            last_rows[i - n_skipped] = order[i]


@kernel(SUM_THREADS)
def apply_merges(targets: Indices, ranks: Indices, n_merges: int, labels: Indices) -> None:
    """Write each row's group after the merges of rank below `n_merges`. Groups are numbered by rank."""
    for row in range(cuda.grid(1), len(labels), cuda.gridsize(1)):
        root = np.uint32(row)
        while ranks[root] < n_merges:
            root = targets[root]
        labels[row] = ranks[root] - n_merges
