"""Moves centers so that unmodified nearest-center labels give clusters of similar weight.

Lloyd iterations add an offset to each center's distances, which increases with its cluster's weight, and
relocate the centers of the lowest-weight clusters into the highest-weight ones. The offsets only affect the
center positions, and are then discarded.
"""

import math
from typing import NamedTuple

import numpy as np

from gpu_birch.host.backends.grouping.means import move_rows, stack_matrices
from gpu_birch.host.backends.kmeans import Partition
from gpu_birch.host.backends.matrices import make_row_indices, select_all_rows
from gpu_birch.host.backends.records import AffineMaps, IndexedRows
from gpu_birch.host.kmeans.problem import KMeansProblem


class _Limits(NamedTuple):
    """Limits on which clusters are split and which centers are relocated. Relocations increase the cost."""

    min_heavy_ratio: float  # Weight of a cluster to split / mean weight.
    max_light_ratio: float  # Weight of a relocated cluster / weight of the cluster to split.
    max_fraction: float  # The maximum fraction of the centers relocated per iteration.


_STRICT_LIMITS, _FINAL_LIMITS = _Limits(1.5, 0.23, 1 / 4), _Limits(1.6, 0.45, 1 / 4)
_RELAXED_LIMITS = _Limits(1.2, 0.6, 1 / 16)  # Used if the variation still exceeds `_MAX_VARIATION`.
_MAX_VARIATION = 0.31
_MAX_ITERATIONS, _FINAL_ITERATIONS, _MAX_FINAL_ROUNDS = 24, 5, 4
_OFFSET_SCALE = 0.25  # Offset / the cluster's mean squared distance, per unit of relative excess weight.
_OFFSET_RATE = 0.3  # The fraction by which an offset approaches its target. A larger one oscillates.
# If a smaller fraction of the centers is relocated, the final iterations start.
_MIN_RELOCATED_FRACTION = 0.02
_HALF_DISTANCE = 0.1  # Distance from a mean to its halves / distance between the 2-means halves.
_MAX_HALF_FRACTION, _MAX_FAILED_SPLITS = 0.95, 4  # A split fails if one half exceeds this weight fraction.
_MIN_DENSE_RATIO, _SAMPLE_ROWS_PER_CENTER = 2.5, 32
_MAX_REACHABLE_CENTERS = 12  # The maximum new centers per cluster that a neighbor-list pass can find.
_NEGLIGIBLE_COST = 1e-9  # Cluster cost / mean cluster cost below which the points are treated as identical.
# A warm start keeps its centers, and so its labels, while moving them to the means would save no more than
# this fraction of the cost, and the weights have no more than this coefficient of variation.
_MIN_WARM_START_GAIN, _MAX_WARM_START_VARIATION = 0.015, 0.32


def balance_centers(
    problem: KMeansProblem,
    start: Partition,
    rng: np.random.Generator,
    is_warm_start: bool,
) -> Partition:
    """Return balanced centers, with the points assigned without offsets."""
    with problem.backend.trace_phase("balance"):
        balancer = _Balancer(problem, start, rng)
        if not (is_warm_start and balancer.is_up_to_date()):
            balancer.run_iterations()
        balancer.split_remaining_clusters()
        return problem.steps.assign_points(balancer.centers, balancer.labels)


