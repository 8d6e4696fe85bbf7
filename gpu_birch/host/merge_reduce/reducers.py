"""The two reduction steps of merge & reduce: the coreset tree and sensitivity sampling.

The coreset tree is from Ackermann et al., "StreamKM++: a clustering algorithm for data streams", 2012.
Sensitivity sampling is from Langberg and Schulman, 2010, and Feldman and Langberg, 2011.
"""

import numpy as np

from gpu_birch.host.backends.cpu import CpuBackend
from gpu_birch.host.backends.grouping.means import Means, WeightedPoints
from gpu_birch.host.backends.matrices import make_row_indices
from gpu_birch.host.backends.records import Batch
from gpu_birch.host.merge_reduce.seeding import draw_indices, seed_centers
from gpu_birch.kernels.cpu.coreset_tree import Leaves, split_leaves


def reduce_by_tree(cfs: Batch, rounded: np.ndarray, size: int, rng: np.random.Generator) -> Batch:
    """Return at most `size` CFs, one per leaf. `rounded` is `cfs.points` in the working precision."""
    backend, weights = CpuBackend(), cfs.weights
    labels, representatives = _build_coreset_tree(rounded, weights / weights.max(), size, rng)
    means = Means(backend, backend.take_rows(rounded, representatives.astype(np.uint32)))
    means.add_rows(cfs.points, weights, make_row_indices(len(weights)), labels)
    centroids = means.compute_centers(np.float64)[0]
    costs = weights * backend.distances.compute_assigned_distances(cfs.points, centroids, labels) + cfs.sse
    return Batch(centroids, means.weights, np.bincount(labels, costs))


def _build_coreset_tree(
    points: np.ndarray, weights: np.ndarray, size: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return each point's leaf, and each leaf's representative point."""
    first = draw_indices(rng, weights.cumsum(), 1)
    distances = (
        CpuBackend()
        .distances.create_index(points[first[0] : first[0] + 1])
        .find_nearest_center(points)
        .min_distances
    )
    start, stop, representative = np.zeros((3, size), np.intp)
    stop[0], representative[0] = len(points), first[0]
    depth = (size - 1).bit_length()
    costs = np.zeros(2 << depth)
    costs[1 << np.arange(depth + 1)] = (weights * distances).sum()
    leaves = Leaves(make_row_indices(len(points)), distances, start, stop, representative, costs)
    n_leaves, uniforms = 1, rng.random(size)
    while n_leaves < size and costs[1] > 0:
        n_leaves = split_leaves(points, weights, uniforms, leaves, n_leaves)
    leaf_order = np.argsort(start[:n_leaves])
    labels = np.empty(len(points), np.uint32)
    labels[leaves.order] = leaf_order.repeat((stop - start)[leaf_order])
    return labels, representative[:n_leaves]


def reduce_by_sensitivity(cfs: Batch, size: int, k: int, rng: np.random.Generator) -> Batch:
    """Sample `size` points, weighted so that their cost is an unbiased estimate for any centers.

    A point's sensitivity is bounded by its fraction of the cost of a k-means++ solution plus its fraction of
    its cluster's weight.
    """
    problem = WeightedPoints.from_batch(CpuBackend(), cfs)
    nearest = seed_centers(problem, min(k, size), rng)
    labels, distances = nearest.labels, np.sqrt(nearest.min_distances, dtype=np.float64)
    costs, cluster_weights = problem.weights * distances**2, np.bincount(labels, cfs.weights)
    sensitivities = cfs.weights / cluster_weights[labels] / np.count_nonzero(cluster_weights) + costs / (
        costs.sum() or 1
    )
    probabilities = _compute_inclusion_probabilities(np.maximum(sensitivities, np.finfo(float).tiny), size)
    # Systematic sampling in this order stratifies by cluster and by distance to the center. It selects no
    # point twice, and has a much lower variance than independent sampling.
    order = np.lexsort((distances, labels))
    uncertain = order[probabilities[order] < 1]
    certain, cumulative = np.flatnonzero(probabilities >= 1), probabilities[uncertain].cumsum()
    offsets = rng.random() + np.arange(size - len(certain))
    drawn = uncertain[np.minimum(cumulative.searchsorted(offsets, side="right"), len(uncertain) - 1)]
    selected = np.sort(np.concatenate([certain, drawn]))
    return Batch(
        cfs.points[selected], cfs.weights[selected] / probabilities[selected], np.zeros(len(selected))
    )


def _compute_inclusion_probabilities(sensitivities: np.ndarray, size: int) -> np.ndarray:
    """Return probabilities that sum to `size`, proportional to `sensitivities` and capped at 1."""
    ascending = np.sort(sensitivities)
    descending, tail_sums = ascending[::-1][:size], ascending.cumsum()[::-1][:size]
    n_remaining = size - np.arange(size)
    n_certain = int((descending / tail_sums * n_remaining <= 1).argmax())
    cutoff = tail_sums[n_certain] / n_remaining[n_certain]
    return np.minimum(sensitivities, cutoff) / cutoff
