"""Insertion into BIRCH's height-balanced tree of clustering features (CFs). Sequential, CPU only."""

import math
from typing import NamedTuple

import numpy as np

from gpu_birch.kernels.arrays import Counters, Indices, Matrix, Reals
from gpu_birch.kernels.compile import WORK_PER_CALL, cpu_kernel, cpu_reduction, jitable
from gpu_birch.kernels.cpu.rows import get_row_block
from gpu_birch.kernels.lanes import ROWS_PER_BLOCK, get_lane
from gpu_birch.kernels.rules import compute_offset
from gpu_birch.kernels.tile import compute_distances_to_reference

# Indices into `NodeLists.counts`.
N_CFS, N_NODES, N_SUBCLUSTERS, HEIGHT, ROOT_NODE, FIRST_LEAF = range(6)
MAX_HEIGHT = 128
MIN_BRANCHING_FACTOR = 3  # A split needs at least four members to leave two in each half.

_MAX_SEEDS = 1024  # Bounds the quadratic search for the farthest pair.


class Cfs(NamedTuple):
    """Arrays of CFs. A centroid is `rounded + residual`, so small updates persist far from the origin."""

    rounded: Matrix  # padded, in the working precision; used by the search
    residual: Matrix  # float64, unpadded; input rows share a single row of zeros
    weight: Reals
    sse: Reals  # the SSE of each CF; unused in inner nodes, like `residual`


class NodeLists(NamedTuple):
    members: Indices  # [node, position]: a CF index
    size: Indices  # [node]
    next_leaf: Indices  # [node]
    child: Indices  # [CF of an inner node]: the node that it summarizes
    counts: Counters


class InsertionRules(NamedTuple):
    squared_radius: float
    branching_factor: int
    budget: int
    by_variance: bool


class Workspace(NamedTuple):
    path: Indices  # [level]: a node
    closest_cfs: Indices  # [level]: the closest CF in that node
    distances: Reals  # [2, position]


@jitable
def _compute_distances(
    points: Matrix, row: int, rounded: Matrix, members: Indices, start: int, stop: int, distances: Reals
) -> None:
    """Write `distances[start:stop]`: the squared distances from `points[row]` to those `members`."""
    for first in range(start, stop, ROWS_PER_BLOCK):
        block_distances = compute_distances_to_reference(
            rounded, get_row_block(members, first, stop), points, row
        )
        for i in range(ROWS_PER_BLOCK):
            distances[first + i] = get_lane(block_distances, i)


@jitable
def _find_closest_cf(
    cfs: Cfs, members: Indices, size: int, source: Cfs, row: int, by_variance: bool, distances: Reals
) -> int:
    _compute_distances(source.rounded, row, cfs.rounded, members, 0, size, distances)
    min_distance, closest = math.inf, 0
    for position in range(size):
        distance = np.float64(distances[position])
        if by_variance:
            weight = cfs.weight[members[position]]
            distance *= weight / (weight + source.weight[row])
        if distance < min_distance:
            min_distance, closest = distance, position
    return members[closest]


@jitable
def _get_residual_row(source: Cfs, row: int) -> int:
    return min(row, len(source.residual) - 1)


@cpu_reduction
def _compute_exact_distance(centroid: Reals, residual: Reals, other: Reals, other_residual: Reals) -> float:
    distance = 0.0
    for feature in range(len(residual)):
        difference = compute_offset(other[feature], centroid[feature]) + (
            other_residual[feature] - residual[feature]
        )
        distance += difference * difference
    return distance


@jitable
def _compute_merged_sse(cfs: Cfs, cf: int, source: Cfs, row: int) -> float:
    other_residual, weight = source.residual[_get_residual_row(source, row)], source.weight[row]
    distance = _compute_exact_distance(cfs.rounded[cf], cfs.residual[cf], source.rounded[row], other_residual)
    return cfs.sse[cf] + source.sse[row] + cfs.weight[cf] / (cfs.weight[cf] + weight) * weight * distance


