"""The rebuild for large budgets: partition the CFs top-down into cells, and merge CFs within each cell.

Reinsertion routes by randomly selected references, which raises the k-means cost when there are few CFs per
center. A trained tree routes by means, and building it requires no sequential decisions.
"""

import math
from typing import NamedTuple

import numpy as np

from gpu_birch.host.backends.grouping.division import divide_points
from gpu_birch.host.backends.grouping.means import WeightedPoints
from gpu_birch.host.backends.grouping.ward import find_ward_groups
from gpu_birch.host.backends.records import Matrix

MIN_TRAINING_BUDGET = 15_000  # The default from k = 300. With 50 CFs per center, reinsertion suffices.
_MIN_BRANCHING_FACTOR = 16
_CELL_SIZE = 32
_CF_FRACTION = 0.5  # The number of CFs after a rebuild, as a fraction of the budget.
# The threshold is a multiple of this quantile of the CFs' costs. A higher multiple means fewer rebuilds and
# coarser CFs, which only a sample of several rows per CF compensates for.
_COST_QUANTILE = 0.9
_SAMPLED_ROWS_PER_CF, _COST_MULTIPLES = (1.5, 3.5), (1.5, 2.0)


class TreePlan(NamedTuple):
    """A tree in slot order: first the routers (inner nodes without a CF), then the CFs."""

    routers: Matrix
    # the squared radii of the root and the routers; only a row outside the radius creates a child
    squared_radii: np.ndarray
    parents: np.ndarray
    representatives: np.ndarray  # for each new CF, the index of one old CF in it
    target_nodes: np.ndarray  # for each old CF, its new slot


def should_train(budget: int, min_size: int, max_children: int | None) -> bool:
    return (
        budget >= max(MIN_TRAINING_BUDGET, min_size / _CF_FRACTION)
        and (max_children or 0) >= _MIN_BRANCHING_FACTOR
    )


def plan_tree(cfs: WeightedPoints, budget: int, max_children: int, rng: np.random.Generator) -> TreePlan:
    centers, parents, squared_radii, cells = divide_points(cfs, min(_CELL_SIZE, max_children), rng)
    labels, representatives = find_ward_groups(cfs, cells, math.ceil(_CF_FRACTION * budget))
    squared_radii[0] = squared_radii.max()
    target_nodes = labels + np.uint32(len(parents))
    all_parents = np.concatenate([parents[1:], cells[representatives]])
    return TreePlan(centers[1:], squared_radii, all_parents, representatives, target_nodes)


def choose_threshold(node_costs: np.ndarray, sampled_rows_per_cf: float) -> float:
    multiple = np.interp(sampled_rows_per_cf, _SAMPLED_ROWS_PER_CF, _COST_MULTIPLES)
    return float(multiple * np.quantile(node_costs, _COST_QUANTILE))
