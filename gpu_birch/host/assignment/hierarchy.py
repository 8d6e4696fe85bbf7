"""A hierarchy above a model's clusters. Each level is k-means on the centers of the level below."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from numbers import Integral

import numpy as np

from gpu_birch.host.assignment.assigner import Assigner
from gpu_birch.host.assignment.solving import solve_kmeans
from gpu_birch.host.backends.cpu import CpuBackend
from gpu_birch.host.backends.grouping.means import WeightedPoints
from gpu_birch.host.scaling import apply_scale

_DEFAULT_BRANCHING_FACTOR = 8


def choose_levels(n_clusters: int) -> list[int]:
    """Divide `n_clusters` by 8 for each level, while at least 8 groups remain: [64, 8] for 512."""
    size = n_clusters // _DEFAULT_BRANCHING_FACTOR
    return [size, *choose_levels(size)] if size >= _DEFAULT_BRANCHING_FACTOR else []


def validate_levels(levels: Iterable[int], n_clusters: int) -> list[int]:
    if not isinstance(levels, Iterable):
        raise TypeError(f"levels must be a sequence of integers, such as [64, 8], got {levels!r}.")
    sizes = list(levels)
    are_integers = all(isinstance(size, Integral) and not isinstance(size, bool) for size in sizes)
    if not are_integers or any(size <= next_size for size, next_size in pairwise([n_clusters, *sizes, 0])):
        raise ValueError(
            f"levels must be strictly decreasing positive integers below the model's {n_clusters:,} "
            f"clusters, got {sizes!r}."
        )
    return [int(size) for size in sizes]


def build_hierarchy(assigner: Assigner, levels: Iterable[int]) -> list[np.ndarray]:
    """Return, for each of `levels`, the int32 parent of every node in the level below.

    The result depends only on the centers: they have equal weights, the seed is fixed, and the solver runs
    on the CPU. So a centers-only model, on any device, has the same hierarchy as the full model.
    """
    backend, centers, hierarchy = CpuBackend(), apply_scale(assigner.centers, assigner.scale), []
    for size in validate_levels(levels, len(centers)):
        matrix = backend.to_device(centers, centers.dtype)
        points = WeightedPoints(backend, matrix, np.ones(len(centers)), assigner.cosine)
        parent_centers, _ = solve_kmeans((points, points), size, centers.shape[1], seed=0)
        hierarchy.append(Assigner(parent_centers, cosine=False).predict_labels(centers, "cpu"))
        centers = parent_centers
    return hierarchy


def compute_ancestors(hierarchy: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return, for each level of `hierarchy`, the int32 ancestor of every cluster."""
    ancestors = list(hierarchy[:1])
    for parents in hierarchy[1:]:
        ancestors.append(parents[ancestors[-1]])
    return ancestors