@jitable
def _merge_centroid(cfs: Cfs, cf: int, source: Cfs, row: int) -> None:
    """Set the centroid and weight of `cf` to those of its union with `source[row]`."""
    centroid, residual = cfs.rounded[cf], cfs.residual[cf]
    other, other_residual = source.rounded[row], source.residual[_get_residual_row(source, row)]
    cfs.weight[cf] += source.weight[row]
    fraction = source.weight[row] / cfs.weight[cf]
    for feature in range(len(residual)):
        old_value, new_residual = centroid[feature], residual[feature]
        new_residual += fraction * (
            compute_offset(other[feature], old_value) + (other_residual[feature] - new_residual)
        )
        centroid[feature] = old_value + new_residual
        residual[feature] = new_residual - compute_offset(centroid[feature], old_value)


@jitable
def _update_inner_centroid(cfs: Cfs, cf: int, source: Cfs, row: int) -> None:
    """Update `cf` like `_merge_centroid`, but in the working precision: inner CFs only route the search."""
    centroid, other = cfs.rounded[cf], source.rounded[row]
    cfs.weight[cf] += source.weight[row]
    fraction = centroid.dtype.type(source.weight[row] / cfs.weight[cf])
    for feature in range(len(centroid)):
        centroid[feature] += fraction * (other[feature] - centroid[feature])


@jitable
def _copy_cf(cfs: Cfs, cf: int, source: Cfs, row: int) -> None:
    centroid, residual = cfs.rounded[cf], cfs.residual[cf]
    other, other_residual = source.rounded[row], source.residual[_get_residual_row(source, row)]
    for feature in range(len(residual)):
        centroid[feature], residual[feature] = other[feature], other_residual[feature]
    cfs.weight[cf], cfs.sse[cf] = source.weight[row], source.sse[row]


@jitable
def _append_member(nodes: NodeLists, node: int) -> int:
    cf = nodes.counts[N_CFS]
    nodes.counts[N_CFS] += 1
    nodes.members[node, nodes.size[node]] = cf
    nodes.size[node] += 1
    return cf


@jitable
def _allocate_node(nodes: NodeLists) -> int:
    nodes.counts[N_NODES] += 1
    return nodes.counts[N_NODES] - 1


@jitable
def _compute_split_margins(rounded: Matrix, members: Indices, size: int, distances: Reals) -> None:
    """Seed a split with the farthest pair. Write margins to `distances[0]`, < 0 if nearer the first seed."""
    farthest, first, second = -1.0, 0, 1
    for i in range(min(size - 1, _MAX_SEEDS)):
        _compute_distances(rounded, members[i], rounded, members, i + 1, size, distances[0])
        for j in range(i + 1, size):
            if distances[0, j] > farthest:
                farthest, first, second = distances[0, j], i, j
    for side in range(2):
        _compute_distances(
            rounded, members[second if side else first], rounded, members, 0, size, distances[side]
        )
    for position in range(size):
        distances[0, position] -= distances[1, position]
    # Assign the seeds explicitly, because identical members all have the same margin.
    distances[0, first], distances[0, second] = -math.inf, math.inf


@jitable
def _balance_split(margins: Reals, size: int, min_size: int) -> None:
    """Flip the `margins` of smallest magnitude until each half has `min_size` members."""
    while True:
        n_first = 0
        for position in range(size):
            n_first += margins[position] < 0
        if min_size <= n_first <= size - min_size:
            return
        is_first_larger, moved = n_first > min_size, -1
        for position in range(size):
            if (margins[position] < 0) == is_first_larger and (
                moved < 0 or abs(margins[position]) < abs(margins[moved])
            ):
                moved = position
        margins[moved] = 1 if is_first_larger else -1


@jitable
def _is_unbalanced(counts: Counters) -> bool:
    """Return whether splits must be balanced. Unbalanced splits can add one level per row."""
    n_subclusters = counts[N_SUBCLUSTERS]
    return counts[N_NODES] > n_subclusters + 64 or counts[HEIGHT] > 2 * math.log2(n_subclusters) + 8


