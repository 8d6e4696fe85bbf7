"""The 2-d coordinates of the report's map. No coordinate reveals an input row."""

from typing import NamedTuple

import numpy as np
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE
from threadpoolctl import threadpool_limits

from gpu_birch.coreset.tables import Clustering
from gpu_birch.host.scaling import apply_scale
from gpu_birch.plot import common

_BINS_PER_AXIS = 56
_MAX_TSNE_POINTS = 2000  # t-SNE takes about 1 ms per point.
# With more clusters, too few points per cluster remain, so only centers are shown.
_MAX_CLUSTERS_WITH_POINTS = 150
_PCA_COMPONENTS = 50  # Preserves nearest neighbors and speeds up t-SNE.
# High-dimensional clusters overlap in 2-d unless each point is moved toward its center by `_SHRINKAGE`.
# At a low effective dimension, shrinkage would create gaps that are not in the data.
_SHRINKAGE, _MIN_SHRINKAGE_DIMENSION = 0.15, 8


class Layout(NamedTuple):
    """Map coordinates. A cluster's rank is its index among the displayed clusters."""

    centers: np.ndarray  # (n_displayed_clusters, 2)
    points: np.ndarray  # (n_points, 2)
    point_ranks: np.ndarray  # (n_points,), the rank of each point's cluster.
    point_weights: np.ndarray  # (n_points,)
    has_axes: bool
    has_shrinkage: bool = False


def compute_layout(clustering: Clustering, center_indices: np.ndarray) -> Layout:
    """Compute the layout of the clusters at `center_indices` in `clustering.centers`."""
    clustering = clustering.finest
    ranks = np.full(len(clustering.centers) + 1, -1)  # The last entry is indexed by NOISE.
    ranks[center_indices] = np.arange(len(center_indices))
    cf_ranks = ranks[clustering.center_indices]
    compute = _compute_histogram_layout if clustering.centers.shape[1] <= 2 else _compute_tsne_layout
    return compute(clustering, clustering.centers[center_indices].astype(float), cf_ranks)


def _compute_histogram_layout(clustering: Clustering, centers: np.ndarray, cf_ranks: np.ndarray) -> Layout:
    """Use the one or two features as axes. Coordinates snap to bin centers, as a CF may be a single row."""
    coreset, is_displayed = clustering.coreset, cf_ranks >= 0
    points = coreset.points[is_displayed].astype(float, copy=False)
    extents = np.ptp(points, axis=0)
    # Rounding to a power of 1.2 prevents the bin size from revealing the exact range of the data.
    bin_size = 1.2 ** np.round(
        np.log(np.where(extents > 0, extents, _BINS_PER_AXIS) / _BINS_PER_AXIS) / np.log(1.2)
    )
    point_keys = np.column_stack([cf_ranks[is_displayed], np.floor(points / bin_size)])
    bin_keys, bin_indices = np.unique(point_keys, axis=0, return_inverse=True)
    weights = np.bincount(bin_indices.ravel(), coreset.weights[is_displayed])
    bins, centers = (bin_keys[:, 1:] + 0.5) * bin_size, (np.floor(centers / bin_size) + 0.5) * bin_size
    if points.shape[1] == 1:
        bins, centers = np.column_stack([bins, weights]), np.pad(centers, [(0, 0), (0, 1)])
    return Layout(centers, bins, bin_keys[:, 0].astype(int), weights, has_axes=True)


def _compute_tsne_layout(clustering: Clustering, centers: np.ndarray, cf_ranks: np.ndarray) -> Layout:
    """Embed `centers` and a weighted sample of the coreset's points with t-SNE."""
    coreset, k = clustering.coreset, len(centers)
    sample = np.flatnonzero(cf_ranks >= 0) if k <= _MAX_CLUSTERS_WITH_POINTS else np.empty(0, int)
    sample = sample[common.sample_by_weight(coreset.weights[sample], _MAX_TSNE_POINTS - k)]
    ranks = cf_ranks[sample]
    points = _reduce_dimensions(apply_scale(np.concatenate([centers, coreset.points[sample]]), coreset.scale))
    variances = points.var(axis=0)
    is_high_dimensional = variances.sum() ** 2 > _MIN_SHRINKAGE_DIMENSION * np.square(variances).sum()
    if has_shrinkage := len(sample) > 0 and is_high_dimensional:
        points[k:] += _SHRINKAGE * (points[ranks] - points[k:])
    positions = _run_tsne(points) if points.any() else np.zeros((len(points), 2))
    return Layout(positions[:k], positions[k:], ranks, coreset.weights[sample], False, has_shrinkage)


def _reduce_dimensions(points: np.ndarray) -> np.ndarray:
    if not np.ptp(points, axis=0).any():
        return np.zeros_like(points)
    points = points - points.mean(axis=0)
    points /= np.abs(points).max()
    return PCA(min(_PCA_COMPONENTS, *points.shape), random_state=0).fit_transform(points)


def _run_tsne(points: np.ndarray) -> np.ndarray:
    perplexity = min(30, max((len(points) - 1) / 3, 1))
    with threadpool_limits(1, "openmp"):  # OpenMP gives little speedup here and is slow under CPU contention.
        return TSNE(perplexity=perplexity, max_iter=500, angle=0.7, random_state=0).fit_transform(points)
