"""k-means for many values of k, in slightly more time than for the largest.

Each solution is initialized from the previous one by merging its closest clusters with Ward's method.
"""

from typing import Any

import numpy as np

from gpu_birch.host.backends.grouping.means import WeightedPoints
from gpu_birch.host.backends.grouping.ward import merge_points
from gpu_birch.host.backends.kmeans import Partition
from gpu_birch.host.kmeans.lloyd import run_lloyd
from gpu_birch.host.kmeans.problem import KMeansProblem, check_scale
from gpu_birch.host.kmeans.seeding import seed_centers

MAX_K = 4096  # Merging takes memory for every pair of centers.
_TOLERANCE = 2e-3  # Lloyd stops when an iteration reduces the cost by at most this fraction.


def validate_ks(ks: Any) -> np.ndarray:
    ks = np.asarray(ks)
    if ks.ndim != 1 or not len(ks) or ks.dtype.kind not in "iu" or ks.min() < 1 or ks.max() > MAX_K:
        raise ValueError(f"ks must be a sequence of integers from 1 to {MAX_K:,}, got {ks}.")
    return ks.astype(np.intp)  # Sizes computed from `ks` would overflow a narrower dtype.


def compute_cost_curve(points: WeightedPoints, ks: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """For each k in `ks`, return the weighted sum of squared distances from the points to their centers."""
    check_scale(points.backend, points.points)
    problem, costs = KMeansProblem.load(points), np.empty(len(ks))
    partition = seed_centers(problem, min(int(ks.max()), problem.n_points), rng)
    for k in np.unique(ks)[::-1]:
        start = _merge_clusters(problem, partition, int(k))
        partition = run_lloyd(problem, start, _TOLERANCE * problem.steps.compute_cost(start))
        costs[ks == k] = (problem.steps.compute_cost(partition) + problem.fixed_cost) * problem.unit_weight
    return costs


def _merge_clusters(problem: KMeansProblem, partition: Partition, k: int) -> Partition:
    backend, steps = problem.backend, problem.steps
    weights = steps.compute_cluster_weights(partition)
    used, new_labels = np.flatnonzero(weights), np.zeros(len(weights), np.uint32)
    clusters = WeightedPoints(backend, backend.take_rows(partition.centers, used), weights[used])
    merged, new_labels[used] = merge_points(clusters, np.zeros(len(used), np.uint32), k)
    nearby_labels = steps.take_labels(new_labels, partition.labels)
    return steps.assign_points(problem.project_centers(merged.points), nearby_labels)
