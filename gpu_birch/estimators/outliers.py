"""Outlier scores: the distance to the nearest reference points, calibrated on the model's own rows."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from gpu_birch.coreset.changes import SnapshotPoints
from gpu_birch.coreset.keywords import compute_group_ranks
from gpu_birch.coreset.tables import NOISE, Clustering, compute_rounding_costs
from gpu_birch.estimators.snapshots import copy_snapshot_points
from gpu_birch.estimators.stream import Stream
from gpu_birch.host.assignment import Assigner, Solution

# A CF with zero SSE and more than this multiple of the mean weight is treated as duplicate rows.
_MAX_SINGLE_ROW_WEIGHT_RATIO = 4
# Relative to the last neighbor's cost. Sampled rows are stored with reduced precision.
_SELF_MATCH_COST_RATIO = 1e-5
# With fewer reference points, only one neighbor is used.
_N_NEIGHBORS, _MIN_REFERENCES_FOR_NEIGHBORS = 3, 100
_MAX_EXACT_REFERENCES = 200_000  # An approximate search may miss neighbors, causing false positives.
# This fraction of the cost at the nearest center is added, to rank rows that have duplicates.
_CENTER_COST_FRACTION = 1e-4
_CALIBRATION_SIZE, _MIN_CALIBRATION_SIZE_PER_CLUSTER = 4096, 8
# Distances are divided by this quantile of the clusters' mean distances, or by less in a much denser cluster.
# Smaller density differences are preserved: in embeddings, new topics are nearest to the sparser clusters.
_WIDE_CLUSTER_QUANTILE, _MAX_IGNORED_DISTANCE_RATIO = 0.8, 2
_HIGH_QUANTILE, _HIGH_SCORE = 0.99, 2.0
_MIN_QUANTILE_ROW_COUNT, _MAX_EXPONENT = 200, 8


class OutlierScorer:
    """Scores rows against reference points: the sampled rows, and the centroids of CFs without any."""

    def __init__(self, clustering: Clustering, references: SnapshotPoints) -> None:
        coreset, cosine = clustering.coreset, clustering.coreset.metric == "cosine"
        clusters = clustering.center_indices[references.cfs]
        retained = np.flatnonzero(clusters != NOISE) if NOISE in clusters else slice(None)
        points, weights, self._clusters = (
            references.rows[retained],
            references.weights[retained],
            clusters[retained],
        )
        assigner = Assigner(points, cosine, coreset.scale)
        self._assigner = assigner if len(points) <= _MAX_EXACT_REFERENCES else assigner.approximate
        self._center_assigner = Assigner(clustering.centers, cosine, coreset.scale).approximate
        self._rounding_costs = compute_rounding_costs(points, coreset)
        self._mean_costs = references.cf_variances[retained] * coreset.cost_scale
        is_sampled = references.probabilities[retained] > 0
        is_light = weights <= _MAX_SINGLE_ROW_WEIGHT_RATIO * weights.mean()
        self._is_single_row = is_sampled | is_light & (self._mean_costs <= self._rounding_costs)

        candidates = np.flatnonzero(is_sampled if is_sampled.any() else weights > 0)
        count = max(_CALIBRATION_SIZE // len(clustering.centers), _MIN_CALIBRATION_SIZE_PER_CLUSTER)
        indices = candidates[_sample_per_cluster(self._clusters[candidates], count)]
        indices = indices[
            points[indices].any(axis=1) | (not cosine)
        ]  # A centroid of unit vectors may be zero.
        distances, clusters = self._compute_distances(points[indices], "cpu")[0], self._clusters[indices]
        distances = np.where(self._is_single_row[indices], distances, np.sqrt(self._mean_costs[indices]))
        weights = weights[indices] / np.bincount(clusters, weights[indices])[clusters]
        self._typical_distances = _compute_typical_distances(clustering, clusters, distances, weights)

        # The ratios at which the score is 1 and `_HIGH_SCORE`. CFs do not store the distribution of ratios.
        self._median_ratio, self._high_ratio = 1.0, _HIGH_SCORE
        if np.count_nonzero(is_sampled) >= _MIN_QUANTILE_ROW_COUNT:
            weights *= np.bincount(self._clusters, references.weights[retained])[clusters]
            ratios = distances / self._typical_distances[clusters]
            median, high = np.quantile(ratios, [0.5, _HIGH_QUANTILE], weights=weights, method="inverted_cdf")
            if median > 0:
                self._median_ratio = median
                self._high_ratio = max(high, median * _HIGH_SCORE ** (1 / _MAX_EXPONENT))

    def score_rows(self, rows: Any, device: str) -> np.ndarray:
        """Return float64 scores of shape (n_rows,) for `rows` of shape (n_rows, n_features)."""
        distances, nearest = self._compute_distances(rows, device)
        ratios = distances / self._typical_distances[self._clusters[nearest]] / self._high_ratio
        exponent = np.log(_HIGH_SCORE) / np.log(self._high_ratio / self._median_ratio)
        # The score is a power law up to `_HIGH_SCORE`, then linear, so it neither saturates nor overflows.
        excess = max(exponent, 1) * np.maximum(ratios - 1, 0)
        return _HIGH_SCORE * (np.minimum(ratios, 1) ** exponent + excess)

    def _compute_distances(self, rows: Any, device: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the RMS distance to each row's nearest reference points, and the nearest one's index."""
        count = _N_NEIGHBORS if len(self._clusters) >= _MIN_REFERENCES_FOR_NEIGHBORS else 1
        neighbors, costs = self._assigner.rank_centers(rows, device, min(count + 1, len(self._clusters)))
        nearest, is_single_row = neighbors[:, 0], self._is_single_row[neighbors]
        tolerances = self._rounding_costs[nearest] + _SELF_MATCH_COST_RATIO * costs[:, -1]
        is_self_match = is_single_row[:, 0] & (costs[:, 0] <= tolerances)
        # A CF of several rows provides all remaining neighbors.
        for rank in range(1, costs.shape[1]):
            is_after_cf = ~is_single_row[:, :rank].all(axis=1)
            costs[is_after_cf, rank] = costs[is_after_cf, rank - 1]
        min_costs = np.where(is_self_match, costs[:, -count:].mean(axis=1), costs[:, :count].mean(axis=1))
        center_costs = self._center_assigner.find_nearest_center(rows, device)[1]
        return np.sqrt(min_costs + _CENTER_COST_FRACTION * center_costs), nearest


