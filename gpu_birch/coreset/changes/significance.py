"""Two-sample tests of the weight fraction and of the mean of each cluster."""

from typing import NamedTuple, Self

import numpy as np
from scipy import sparse, special
from sklearn.utils import gen_batches

from gpu_birch.host.scaling import apply_scale

FALSE_DISCOVERY_RATE = 0.02
_MIN_ROWS_FOR_MEAN = 5  # The effective row count below which a mean is not tested.
# Squared distances have heavier tails than a Gaussian's, so the test assumes fewer dimensions.
_DIMENSION_FACTOR = 0.5
_BATCH_VALUE_COUNT = 1 << 18


class Shares(NamedTuple):
    """Estimated weight fractions, of shape (n_clusters,). Their variance is `values * units`."""

    values: np.ndarray
    units: np.ndarray  # The weight fraction of one independent observation.

    @classmethod
    def from_points(cls, clusters: np.ndarray, weights: np.ndarray, variances: np.ndarray, k: int) -> Self:
        total = weights.sum()
        unit = variances.sum() / total  # The prior, which applies to a cluster without points.
        sums, variance_sums = (np.bincount(clusters, values, k)[:k] for values in (weights, variances))
        return cls(sums / total, (variance_sums + unit * unit) / (sums + unit) / total)


def compute_fraction_p_values(before: Shares, after: Shares) -> np.ndarray:
    """Return two-sided p-values for equal fractions: a conditional binomial test of two Poisson counts."""
    count_before, count_after = before.values / before.units, after.values / after.units
    probability = before.units / (before.units + after.units)
    upper_tail = special.betainc(count_after + 1e-12, count_before + 1, probability)
    lower_tail = special.betainc(count_before + 1e-12, count_after + 1, 1 - probability)
    return np.minimum(2 * np.minimum(upper_tail, lower_tail), 1)


class WeightedRows(NamedTuple):
    """The rows at `indices` of `rows`. The other arrays have the shape of `indices`."""

    rows: np.ndarray
    indices: np.ndarray
    clusters: np.ndarray
    weights: np.ndarray
    variances: np.ndarray  # The variance of each weight.
    inner_variances: np.ndarray  # The mean squared distance of the rows that a centroid represents.


class Moments(NamedTuple):
    """The moments of each cluster's rows, in scaled units. All shapes are (n_clusters, ...)."""

    means: np.ndarray  # The mean's offset from the cluster center.
    variances: np.ndarray  # The trace of the covariance matrix.
    counts: np.ndarray  # The effective row count.
    squared_covariances: np.ndarray  # The trace of the squared covariance matrix.

    @classmethod
    def from_rows(cls, points: WeightedRows, centers: np.ndarray, scale: np.ndarray | None) -> Self:
        k, n_features = centers.shape
        order = np.argsort(points.clusters, kind="stable")[: np.count_nonzero(points.clusters < k)]
        clusters, weights = points.clusters[order], points.weights[order]
        totals = np.bincount(clusters, weights, k)
        fractions = weights / totals[clusters]
        means, norms, products = np.zeros((k, n_features)), np.zeros(len(order)), np.zeros(len(order))
        is_complete = np.zeros(len(order), bool)  # Whether a product's four rows are in one cluster.
        for batch in gen_batches(len(order), _BATCH_VALUE_COUNT // n_features + 16) if len(order) else ():
            first, last = clusters[batch][[0, -1]]
            offsets = apply_scale(points.rows[points.indices[order[batch]]] - centers[clusters[batch]], scale)
            boundaries = clusters[batch].searchsorted(np.arange(first, last + 2))
            averaging = fractions[batch].astype(offsets.dtype), np.arange(len(offsets)), boundaries
            means[first : last + 1] += sparse.csr_array(averaging) @ offsets
            norms[batch] = np.vecdot(offsets, offsets)
            differences = np.diff(offsets, axis=0)
            products[batch][3:] = np.vecdot(differences[2:], differences[:-2]) / 2
            is_complete[batch][3:] = clusters[batch][3:] == clusters[batch][:-3]
        # For independent rows a, b, c and d, the expected ((a - b)·(c - d) / 2)² is the squared covariance.
        product_counts = np.maximum(np.bincount(clusters, is_complete, k), 1)
        variances = np.bincount(clusters, fractions * (norms + points.inner_variances[order]), k)
        weight_variances = np.bincount(clusters, points.variances[order], k)
        return cls(
            means,
            np.maximum(variances - np.vecdot(means, means), 0),
            np.divide(totals**2, weight_variances, out=np.zeros(k), where=weight_variances > 0),
            np.bincount(clusters, is_complete * products**2, k) / product_counts,
        )


def compare_means(before: Moments, after: Moments) -> tuple[np.ndarray, np.ndarray]:
    """Return p-values for equal means, and the distances between the means in radii, net of sampling noise.

    The squared distance is tested against an F distribution with the cluster's effective dimension.
    """
    n_before, n_after = (np.maximum(moments.counts, 2) for moments in (before, after))
    dof = n_before + n_after - 2
    variances = (n_before * before.variances + n_after * after.variances) / dof
    separate_noise = before.variances / (n_before - 1) + after.variances / (n_after - 1)
    noise = np.maximum(variances * (1 / n_before + 1 / n_after), separate_noise)
    offsets = after.means - before.means
    squared_distances = np.vecdot(offsets, offsets)
    with np.errstate(all="ignore"):  # A cluster of equal rows has zero variance.
        dimensions = np.nan_to_num(_DIMENSION_FACTOR * before.variances**2 / before.squared_covariances)
        dimensions = np.where(before.squared_covariances > 0, dimensions, 1)
        dimensions = np.clip(dimensions, 1, max(_DIMENSION_FACTOR * offsets.shape[1], 1))
        p_values = special.fdtrc(dimensions, dimensions * dof, squared_distances / noise)
        distances = np.sqrt(np.maximum(squared_distances - noise, 0) / variances)
    is_testable = (np.minimum(before.counts, after.counts) >= _MIN_ROWS_FOR_MEAN) & ~np.isnan(p_values)
    return np.where(is_testable, p_values, 1), distances


def find_significance_level(p_values: np.ndarray) -> float:
    """Return the largest significant p-value, or -1, by the Benjamini-Hochberg procedure."""
    p_values = np.sort(p_values)
    limits = FALSE_DISCOVERY_RATE * np.arange(1, len(p_values) + 1) / len(p_values)
    return float(p_values[p_values <= limits].max(initial=-1))
