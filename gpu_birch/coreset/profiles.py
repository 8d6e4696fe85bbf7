"""Per-cluster statistics for display: size, radius and the features that deviate most from the mean."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from sklearn.utils import gen_batches

from gpu_birch.coreset.protocol import CoresetLike
from gpu_birch.coreset.tables import Clustering, compute_rounding_costs, get_feature_names
from gpu_birch.host.scaling import apply_scale

N_DISTINCTIVE_FEATURES = 3  # Features listed in a cluster's one-line description.
# Input with more unnamed features is treated as an embedding, whose features are not shown.
_MAX_UNNAMED_FEATURES = 32
_MIN_Z_SCORE = 0.3  # A feature with a smaller absolute z-score is not distinctive.
_DOMINANT_VARIANCE_FRACTION = 0.5
_BATCH_VALUE_COUNT = 1 << 20  # Bounds the temporary arrays of the variance computation.


class ColumnStatistics(NamedTuple):
    name: str
    mean: float
    std: float

    def format_rounded(self, value: float) -> str:
        """Round `value`, which may be a year, to two significant digits of `std`, without separators."""
        scale = self.std or abs(value) / 100
        decimals = max(1 - math.floor(math.log10(scale)), 0) if scale else 0
        return f"{value:z.{decimals}f}" if decimals < 8 and abs(value) < 1e15 else f"{value:.6g}"

    def format_exact(self, value: float) -> str:
        """Format a value of an input row with at least six significant digits."""
        return f"{value:.0f}" if 1e5 <= abs(value) < 1e15 else f"{value:z.6g}"


class ClusterProfile(NamedTuple):
    center_index: int
    label: int
    weight: float
    weight_fraction: float
    radius: float
    center: np.ndarray
    z_scores: np.ndarray  # (center - mean) / std for each column.
    is_single_point: bool  # All rows of the cluster are equal, so `center` is an input row.

    def find_distinctive_features(self, count: int) -> np.ndarray:
        """Return the indices of the `count` features with the largest absolute z-scores."""
        return np.argsort(-np.abs(self.z_scores), kind="stable")[:count]

    def format_features(self, columns: list[ColumnStatistics]) -> str:
        return ", ".join(
            f"{'high' if self.z_scores[i] > 0 else 'low'} {columns[i].name} "
            f"({columns[i].format_rounded(self.center[i])})"
            for i in self.find_distinctive_features(N_DISTINCTIVE_FEATURES)
            if abs(self.z_scores[i]) >= _MIN_Z_SCORE
        )


class ClusterProfiles(NamedTuple):
    largest: list[ClusterProfile]  # In descending order of weight.
    weights: np.ndarray  # (n_clusters,), including the clusters that are not in `largest`.
    columns: list[ColumnStatistics]  # Empty for an embedding.
    warning: str | None
    weights_are_row_counts: bool


def compute_profiles(
    clustering: Clustering, max_count: int, preferred_labels: Sequence[int] = ()
) -> ClusterProfiles:
    """Compute the profiles of `max_count` clusters: those with `preferred_labels`, then the largest."""
    coreset, table = clustering.coreset, clustering.to_table()
    indices = np.lexsort((-table.weight, ~np.isin(clustering.labels, preferred_labels)))[:max_count]
    indices = indices[np.lexsort((indices, -table.weight[indices]))]
    centers = clustering.centers[indices].astype(float)
    columns, z_scores, warning = [], np.empty((len(indices), 0)), None
    if _is_tabular(coreset):
        mean, std = _compute_mean_and_std(coreset.finest)
        z_scores = np.divide(centers - mean, std, out=np.zeros_like(centers), where=std > 0)
        columns = list(map(ColumnStatistics, get_feature_names(coreset), mean, std))
        warning = _format_variance_warning(coreset, std)
    is_single_point = table.cost[indices] <= table.weight[indices] * compute_rounding_costs(centers, coreset)
    statistics = [values[indices] for values in (clustering.labels, table.weight, table.share, table.radius)]
    largest = list(map(ClusterProfile, indices.tolist(), *statistics, centers, z_scores, is_single_point))
    return ClusterProfiles(largest, table.weight, columns, warning, _are_weights_row_counts(coreset))


def _are_weights_row_counts(coreset: CoresetLike) -> bool:
    """Return False if `half_life`, `sample_weight` or sampling made the CF weights differ from row counts."""
    weights = coreset.weights
    return bool(weights.sum() == coreset.description.get("n_samples_seen") and (weights % 1 == 0).all())


def _compute_mean_and_std(coreset: CoresetLike) -> tuple[np.ndarray, np.ndarray]:
    fractions = coreset.weights / coreset.weights.sum()
    mean = fractions @ coreset.points
    batches = gen_batches(len(coreset), _BATCH_VALUE_COUNT // len(mean) + 1)
    variance = sum(fractions[batch] @ np.square(coreset.points[batch] - mean) for batch in batches)
    return mean, np.where(np.ptp(coreset.points, axis=0) > 0, np.sqrt(variance), 0)


def _is_tabular(coreset: CoresetLike) -> bool:
    return coreset.feature_names is not None or coreset.points.shape[1] <= _MAX_UNNAMED_FEATURES


def format_dominant_column_warning(coreset: CoresetLike, names: Sequence[str] = ()) -> str | None:
    """Return a warning if one column accounts for most of the variance. `names` overrides feature names."""
    if not len(coreset) or not _is_tabular(coreset):
        return None
    return _format_variance_warning(coreset, _compute_mean_and_std(coreset.finest)[1], names)


def _format_variance_warning(coreset: CoresetLike, std: np.ndarray, names: Sequence[str] = ()) -> str | None:
    variance = np.square(apply_scale(std, coreset.scale))
    max_index, total_variance = int(variance.argmax()), variance.sum()
    # One of two columns has at least half of the variance, so the threshold is higher for few columns.
    if variance[max_index] <= max(_DOMINANT_VARIANCE_FRACTION, 1.8 / len(variance)) * total_variance:
        return None
    name = (names or get_feature_names(coreset))[max_index]
    return (
        f"{name} holds {variance[max_index] / total_variance:.0%} of the variance, so the clusters "
        "mostly follow it. If the columns have different units, standardize them with --scale, or in Python "
        "with scale=True."
    )
