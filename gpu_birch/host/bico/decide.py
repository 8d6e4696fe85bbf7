"""The sequential insertion decisions. Their result equals that of inserting one row at a time.

1. Screening uses only the routed distances to assign every row whose path no earlier row of the batch has
   modified. It defers each other row to a subtree.
2. The search inserts the deferred rows. Subtrees are independent, so they are searched in parallel.
3. The commit applies the batch in stream order, up to the first row that requires a rebuild.
"""

from typing import Any, NamedTuple

import numpy as np

from gpu_birch.kernels.arrays import Counters, Flags, Indices, Matrix, Reals
from gpu_birch.kernels.compile import cpu_kernel, jitable
from gpu_birch.kernels.cpu.memory import fetch_add
from gpu_birch.kernels.cpu.route import TraversalWorkspace, get_child_span, split_segment
from gpu_birch.kernels.cpu.rows import (
    find_nearest_to_block,
    find_nearest_to_row,
    get_next_row_block,
    get_row_block,
)
from gpu_birch.kernels.cpu.thread_pool import claim_tasks, claim_thread_index, dispatch_to_workers
from gpu_birch.kernels.lanes import ROWS_PER_BLOCK, get_lane
from gpu_birch.kernels.rules import (
    ROOT,
    SEARCH,
    Limits,
    Nodes,
    can_absorb,
    compute_added_cost,
    make_sibling_distances,
    should_create_sibling,
)

# Indices into `HostNodeArrays.counters`. N_SLOTS includes the root and uncommitted nodes; N_NODES does not.
N_SLOTS, N_CHILD_ENTRIES, N_NODES, EXCESS_DEPTH = range(4)


class HostNodeArrays(NamedTuple):
    """The node arrays that only the host reads. Threads allocate slots in a nondeterministic order."""

    parent: Indices
    depth: Indices
    weight: Reals
    inherited_sse: Reals  # the total SSE of the CFs that the last rebuild merged into the node
    creation_order: Indices  # the slots of the committed nodes, oldest first; deterministic
    counters: Counters


class DeferredRows(NamedTuple):
    """The rows that screening defers to the search, and the workspace for identifying them."""

    rows: Indices
    subtree_roots: Indices  # for each of `rows`, the node at which its search starts
    is_dirty: Flags  # [node]: an earlier row of the batch may have modified the subtree below it
    dirty_nodes: Indices


@jitable
def _mark_subtree_dirty(
    nodes: Nodes, expanded: Flags, deferred: DeferredRows, node: int, n_dirty: int
) -> int:
    """Mark `node` and its routed descendants, and return the new length of `deferred.dirty_nodes`."""
    if deferred.is_dirty[node]:
        return n_dirty
    deferred.is_dirty[node], deferred.dirty_nodes[n_dirty] = True, node
    n_visited, n_dirty = n_dirty, n_dirty + 1
    while n_visited < n_dirty:
        node = deferred.dirty_nodes[n_visited]
        n_visited += 1
        if expanded[node]:
            for child in nodes.children[get_child_span(nodes, node)]:
                if not deferred.is_dirty[child]:
                    deferred.is_dirty[child], deferred.dirty_nodes[n_dirty] = True, child
                    n_dirty += 1
    return n_dirty


@cpu_kernel
def screen_rows(
    tree: tuple[Nodes, HostNodeArrays, Limits],
    route: Any,
    weights: Reals,
    sse: Reals,
    max_stale_rows: int,
    target_nodes: Indices,
    deferred: DeferredRows,
) -> tuple[int, int]:
    """Write each row to `target_nodes` [row] or `deferred`. Return the counts of screened and deferred rows.

    After a row marks over a quarter of the tree dirty, at most `max_stale_rows` more rows are screened. The
    caller routes the remaining rows again.
    """
    nodes, host_nodes, limits = tree
    candidates, expanded, n_routed_slots = route
    end = len(weights)
    n_dirty = n_deferred = n_screened = 0
    for new_node in range(n_routed_slots, host_nodes.counters[N_SLOTS]):
        n_dirty = _mark_subtree_dirty(
            nodes, expanded, deferred, np.intp(host_nodes.parent[new_node]), n_dirty
        )
    for row in range(len(weights)):
        if n_deferred == len(deferred.rows) or row >= end:
            break
        n_screened += 1
        if weights[row] == 0:
            target_nodes[row] = ROOT
            continue
        for candidate in range(len(candidates.node)):
            node, distance = candidates.node[candidate, row], candidates.distance[candidate, row]
            if distance == SEARCH or deferred.is_dirty[host_nodes.parent[node]]:
                n_dirty_before = n_dirty
                n_dirty = _mark_subtree_dirty(nodes, expanded, deferred, np.intp(node), n_dirty)
                if 4 * (n_dirty - n_dirty_before) > n_routed_slots:
                    end = min(end, row + max_stale_rows)
                deferred.rows[n_deferred], deferred.subtree_roots[n_deferred] = row, node
                n_deferred += 1
                break
            added_cost = compute_added_cost(distance, weights[row], sse[row])
            if can_absorb(nodes.node_cost[node], added_cost, limits):
                nodes.node_cost[node] += added_cost
                target_nodes[row] = node
                break
    # Dirty subtrees may be nested. Start at the root of the outermost one, so that all are disjoint.
    for i in range(n_deferred):
        node = deferred.subtree_roots[i]
        while node != ROOT and deferred.is_dirty[host_nodes.parent[node]]:
            node = host_nodes.parent[node]
        deferred.subtree_roots[i] = node
    for i in range(n_dirty):
        deferred.is_dirty[deferred.dirty_nodes[i]] = False
    return n_screened, n_deferred