class _Balancer:
    def __init__(self, problem: KMeansProblem, start: Partition, rng: np.random.Generator) -> None:
        self._problem, self._rng, k = problem, rng, len(start.centers)
        self.centers, self.labels = start.centers, start.labels
        self._offsets, self._n_failed_splits, self._is_protected = (
            np.zeros(k),
            np.zeros(k, int),
            np.zeros(k, np.bool_),
        )
        self._last_splits = np.empty((2, 0), np.uint32)  # The labels of both halves.

    def is_up_to_date(self) -> bool:
        """Return whether the clusters still have balanced weights, and centers near their means."""
        self._assign_points()
        cost = self._problem.steps.compute_cost(self._partition)
        is_stationary = cost - self._costs.sum() <= _MIN_WARM_START_GAIN * (cost + self._problem.fixed_cost)
        return is_stationary and self._compute_variation() <= _MAX_WARM_START_VARIATION

    def run_iterations(self) -> None:
        for _ in range(_MAX_ITERATIONS):
            self._move_to_means()
            is_stalled = self._is_negligible(self._pair_clusters(_STRICT_LIMITS)[0])
            if is_stalled and self._compute_variation() > _MAX_VARIATION:
                is_stalled = not len(self._relocate_centers(_RELAXED_LIMITS))
            else:
                self._relocate_centers(_STRICT_LIMITS)
            if is_stalled:
                break
        for _ in range(_FINAL_ITERATIONS):
            self._move_to_means()

    def split_remaining_clusters(self) -> None:
        """Split the remaining overweight clusters, without offsets and with all other centers fixed.

        The resulting weights are therefore final.
        """
        for _ in range(_MAX_FINAL_ROUNDS):
            self._offsets[:] = 0
            self._assign_points()
            if not (self._subdivide_dense_clusters() or len(self._relocate_centers(_FINAL_LIMITS))):
                break

    def _subdivide_dense_clusters(self) -> bool:
        """Divide each cluster that is still far overweight around its median. Return whether any existed.

        Outliers shift the means out of a dense group of points, so Lloyd iterations cannot divide it.
        """
        backend, steps, ratios = (
            self._problem.backend,
            self._problem.steps,
            self._weights / self._weights.mean(),
        )
        heavy = np.flatnonzero(ratios > _MIN_DENSE_RATIO)
        if not len(heavy):
            return False
        n_points, light = len(steps.points), np.argsort(ratios, kind="stable").tolist()
        relocated: list[int] = []
        rows = self._rng.choice(
            n_points, min(n_points, _SAMPLE_ROWS_PER_CENTER * len(ratios)), replace=False
        ).astype(np.uint32)
        row_labels = backend.to_host(steps.take_labels(self.labels, rows).reshape(-1, 1))[:, 0]
        self.centers = stack_matrices(backend, [self.centers])
        for label in heavy:
            points, count = backend.to_host(steps.points, rows[row_labels == label]), int(ratios[label])
            if (centers := _seed_centers_around_median(points, count)) is not None:
                labels = np.array([label, *light[len(relocated) : len(relocated) + count - 1]], np.uint32)
                centers = self._problem.project_centers(backend.to_device(centers, points.dtype))
                backend.copy_rows(select_all_rows(centers), IndexedRows(self.centers, labels))
                relocated += labels[1:].tolist()
                self._n_failed_splits[labels] = _MAX_FAILED_SPLITS  # A split at a mean would undo this.
        if relocated and ratios.max() > _MAX_REACHABLE_CENTERS:
            self.labels = steps.assign_points(self.centers).labels
        elif relocated:
            self.labels = steps.take_labels(self._find_replacements(np.array(relocated)), self.labels)
        return bool(relocated)

    def _is_negligible(self, heavy: np.ndarray) -> bool:
        """Return whether to defer `heavy` to the final rounds: few clusters, none needing several splits."""
        is_extreme = (self._weights[heavy] > 4 * self._compute_mean_weight()).any()
        return len(heavy) <= _MIN_RELOCATED_FRACTION * len(self._weights) and not is_extreme

    def _move_to_means(self) -> None:
        self._assign_points()
        self._update_offsets()
        self.centers = self._means

    def _assign_points(self) -> None:
        steps = self._problem.steps
        self._partition = steps.assign_with_offsets(self.centers, self.labels, self._offsets)
        self.labels = self._partition.labels
        self._means, self._weights, self._costs = steps.compute_means(self._partition)
        self._check_last_splits()

    def _check_last_splits(self) -> None:
        """Detect failed splits, caused by outliers that displace the mean or by mostly identical points."""
        halves, self._last_splits = self._last_splits, self._last_splits[:, :0]
        weights = self._weights[halves]
        has_failed = weights > _MAX_HALF_FRACTION * weights.sum(axis=0)
        self._n_failed_splits[halves] = np.where(has_failed, self._n_failed_splits[halves[0]] + 1, 0)
        # Protect the other half, so that the outliers stay assigned to it in the next attempt.
        self._is_protected &= has_failed.any()
        self._is_protected[halves] = has_failed[::-1]

    @property
    def _is_splittable(self) -> np.ndarray:
        return self._n_failed_splits < _MAX_FAILED_SPLITS

    def _compute_variation(self) -> float:
        """Return the coefficient of variation of the weights, without the clusters of identical points."""
        has_cost = self._costs >= _NEGLIGIBLE_COST * self._costs.mean()
        weights = self._weights[self._is_splittable & has_cost]
        return float(weights.std() / weights.mean()) if weights.any() else 0.0

    def _compute_mean_weight(self) -> float:
        """Return the mean cluster weight, excluding clusters of identical points, which cannot be split."""
        return float(self._weights[self._is_splittable].sum() / max(self._is_splittable.sum(), 1))

    def _update_offsets(self) -> None:
        weights = self._weights
        excess = np.clip(weights / (self._compute_mean_weight() or 1) - 1, -1, 3) * self._is_splittable
        scales = self._costs / np.where(weights > 0, weights, 1)
        self._offsets += _OFFSET_RATE * (_OFFSET_SCALE * scales * excess - self._offsets)

    def _pair_clusters(self, limits: _Limits) -> tuple[np.ndarray, np.ndarray]:
        """Return the labels of the clusters to split, and of the centers that move into them."""
        weights, order = self._weights, np.argsort(self._weights, kind="stable").astype(np.uint32)
        heavy, light = order[self._is_splittable[order]][::-1], order[~self._is_protected[order]]
        count = min(len(heavy), len(light), math.ceil(limits.max_fraction * len(order)))
        heavy, light = heavy[:count], light[:count]
        is_paired = weights[heavy] > limits.min_heavy_ratio * self._compute_mean_weight()
        is_paired &= weights[light] <= limits.max_light_ratio * weights[heavy]
        return heavy[is_paired], light[is_paired]

    def _relocate_centers(self, limits: _Limits) -> np.ndarray:
        """Relocate centers from low-weight to high-weight clusters, and return the split labels."""
        backend, k, (heavy, light) = (
            self._problem.backend,
            len(self.centers),
            self._pair_clusters(limits),
        )
        if len(heavy):
            splits = self._problem.steps.split_clusters(self._partition, self._rng, heavy)
            is_splittable = splits.gains[heavy] > _NEGLIGIBLE_COST * self._costs.mean()
            self._n_failed_splits[heavy[~is_splittable]] = _MAX_FAILED_SPLITS
            self._offsets[heavy] = 0
            heavy, light = heavy[is_splittable], light[: is_splittable.sum()]
        if not len(heavy):
            return heavy
        # A hyperplane through the mean divides the weight evenly, whereas 2-means may isolate a few outliers.
        first, second = (backend.take_rows(splits.halves, heavy + np.uint32(start)) for start in (0, k))
        self.centers, means = stack_matrices(backend, [self.centers]), backend.take_rows(self._means, heavy)
        for labels, scale in ((heavy, _HALF_DISTANCE), (light, -_HALF_DISTANCE)):
            halves = move_rows(backend, first, AffineMaps(second, means, np.full(len(heavy), scale)))
            backend.copy_rows(
                select_all_rows(self._problem.project_centers(halves)), IndexedRows(self.centers, labels)
            )
        self._last_splits = np.stack([heavy, light])
        self._offsets[light] = 0
        self.labels = self._problem.steps.take_labels(self._find_replacements(light), self.labels)
        return heavy

    def _find_replacements(self, relocated: np.ndarray) -> np.ndarray:
        """Map each label to itself or, if it is `relocated`, to its nearest neighbor that is not."""
        assert self._partition.neighbors is not None
        replacements, neighbors = (
            make_row_indices(len(self._weights)),
            self._partition.neighbors.entries[relocated],
        )
        replacements[relocated] = neighbors[
            np.arange(len(relocated)), np.isin(neighbors, relocated).argmin(axis=1)
        ]
        return replacements


def _seed_centers_around_median(points: np.ndarray, count: int) -> np.ndarray | None:
    """Return `count` centers that divide `points` by direction from their median, or None if most coincide.

    The centers are equally far from the median, so that none of them is nearest to most points.
    """
    if len(points) < 2 * count:
        return None
    median = np.median(points, axis=0)
    radii = np.linalg.norm(points - median, axis=1)
    if not (radius := np.median(radii)):
        return None
    chosen = np.flatnonzero(radii > 0)[:count]
    return median + (points[chosen] - median) * (_HALF_DISTANCE * radius / radii[chosen, None])
