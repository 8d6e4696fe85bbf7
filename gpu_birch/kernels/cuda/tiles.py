"""GPU distance kernels. Each block loads a tile of rows and candidates into shared memory."""

import math
from typing import Any, TypeAlias

import numpy as np

from gpu_birch.kernels.arrays import Distances, Indices, Matrix, RowBlock, Table, Vector
from gpu_birch.kernels.cuda.compiler import SIMULATED, cuda, device, kernel
from gpu_birch.kernels.lanes import (
    ROWS_PER_BLOCK,
    broadcast_lanes,
    get_lane,
    get_step_size,
    load_step,
    make_accumulators,
    reduce_accumulators,
    store_step,
)
from gpu_birch.kernels.tile import add_tile, init_nearest_state, make_tile_accumulators, update_nearest_state

# The simulator runs each thread in Python, so its blocks are small.
TILE_ROWS, TILE_REFERENCES, STEPS_PER_LOAD = (4, 8, 1) if SIMULATED else (32, 32, 8)

ROW_BLOCKS, REFERENCE_BLOCKS = TILE_ROWS // ROWS_PER_BLOCK, TILE_REFERENCES // ROWS_PER_BLOCK
TILE_THREADS = ROW_BLOCKS * TILE_REFERENCES // 2
# Rows of shared arrays are padded, so that adjacent threads read different memory banks.
SHARED_TILE_SHAPE = TILE_ROWS + TILE_REFERENCES, 8 * STEPS_PER_LOAD + 4
TABLE_SHAPE = TILE_REFERENCES, TILE_ROWS + 1
SHARED_ALIGNMENT = None if SIMULATED else 16

NearestState: TypeAlias = tuple[Vector, ...]  # the state of `update_nearest_state`
# For each row: its label, and its smallest and second smallest distance.
NearestArrays: TypeAlias = tuple[Indices, Distances, Distances]


@device
def _get_strided_block(first: int, stride: int) -> RowBlock:
    return first, first + stride, first + 2 * stride, first + 3 * stride


@device
def _assign_loads(rows: Indices, candidates: Indices) -> Any:
    """Assign each thread one step of four `rows` or four `candidates`, adjacent to the next thread's."""
    block = cuda.threadIdx.x // STEPS_PER_LOAD
    of_rows = block < ROW_BLOCKS
    index, first, stride = (
        (rows, block, ROW_BLOCKS) if of_rows else (candidates, block - ROW_BLOCKS, REFERENCE_BLOCKS)
    )
    last = len(index) - 1
    a, b, c, d = _get_strided_block(first, stride)
    sources = index[min(a, last)], index[min(b, last)], index[min(c, last)], index[min(d, last)]
    target_rows = _get_strided_block(first + (0 if of_rows else TILE_ROWS), stride)
    return of_rows, sources, target_rows, first < min(stride, len(index))


@device
def fill_table(
    points: Matrix, rows: Indices, references: Matrix, candidates: Indices, workspace: tuple[Matrix, Table]
) -> None:
    """Compute table[candidate, row] for one tile, with four rows and two candidates per thread.

    Features pass through shared memory in slices, and the next slice is loaded while this one is used.
    """
    shared_tile, table = workspace
    thread, width, span = cuda.threadIdx.x, points.shape[1], STEPS_PER_LOAD * get_step_size(points)
    own_rows, first = _get_strided_block(thread % ROW_BLOCKS, ROW_BLOCKS), thread // ROW_BLOCKS * 2
    of_rows, sources, target_rows, loads = _assign_loads(rows, candidates)
    column = thread % STEPS_PER_LOAD * get_step_size(points)
    sums, loaded = make_tile_accumulators(points), make_accumulators(points)
    if loads and column < width:
        loaded = load_step(points, sources, column) if of_rows else load_step(references, sources, column)
    for start in range(0, width, span):
        if loads:
            store_step(shared_tile, target_rows, column, loaded)
        cuda.syncthreads()
        ahead = start + span + column
        if loads and ahead < width:
            loaded = load_step(points, sources, ahead) if of_rows else load_step(references, sources, ahead)
        if first < len(candidates):
            pair = TILE_ROWS + first, TILE_ROWS + first + 1
            sums = add_tile(sums, shared_tile, own_rows, shared_tile, pair, min(span, width - start))
        cuda.syncthreads()
    to_first, to_second = reduce_accumulators(sums[0]), reduce_accumulators(sums[1])
    for i in range(ROWS_PER_BLOCK):
        slot = thread % ROW_BLOCKS + i * ROW_BLOCKS
        table[first, slot], table[first + 1, slot] = get_lane(to_first, i), get_lane(to_second, i)
    cuda.syncthreads()


@device
def update_nearest_from_table(
    nearest: NearestState, points: Matrix, table: Table, start: int, count: int, position: int
) -> NearestState:
    """Compare this thread's row with `count` candidates of `table`, from `start` on."""
    for i in range(count):
        distance = broadcast_lanes(points, table[start + i, cuda.threadIdx.x])
        nearest = update_nearest_state(nearest, distance, broadcast_lanes(points, position + i))
    return nearest


