"""Elbow detection on the cost curve.

On data without clusters the cost decreases as a power of k, so the curve is linear on log-log axes. An elbow
is a k at which the log-log slope drops by a factor of at least `_MIN_SLOPE_RATIO`.
"""

from typing import Any

import numpy as np

from gpu_birch.coreset.protocol import CoresetLike
from gpu_birch.host.kmeans.cost_curve import MAX_K

_MIN_CFS_PER_CENTER = 4  # With fewer CFs, the coreset's resolution causes a false elbow.
_MIN_SLOPE_RATIO = 2.2  # Uniform data on a square has a ratio of 2.1 at k = 4.
_SLOPE_WINDOW = 1.25  # Slopes are also measured over this factor of k, because single steps are noisy.
_MIN_SLOPE = 0.002  # Smaller slopes are solver noise.
_MAX_CONSECUTIVE_K, _K_GROWTH_FACTOR = 16, 1.12  # The initial grid of k is consecutive, then geometric.
_REFINEMENT_K_COUNT = 13  # Values of k added around the best candidate in each refinement.


def suggest_k(coreset: CoresetLike, max_k: int | None, random_state: Any) -> int | None:
    if max_k is not None and not (isinstance(max_k, int | np.integer) and 1 <= max_k <= MAX_K):
        raise ValueError(f"max_k must be an integer from 1 to {MAX_K:,}, got {max_k!r}.")
    ks, costs = sample_cost_curve(coreset, int(max_k or get_default_max_k(coreset)), random_state)
    return find_elbow(coreset, ks, costs)


def get_default_max_k(coreset: CoresetLike) -> int:
    return min(max(2 * (coreset.description.get("n_clusters") or 0), 30), MAX_K)


def sample_cost_curve(coreset: CoresetLike, max_k: int, random_state: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return ascending `ks` in [1, max_k] and their costs. `ks` is consecutive around the best elbow."""
    max_k = max(min(max_k, len(coreset), coreset.description.get("max_clusters") or max_k), 1)
    n_steps = np.log(max(max_k / _MAX_CONSECUTIVE_K, 1)) / np.log(_K_GROWTH_FACTOR)
    ks = np.arange(1, min(max_k, _MAX_CONSECUTIVE_K) + 1)
    ks = np.union1d(ks, np.geomspace(ks[-1], max_k, int(n_steps) + 2).round().astype(int))
    while True:
        costs = coreset.cost_curve(ks, random_state)
        slope_ratios = _compute_slope_ratios(coreset, ks, costs)
        best_index = int(slope_ratios.argmax())
        # An elbow between two grid points splits its slope ratio between them, hence the square root.
        if slope_ratios[best_index] < np.sqrt(_MIN_SLOPE_RATIO):
            return ks, costs
        new_ks = np.linspace(ks[best_index - 1], ks[best_index + 1], _REFINEMENT_K_COUNT).round().astype(int)
        if np.isin(new_ks, ks).all():
            return ks, costs
        ks = np.union1d(ks, new_ks)


def find_elbow(coreset: CoresetLike, ks: np.ndarray, costs: np.ndarray) -> int | None:
    """Return the k with the largest slope ratio, of those with k - 1 and k + 1 in the ascending `ks`."""
    slope_ratios = _compute_slope_ratios(coreset, ks, costs)
    slope_ratios[1:-1][ks[2:] - ks[:-2] > 2] = 0
    return int(ks[slope_ratios.argmax()]) if slope_ratios.max() >= _MIN_SLOPE_RATIO else None


def _compute_slope_ratios(coreset: CoresetLike, ks: np.ndarray, costs: np.ndarray) -> np.ndarray:
    """Return, for each of `ks`, the left slope divided by the right slope, or 0 near either end."""
    slope_ratios = np.zeros(len(ks))
    if not costs[0] > 0:
        return slope_ratios
    log_ks, log_costs = np.log(ks), np.log(np.maximum(costs / costs[0], 1e-12))
    window_starts = np.maximum(ks.searchsorted(ks / _SLOPE_WINDOW, side="right") - 1, 0)
    window_ends = ks.searchsorted(np.maximum(ks * _SLOPE_WINDOW, ks + 2))
    has_enough_cfs = ks * _MIN_CFS_PER_CENTER <= len(coreset)
    indices = np.flatnonzero((window_ends < len(ks)) & (ks > ks[0]) & has_enough_cfs)

    def compute_slopes(other_indices: np.ndarray) -> np.ndarray:
        return (log_costs[indices] - log_costs[other_indices]) / (log_ks[other_indices] - log_ks[indices])

    left_slopes = np.minimum(compute_slopes(indices - 1), compute_slopes(window_starts[indices]))
    right_slopes = np.maximum(compute_slopes(indices + 1), compute_slopes(window_ends[indices]))
    slope_ratios[indices] = left_slopes / np.maximum(right_slopes, _MIN_SLOPE)
    return slope_ratios
