"""Divides points into small cells, from the top down, by k-means in all groups of one level at once."""

import math
from typing import NamedTuple

import numpy as np

from gpu_birch.host.backends.grouping.lists import create_consecutive_lists, find_nearest_in_lists
from gpu_birch.host.backends.grouping.means import Means, WeightedPoints, move_rows, stack_matrices
from gpu_birch.host.backends.groups import group_rows
from gpu_birch.host.backends.matrices import make_row_indices
from gpu_birch.host.backends.records import AffineMaps, IndexedRows, Lists, Matrix

_MAX_CHILDREN = 12  # A larger value needs more distances; a smaller one misroutes more points.
_TRAINING_POINTS_PER_CHILD = 24
_N_ITERATIONS = 2
_MEAN_FILL_RATIO = 0.6  # Mean / maximum cell size. Splits are uneven, and an overfull cell adds a level.


class Division(NamedTuple):
    """A tree. Node 0 is the root, and the nodes without children are the cells."""

    centers: Matrix  # Each point belongs to the subtree of its nearest sibling center.
    parents: np.ndarray  # parents[node] < node
    extents: np.ndarray  # The maximum squared distance from a node's center to its points.
    cells: np.ndarray  # uint32 [point]


def divide_points(problem: WeightedPoints, cell_size: int, rng: np.random.Generator) -> Division:
    backend, points, n_points = problem.backend, problem.points, len(problem.weights)
    cells = np.zeros(n_points, np.uint32)
    centers, parents, extents = [points[:1]], [np.zeros(1, np.uint32)], [np.zeros(1)]
    rows, n_nodes = rng.permutation(n_points if n_points > cell_size else 0).astype(np.uint32), 1
    # Equidistant points would separate only their seeds on each level.
    max_depth = 6 + 2 * math.log(n_points, _MAX_CHILDREN)
    while len(rows):
        groups = group_rows(cells[rows], n_nodes, rows)
        rows, sizes = groups.members, np.diff(groups.ends)
        group_ids = np.repeat(make_row_indices(len(sizes)), sizes)
        ranks = make_row_indices(len(rows)) - groups.ends[group_ids]
        n_cells = np.ceil(sizes / (_MEAN_FILL_RATIO * cell_size)).astype(int)
        lists = create_consecutive_lists(np.minimum(n_cells, _MAX_CHILDREN))
        n_children = lists.lengths[group_ids]
        is_training = ranks < _TRAINING_POINTS_PER_CHILD * n_children
        seeds = backend.take_rows(points, rows[ranks < n_children])
        children = _train_children(problem, rows[is_training], group_ids[is_training], seeds, lists)
        nearest = find_nearest_in_lists(backend, IndexedRows(points, rows), group_ids, children, lists)
        labels = lists.entries[group_ids, ranks % n_children] if len(centers) > max_depth else nearest.labels
        counts, max_distances = (
            np.bincount(labels, minlength=len(children)),
            np.zeros(len(children), points.dtype),
        )
        np.maximum.at(max_distances, labels, nearest.min_distances)
        used = np.flatnonzero(counts).astype(np.uint32)
        cells[rows] = (n_nodes - 1 + np.cumsum(counts > 0))[labels]
        centers.append(backend.take_rows(children, used))
        parents.append(np.repeat(groups.targets, lists.lengths)[used])
        extents.append(max_distances[used])
        rows, n_nodes = rows[counts[labels] > cell_size], n_nodes + len(used)
    return Division(stack_matrices(backend, centers), np.concatenate(parents), np.concatenate(extents), cells)


def _train_children(
    problem: WeightedPoints, rows: np.ndarray, group_ids: np.ndarray, centers: Matrix, lists: Lists
) -> Matrix:
    """Run Lloyd iterations, after each of which inner centers move out to their siblings' mean radius.

    In high dimensions the mean of scattered points is nearer to most points than any other center. Most
    points would be assigned to it, which increases the tree depth.
    """
    backend, all_centers = problem.backend, make_row_indices(len(centers))
    parents = np.repeat(make_row_indices(len(lists.lengths)), lists.lengths)
    first_children = backend.take_rows(centers, lists.entries[:, 0].copy())
    for _ in range(_N_ITERATIONS):
        means = sum_by_nearest_in_lists(problem, rows, group_ids, centers, lists)
        centers = means.compute_centers()[0]
        by_parent = Means(backend, first_children).add_rows(centers, means.weights, all_centers, parents)
        parent_means = by_parent.compute_centers()[0]
        radii = np.sqrt(backend.distances.compute_assigned_distances(centers, parent_means, parents))
        mean_radii = (np.bincount(parents, radii) / lists.lengths)[parents]
        scales = np.divide(
            mean_radii, radii, out=np.ones(len(radii)), where=(radii > 0) & (radii < mean_radii)
        )
        origins = backend.take_rows(parent_means, parents)
        centers = move_rows(backend, centers, AffineMaps(origins, origins, scales))
    return centers


def sum_by_nearest_in_lists(
    problem: WeightedPoints, rows: np.ndarray, list_ids: np.ndarray, centers: Matrix, lists: Lists
) -> Means:
    """Add each of `rows` to the nearest center on its list: the first half of a Lloyd iteration."""
    labels = find_nearest_in_lists(
        problem.backend, IndexedRows(problem.points, rows), list_ids, centers, lists
    ).labels
    return Means(problem.backend, centers, problem.is_spherical).add_rows(
        problem.points, problem.weights, rows, labels
    )
