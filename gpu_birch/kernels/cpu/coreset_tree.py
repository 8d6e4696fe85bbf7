"""StreamKM++'s coreset tree: repeatedly split a leaf at a point sampled by its cost. CPU only."""

from typing import NamedTuple

from gpu_birch.kernels.arrays import Indices, Matrix, Reals
from gpu_birch.kernels.compile import WORK_PER_CALL, cpu_kernel, jitable
from gpu_birch.kernels.cpu.rows import get_row_block
from gpu_birch.kernels.lanes import ROWS_PER_BLOCK, get_lane
from gpu_birch.kernels.tile import compute_distances_to_reference


class Leaves(NamedTuple):
    """The leaves of a coreset tree.

    Descending by cost selects each leaf in proportion to its cost for any tree shape, so `costs` is a
    balanced sum tree, independent of the order of the splits.
    """

    order: Indices  # point indices, grouped by leaf
    distances: Reals  # [index into `order`]: the squared distance to the leaf's representative
    start: Indices  # [leaf]: its range in `order`
    stop: Indices
    representative: Indices  # [leaf]: a point index
    costs: Reals  # a sum tree in heap layout; the second half holds the leaf costs


@jitable
def _update_cost(leaves: Leaves, weights: Reals, leaf: int) -> None:
    cost = 0.0
    for index in range(leaves.start[leaf], leaves.stop[leaf]):
        cost += weights[leaves.order[index]] * leaves.distances[index]
    node = len(leaves.costs) // 2 + leaf
    leaves.costs[node] = cost
    while node > 1:
        node //= 2
        leaves.costs[node] = leaves.costs[2 * node] + leaves.costs[2 * node + 1]


@jitable
def _draw_point(leaves: Leaves, weights: Reals, uniform: float) -> tuple[int, int]:
    """Return a leaf and one of its points, sampled by cost. The point always has a positive cost."""
    costs, node, remaining = leaves.costs, 1, uniform * leaves.costs[1]
    while node < len(costs) // 2:
        node *= 2
        if remaining >= costs[node] and costs[node + 1] > 0:
            remaining -= costs[node]
            node += 1
    leaf, point = node - len(costs) // 2, 0
    for index in range(leaves.start[leaf], leaves.stop[leaf]):
        cost = weights[leaves.order[index]] * leaves.distances[index]
        if cost > 0:
            point, remaining = leaves.order[index], remaining - cost
            if remaining < 0:
                break
    return leaf, point


@cpu_kernel
def split_leaves(points: Matrix, weights: Reals, uniforms: Reals, leaves: Leaves, n_leaves: int) -> int:
    """Split leaves until there are `len(uniforms)`, the total cost is 0, or WORK_PER_CALL is reached.

    Update `leaves` in place, and return the new `n_leaves`.
    """
    order, distances, work = leaves.order, leaves.distances, 0
    while n_leaves < len(uniforms) and leaves.costs[1] > 0 and work < WORK_PER_CALL:
        leaf, point = _draw_point(leaves, weights, uniforms[n_leaves])
        start, stop = leaves.start[leaf], leaves.stop[leaf]
        middle = start  # Points of the new leaf are swapped into [start, middle).
        for first in range(start, stop, ROWS_PER_BLOCK):
            block_distances = compute_distances_to_reference(
                points, get_row_block(order, first, stop), points, point
            )
            for index in range(first, min(first + ROWS_PER_BLOCK, stop)):
                new_distance, old_distance = get_lane(block_distances, index - first), distances[index]
                # Alternate on ties; otherwise each split separates only one of equidistant (e.g. one-hot)
                # rows.
                if new_distance < old_distance or (new_distance == old_distance and index % 2 == 1):
                    order[index], order[middle] = order[middle], order[index]
                    distances[index], distances[middle] = distances[middle], new_distance
                    middle += 1
        leaves.start[n_leaves], leaves.stop[n_leaves], leaves.start[leaf] = start, middle, middle
        leaves.representative[n_leaves] = point
        _update_cost(leaves, weights, leaf)
        _update_cost(leaves, weights, n_leaves)
        n_leaves += 1
        work += (stop - start + 32) * points.shape[1]
    return n_leaves
