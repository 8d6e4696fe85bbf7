"""Initial centers by Ward's method, in rounds that each merge points within small cells."""

import math
from collections.abc import Callable

import numpy as np

from gpu_birch.host.backends.kmeans import Partition
from gpu_birch.host.backends.matrices import make_row_indices
from gpu_birch.host.kmeans.problem import KMeansProblem

_MAX_ONE_CELL_SIZE = 512  # Up to this point count, comparing all pairs is faster than partitioning.
# The maximum reduction factor per round. Cells differ between rounds, so merges cross their boundaries.
_MAX_REDUCTION = 3


def seed_centers(
    problem: KMeansProblem,
    k: int,
    rng: np.random.Generator,
    on_progress: Callable[[float], object] = lambda fraction: None,
) -> Partition:
    """Return a partition with `k` centers, which repeat if there are fewer points."""
    with problem.backend.trace_phase("seed"):
        clusters, labels = problem.steps, make_row_indices(problem.n_points)
        while (size := len(clusters.points)) > k:
            n_groups, is_one_cell = k, size <= _MAX_ONE_CELL_SIZE
            if not is_one_cell:
                reduction = size / max(k, _MAX_ONE_CELL_SIZE // 2)
                n_groups = round(size / reduction ** (1 / math.ceil(math.log(reduction, _MAX_REDUCTION))))
            clusters, groups = clusters.merge_points(n_groups, is_one_cell, rng)
            labels = clusters.take_labels(groups, labels)
            on_progress((problem.n_points - len(clusters.points)) / (problem.n_points - k))
        centers = problem.backend.take_rows(clusters.points, np.resize(make_row_indices(size), k))
        return problem.steps.assign_points(problem.project_centers(centers), labels)
