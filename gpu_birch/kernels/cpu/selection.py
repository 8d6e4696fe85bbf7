"""Host kernels that select from distance tables, which either device may have computed."""

import math

import numpy as np

from gpu_birch.kernels.arrays import Counters, Distances, Indices, Reals, Table
from gpu_birch.kernels.compile import cpu_kernel, jitable
from gpu_birch.kernels.cpu.rows import claim_rows, get_index_block
from gpu_birch.kernels.cpu.simd import load_column
from gpu_birch.kernels.cpu.thread_pool import claim_tasks, claim_thread_index, dispatch_to_workers
from gpu_birch.kernels.lanes import ROWS_PER_BLOCK, broadcast_lanes, get_lane
from gpu_birch.kernels.tile import init_nearest_state, update_nearest_state
from gpu_birch.kernels.ward import build_cell_merger, compute_merge_cost


@cpu_kernel
def select_two_nearest_entries(
    job: Counters,
    table: Table,
    list_ids: Indices,
    entries: Table,
    out: tuple[Indices, Distances, Distances],
) -> None:
    """For each row i of `table`, write to `out` the nearest entry of its list and the two smallest distances.

    `table[i, j]` is the squared distance to `entries[list_ids[i], j]`.
    """
    if dispatch_to_workers(job):
        return
    labels, min_distances, second_distances = out
    while True:
        start, stop = claim_rows(job, len(table), table.shape[1])
        if start >= stop:
            return
        for first in range(start, stop, ROWS_PER_BLOCK):
            table_rows = get_index_block(first, stop)
            nearest = init_nearest_state(table)
            for column in range(table.shape[1]):
                nearest = update_nearest_state(
                    nearest, load_column(table, table_rows, column), broadcast_lanes(table, column)
                )
            block_nearest, positions, block_second, _ = nearest
            for i in range(ROWS_PER_BLOCK):
                table_row = table_rows[i]
                labels[table_row] = entries[list_ids[table_row], np.uint32(get_lane(positions, i))]
                min_distances[table_row] = get_lane(block_nearest, i)
                second_distances[table_row] = get_lane(block_second, i)


@jitable
def _insert_sorted_entry(labels: Indices, distances: Distances, label: int, distance: float) -> None:
    """Insert into the sorted `distances` and `labels`, and discard their last entry."""
    position = len(distances) - 1
    for previous in range(position - 1, -1, -1):
        if distances[np.uintp(previous)] <= distance:
            break
        index, position = np.uintp(position), previous
        labels[index], distances[index] = labels[np.uintp(previous)], distances[np.uintp(previous)]
    labels[position], distances[position] = label, distance


@cpu_kernel
def select_k_nearest_entries(
    job: Counters,
    table: Table,
    table_rows: Table,
    row_minima: Table,
    list_ids: Indices,
    lists: tuple[Table, Indices],
    out: tuple[Table, Table],
) -> None:
    """Write each point's nearest entries and their distances to `out` [point, rank], in ascending order.

    Point i has the rows `table_rows[i]` of `table`, and row j holds the distances to list `list_ids[j]`.
    Unless `row_minima` is empty, each row is first shifted so that its minimum equals its entry in
    `row_minima[i]`. Unused ranks get an infinite distance.
    """
    if dispatch_to_workers(job):
        return
    (entries, lengths), (out_labels, out_distances) = lists, out
    last = out_labels.shape[1] - 1
    while True:
        start, stop = claim_rows(job, len(table_rows), table.shape[1] * table_rows.shape[1])
        if start >= stop:
            return
        for point in range(start, stop):
            labels, distances = out_labels[point], out_distances[point]
            for position in range(last + 1):
                labels[position], distances[position] = 0, math.inf
            max_distance = distances[last]
            for i, table_row in enumerate(table_rows[point]):
                list_id, shift = list_ids[table_row], table.dtype.type(0)
                if len(row_minima):
                    min_distance = table[table_row, 0]
                    for column in range(lengths[list_id]):
                        min_distance = min(min_distance, table[table_row, column])
                    shift = row_minima[point, i] - min_distance
                for column in range(lengths[list_id]):
                    distance = table[table_row, column] + shift
                    if distance < max_distance:
                        _insert_sorted_entry(labels, distances, entries[list_id, column], distance)
                        max_distance = distances[last]


@jitable
def _find_min_cost(costs: Reals, size: int, preferred: int) -> int:
    """Return the index of the minimum. Ties go to `preferred`, so that a nearest-neighbor chain ends."""
    best, min_cost = preferred, costs[preferred]
    for other in range(size):
        if costs[other] < min_cost:
            best, min_cost = other, costs[other]
    return best


@jitable
def _get_columns(size: int) -> range:
    return range(size)


@jitable
def _synchronize_threads() -> None:
    """Do nothing: one thread processes each cell, so no barrier is needed."""


_merge_cell = jitable(build_cell_merger(_find_min_cost, _get_columns, _synchronize_threads))


@cpu_kernel
def merge_cells(
    job: Counters,
    table: Table,
    weights: Reals,
    ends: Indices,
    workspace: tuple[Table, Table, Table],
    out: tuple[Indices, Reals],
) -> None:
    """Merge each cell into one cluster. Write each point's merge target (within its cell) and cost to `out`.

    Rows `ends[c]` to `ends[c + 1]` of `table` hold the squared distances within cell c. `workspace` has
    per-thread costs [thread, point, point], weights and chains [thread, point].
    """
    if dispatch_to_workers(job):
        return
    thread_index = claim_thread_index(job)
    (all_costs, all_weights, all_chains), (targets, merge_costs) = workspace, out
    costs = all_costs[thread_index]
    cluster_weights = all_weights[thread_index]
    chain = all_chains[thread_index]
    while True:
        cell = claim_tasks(job, 1)
        if cell >= len(ends) - 1:
            return
        start, stop = np.intp(ends[cell]), np.intp(ends[cell + 1])
        for i in range(stop - start):
            cluster_weights[i] = weights[start + i]
        for i in range(stop - start):
            distances, cost_row = table[start + i], costs[i]
            for j in range(stop - start):
                cost_row[j] = compute_merge_cost(distances[j], cluster_weights[i], cluster_weights[j])
            cost_row[i] = math.inf
        _merge_cell(costs, cluster_weights, chain, stop - start, targets[start:stop], merge_costs[start:stop])