_scorer_cache: WeakKeyDictionary[Solution, OutlierScorer] = WeakKeyDictionary()


def get_scorer(
    solution: Solution, stream: Stream, build_clustering: Callable[[], Clustering]
) -> OutlierScorer:
    """Return the scorer for `solution`. It is built on first use and cached for the solution's lifetime."""
    if solution not in _scorer_cache:
        _scorer_cache[solution] = OutlierScorer(build_clustering(), copy_snapshot_points(stream))
    return _scorer_cache[solution]


def _compute_typical_distances(
    clustering: Clustering, clusters: np.ndarray, distances: np.ndarray, fractions: np.ndarray
) -> np.ndarray:
    """Return the divisor (n_clusters,) of distances. The `fractions` of each cluster's points sum to 1."""
    table, k = clustering.to_table(), len(clustering.centers)
    mean_costs = np.divide(table.cost, table.weight, out=np.zeros(k), where=table.weight > 0)
    rounding_costs = compute_rounding_costs(clustering.centers, clustering.coreset)
    # Two rows of one cluster are at most about two radii apart.
    means = np.minimum(np.bincount(clusters, fractions * distances, k), 2 * np.sqrt(mean_costs))
    if not (has_spread := (mean_costs > rounding_costs) & (means > 0)).any():
        return np.sqrt(np.maximum(rounding_costs, 1e-100))
    overall = np.quantile(
        means[has_spread], _WIDE_CLUSTER_QUANTILE, weights=table.weight[has_spread], method="inverted_cdf"
    )
    ratios = np.where(has_spread, means / overall, 1)
    return overall * np.clip((_MAX_IGNORED_DISTANCE_RATIO * ratios) ** 2, np.minimum(ratios, 1), 1)


def _sample_per_cluster(clusters: np.ndarray, max_count: int) -> np.ndarray:
    """Return the indices of at most `max_count` random members of each cluster."""
    order = np.lexsort((np.random.default_rng(0).random(len(clusters)), clusters))
    return order[compute_group_ranks(clusters[order]) < max_count]
