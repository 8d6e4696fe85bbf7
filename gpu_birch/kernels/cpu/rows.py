"""Row-parallel CPU kernels. Several threads run each kernel, and claim ranges of rows through `job`."""

import math
from typing import Any

import numpy as np

from gpu_birch.kernels.arrays import (
    Bytes,
    Counters,
    Distances,
    Indices,
    Matrix,
    RawRows,
    Reals,
    RowBlock,
    Table,
)
from gpu_birch.kernels.compile import WIDE_REGISTERS, cpu_kernel, jitable
from gpu_birch.kernels.cpu.memory import CACHE_LINE_BYTES, prefetch_cache_line, stream_cache_line
from gpu_birch.kernels.cpu.simd import (
    broadcast_doubles,
    load_doubles,
    multiply_add,
    store_doubles,
    store_transposed,
    sum_lanes,
)
from gpu_birch.kernels.cpu.thread_pool import RESULT, claim_tasks, dispatch_to_workers
from gpu_birch.kernels.lanes import (
    ROW_MULTIPLE,
    ROWS_PER_BLOCK,
    broadcast_lanes,
    get_lane,
    get_step_size,
    load_step,
    reduce_accumulators,
)
from gpu_birch.kernels.tile import (
    add_step,
    add_tile,
    compute_distances_to_reference,
    compute_pair_distances,
    init_nearest_state,
    make_tile_accumulators,
    update_nearest_state,
)

_TASK_VALUES = 16_384
_TASK_MULTIPLE = 16  # Rows per task are a multiple of this, so that every kernel fills its SIMD lanes.
_CENTER_GROUP_VALUES = 32_768  # A group of centers of this size stays in the cache during one task.
_COPY_TASK_BYTES = 1 << 19


