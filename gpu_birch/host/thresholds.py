"""The threshold and the insertion order of a rebuild.

Doubling a small initial threshold would take about a dozen rebuilds. Instead, the threshold is a multiple of
the median cost of merging a CF into its parent, and each rebuild corrects that multiplier for the next.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

# Irrational, so that data on a grid does not produce costs exactly equal to the threshold.
INITIAL_MULTIPLIER = math.e**2
_MIN_GROWTH_FACTOR = 1.5
_MAX_RETRIES = 16
_MIN_THRESHOLD = float(np.finfo(float).tiny)


class TargetSizeRange(NamedTuple):
    """The acceptable number of CFs after a rebuild."""

    min_count: float  # With fewer CFs, the threshold is too high; merging rows is irreversible.
    target_count: float
    max_count: float  # With more CFs, the next rebuild would follow too soon.

    @classmethod
    def from_budget(cls, budget: int, min_size: int) -> "TargetSizeRange":
        min_count, max_count = max(0.25 * budget, min_size), max(0.9 * budget, min_size)
        return cls(min_count, min(2 * min_count, max_count), max_count)


def draw_insertion_order(weights: np.ndarray, seed: int, n_rebuilds: int) -> np.ndarray:
    """Return a permutation of the CFs: by descending weight, and random among similar weights.

    CFs that are inserted first become the upper levels of the tree.
    """
    noise = np.random.default_rng([seed, n_rebuilds]).exponential(size=len(weights))
    return np.argsort(np.log(noise) - 8 * np.log(weights))


def compute_median_cost(merge_costs: np.ndarray) -> float:
    """Return the upper median, which is robust to outliers."""
    middle = len(merge_costs) // 2
    return float(np.partition(merge_costs, middle)[middle])


def compute_next_threshold(threshold: float, multiplier: float, median_cost: float) -> float:
    return max(_MIN_GROWTH_FACTOR * threshold, multiplier * median_cost, _MIN_THRESHOLD)


def compute_next_multiplier(
    threshold: float, size: int, target: TargetSizeRange, median_cost: float
) -> float:
    return min(_extrapolate_threshold(threshold, size, target) / median_cost, 4 * INITIAL_MULTIPLIER)


def _extrapolate_threshold(threshold: float, size: int, target: TargetSizeRange) -> float:
    """Estimate the threshold that gives `target_count` CFs, assuming size ∝ 1 / √threshold."""
    return threshold * (size / target.target_count) ** 2


def search_threshold(
    build_tree: Callable[[float], int],
    min_threshold: float,
    initial_threshold: float,
    target: TargetSizeRange,
) -> None:
    """Search, starting at `initial_threshold`, for a threshold at which the tree size is within `target`.

    `build_tree(threshold)` returns the number of CFs. Its last call is with the selected threshold, which is
    at least `min_threshold`. The size never exceeds `max_count`, but may stay below `min_count`.
    """
    lower_bound, threshold, growth_factor = min_threshold, initial_threshold, 2.0
    while (size := build_tree(threshold)) > target.max_count:
        lower_bound, threshold = threshold, max(threshold * growth_factor, _MIN_THRESHOLD)
        growth_factor = min(growth_factor**2, 1e12)
    trial_threshold = threshold
    for _ in range(_MAX_RETRIES):
        if size >= target.min_count or threshold <= 1.2 * lower_bound:
            break
        trial_threshold = _extrapolate_threshold(threshold, size, target)
        if trial_threshold <= 1.1 * lower_bound:
            trial_threshold = math.sqrt(lower_bound) * math.sqrt(threshold)
        if (trial_size := build_tree(trial_threshold)) > target.max_count:
            lower_bound = trial_threshold
        else:
            threshold, size = trial_threshold, trial_size
    if trial_threshold != threshold:
        build_tree(threshold)