@jitable
def _append_child(nodes: Nodes, host_nodes: HostNodeArrays, parent: int) -> int:
    """Allocate a node as the last child of `parent`, and return its slot."""
    count = np.intp(nodes.n_children[parent])
    if count == 0 or (count >= ROWS_PER_BLOCK and count & (count - 1) == 0):
        start = fetch_add(host_nodes.counters, N_CHILD_ENTRIES, max(2 * count, ROWS_PER_BLOCK))
        for i in range(count):
            nodes.children[start + i] = nodes.children[nodes.first_child[parent] + i]
        nodes.first_child[parent] = start
    node = fetch_add(host_nodes.counters, N_SLOTS, 1)
    nodes.children[nodes.first_child[parent] + count] = node
    nodes.n_children[parent] = count + 1
    nodes.n_children[node] = nodes.first_child[node] = 0
    nodes.squared_radius[node] = nodes.squared_radius[parent] / 2
    host_nodes.parent[node], host_nodes.depth[node] = parent, host_nodes.depth[parent] + 1
    nodes.max_sibling_distance[node] = host_nodes.weight[node] = host_nodes.inherited_sse[node] = 0
    return node


@jitable
def create_sibling(nodes: Nodes, host_nodes: HostNodeArrays, parent: int, distance: float) -> int:
    """Create a child of `parent` for a row at the squared `distance` from the nearest existing child."""
    if nodes.n_children[parent]:
        nodes.max_sibling_distance[parent] = max(nodes.max_sibling_distance[parent], distance)
    return _append_child(nodes, host_nodes, parent)


@cpu_kernel
def append_children(nodes: Nodes, host_nodes: HostNodeArrays, parents: Indices) -> None:
    """Allocate one node for each entry of `parents`, in consecutive slots."""
    for parent in parents:
        _append_child(nodes, host_nodes, parent)


@jitable
def _search_segment(
    tree: tuple[Nodes, HostNodeArrays, Limits],
    references: Matrix,
    batch: tuple[Matrix, Reals, Reals],
    workspace: TraversalWorkspace,
    target_nodes: Indices,
    start: int,
    sibling_costs: Reals,
) -> Any:
    """Insert the segment at `start` among its parent's children. Return the end of its forwarded rows.

    Assigned rows are compacted to the front of the segment, so that each thread writes a contiguous range.
    """
    nodes, host_nodes, limits = tree
    points, weights, sse = batch
    end, parent = np.intp(workspace.segment_end[start]), workspace.segment_parent[start]
    squared_radius, max_distance = nodes.squared_radius[parent], nodes.max_sibling_distance[parent]
    forwarded_end, assigned_end = np.uintp(start), np.uintp(start)
    siblings = nodes.children[get_child_span(nodes, parent)]
    for sibling in range(len(siblings)):
        sibling_costs[sibling] = nodes.node_cost[siblings[sibling]]
    for first in range(start, end, ROWS_PER_BLOCK):
        n_compared = len(siblings) if end - first > 2 else 0
        rows, next_rows = get_row_block(workspace.rows, first, end), get_next_row_block(workspace.rows, first)
        block_nearest, positions, _, block_farthest = find_nearest_to_block(
            points, rows, references, siblings[:n_compared], next_rows
        )
        for i in range(min(ROWS_PER_BLOCK, int(end - first))):
            row, position = workspace.rows[np.uintp(first + i)], np.uint32(get_lane(positions, i))
            nearest, farthest = (
                np.float64(get_lane(block_nearest, i)),
                np.float64(get_lane(block_farthest, i)),
            )
            if len(siblings) > n_compared:
                new_nearest, new_position, _, new_farthest = find_nearest_to_row(
                    points, row, references, siblings[n_compared:]
                )
                farthest = max(farthest, new_farthest)
                if new_nearest < nearest:
                    nearest, position = new_nearest, np.uint32(n_compared + new_position)
            distances = make_sibling_distances(nearest, farthest, weights[row], sse[row])
            if should_create_sibling(distances, squared_radius, max_distance, len(siblings), limits):
                point, reference = points[row], references[create_sibling(nodes, host_nodes, parent, nearest)]
                for feature in range(len(reference)):
                    reference[feature] = point[feature]
                position, is_assigned, max_distance = (
                    np.uint32(len(siblings)),
                    True,
                    nodes.max_sibling_distance[parent],
                )
                sibling_costs[position], siblings = sse[row], nodes.children[get_child_span(nodes, parent)]
            else:
                node_cost = sibling_costs[position]
                is_assigned = can_absorb(node_cost, distances.cost, limits)
                sibling_costs[position] = node_cost + distances.cost if is_assigned else node_cost
            workspace.rows[assigned_end], target_nodes[assigned_end] = row, siblings[position]
            workspace.forwarded_rows[forwarded_end], workspace.forwarded_to[forwarded_end] = row, position
            assigned_end += np.uintp(is_assigned)
            forwarded_end += np.uintp(not is_assigned)
    for sibling in range(len(siblings) if assigned_end > start else 0):
        nodes.node_cost[siblings[sibling]] = sibling_costs[sibling]
    return np.intp(forwarded_end)