@cpu_kernel
def _split_overfull_nodes(cfs: Cfs, nodes: NodeLists, branching_factor: int, workspace: Workspace) -> int:
    """Split the overfull nodes of `workspace.path`, bottom-up. Return the approximate distance count."""
    counts, margins, n_distances = nodes.counts, workspace.distances[0], 0
    for level in range(counts[HEIGHT] - 1, -1, -1):
        node, is_unbalanced = workspace.path[level], _is_unbalanced(counts)
        members, size = nodes.members[node], nodes.size[node]
        if size <= (max(branching_factor, MIN_BRANCHING_FACTOR) if is_unbalanced else branching_factor):
            break
        _compute_split_margins(cfs.rounded, members, size, workspace.distances)
        _balance_split(margins, size, max(size // 3, 2) if is_unbalanced else 1)
        n_distances += size * size // 2

        sibling = _allocate_node(nodes)
        nodes.size[node] = 0
        for position in range(size):
            half = node if margins[position] < 0 else sibling
            nodes.members[half, nodes.size[half]] = members[position]
            nodes.size[half] += 1
        nodes.next_leaf[sibling], nodes.next_leaf[node] = nodes.next_leaf[node], sibling

        if level:
            parent = workspace.path[level - 1]
        else:
            parent = counts[ROOT_NODE] = _allocate_node(nodes)
            counts[HEIGHT] += 1
        for half in (node, sibling):
            cf = workspace.closest_cfs[level - 1] if level and half == node else _append_member(nodes, parent)
            nodes.child[cf] = half
            _copy_cf(cfs, cf, cfs, nodes.members[half, 0])
            for position in range(1, nodes.size[half]):
                _update_inner_centroid(cfs, cf, cfs, nodes.members[half, position])
    return n_distances


@jitable
def has_capacity(cfs: Cfs, nodes: NodeLists) -> tuple[bool, bool]:
    """Return whether the CF arrays, and the node arrays, have capacity for a row that splits every level."""
    required = nodes.counts[HEIGHT] + 2
    return nodes.counts[N_CFS] + required <= len(cfs.weight), nodes.counts[N_NODES] + required <= len(
        nodes.size
    )


@cpu_kernel
def insert_cfs(
    cfs: Cfs,
    nodes: NodeLists,
    rules: InsertionRules,
    workspace: Workspace,
    source: Cfs,
    start: int,
    min_size: int,
) -> int:
    """Insert `source[start:]` until the capacity, the budget or WORK_PER_CALL is reached.

    Return the index of the next row. Rows that are required to reach `min_size` subclusters are not absorbed.
    """
    counts, n_distances = nodes.counts, 0
    max_distances = WORK_PER_CALL // cfs.rounded.shape[1]
    for row in range(start, len(source.weight)):
        has_cf_capacity, has_node_capacity = has_capacity(cfs, nodes)
        if (
            not (has_cf_capacity and has_node_capacity)
            or counts[N_SUBCLUSTERS] > rules.budget
            or n_distances > max_distances
        ):
            return row
        weight = source.weight[row]
        if weight == 0:
            continue
        node, is_absorbed = counts[ROOT_NODE], False
        for level in range(counts[HEIGHT] if counts[N_SUBCLUSTERS] else 0):
            size = nodes.size[node]
            cf = _find_closest_cf(
                cfs, nodes.members[node], size, source, row, rules.by_variance, workspace.distances[0]
            )
            workspace.path[level], workspace.closest_cfs[level] = node, cf
            n_distances += size + 8
            if level < counts[HEIGHT] - 1:
                _update_inner_centroid(cfs, cf, source, row)
                node = nodes.child[cf]
            else:
                sse = _compute_merged_sse(cfs, cf, source, row)
                may_absorb = counts[N_SUBCLUSTERS] + len(source.weight) - row > min_size
                if sse / (cfs.weight[cf] + weight) <= rules.squared_radius and may_absorb:
                    cfs.sse[cf], is_absorbed = sse, True
                    _merge_centroid(cfs, cf, source, row)
        if not is_absorbed:
            _copy_cf(cfs, _append_member(nodes, node), source, row)
            counts[N_SUBCLUSTERS] += 1
            if nodes.size[node] > rules.branching_factor:
                n_distances += _split_overfull_nodes(cfs, nodes, rules.branching_factor, workspace)
    return len(source.weight)
