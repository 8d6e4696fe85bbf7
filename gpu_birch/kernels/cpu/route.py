"""CPU kernels that route rows down a BICO tree, level by level and grouped by node."""

from typing import NamedTuple

import numpy as np

from gpu_birch.kernels.arrays import Counters, Flags, Indices, Matrix, Reals, Table
from gpu_birch.kernels.compile import cpu_kernel, jitable
from gpu_birch.kernels.cpu.rows import find_nearest_to_block, get_next_row_block, get_row_block
from gpu_birch.kernels.cpu.thread_pool import claim_tasks, claim_thread_index, dispatch_to_workers
from gpu_birch.kernels.lanes import ROWS_PER_BLOCK, get_lane
from gpu_birch.kernels.rules import (
    ROOT,
    SEARCH,
    CandidateNodes,
    Limits,
    Nodes,
    append_candidate,
    make_sibling_distances,
    route_one_level,
)

_MAX_TASK_VALUES = 1 << 17


class TraversalWorkspace(NamedTuple):
    """Workspace for a tree traversal. The vectors have one entry per row.

    A **segment** is a range of `rows` that is pending under one parent node, in stream order.
    """

    rows: Indices
    segment_end: Indices  # valid at the first index of each segment
    segment_parent: Indices  # valid at the first index of each segment
    forwarded_rows: Indices  # the rows of the current segment that continue to the next level
    forwarded_to: Indices  # for each forwarded row, the position of its child among the siblings
    sibling_counts: Table  # uint32, [thread, sibling]
    sibling_costs: Table  # float64, [thread, sibling]: per-thread copies, to avoid false sharing


@jitable
def get_child_span(nodes: Nodes, parent: int) -> slice:
    """Return the range of `nodes.children` that holds the children of `parent`."""
    start = nodes.first_child[parent]
    return slice(start, start + nodes.n_children[parent])


@jitable
def split_segment(
    workspace: TraversalWorkspace,
    counts: Indices,
    siblings: Indices,
    start: int,
    forwarded_end: int,
    end: int,
) -> int:
    """Sort the forwarded rows of the segment [start, end) into one new segment per child.

    The new segments end at `end`; return where they start. `counts` is scratch space, one entry per sibling.
    """
    new_start = end - (forwarded_end - start)
    if new_start == end:
        return end
    for sibling in range(len(siblings)):
        counts[sibling] = 0
    if len(siblings) == 1:
        counts[0] = end - new_start
    else:
        for i in range(np.uintp(start), np.uintp(forwarded_end)):
            counts[workspace.forwarded_to[i]] += 1
    child_start = new_start
    for sibling in range(len(siblings)):
        count = counts[sibling]
        counts[sibling] = child_start
        if count:
            workspace.segment_end[child_start] = child_start + count
            workspace.segment_parent[child_start] = siblings[sibling]
            child_start += count
    if len(siblings) == 1:
        for i in range(np.uintp(start), np.uintp(forwarded_end)):
            workspace.rows[i + np.uintp(new_start - start)] = workspace.forwarded_rows[i]
    else:
        for i in range(np.uintp(start), np.uintp(forwarded_end)):
            position = workspace.forwarded_to[i]
            index = counts[position]
            workspace.rows[index], counts[position] = workspace.forwarded_rows[i], index + 1
    return new_start


@cpu_kernel
def route_batch(
    job: Counters,
    batch: tuple[Matrix, Reals, Reals],
    references: Matrix,
    nodes: Nodes,
    limits: Limits,
    expanded: Flags,
    workspace: TraversalWorkspace,
    candidates: CandidateNodes,
) -> None:
    """Route `batch` (points, weights, SSE) through the nodes that are `expanded`, and write `candidates`.

    The subtrees below those nodes are searched in parallel later.
    """
    if dispatch_to_workers(job):
        return
    points, weights, sse = batch
    counts, n_threads = workspace.sibling_counts[claim_thread_index(job)], len(workspace.sibling_counts)
    # Larger tasks reuse each reference more often, but their rows must stay in the cache between levels.
    task_size = min(_MAX_TASK_VALUES // points.shape[1], len(points) // (4 * n_threads), 1024) // 64 * 64 + 64
    while True:
        start = claim_tasks(job, task_size)
        stop = min(start + task_size, len(points))
        if start >= stop:
            return
        for row in range(start, stop):
            workspace.rows[row] = row
            candidates.n_candidates[row] = 0
        workspace.segment_end[start], workspace.segment_parent[start] = stop, ROOT
        while start < stop:
            end, parent = np.intp(workspace.segment_end[start]), workspace.segment_parent[start]
            siblings = nodes.children[get_child_span(nodes, parent)]
            forwarded_end = start
            for first in range(start, end, ROWS_PER_BLOCK):
                rows = get_row_block(workspace.rows, first, end)
                next_rows = get_next_row_block(workspace.rows[:stop], first)
                nearest, positions, _, farthest = find_nearest_to_block(
                    points, rows, references, siblings, next_rows
                )
                for i in range(min(ROWS_PER_BLOCK, int(end - first))):
                    row, position = workspace.rows[np.uintp(first + i)], np.uint32(get_lane(positions, i))
                    child = siblings[position]
                    distances = make_sibling_distances(
                        get_lane(nearest, i), get_lane(farthest, i), weights[row], sse[row]
                    )
                    if not route_one_level(nodes, limits, candidates, row, parent, child, distances):
                        continue
                    if expanded[child]:
                        index = np.uintp(forwarded_end)
                        workspace.forwarded_rows[index], workspace.forwarded_to[index] = row, position
                        forwarded_end += 1
                    else:
                        append_candidate(candidates, row, child, SEARCH)
            start = split_segment(workspace, counts, siblings, start, forwarded_end, end)


@cpu_kernel
def sum_subtree_sizes(parents: Indices, sizes: Indices) -> None:
    """Replace each node's entry in `sizes` by the sum over its subtree. Requires parents[node] < node."""
    for node in range(len(sizes) - 1, ROOT, -1):
        sizes[parents[node]] += sizes[node]
