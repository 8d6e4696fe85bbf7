"""Weighted k-means: Ward's method or a given start, Lloyd, and a local search that adds and removes centers.

The search follows Fritzke, "The breathing k-means algorithm", 2020. It runs on the CFs, which are few: the
coarse problem. Lloyd then finishes on the sample-expanded points, if there are any: the fine problem.
"""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from gpu_birch.host.backends.grouping.means import WeightedPoints
from gpu_birch.host.backends.kmeans import Partition, Splits
from gpu_birch.host.backends.matrices import estimate_work, make_row_indices
from gpu_birch.host.backends.records import Matrix
from gpu_birch.host.kmeans.balancing import balance_centers
from gpu_birch.host.kmeans.lloyd import run_lloyd
from gpu_birch.host.kmeans.moves import (
    add_centers,
    fill_empty_clusters,
    match_labels,
    remove_centers,
    split_clusters,
)
from gpu_birch.host.kmeans.problem import KMeansProblem, check_scale
from gpu_birch.host.kmeans.seeding import seed_centers

Progress = Callable[[float], object]  # Receives the fraction of the work that is done.

# Tolerances are fractions of the cost. Lloyd stops when an iteration's gain is at most the tolerance.
_SEARCH_TOLERANCE = 1e-3
_LARGE_K_TOLERANCE = 5e-3  # A fraction of the reducible cost. Later iterations mostly fit sampling noise.
_EXHAUSTIVE_TOLERANCE = 0.02  # The tolerance for large k without neighbor lists, where a pass is slow.
_FINAL_TOLERANCE = 3e-5
_WARM_START_TOLERANCE = 2e-4
_MIN_ROUND_GAIN = 5e-4  # A search round with a smaller relative gain is a failure.
_MIN_COLD_START_GAIN = 5e-3  # The relative gain at which a cold start replaces a warm start.
# The gain required for another swap round, which gains about a third of the previous one.
_MIN_SWAP_GAIN = 0.02

_MIN_MOVE_GAIN = 0.1  # Gain / mean cluster cost required to move a warm-start center at small k.
_LARGE_K = 300  # From this k on, only moves with a predicted gain are tried.
_MAX_ROUNDS, _MAX_FAILURES = 40, 3
# The round count is the work of one pass over the fine points divided by this value.
_WORK_PER_ROUND = 5 * 10**6
_MAX_MISSED_FRACTION = 0.08  # A fraction of the reducible cost; typically a few percent on embeddings.
_MISSED_COST_SAMPLE_SIZE = 1024
# For k < and >= _LARGE_K. With fewer CFs, the search also runs on the fine points.
_MIN_CFS_PER_CENTER = 4, 2


class Initialization(NamedTuple):
    """Centers that keep their labels, and move to another region only for a significant gain."""

    centers: np.ndarray
    is_outdated: bool  # The data has changed enough to compare with a cold start.


class SolverResult(NamedTuple):
    centers: Matrix
    cost: float | None  # The cost on the fine points; None if only neighboring centers were compared.


def solve_kmeans(
    coarse_points: WeightedPoints,
    fine_points: WeightedPoints,
    k: int,
    rng: np.random.Generator,
    start: Initialization | None = None,
    progress: Progress = lambda fraction: None,
    is_balanced: bool = False,
) -> SolverResult:
    """Find `k` centers. `fine_points` represents the same rows as `coarse_points`, and may be that object."""
    check_scale(coarse_points.backend, coarse_points.points)
    coarse = fine = KMeansProblem.load(fine_points)
    min_cfs = _MIN_CFS_PER_CENTER[k >= _LARGE_K] * k
    if coarse_points is not fine_points and len(coarse_points.weights) >= min_cfs:
        coarse = KMeansProblem.load(coarse_points)
    compute_cost = fine.steps.compute_cost
    start = start if start and k / 2 <= len(start.centers) <= 2 * k else None
    if is_balanced:
        best = _solve_balanced(coarse, fine, k, rng, start, progress)
    elif start is None:
        best = _solve_cold_start(coarse, fine, k, rng, progress)
    else:
        best = _solve_warm_start(coarse, fine, k, rng, start.centers)
        if start.is_outdated:
            cold, cost = _solve_cold_start(coarse, fine, k, rng, progress), compute_cost(best)
            if compute_cost(cold) < cost - _MIN_COLD_START_GAIN * (cost + fine.fixed_cost):
                best = match_labels(fine, cold, best.centers)
    best, n_empty = fill_empty_clusters(fine, best, _WARM_START_TOLERANCE * compute_cost(best))
    if n_empty:
        message = (
            f"Only {k - n_empty} distinct clusters were found for n_clusters={k}: too few distinct points."
        )
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    progress(1.0)
    if best.neighbors:
        return SolverResult(best.centers, None)
    return SolverResult(best.centers, (compute_cost(best) + fine.fixed_cost) * fine.unit_weight)