@cpu_kernel
def search_segments(
    job: Counters,
    tree: tuple[Nodes, HostNodeArrays, Limits],
    references: Matrix,
    batch: tuple[Matrix, Reals, Reals],
    workspace: TraversalWorkspace,
    target_nodes: Indices,
    segment_starts: Indices,
    postponed: tuple[int, Indices, Counters],
) -> None:
    """Insert the segments at `segment_starts`. Afterwards `workspace.rows[i]` is in node `target_nodes[i]`.

    `postponed` is (max_length, starts, count). For load balancing, a segment longer than max_length is only
    split, and the starts of its shorter child segments are appended to `postponed` for a second call.
    """
    if dispatch_to_workers(job):
        return
    (nodes, _, _), (max_length, postponed_starts, n_postponed) = tree, postponed
    thread_index = claim_thread_index(job)
    counts, sibling_costs = workspace.sibling_counts[thread_index], workspace.sibling_costs[thread_index]
    while True:
        task = claim_tasks(job, 1)
        if task >= len(segment_starts):
            return
        start = np.intp(segment_starts[task])
        stop = np.intp(workspace.segment_end[start])
        is_too_long = stop - start > max_length
        while start < stop:
            end, parent = np.intp(workspace.segment_end[start]), workspace.segment_parent[start]
            if is_too_long and end - start <= max_length:
                postponed_starts[fetch_add(n_postponed, 0, 1)] = start
                start = end
            else:
                forwarded_end = _search_segment(
                    tree, references, batch, workspace, target_nodes, start, sibling_costs
                )
                siblings = nodes.children[get_child_span(nodes, parent)]
                start = split_segment(workspace, counts, siblings, start, forwarded_end, end)


@cpu_kernel
def scatter_values(values: Indices, indices: Indices, target: Indices) -> None:
    """Set `target[indices] = values`, without NumPy's conversion of `indices` to intp."""
    for i in range(len(indices)):
        target[indices[i]] = values[i]


@cpu_kernel
def commit_rows(
    host_nodes: HostNodeArrays,
    target_nodes: Indices,
    weights: Reals,
    budget: tuple[int, int, int],
    creating_rows: Indices,
) -> int:
    """Commit rows in stream order, write those that create a node to `creating_rows`, and return the count.

    Stop when a new node would exceed `max_size` or the excess depth exceeds `max_excess_depth`.
    """
    max_size, expected_depth, max_excess_depth = budget
    size = initial_size = host_nodes.counters[N_NODES]
    excess_depth = host_nodes.counters[EXCESS_DEPTH]
    n_committed = 0
    for row in range(len(weights)):
        node = target_nodes[row]
        if node != ROOT:
            if excess_depth > max_excess_depth or (host_nodes.weight[node] == 0 and size == max_size):
                break
            if host_nodes.weight[node] == 0:
                host_nodes.creation_order[size], creating_rows[size - initial_size] = node, row
                size += 1
            host_nodes.weight[node] += weights[row]
            excess_depth += max(host_nodes.depth[node] - expected_depth, 0)
        n_committed += 1
    host_nodes.counters[N_NODES], host_nodes.counters[EXCESS_DEPTH] = size, excess_depth
    return n_committed
