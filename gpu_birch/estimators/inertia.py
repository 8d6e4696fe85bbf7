"""Estimates the cost, on the whole stream, of centers that were fitted to its coreset."""

import numpy as np

from gpu_birch.coreset import Coreset

_MIN_UNBIASED_POINTS_PER_CENTER = 200  # With this many expanded points, the bias is below 1%.
_MIN_MEAN_LENGTH = 0.1


def needs_bias_correction(n_expanded_points: int, k: int) -> bool:
    return n_expanded_points < _MIN_UNBIASED_POINTS_PER_CENTER * k


def estimate_inertia(coreset: Coreset, centers: np.ndarray) -> float:
    """Return the cost on the expanded points, corrected for two biases if they are few for each center."""
    points, k = coreset.finest, len(centers)
    labels, costs = points.nearest(centers)
    if (origins := points.origins) is None or not needs_bias_correction(len(points), k):
        return float(costs.sum())

    # A point that moves its center by a fraction h of their distance lowers its own cost by about 2·h,
    # compared with a row outside the sample. A CF's mean is exact, so only its part in other clusters counts.
    pairs = np.unique(origins.astype(np.int64) * k + labels, return_inverse=True)[1]
    outside_fractions = 1 - np.bincount(pairs, points.weights)[pairs] / coreset.weights[origins]
    cluster_weights = np.bincount(labels, points.weights)[labels]
    leverages = outside_fractions * points.weights / cluster_weights
    if coreset.metric == "cosine":  # Normalizing a short mean magnifies its shift.
        mean_lengths = 1 - np.bincount(labels, costs)[labels] / cluster_weights
        leverages *= (1 + 1 / np.maximum(mean_lengths, _MIN_MEAN_LENGTH)) / 2
    unsampled_fraction = 1 - coreset.description["n_sampled_rows"] / coreset.description["n_samples_seen"]
    cf_costs = np.bincount(origins, costs * (1 + 2 * unsampled_fraction * leverages))

    # Some rows of an unexpanded CF are nearer to another center. Expanded CFs show how much that saves.
    is_expanded = np.bincount(origins) > 1
    saving = (coreset.nearest(centers)[1] - cf_costs)[is_expanded].sum()
    expanded_sse = coreset.sse[is_expanded].sum() * coreset.cost_scale
    saved_fraction = np.clip(saving / expanded_sse, 0, 1) if expanded_sse else 0
    return float(cf_costs.sum() - saved_fraction * coreset.sse[~is_expanded].sum() * coreset.cost_scale)
