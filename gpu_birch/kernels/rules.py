"""BICO's insertion rules and CF arithmetic, compiled for both the CPU and the GPU."""

from typing import Any, NamedTuple

import numpy as np

from gpu_birch.kernels.arrays import Bytes, Indices, Reals, Table
from gpu_birch.kernels.compile import jitable

ROOT = 0  # The parent of the top level. It has no reference and no CF.
UNLIMITED = 2**62
MAX_CANDIDATE_NODES = 8
SEARCH = -1.0  # Sentinel for a candidate's distance: the host must search the subtree below this node.

# From this many siblings on, a new sibling must also be separated from the others, by the ratios below.
_BASE_SIBLING_COUNT = 4
_MIN_COST_RATIO = 1 / 8  # added cost / threshold
_MIN_NEAREST_RATIO = 2 / 3  # squared distance to the nearest sibling / to the farthest
_MIN_OUTLIER_RATIO = 4  # squared distance to the nearest sibling / the parent's maximum sibling distance


class Nodes(NamedTuple):
    """The node arrays that routing reads. All except `children` are indexed by node."""

    children: Indices  # all child lists concatenated, each in creation order
    first_child: Indices  # the offset of the node's list in `children`
    n_children: Indices
    squared_radius: Reals  # the squared radius of the node's children
    node_cost: Reals  # the node's cost about its reference; infinite for a routing-only node
    max_sibling_distance: Reals  # the largest squared distance from a new child to its nearest sibling


class Limits(NamedTuple):
    threshold: float
    max_children: int


class CandidateNodes(NamedTuple):
    """For each routed row, the nodes on its path that might absorb it, from the top down.

    Node costs never decrease, so a node that cannot absorb the row now is omitted. The last candidate of a
    row has the distance SEARCH.
    """

    node: Table  # uint32, [candidate, row]
    distance: Any  # squared, in the working precision, [candidate, row]
    n_candidates: Bytes  # uint8, [row]


class SiblingDistances(NamedTuple):
    """One row's squared distances to a set of siblings."""

    nearest: Any
    farthest: float
    weight: float  # the row's weight
    cost: float  # the cost that the row would add to the nearest sibling


@jitable
def make_sibling_distances(nearest: float, farthest: float, weight: float, sse: float) -> SiblingDistances:
    cost = compute_added_cost(nearest, weight, sse)
    return SiblingDistances(np.float64(nearest), np.float64(farthest), weight, cost)


@jitable
def should_create_sibling(
    row: SiblingDistances, squared_radius: float, max_sibling_distance: float, n_siblings: int, limits: Limits
) -> bool:
    if limits.max_children == UNLIMITED:
        return (row.nearest > squared_radius) | (n_siblings == 0)
    # In high dimensions every row is outside the radius, and each sibling adds one distance computation for
    # every later row. Further siblings are therefore limited to high-cost rows that are about equally far
    # from all siblings, and to outliers. Without the latter, a drifting stream would build a linked list.
    has_high_cost = (limits.threshold > 0) & (row.cost > _MIN_COST_RATIO * limits.threshold)
    is_outlier = row.nearest > _MIN_OUTLIER_RATIO * max_sibling_distance
    is_separated = (has_high_cost & (row.nearest > _MIN_NEAREST_RATIO * row.farthest)) | is_outlier
    is_allowed = ((n_siblings < _BASE_SIBLING_COUNT) | is_separated) & (n_siblings < limits.max_children)
    # Comparing costs uses the mean distance of a CF's rows, so that a rebuilt tree also fits those rows.
    return (is_allowed & (row.cost > row.weight * squared_radius)) | (n_siblings == 0)


@jitable
def compute_added_cost(distance: float, weight: float, sse: float) -> Any:
    """Return the cost of a CF about a reference at the squared `distance` from its centroid."""
    return weight * np.float64(distance) + sse


@jitable
def can_absorb(node_cost: float, added_cost: float, limits: Limits) -> bool:
    return node_cost + added_cost <= limits.threshold


@jitable
def append_candidate(candidates: CandidateNodes, row: int, node: int, distance: float) -> None:
    count = candidates.n_candidates[row]
    candidates.node[count, row] = node
    candidates.distance[count, row] = distance
    candidates.n_candidates[row] = count + 1


@jitable
def route_one_level(
    nodes: Nodes,
    limits: Limits,
    candidates: CandidateNodes,
    row: int,
    parent: int,
    child: int,
    distances: SiblingDistances,
) -> bool:
    """Append the candidates of `row` on one level, where `child` is its nearest child of `parent`.

    Return whether routing continues below `child`.
    """
    if should_create_sibling(
        distances,
        nodes.squared_radius[parent],
        nodes.max_sibling_distance[parent],
        nodes.n_children[parent],
        limits,
    ):
        append_candidate(candidates, row, parent, SEARCH)
        return False
    if can_absorb(nodes.node_cost[child], distances.cost, limits):
        append_candidate(candidates, row, child, distances.nearest)
    if nodes.n_children[child] == 0 or candidates.n_candidates[row] == MAX_CANDIDATE_NODES - 1:
        append_candidate(candidates, row, child, SEARCH)
        return False
    return True


@jitable
def compute_offset(value: Any, reference: Any) -> Any:
    """Return one feature of p - r, in float64."""
    return np.float64(value) - reference


@jitable
def compute_centroid_sse(cost_about_reference: float, weight: float, squared_shift: float) -> float:
    """Return a CF's SSE. `squared_shift` is the squared distance from its reference to its centroid."""
    return max(cost_about_reference - weight * squared_shift, 0.0)