@jitable
def claim_rows(job: Counters, n_rows: int, n_columns: int, multiple: int = _TASK_MULTIPLE) -> tuple[int, int]:
    """Return this thread's next range of rows, (start, stop). It is empty when all rows are claimed."""
    size = max(_TASK_VALUES // n_columns // multiple, 1) * multiple
    start = claim_tasks(job, size)
    return start, min(start + size, n_rows)


@jitable
def get_index_block(start: int, stop: int) -> RowBlock:
    """Return four consecutive indices from `start`, clamped to `stop - 1`."""
    return start, min(start + 1, stop - 1), min(start + 2, stop - 1), min(start + 3, stop - 1)


@jitable
def get_row_block(index: Indices, start: int, stop: int) -> RowBlock:
    a, b, c, d = get_index_block(start, stop)
    return index[a], index[b], index[c], index[d]


@jitable
def get_next_row_block(index: Indices, start: int) -> RowBlock:
    """Return the block of four rows that follows the one at `start`, for prefetching."""
    return get_row_block(index, min(start + ROWS_PER_BLOCK, len(index) - 1), len(index))


@jitable
def compute_block_distances(
    points: Matrix, rows: RowBlock, references: Matrix, candidates: RowBlock, next_rows: RowBlock
) -> Any:
    """Return one vector per candidate with its squared distances to the four `rows`.

    The two tiles share a loop if there are enough registers. `next_rows` are prefetched incrementally,
    because a burst of prefetches would stall.
    """
    first, second = (candidates[0], candidates[1]), (candidates[2], candidates[3])
    left, right = make_tile_accumulators(points), make_tile_accumulators(points)
    for feature in range(0, points.shape[1], get_step_size(points)):
        prefetch_cache_line(points, np.intp(next_rows[0]) * points.shape[1] + feature)
        prefetch_cache_line(points, np.intp(next_rows[1]) * points.shape[1] + feature)
        next_rows = next_rows[2], next_rows[3], next_rows[0], next_rows[1]  # A step is half a cache line.
        values = load_step(points, rows, feature)
        left = add_step(left, values, references, first, feature)
        if WIDE_REGISTERS:
            right = add_step(right, values, references, second, feature)
    first_distances, second_distances = reduce_accumulators(left[0]), reduce_accumulators(left[1])
    if not WIDE_REGISTERS:
        right = add_tile(right, points, rows, references, second, points.shape[1])
    return first_distances, second_distances, reduce_accumulators(right[0]), reduce_accumulators(right[1])


@jitable
def find_nearest_to_block(
    points: Matrix, rows: RowBlock, references: Matrix, candidates: Indices, next_rows: RowBlock
) -> Any:
    """Return vectors for four `rows`: minimum squared distance, its position, second smallest, maximum."""
    nearest, count, n_done = init_nearest_state(points), len(candidates), 0
    while count - n_done > (2 if WIDE_REGISTERS else 3):
        distances = compute_block_distances(
            points, rows, references, get_row_block(candidates, n_done, count), next_rows
        )
        for i in range(ROWS_PER_BLOCK):
            if n_done + i < count:
                nearest = update_nearest_state(nearest, distances[i], broadcast_lanes(points, n_done + i))
        n_done += ROWS_PER_BLOCK
    for i in range(n_done, count - 1, 2):
        pair = candidates[np.uintp(i)], candidates[np.uintp(i + 1)]
        first, second = compute_pair_distances(points, rows, references, pair)
        nearest = update_nearest_state(
            update_nearest_state(nearest, first, broadcast_lanes(points, i)),
            second,
            broadcast_lanes(points, i + 1),
        )
    if count % 2 and n_done < count:
        last = compute_distances_to_reference(points, rows, references, candidates[count - 1])
        nearest = update_nearest_state(nearest, last, broadcast_lanes(points, count - 1))
    return nearest


@jitable
def find_nearest_to_row(
    points: Matrix, row: int, references: Matrix, candidates: Indices
) -> tuple[float, int, float, float]:
    """Return the result of `find_nearest_to_block` for one `row`, bit-identical, from a transposed tile."""
    min_distance, position, second_distance, max_distance = math.inf, 0, math.inf, 0.0
    for start in range(0, len(candidates), ROWS_PER_BLOCK):
        distances = compute_distances_to_reference(
            references, get_row_block(candidates, start, len(candidates)), points, row
        )
        for i in range(ROWS_PER_BLOCK):
            distance = get_lane(distances, i)
            if start + i < len(candidates):
                second_distance = min(second_distance, max(min_distance, distance))
            if distance < min_distance:
                min_distance, position = distance, start + i
            max_distance = max(max_distance, distance)
    return min_distance, position, second_distance, max_distance


@jitable
def _convert_row(values: Reals, lookup_table: Reals, row: Reals) -> None:
    """Write `values` to the zero-padded `row`. 16-bit floats are uint16 indices into `lookup_table`."""
    for feature in range(ROW_MULTIPLE):
        row[np.uintp(len(row) - ROW_MULTIPLE + feature)] = 0
    if len(lookup_table):
        for feature in range(len(values)):
            row[feature] = lookup_table[int(values[feature])]
    else:
        for feature in range(len(values)):
            row[feature] = values[feature]


@jitable
def _are_rows_valid(rows: Matrix, start: int, stop: int, limit: float) -> bool:
    is_valid = True
    for i in range(np.uintp(start * rows.shape[1]), np.uintp(stop * rows.shape[1])):
        is_valid &= abs(rows.flat[i]) <= limit
    return is_valid


@cpu_kernel
def stage_rows(
    job: Counters, source: RawRows, lookup_table: Reals, limit: float, rows: Matrix, should_convert: bool
) -> None:
    """Convert `source` into the padded `rows`. Set `job[RESULT]` if a value is NaN or exceeds ±`limit`."""
    if dispatch_to_workers(job):
        return
    while True:
        start, stop = claim_rows(job, len(rows), rows.shape[1])
        if start >= stop:
            return
        if should_convert:
            for i in range(start, stop):
                _convert_row(source[i], lookup_table, rows[i])
        if not _are_rows_valid(rows, start, stop, limit):
            job[RESULT] = 1


@cpu_kernel
def stage_small_chunk(source: RawRows, limit: float, rows: Matrix, start: int) -> bool:
    """Convert `source` into `rows[start:]` on this thread. Return whether all values are within ±`limit`."""
    for i in range(len(source)):
        _convert_row(source[i], rows[0, :0], rows[start + i])
    return _are_rows_valid(rows, start, start + len(source), limit)


@cpu_kernel
def copy_bytes(job: Counters, source: Bytes, target: Bytes) -> None:
    """Copy `source` to the cache-line-aligned `target` (both uint8), with non-temporal stores."""
    if dispatch_to_workers(job):
        return
    while True:
        start = claim_tasks(job, _COPY_TASK_BYTES)
        if start >= len(source):
            return
        stop = min(start + _COPY_TASK_BYTES, len(source))
        aligned_stop = stop - stop % CACHE_LINE_BYTES
        for i in range(start, aligned_stop, CACHE_LINE_BYTES):
            stream_cache_line(source, target, i)
        for i in range(aligned_stop, stop):
            target[i] = source[i]


@cpu_kernel
def normalize_rows(job: Counters, rows: Matrix) -> None:
    """Scale `rows` to unit length, in place. Set `job[RESULT]` if a row is zero."""
    if dispatch_to_workers(job):
        return
    while True:
        start, stop = claim_rows(job, len(rows), rows.shape[1])
        if start >= stop:
            return
        for i in range(start, stop):
            zero = squares = broadcast_doubles(0)
            for feature in range(0, rows.shape[1], ROW_MULTIPLE):
                values = load_doubles(rows, i, feature)
                squares = multiply_add(squares, values, values)
            if sum_lanes(squares) == 0:
                job[RESULT] = 1
                continue
            scale = broadcast_doubles(1 / math.sqrt(sum_lanes(squares)))
            for feature in range(0, rows.shape[1], ROW_MULTIPLE):
                store_doubles(rows, i, feature, multiply_add(zero, load_doubles(rows, i, feature), scale))


@cpu_kernel
def find_nearest_centers(
    job: Counters,
    points: Matrix,
    index: Indices,
    centers: Matrix,
    candidates: Indices,
    out: tuple[Indices, Distances, Distances],
) -> None:
    """For row `index[i]`, write entry i of `out`: the nearest center and two smallest squared distances."""
    if dispatch_to_workers(job):
        return
    labels, min_distances, second_distances = out
    group_size = max(_CENTER_GROUP_VALUES // points.shape[1] // 2, 8) * 2
    while True:
        start, stop = claim_rows(job, len(index), points.shape[1])
        if start >= stop:
            return
        for group_start in range(0, len(candidates), group_size):
            candidate_group = candidates[group_start : group_start + group_size]
            for first in range(start, stop, ROWS_PER_BLOCK):
                rows, next_rows = get_row_block(index, first, stop), get_next_row_block(index, first)
                distances, positions, block_second, _ = find_nearest_to_block(
                    points, rows, centers, candidate_group, next_rows
                )
                for i in range(min(ROWS_PER_BLOCK, stop - first)):
                    row = np.uintp(first + i)
                    distance = get_lane(distances, i)
                    second_distance = get_lane(block_second, i)
                    if group_start == 0 or distance < min_distances[row]:
                        second_distances[row] = (
                            min(second_distance, min_distances[row]) if group_start else second_distance
                        )
                        labels[row] = group_start + np.uint32(get_lane(positions, i))
                        min_distances[row] = distance
                    else:
                        second_distances[row] = min(second_distances[row], distance)


@cpu_kernel
def compute_list_distances(
    job: Counters,
    points: Matrix,
    index: Indices,
    list_ids: Indices,
    references: Matrix,
    lists: tuple[Table, Indices],
    table: Table,
) -> None:
    """Write `table[i, j]`: the squared distance from row `index[i]` to entry j of list `list_ids[i]`.

    `lists` is (entries [list, column], lengths [list]). Columns past the length of a list are set to
    infinity.
    """
    if dispatch_to_workers(job):
        return
    entries, lengths = lists
    while True:
        first, stop = claim_rows(job, len(index), points.shape[1])
        if first >= stop:
            return
        while first < stop:
            list_id, end = list_ids[first], first + 1
            while end < min(first + ROWS_PER_BLOCK, stop) and list_ids[end] == list_id:
                end += 1
            rows = get_row_block(index, first, end)
            candidates = entries[list_id]
            length = np.intp(lengths[list_id])
            next_rows = get_next_row_block(index, end - ROWS_PER_BLOCK)
            for column in range(0, length, ROWS_PER_BLOCK):
                distances = compute_block_distances(
                    points, rows, references, get_row_block(candidates, column, length), next_rows
                )
                if column + ROWS_PER_BLOCK <= table.shape[1]:
                    store_transposed(table, get_index_block(first, end), column, distances)
                else:
                    for i in range(end - first):
                        for j in range(length - column):
                            table[first + i, column + j] = get_lane(distances[j], i)
            for i in range(first, end):
                for column in range(length, table.shape[1]):
                    table[i, column] = math.inf
            first = end


@cpu_kernel
def copy_rows(job: Counters, source: Matrix, index: Indices, target: Matrix, target_rows: Indices) -> None:
    """Set `target[target_rows] = source[index]`, for the columns that both matrices have."""
    if dispatch_to_workers(job):
        return
    n_columns = min(source.shape[1], target.shape[1])
    while True:
        start, stop = claim_rows(job, len(index), n_columns)
        if start >= stop:
            return
        for i in range(start, stop):
            values, row = source[index[i]], target[target_rows[i]]
            for feature in range(n_columns):
                row[feature] = values[feature]