@device
def search_candidates(
    points: Matrix, rows: Indices, references: Matrix, candidates: Indices, workspace: tuple[Matrix, Table]
) -> NearestState:
    """Return to thread i the `NearestState` of `rows[i]` among `candidates`."""
    nearest = init_nearest_state(points)
    for start in range(0, len(candidates), TILE_REFERENCES):
        tile_candidates = candidates[start : start + TILE_REFERENCES]
        fill_table(points, rows, references, tile_candidates, workspace)
        if cuda.threadIdx.x < len(rows):
            nearest = update_nearest_from_table(nearest, points, workspace[1], 0, len(tile_candidates), start)
    return nearest


@device
def get_nearest_position(nearest: NearestState) -> Any:
    return np.uint32(get_lane(nearest[1], 0))


@kernel(TILE_THREADS)
def find_nearest_centers(
    points: Matrix, index: Indices, centers: Matrix, candidates: Indices, out: NearestArrays
) -> None:
    """Write the nearest of `candidates` for `points[index]` to `out`, whose distances may be empty."""
    shared_tile = cuda.shared.array(SHARED_TILE_SHAPE, points.dtype, alignment=SHARED_ALIGNMENT)
    table = cuda.shared.array(TABLE_SHAPE, points.dtype)
    labels, min_distances, second = out
    for start in range(cuda.blockIdx.x * TILE_ROWS, len(index), cuda.gridDim.x * TILE_ROWS):
        rows = index[start : start + TILE_ROWS]
        result = search_candidates(points, rows, centers, candidates, (shared_tile, table))
        if cuda.threadIdx.x < len(rows):
            i = start + cuda.threadIdx.x
            labels[i] = get_nearest_position(result)
            if len(min_distances):
                min_distances[i], second[i] = get_lane(result[0], 0), get_lane(result[2], 0)


@kernel(TILE_THREADS)
def compute_list_distances(
    points: Matrix,
    index: Indices,
    tiles: tuple[Indices, Indices],
    references: Matrix,
    lists: tuple[Table, Indices],
    out: Table,
) -> None:
    """Write `out[i, j]`: the distance from row `index[i]` to entry j of its list; infinite past the end.

    `tiles` has the bounds of each tile in `index`, and the id of its list. `lists` has the entries, padded
    to the column count of `out`, and the lengths.
    """
    shared_tile = cuda.shared.array(SHARED_TILE_SHAPE, points.dtype, alignment=SHARED_ALIGNMENT)
    table = cuda.shared.array(TABLE_SHAPE, points.dtype)
    (starts, list_ids), (entries, lengths), max_length = tiles, lists, out.shape[1]
    across = (max_length - 1) // TILE_REFERENCES + 1
    for task in range(cuda.blockIdx.x, across * len(list_ids), cuda.gridDim.x):
        tile, left = task // across, task % across * TILE_REFERENCES
        top, list_id = np.int64(starts[tile]), np.int64(list_ids[tile])
        rows, length = index[top : starts[tile + 1]], np.int64(lengths[list_id])
        if left < length:
            candidates = entries[list_id][left : min(left + TILE_REFERENCES, length)]
            fill_table(points, rows, references, candidates, (shared_tile, table))
        for item in range(cuda.threadIdx.x, len(rows) * TILE_REFERENCES, TILE_THREADS):
            row, column = item // TILE_REFERENCES, item % TILE_REFERENCES
            if left + column < max_length:
                out[top + row, left + column] = table[column, row] if left + column < length else math.inf


@kernel(TILE_THREADS)
def find_nearest_in_lists(
    points: Matrix,
    index: Indices,
    tiles: tuple[Indices, Indices],
    references: Matrix,
    lists: tuple[Table, Indices],
    out: NearestArrays,
) -> None:
    """Write the nearest reference on the list of each row's tile, and the two smallest distances."""
    shared_tile = cuda.shared.array(SHARED_TILE_SHAPE, points.dtype, alignment=SHARED_ALIGNMENT)
    table = cuda.shared.array(TABLE_SHAPE, points.dtype)
    (starts, list_ids), (entries, lengths), (labels, min_distances, second) = tiles, lists, out
    for tile in range(cuda.blockIdx.x, len(list_ids), cuda.gridDim.x):
        rows, listed = (
            index[starts[tile] : starts[tile + 1]],
            entries[list_ids[tile]][: lengths[list_ids[tile]]],
        )
        result = search_candidates(points, rows, references, listed, (shared_tile, table))
        if cuda.threadIdx.x < len(rows):
            i = np.int64(starts[tile]) + cuda.threadIdx.x
            labels[i], min_distances[i], second[i] = (
                listed[get_nearest_position(result)],
                get_lane(result[0], 0),
                get_lane(result[2], 0),
            )
