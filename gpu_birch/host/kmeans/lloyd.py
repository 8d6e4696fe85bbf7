"""Weighted Lloyd iterations with momentum."""

import numpy as np

from gpu_birch.host.backends.kmeans import Partition
from gpu_birch.host.kmeans.problem import KMeansProblem

_MAX_ITERATIONS = 200
_MOMENTUM = 0.9


def run_lloyd(
    problem: KMeansProblem, start: Partition, tolerance: float, needs_cost: bool = True
) -> Partition:
    """Iterate from `start` until an iteration reduces the cost by at most `tolerance`.

    While the cost decreases, centers are extrapolated beyond their means. Along a chain of clusters,
    iterations without momentum converge slowly and then stall in sparse regions.
    """
    with problem.backend.trace_phase("lloyd"):
        state, cost, uses_momentum = problem.steps.start_lloyd(start), np.inf, False
        for iteration in range(_MAX_ITERATIONS + 1):
            previous_cost, cost = cost, state.update_centers()
            saving = previous_cost - cost if iteration else state.compute_first_saving()
            # An iteration without momentum may still reduce the cost.
            has_overshot = uses_momentum and saving <= 0
            is_done = iteration == _MAX_ITERATIONS or (saving <= tolerance and not has_overshot)
            uses_momentum = saving > tolerance and 0 < iteration < _MAX_ITERATIONS
            n_changed = state.reassign_points(_MOMENTUM if uses_momentum else 0.0)
            if is_done or not (n_changed or uses_momentum):
                break
        return state.get_partition(needs_cost)