def _solve_cold_start(
    coarse: KMeansProblem, fine: KMeansProblem, k: int, rng: np.random.Generator, progress: Progress
) -> Partition:
    best = seed_centers(coarse, k, rng, lambda fraction: progress(0.4 * fraction))
    cost = coarse.steps.compute_cost(best)
    if k >= _LARGE_K:
        best = run_lloyd(coarse, best, _SEARCH_TOLERANCE * (cost + coarse.fixed_cost))
        best = _swap_centers(coarse, coarse, best, rng, 0.0)
    else:
        best = run_lloyd(coarse, best, _SEARCH_TOLERANCE * cost)
        n_rounds = _estimate_pass_work(fine, k) // _WORK_PER_ROUND
        best = _run_local_search(coarse, best, rng, min(max(n_rounds, 1), _MAX_ROUNDS))
    progress(0.7)
    labels = best.labels if fine is coarse else fine.steps.take_labels(best.labels, fine.origins)
    if best.neighbors:
        best = fine.steps.assign_to_neighbors(best.centers, labels, best.neighbors)
    else:
        best = fine.steps.assign_points(best.centers, labels)
    if k < _LARGE_K:
        return run_lloyd(fine, best, _FINAL_TOLERANCE * fine.steps.compute_cost(best))
    best = run_lloyd(fine, best, _LARGE_K_TOLERANCE * _compute_reducible_cost(fine, best))
    if _needs_exhaustive_search(fine, best):
        tolerance = _EXHAUSTIVE_TOLERANCE * _compute_reducible_cost(fine, best)
        fine = fine.with_exhaustive_search()
        best = run_lloyd(fine, fine.steps.assign_points(best.centers), tolerance)
    return best


def _solve_warm_start(
    coarse: KMeansProblem, fine: KMeansProblem, k: int, rng: np.random.Generator, centers: np.ndarray
) -> Partition:
    initial_centers = fine.project_centers(fine.backend.to_device(centers, fine.steps.points.dtype))
    best = fine.steps.assign_points(initial_centers)
    if _needs_exhaustive_search(fine, best):
        fine = fine.with_exhaustive_search()
        best = fine.steps.assign_points(best.centers)
    steps, compute_cost = fine.steps, fine.steps.compute_cost
    best = _resize_partition(fine, best, k, rng)
    initial_cost = previous_cost = compute_cost(best)
    relative_tolerance = _WARM_START_TOLERANCE if k < _LARGE_K else 2 * _SEARCH_TOLERANCE
    tolerance = relative_tolerance * (initial_cost + fine.fixed_cost)
    updated = run_lloyd(fine, best, tolerance)
    # Large center shifts invalidate the neighbor lists.
    while updated.neighbors and compute_cost(updated) < (1 - _MIN_COLD_START_GAIN) * previous_cost:
        previous_cost = compute_cost(updated)
        updated = run_lloyd(fine, steps.assign_points(updated.centers, updated.labels), tolerance)
    # For large k the tolerance is higher, so another iteration would change labels for a small gain.
    best = updated if k < _LARGE_K or initial_cost - compute_cost(updated) > tolerance else best
    min_gain = (compute_cost(best) + fine.fixed_cost) / k * (_MIN_MOVE_GAIN if k < _LARGE_K else 1)
    swapped = _swap_centers(coarse, fine, best, rng, min_gain)
    return best if swapped is best else run_lloyd(fine, swapped, tolerance)


def _solve_balanced(
    coarse: KMeansProblem,
    fine: KMeansProblem,
    k: int,
    rng: np.random.Generator,
    start: Initialization | None,
    progress: Progress,
) -> Partition:
    """Find `k` balanced centers. Skip the local search, whose relocations balancing would repeat."""
    if start:
        centers = fine.project_centers(fine.backend.to_device(start.centers, fine.steps.points.dtype))
        initial = _resize_partition(fine, fine.steps.assign_points(centers), k, rng)
    else:
        initial = seed_centers(coarse, k, rng, lambda fraction: progress(0.3 * fraction))
        initial = run_lloyd(
            coarse, initial, _SEARCH_TOLERANCE * coarse.steps.compute_cost(initial), needs_cost=False
        )
        labels = initial.labels if fine is coarse else fine.steps.take_labels(initial.labels, fine.origins)
        initial = fine.steps.assign_points(initial.centers, labels)
    return balance_centers(fine, initial, rng, is_warm_start=start is not None)


