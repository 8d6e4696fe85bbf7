"""Greedy k-means++ (Arthur and Vassilvitskii, 2007) for weighted points, in few passes over them."""

import math

import numpy as np

from gpu_birch.host import tuning
from gpu_birch.host.backends.grouping.means import WeightedPoints
from gpu_birch.host.backends.records import Matrix, Nearest

_SAMPLE_PER_CENTER = 32  # Sample size for comparing candidates. Smaller ones raise the cost for large k.


def draw_indices(rng: np.random.Generator, cumulative: np.ndarray, count: int) -> np.ndarray:
    """Return `count` uint32 indices, sampled in proportion to the increments of `cumulative`."""
    indices = cumulative.searchsorted(rng.random(count) * cumulative[-1], side="right")
    return np.minimum(indices, len(cumulative) - 1).astype(np.uint32)


def seed_centers(problem: WeightedPoints, k: int, rng: np.random.Generator) -> Nearest:
    """Select `k` centers in rounds, each of which adds up to 25% more."""
    backend, points, weights = problem.backend, problem.points, problem.weights
    centers = [problem.take_centers(draw_indices(rng, weights.cumsum(), 1))]
    nearest = backend.distances.create_index(centers[0]).find_nearest_center(points)
    while (count := sum(map(len, centers))) < k:
        cumulative = (weights * nearest.min_distances).cumsum()
        if cumulative[-1] == 0:  # Every distinct point is already a center.
            new_centers = backend.take_rows(centers[0], np.zeros(k - count, np.uint32))
        else:
            n_new, n_trials = min(max(count // 4, 1), k - count, 128), 2 + int(math.log(k))
            candidates = draw_indices(rng, cumulative, n_new * n_trials).reshape(n_new, n_trials)
            sample_indices = draw_indices(rng, cumulative, min(max(_SAMPLE_PER_CENTER * count, 512), 32_768))
            new_centers = _select_best_candidates(problem, candidates, sample_indices, nearest.min_distances)
        nearest = nearest.merge_with(
            backend.distances.create_index(new_centers).find_nearest_center(points), count
        )
        centers.append(new_centers)
    return nearest


def _select_best_candidates(
    problem: WeightedPoints, groups: np.ndarray, sample_indices: np.ndarray, distances: np.ndarray
) -> Matrix:
    """From each row of `groups` [center, trial], greedily select the candidate of lowest sample cost."""
    backend, points = problem.backend, problem.points
    sample_indices, draw_counts = np.unique(sample_indices, return_counts=True)
    sample = backend.take_rows(points, sample_indices)
    remaining_costs, selected = distances[sample_indices], []
    # The points were sampled by cost, so compare the remaining fraction of each point's cost.
    cost_per_draw = np.maximum(remaining_costs / draw_counts, np.finfo(points.dtype).tiny).astype(
        points.dtype
    )
    groups_per_batch = max(tuning.TABLE_ENTRIES // (groups.shape[1] * len(sample_indices)), 1)
    for start in range(0, len(groups), groups_per_batch):
        batch = groups[start : start + groups_per_batch]
        matrix = problem.take_centers(batch.ravel())
        table = backend.to_host(backend.distances.compute_table(matrix, sample)).reshape(
            len(batch), -1, len(sample_indices)
        )
        for group, trials in zip(batch, table, strict=True):
            trial_costs = np.minimum(trials, remaining_costs)
            best = (trial_costs / cost_per_draw).sum(axis=1).argmin()
            remaining_costs = trial_costs[best]
            selected.append(group[best])
    return problem.take_centers(np.array(selected))
