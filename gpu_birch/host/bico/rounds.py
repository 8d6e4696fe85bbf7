"""Fills an empty tree from distance tables. The result equals that of inserting one row at a time.

In each round, the device computes the distances from every segment's rows to a few candidates: its next rows
that might create a sibling. The host then decides the rows in order, until a row that was not a candidate
would create one. A fully decided segment is split into the segments of its children.
"""

from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gpu_birch.host.bico.decide import N_SLOTS, HostNodeArrays, create_sibling
from gpu_birch.kernels.arrays import Counters, Indices, Reals, Table
from gpu_birch.kernels.compile import cpu_kernel, jitable
from gpu_birch.kernels.cpu.memory import fetch_add
from gpu_birch.kernels.cpu.route import TraversalWorkspace, get_child_span, split_segment
from gpu_birch.kernels.cpu.thread_pool import claim_tasks, claim_thread_index, dispatch_to_workers
from gpu_birch.kernels.rules import (
    Limits,
    Nodes,
    can_absorb,
    compute_added_cost,
    make_sibling_distances,
    should_create_sibling,
)

# The limit per segment and round. More would enlarge the distance table and save few rounds.
_MAX_CANDIDATES = 8
SEGMENT_INCREMENT = 1 << 32

TreeArrays: TypeAlias = tuple[Nodes, HostNodeArrays, Limits]


class Round(NamedTuple):
    """The distance table that the device computes in one round."""

    segments: Table  # intp, [segment, 4]: start, first undecided index, end of forwarded rows, table offset
    candidates: Table  # uint32, [segment, column]
    n_candidates: Indices  # [segment]
    rows: Indices  # [table row]: the undecided rows, grouped by segment
    segment_ids: Indices  # [table row]
    # n_segments * SEGMENT_INCREMENT + n_table_rows, so that one atomic add updates both
    packed_size: Counters


class RowState(NamedTuple):
    """For each CF to insert: its weight and SSE, its squared distances to the siblings so far, its node."""

    weights: Reals
    sse: Reals
    nearest: Reals
    nearest_position: Indices  # the nearest sibling's index among the siblings
    farthest: Reals
    target_nodes: Indices


def allocate_round(n_rows: int) -> Round:
    segments, candidates = np.empty((n_rows, 4), np.intp), np.zeros((n_rows, _MAX_CANDIDATES), np.uint32)
    n_candidates, rows, segment_ids = np.empty((3, n_rows), np.uint32)
    return Round(segments, candidates, n_candidates, rows, segment_ids, np.zeros(1, np.int64))


@jitable
def _would_create_sibling(tree: TreeArrays, state: RowState, row: int, parent: int) -> bool:
    nodes, _, limits = tree
    distances = make_sibling_distances(
        state.nearest[row], state.farthest[row], state.weights[row], state.sse[row]
    )
    n_siblings = np.intp(nodes.n_children[parent])
    return should_create_sibling(
        distances, nodes.squared_radius[parent], nodes.max_sibling_distance[parent], n_siblings, limits
    )


@jitable
def _enqueue_segment(
    tree: TreeArrays,
    state: RowState,
    workspace: TraversalWorkspace,
    queue: Round,
    indices: tuple[int, int, int],
) -> None:
    """Append a segment's undecided rows to `queue`, and select its candidates."""
    start, first_undecided, forwarded_end = indices
    rows, n_candidates = workspace.rows[first_undecided : workspace.segment_end[start]], 0
    previous_size = fetch_add(queue.packed_size, 0, SEGMENT_INCREMENT + len(rows))
    segment, table_offset = divmod(previous_size, SEGMENT_INCREMENT)
    parent = workspace.segment_parent[start]
    for i, row in enumerate(rows):
        queue.rows[table_offset + i], queue.segment_ids[table_offset + i] = row, segment
        if n_candidates < _MAX_CANDIDATES and _would_create_sibling(tree, state, row, parent):
            queue.candidates[segment, n_candidates] = row
            n_candidates += 1
    for column, value in enumerate((start, first_undecided, forwarded_end, table_offset)):
        queue.segments[segment, column] = value
    queue.n_candidates[segment] = n_candidates


