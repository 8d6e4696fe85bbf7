"""Ward's method within one cell, by nearest-neighbor chains. The CPU and the GPU both compile this source."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gpu_birch.kernels.arrays import Indices, Reals, Table
from gpu_birch.kernels.compile import jitable


@jitable
def compute_merge_cost(squared_distance: float, weight: float, other_weight: float) -> float:
    return squared_distance / (1 / weight + 1 / other_weight)


def build_cell_merger(
    find_cheapest: Callable[[Reals, int, Any], Any],
    get_columns: Callable[[int], Any],
    synchronize: Callable[[], None],
) -> Callable[..., None]:
    """Return `merge_cell` for the threads that share a cell: one on the CPU, a block on the GPU.

    `find_cheapest(costs, size, preferred)` returns the index of the minimum of `costs[:size]`. A tie goes to
    `preferred`, so that a chain ends. `get_columns(size)` is the calling thread's part of `range(size)`.
    """

    def merge_cell(
        costs: Table, weights: Reals, chain: Indices, size: int, targets: Indices, heights: Reals
    ) -> None:
        """Merge `size` points into point 0. Point i merges into `targets[i]` < i at the cost `heights[i]`.

        `costs` is float64 [size, size] with an infinite diagonal. It, `weights` and `chain` are overwritten.
        """
        length = 0
        for _ in range(size - 1):
            if length == 0:
                chain[0], length = 0, 1
            while True:
                tip = np.intp(chain[length - 1])
                previous = np.intp(chain[max(length - 2, 0)])
                nearest = find_cheapest(costs[tip], size, previous)
                if nearest == previous:
                    break
                chain[length] = nearest
                length += 1
            length -= 2
            target, source = min(tip, nearest), max(tip, nearest)
            height, a, b = costs[target, source], weights[target], weights[source]
            targets[source], heights[source] = target, height
            synchronize()
            for other in get_columns(size):
                # The Lance-Williams update. Rounding must not make a merged cluster nearer than its two
                # parts.
                c, to_target, to_source = weights[other], costs[target, other], costs[source, other]
                union = ((a + c) * to_target + (b + c) * to_source - c * height) / (a + b + c)
                costs[target, other] = max(union, min(to_target, to_source))
            synchronize()
            for other in get_columns(size):
                costs[other, target], costs[other, source] = costs[target, other], math.inf
            weights[target] = a + b
            synchronize()

    return merge_cell
