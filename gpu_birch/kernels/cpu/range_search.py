"""CPU kernels that search lists of rows for a neighbor within a maximum distance."""

from typing import Any

import numpy as np

from gpu_birch.kernels.arrays import Counters, Distances, Indices, Matrix, RowBlock, Table, Vector
from gpu_birch.kernels.compile import cpu_kernel, jitable
from gpu_birch.kernels.cpu.memory import CACHE_LINE_BYTES, prefetch_cache_line
from gpu_birch.kernels.cpu.rows import claim_rows, get_next_row_block, get_row_block
from gpu_birch.kernels.cpu.thread_pool import dispatch_to_workers
from gpu_birch.kernels.lanes import (
    ROWS_PER_BLOCK,
    broadcast_lanes,
    get_lane,
    get_step_size,
    load_step,
    reduce_accumulators,
    select_where_less,
)
from gpu_birch.kernels.tile import add_step, make_tile_accumulators

NO_NEIGHBOR = -1
_FEATURES_PER_CHECK = 32  # The features between two comparisons of a tile's partial sums with the limit.
_PREFIX_STEP, _MAX_BALANCE = 16, 64


@jitable
def _compute_bounded_distances(
    points: Matrix, rows: RowBlock, references: Matrix, pair: tuple[int, int], limit: float, prefix: int
) -> Any:
    """Return the tile's two vectors of squared distances, and the number of features that they include.

    After `prefix` features, it stops as soon as all eight partial sums exceed `limit`.
    """
    sums, start, stop = make_tile_accumulators(points), 0, min(prefix, points.shape[1])
    while True:
        for feature in range(start, stop, get_step_size(points)):
            sums = add_step(sums, load_step(points, rows, feature), references, pair, feature)
        first, second = reduce_accumulators(sums[0]), reduce_accumulators(sums[1])
        if (
            stop == points.shape[1]
            or _compute_minimum(select_where_less(first, second, first, second)) > limit
        ):
            return first, second, stop
        start, stop = stop, min(stop + _FEATURES_PER_CHECK, points.shape[1])


@jitable
def _compute_minimum(values: Vector) -> Any:
    return min(min(get_lane(values, 0), get_lane(values, 1)), min(get_lane(values, 2), get_lane(values, 3)))


@cpu_kernel
def find_nearest_in_range(
    job: Counters,
    points: Matrix,
    index: Indices,
    list_ids: Indices,
    references: Matrix,
    lists: tuple[Table, Indices],
    max_distance: float,
    out: tuple[Indices, Distances],
) -> None:
    """Write to `out[i]` the nearest entry of list `list_ids[i]` to row `index[i]`, and its squared distance.

    If none is within the squared distance `max_distance`, the distance is some larger value and the entry is
    arbitrary. `lists` is (entries [list, column], lengths [list]), with lengths in [1, 2**24].
    """
    if dispatch_to_workers(job):
        return
    (entries, lengths), (neighbors, distances) = lists, out
    # A mispredicted check costs as much as 32 features, so `prefix` tracks where 2 of 3 tiles exit early.
    prefix, balance = _FEATURES_PER_CHECK, 0
    while True:
        start, stop = claim_rows(job, len(index), points.shape[1] // 4 + 1)
        if start >= stop:
            return
        while start < stop:
            list_id, end = list_ids[start], start + 1
            while end < min(start + ROWS_PER_BLOCK, stop) and list_ids[end] == list_id:
                end += 1
            rows, candidates = get_row_block(index, start, end), entries[list_id]
            for row in get_next_row_block(index, end - ROWS_PER_BLOCK):
                for feature in range(0, min(prefix, points.shape[1]), CACHE_LINE_BYTES // points.itemsize):
                    prefetch_cache_line(points, np.intp(row) * points.shape[1] + feature)
            best, positions = broadcast_lanes(points, np.inf), broadcast_lanes(points, 0)
            length = np.intp(lengths[list_id])
            for column in range(0, length, 2):
                next_column = np.uintp(column + (column + 1 < length))
                pair = candidates[np.uintp(column)], candidates[next_column]
                first, second, feature_count = _compute_bounded_distances(
                    points, rows, references, pair, max_distance, prefix
                )
                if feature_count == points.shape[1]:
                    positions = select_where_less(first, best, broadcast_lanes(points, column), positions)
                    best = select_where_less(first, best, first, best)
                    positions = select_where_less(
                        second, best, broadcast_lanes(points, column + 1), positions
                    )
                    best = select_where_less(second, best, second, best)
                balance += 1 if feature_count <= prefix else -2
                if balance > _MAX_BALANCE:
                    prefix, balance = max(prefix - _PREFIX_STEP, _PREFIX_STEP), 0
                elif balance < -_MAX_BALANCE:
                    prefix, balance = prefix + _PREFIX_STEP, 0
            for i in range(end - start):
                neighbors[start + i] = candidates[np.uintp(get_lane(positions, i))]
                distances[start + i] = get_lane(best, i)
            start = end


@cpu_kernel
def mark_duplicates_in_order(
    table: Table,
    order: Indices,
    rows: Indices,
    list_ids: Indices,
    entries: Table,
    row_indices: Indices,
    max_distance: float,
    out: tuple[Indices, Distances],
) -> None:
    """Decide rows sequentially, so that only an earlier row that is kept can make a row a duplicate.

    `table[i, j]` is the squared distance from `rows[i]` to `entries[list_ids[i], j]`. That list is ascending
    and contains `rows[i]`. `order` sorts `rows`. For a duplicate, `out` receives the int64 `row_indices`
    value of its nearest kept row, and the squared distance. Both start as NO_NEIGHBOR and infinity.
    """
    duplicate_of, distances = out
    for i in order:
        row, candidates, column = rows[i], entries[list_ids[i]], np.uintp(0)
        while candidates[column] < row:
            candidate, distance = candidates[column], table[i, column]
            if distance <= max_distance and distance < distances[row] and duplicate_of[candidate] < 0:
                duplicate_of[row], distances[row] = row_indices[candidate], distance
            column += np.uintp(1)