def _resize_partition(
    problem: KMeansProblem, partition: Partition, k: int, rng: np.random.Generator
) -> Partition:
    if (n_missing := k - len(partition.centers)) > 0:
        partition = add_centers(problem, partition, split_clusters(problem, partition, rng), n_missing)
    return remove_centers(problem, partition, k)


def _estimate_pass_work(problem: KMeansProblem, k: int) -> int:
    return estimate_work(problem.n_points, problem.steps.points.shape[1], k)


def _compute_reducible_cost(problem: KMeansProblem, partition: Partition) -> float:
    """Return the cost or, if noise from overlapping clusters dominates it, the centers' cost reduction."""
    weights = problem.steps.compute_cluster_weights(partition)
    centers = problem.backend.create_kmeans_steps(partition.centers, weights, is_spherical=False)
    saved_cost = centers.start_lloyd(centers.assign_points(partition.centers[:1])).update_centers()
    return min(problem.steps.compute_cost(partition), saved_cost)


def _needs_exhaustive_search(problem: KMeansProblem, partition: Partition) -> bool:
    """Return whether the neighbor lists miss too many nearest centers, as in high-dimensional noise."""
    steps = problem.steps
    if (
        not partition.neighbors
        or _estimate_pass_work(problem, len(partition.centers)) > steps.max_exhaustive_work
    ):
        return False
    rows = make_row_indices(problem.n_points)[:: problem.n_points // _MISSED_COST_SAMPLE_SIZE + 1].copy()
    distances, weights = steps.sample_distances(partition, rows)
    min_distances = (
        problem.backend.distances.create_index(partition.centers)
        .find_nearest_center(steps.points, rows)
        .min_distances
    )
    missed_cost = np.average(distances - min_distances, weights=weights) * problem.total_weight
    return missed_cost > _MAX_MISSED_FRACTION * _compute_reducible_cost(problem, partition)


def _run_local_search(
    problem: KMeansProblem, best: Partition, rng: np.random.Generator, n_rounds: int
) -> Partition:
    k, min_cost, n_failures = len(best.centers), problem.steps.compute_cost(best), 0
    for _ in range(n_rounds):
        n_moved = min(max(5, k // 10), k, problem.n_points - k) // (1 + n_failures)
        if k == 1 or n_moved <= 0 or min_cost == 0 or n_failures == _MAX_FAILURES:
            break
        splits = split_clusters(problem, best, rng)
        trial = _move_centers(problem, best, splits, n_moved, _SEARCH_TOLERANCE * min_cost)
        cost = problem.steps.compute_cost(trial)
        n_failures += cost > min_cost * (1 - _MIN_ROUND_GAIN)
        if cost < min_cost:
            best, min_cost = trial, cost
    return best


def _swap_centers(
    coarse: KMeansProblem, fine: KMeansProblem, best: Partition, rng: np.random.Generator, min_gain: float
) -> Partition:
    """Swap centers while the predicted and actual split gain exceeds the removal cost by `min_gain`."""
    steps = coarse.steps
    for _ in range(_MAX_ROUNDS if len(best.centers) > 1 else 0):
        on_coarse = steps.refresh_distances(best) if coarse is fine else steps.assign_points(best.centers)
        splits, cost = split_clusters(coarse, on_coarse, rng), fine.steps.compute_cost(best)
        # The neighbors of a removed center shift towards it and recover about half of the removal cost. A
        # warm start does not change labels based on that estimate.
        removal_costs = np.sort(steps.compute_removal_costs(on_coarse)) / (1 if min_gain else 2)
        predicted_gains = np.sort(splits.gains)[::-1] - removal_costs
        n_moved = np.count_nonzero(predicted_gains * coarse.unit_weight > min_gain * fine.unit_weight)
        if not n_moved:
            break
        total_cost = cost + fine.fixed_cost * (len(best.centers) >= _LARGE_K)
        trial = _move_centers(fine, best, splits, int(n_moved), _SEARCH_TOLERANCE * total_cost)
        gain = cost - fine.steps.compute_cost(trial)
        best = trial if gain > min_gain else best
        if gain <= max(min_gain, _MIN_SWAP_GAIN * total_cost):
            break
    return best


def _move_centers(
    problem: KMeansProblem, start: Partition, splits: Splits, count: int, tolerance: float
) -> Partition:
    """Add `count` centers and then remove as many: one breathing cycle."""
    enlarged = run_lloyd(problem, add_centers(problem, start, splits, count), tolerance, needs_cost=False)
    with problem.backend.trace_phase("remove"):
        reduced = remove_centers(problem, enlarged, len(start.centers))
    return run_lloyd(problem, reduced, tolerance)
