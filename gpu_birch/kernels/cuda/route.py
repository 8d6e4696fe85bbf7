"""Routes a batch down a BICO tree on a GPU, one level at a time."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gpu_birch.kernels.arrays import Indices, Matrix, Reals, Table
from gpu_birch.kernels.cuda.compiler import cuda, device, kernel
from gpu_birch.kernels.cuda.rows import SUM_THREADS, get_entry
from gpu_birch.kernels.cuda.tiles import (
    SHARED_ALIGNMENT,
    SHARED_TILE_SHAPE,
    TABLE_SHAPE,
    TILE_ROWS,
    TILE_THREADS,
    NearestState,
    fill_table,
    get_nearest_position,
    search_candidates,
    update_nearest_from_table,
)
from gpu_birch.kernels.lanes import get_lane
from gpu_birch.kernels.rules import (
    ROOT,
    CandidateNodes,
    Limits,
    Nodes,
    make_sibling_distances,
    route_one_level,
)
from gpu_birch.kernels.tile import init_nearest_state

_FINISHED = 2**32 - 1

Routing: TypeAlias = tuple[
    Nodes, Limits, tuple[Reals, Reals], CandidateNodes
]  # also includes the rows' weights and SSE


class TopLevels(NamedTuple):
    """The sibling sets nearest the root that fit in one tile. The top levels often have a single node."""

    nodes: Indices  # ordered by level, from the top
    child_offsets: Indices  # the index in `nodes` of each node's first child, or 0


class Queue(NamedTuple):
    """The rows that are queued on one level of the tree, sorted by parent into tiles."""

    parent: Indices  # [row]
    rank: Indices  # [row]: the index among the rows queued under the same parent
    n_queued: Indices  # [node]
    first_tile: Indices  # [node]
    tile_rows: Indices  # [tile * TILE_ROWS + slot]
    tile_size: Indices  # [tile]
    n_tiles: Indices  # the tile counts of even and of odd levels


@device
def _sort_into_tiles(grid: Any, queue: Queue, n_rows: int, parity: int) -> int:
    """Sort the queued rows into tiles. Their order is nondeterministic, but affects no distance."""
    grid.sync()
    for row in range(cuda.grid(1), n_rows, cuda.gridsize(1)):
        if queue.parent[row] != _FINISHED and queue.rank[row] == 0:
            tile_count = (queue.n_queued[queue.parent[row]] + TILE_ROWS - 1) // TILE_ROWS
            queue.first_tile[queue.parent[row]] = cuda.atomic.add(queue.n_tiles, parity, tile_count)
    grid.sync()
    if cuda.grid(1) == 0:
        queue.n_tiles[1 - parity] = 0
    for row in range(cuda.grid(1), n_rows, cuda.gridsize(1)):
        parent, rank = queue.parent[row], queue.rank[row]
        if parent != _FINISHED:
            slot = queue.first_tile[parent] * TILE_ROWS + rank
            queue.tile_rows[slot] = row
            if rank % TILE_ROWS == 0:
                queue.tile_size[slot // TILE_ROWS] = min(np.int64(queue.n_queued[parent] - rank), TILE_ROWS)
    n_tiles = queue.n_tiles[parity]
    grid.sync()
    return n_tiles


@device
def _route_one_level(tree: Routing, row: int, parent: int, child: int, nearest: NearestState) -> bool:
    nodes, limits, (weights, sse), stops = tree
    min_distance, _, _, max_distance = nearest
    distances = make_sibling_distances(
        get_lane(min_distance, 0), get_lane(max_distance, 0), get_entry(weights, row), get_entry(sse, row)
    )
    return route_one_level(nodes, limits, stops, row, parent, child, distances)


@device
def _enqueue_row(queue: Queue, row: int, parent: int) -> None:
    queue.parent[row] = parent
    if parent != _FINISHED:
        queue.rank[row] = cuda.atomic.add(queue.n_queued, parent, 1)


@device
def _descend_top_levels(points: Matrix, tree: Routing, top: TopLevels, table: Table, row: int) -> Any:
    """Return the node below which `row` leaves the top levels, or `_FINISHED`."""
    parent, start = np.uint32(ROOT), 0
    while True:
        nearest = update_nearest_from_table(
            init_nearest_state(points), points, table, start, tree[0].n_children[parent], start
        )
        slot = get_nearest_position(nearest)
        if not _route_one_level(tree, row, parent, top.nodes[slot], nearest):
            return np.uint32(_FINISHED)
        parent, start = top.nodes[slot], int(np.int64(top.child_offsets[slot]))
        if start == 0:
            return parent


@kernel(TILE_THREADS)
def route_batch(
    points: Matrix, row_indices: Indices, references: Matrix, tree: Routing, top: TopLevels, queue: Queue
) -> None:
    """Write the `CandidateNodes` of a batch, for all levels in one cooperative launch.

    `row_indices` is 0, 1, 2... `queue` is scratch memory, and its `n_queued` starts at zero.
    """
    shared_tile = cuda.shared.array(SHARED_TILE_SHAPE, points.dtype, alignment=SHARED_ALIGNMENT)
    table = cuda.shared.array(TABLE_SHAPE, points.dtype)
    grid, thread = cuda.cg.this_grid(), cuda.threadIdx.x
    nodes, _, _, stops = tree
    if cuda.grid(1) == 0:
        queue.n_tiles[0] = 0
    for start in range(cuda.blockIdx.x * TILE_ROWS, len(points), cuda.gridDim.x * TILE_ROWS):
        rows = row_indices[start : start + TILE_ROWS]
        if len(top.nodes):
            fill_table(points, rows, references, top.nodes, (shared_tile, table))
        if thread < len(rows):
            row = rows[thread]
            stops.n_candidates[row] = 0
            _enqueue_row(
                queue, row, _descend_top_levels(points, tree, top, table, row) if len(top.nodes) else ROOT
            )
    for level in range(len(nodes.node_cost)):
        n_tiles = _sort_into_tiles(grid, queue, len(points), level % 2)
        if n_tiles == 0:
            break
        for tile in range(cuda.blockIdx.x, n_tiles, cuda.gridDim.x):
            rows = queue.tile_rows[tile * TILE_ROWS : tile * TILE_ROWS + queue.tile_size[tile]]
            parent = queue.parent[rows[0]]
            first = nodes.first_child[parent]
            siblings = nodes.children[first : first + nodes.n_children[parent]]
            nearest = search_candidates(points, rows, references, siblings, (shared_tile, table))
            if thread < len(rows):
                row, child = rows[thread], siblings[get_nearest_position(nearest)]
                _enqueue_row(
                    queue, row, child if _route_one_level(tree, row, parent, child, nearest) else _FINISHED
                )


@kernel(SUM_THREADS)
def update_nodes(indices: tuple[Indices, Indices, Indices], values: Nodes, nodes: Nodes) -> None:
    """Write `values` to `nodes`. `indices` index the child entries, the link fields and the costs."""
    child_entries, linked, absorbing = indices
    for i in range(cuda.grid(1), len(child_entries), cuda.gridsize(1)):
        nodes.children[child_entries[i]] = values.children[i]
    for i in range(cuda.grid(1), len(linked), cuda.gridsize(1)):
        node = linked[i]
        nodes.first_child[node], nodes.n_children[node] = values.first_child[i], values.n_children[i]
        nodes.squared_radius[node], nodes.max_sibling_distance[node] = (
            values.squared_radius[i],
            values.max_sibling_distance[i],
        )
    for i in range(cuda.grid(1), len(absorbing), cuda.gridsize(1)):
        nodes.node_cost[absorbing[i]] = values.node_cost[i]
