"""Adding, removing and relabeling centers. A retained center keeps its label, if that is still in range."""

import numpy as np

from gpu_birch.host.backends.grouping.means import stack_matrices
from gpu_birch.host.backends.kmeans import Partition, Splits
from gpu_birch.host.backends.matrices import make_row_indices, select_all_rows
from gpu_birch.host.backends.records import IndexedRows, Lists, Matrix
from gpu_birch.host.kmeans.lloyd import run_lloyd
from gpu_birch.host.kmeans.problem import KMeansProblem

_MATCHING_ROUNDS = 8


def split_clusters(problem: KMeansProblem, partition: Partition, rng: np.random.Generator) -> Splits:
    with problem.backend.trace_phase("split"):
        return problem.steps.split_clusters(partition, rng)


def add_centers(problem: KMeansProblem, partition: Partition, splits: Splits, count: int) -> Partition:
    """Split the `count` clusters with the largest gain in `splits`."""
    backend, k = problem.backend, len(partition.centers)
    chosen = np.argsort(-splits.gains, kind="stable")[:count].astype(np.uint32)
    centers = stack_matrices(
        backend, [partition.centers, backend.take_rows(splits.halves, chosen + np.uint32(k))]
    )
    backend.copy_rows(IndexedRows(splits.halves, chosen), IndexedRows(centers, chosen))
    if partition.neighbors is None:
        return problem.steps.assign_points(centers, partition.labels)
    # A new search for all neighbors would take longer than the rest of a round. So both halves keep the
    # cluster's list, in which the new half replaces the farthest entry.
    entries, lengths = (np.concatenate([array, array[chosen]]) for array in partition.neighbors)
    added = np.arange(k, k + len(chosen))
    entries[chosen, lengths[chosen] - 1] = entries[added, lengths[added] - 1] = added
    return problem.steps.assign_to_neighbors(centers, partition.labels, Lists(entries, lengths))


def remove_centers(problem: KMeansProblem, partition: Partition, k: int) -> Partition:
    """Remove the centers of lowest removal cost until `k` remain. The last centers reuse their labels."""
    steps = problem.steps
    while (size := len(partition.centers)) > k:
        order = np.argsort(steps.compute_removal_costs(steps.refresh_distances(partition)), kind="stable")
        nearest_others = steps.find_nearest_other_centers(partition)
        merge_targets, protected, n_left = make_row_indices(size), set(), size
        for label in order.tolist():  # Of two centers that can replace each other, only one is removed.
            if label not in protected and merge_targets[target := int(nearest_others[label])] == target:
                merge_targets[label], n_left = target, n_left - 1
                protected.add(target)
                if n_left == k:
                    break
        is_retained, retained = merge_targets == make_row_indices(size), make_row_indices(n_left)
        retained[~is_retained[:n_left]] = n_left + np.flatnonzero(is_retained[n_left:])
        new_labels = np.empty(size, np.uint32)
        new_labels[retained] = make_row_indices(n_left)
        nearby_labels = steps.take_labels(new_labels[merge_targets], partition.labels)
        partition = steps.assign_points(problem.backend.take_rows(partition.centers, retained), nearby_labels)
    return partition


def fill_empty_clusters(
    problem: KMeansProblem, partition: Partition, tolerance: float
) -> tuple[Partition, int]:
    """Move the centers of empty clusters to the highest-cost points. Also return the count still empty."""
    backend, steps = problem.backend, problem.steps
    empty = _find_empty_clusters(problem, partition)
    for attempt in range(2 * len(partition.centers)):
        if not len(empty) or not len(rows := steps.find_highest_cost_points(partition, len(empty))):
            break
        centers, moved = stack_matrices(backend, [partition.centers]), empty[: len(rows)]
        new_centers = problem.project_centers(backend.take_rows(steps.points, rows))
        backend.copy_rows(select_all_rows(new_centers), IndexedRows(centers, moved))
        labels = steps.replace_labels(partition.labels, rows, moved)
        if partition.neighbors and not attempt and _are_distinct(backend.to_host(new_centers)):
            # A moved center lists only itself, which retains its point and avoids a full neighbor search.
            entries = partition.neighbors.entries.copy()
            entries[moved] = moved[:, None]
            filled = steps.assign_to_neighbors(centers, labels, partition.neighbors._replace(entries=entries))
        else:
            filled = steps.assign_points(centers, labels)
        if np.array_equal(_find_empty_clusters(problem, filled), empty):
            break
        # With neighbor lists (large k), skip the iterations over all points: the gain is too small.
        partition = filled if filled.neighbors else run_lloyd(problem, filled, tolerance)
        empty = _find_empty_clusters(problem, partition)
    return partition, len(empty)


def _are_distinct(rows: np.ndarray) -> bool:
    return len(np.unique(rows, axis=0)) == len(rows)


def _find_empty_clusters(problem: KMeansProblem, partition: Partition) -> np.ndarray:
    return np.flatnonzero(problem.steps.compute_cluster_weights(partition) == 0).astype(np.uint32)


def match_labels(problem: KMeansProblem, partition: Partition, old_centers: Matrix) -> Partition:
    """Assign each center the label of a nearby one of `old_centers`. The closest pairs are matched first."""
    backend, steps, k = problem.backend, problem.steps, len(old_centers)
    order, unmatched_old, unmatched_new = np.empty(k, np.uint32), make_row_indices(k), make_row_indices(k)
    for _ in range(_MATCHING_ROUNDS):
        if len(unmatched_old):
            nearest, distances = steps.match_centers(
                backend.take_rows(old_centers, unmatched_old),
                backend.take_rows(partition.centers, unmatched_new),
            )
            by_distance = np.argsort(distances, kind="stable")
            matched_new, first = np.unique(nearest[by_distance], return_index=True)
            order[unmatched_old[by_distance[first]]] = unmatched_new[matched_new]
            unmatched_old = np.delete(unmatched_old, by_distance[first])
            unmatched_new = np.delete(unmatched_new, matched_new)
    order[unmatched_old] = unmatched_new
    labels = steps.take_labels(np.argsort(order).astype(np.uint32), partition.labels)
    steps = steps.with_exhaustive_search() if partition.neighbors is None else steps
    return steps.assign_points(backend.take_rows(partition.centers, order), labels)