@cpu_kernel
def enqueue_new_segments(
    tree: TreeArrays, state: RowState, workspace: TraversalWorkspace, queue: Round, start: Any, stop: int
) -> None:
    """Append the segments in [start, stop) to `queue`. Their parents must have no children yet."""
    for row in workspace.rows[start:stop]:
        state.nearest[row], state.nearest_position[row], state.farthest[row] = np.inf, 0, 0.0
    while start < stop:
        _enqueue_segment(tree, state, workspace, queue, (start, start, start))
        start = np.intp(workspace.segment_end[start])


@jitable
def _decide_segment(
    tree: TreeArrays,
    state: RowState,
    workspace: TraversalWorkspace,
    table: Table,
    current: Round,
    segment: int,
    max_slots: int,
) -> Any:
    """Return the index of the first row that is still undecided, and the end of the forwarded rows."""
    nodes, host_nodes, limits = tree
    start, first, forwarded_end, table_offset = current.segments[segment]
    end, parent = np.intp(workspace.segment_end[start]), workspace.segment_parent[start]
    # The entries of processed candidates are reused for the table columns of those that created a node.
    candidates = created_columns = current.candidates[segment]
    n_existing, n_created, column, first_undecided = nodes.n_children[parent], 0, 0, int(end)
    for index in range(first, end):
        row = workspace.rows[np.uintp(index)]
        for i in range(n_created):
            distance = table[np.uintp(table_offset + index - first), created_columns[i]]
            is_nearer = distance < state.nearest[row]
            state.nearest_position[row] = n_existing + i if is_nearer else state.nearest_position[row]
            state.nearest[row] = min(state.nearest[row], distance)
            state.farthest[row] = max(state.farthest[row], distance)
        if index > first_undecided:
            continue
        is_candidate = column < current.n_candidates[segment] and candidates[column] == row
        column += is_candidate
        if not _would_create_sibling(tree, state, row, parent):
            position = state.nearest_position[row]
            node = nodes.children[nodes.first_child[parent] + position]
            added_cost = compute_added_cost(state.nearest[row], state.weights[row], state.sse[row])
            if can_absorb(nodes.node_cost[node], added_cost, limits):
                nodes.node_cost[node] += added_cost
                state.target_nodes[row] = node
            else:
                workspace.forwarded_rows[forwarded_end], workspace.forwarded_to[forwarded_end] = row, position
                forwarded_end += 1
        elif is_candidate and host_nodes.counters[N_SLOTS] < max_slots:
            node = np.uint32(create_sibling(nodes, host_nodes, parent, state.nearest[row]))
            state.target_nodes[row], nodes.node_cost[node] = node, state.sse[row]
            created_columns[n_created] = column - 1
            n_created += 1
        else:
            first_undecided = index
    return first_undecided, forwarded_end


@cpu_kernel
def decide_round(
    job: Counters,
    tree: TreeArrays,
    state: RowState,
    workspace: TraversalWorkspace,
    table: Table,
    rounds: tuple[Round, Round],
    max_slots: int,
) -> None:
    """Select target nodes for the rows of `rounds[0]`, and write the remaining rows to `rounds[1]`.

    `table` contains the squared distances of `rounds[0]`, indexed by [row, candidate].
    Once the tree has `max_slots` slots, rows that would create a node stay undecided.
    """
    if dispatch_to_workers(job):
        return
    (nodes, _, _), (current, next_round) = tree, rounds
    counts = workspace.sibling_counts[claim_thread_index(job)]
    while True:
        segment = claim_tasks(job, 1)
        if segment >= current.packed_size[0] // SEGMENT_INCREMENT:
            return
        start = current.segments[segment, 0]
        end, parent = np.intp(workspace.segment_end[start]), workspace.segment_parent[start]
        first_undecided, forwarded_end = _decide_segment(
            tree, state, workspace, table, current, segment, max_slots
        )
        if first_undecided < end:
            _enqueue_segment(tree, state, workspace, next_round, (start, first_undecided, forwarded_end))
        else:
            siblings = nodes.children[get_child_span(nodes, parent)]
            children_start = split_segment(workspace, counts, siblings, start, forwarded_end, end)
            enqueue_new_segments(tree, state, workspace, next_round, children_start, end)
