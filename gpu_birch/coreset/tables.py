"""The assignment of CFs to clusters, per-cluster totals, and their conversion to DataFrames."""

from typing import Any, NamedTuple, Self

import numpy as np

from gpu_birch.coreset.protocol import CoresetLike
from gpu_birch.host.scaling import apply_scale
from gpu_birch.io.tables.columns import deduplicate_names

NOISE = -1


class ClusterTable(NamedTuple):
    """Arrays of shape (n_clusters,). The field names are the columns of `cluster_table()`."""

    weight: np.ndarray
    share: np.ndarray
    radius: np.ndarray  # In the units of `transform`; NaN for a cluster of weight 0.
    cost: np.ndarray
    n_cfs: np.ndarray


class Clustering(NamedTuple):
    """An assignment of each CF of `coreset` to one center."""

    coreset: CoresetLike
    centers: np.ndarray  # (n_clusters, n_features)
    labels: np.ndarray  # (n_clusters,), the label of each center.
    center_indices: np.ndarray  # (n_cfs,), the index into `centers` of each CF, or NOISE.
    costs: np.ndarray  # (n_cfs,), the cost of each CF at its center.
    finer: "Clustering | None" = None  # The assignment of `coreset.finer`, if that exists.

    @property
    def finest(self) -> "Clustering":
        return self.finer or self

    @classmethod
    def from_centers(cls, coreset: CoresetLike, centers: np.ndarray) -> Self:
        finer = None if coreset.finest is coreset else cls.from_centers(coreset.finest, centers)
        return cls(coreset, centers, np.arange(len(centers)), *coreset.nearest(centers), finer)

    @classmethod
    def from_labels(cls, coreset: CoresetLike, centers: np.ndarray, cf_labels: np.ndarray) -> Self:
        """Assign by `cf_labels` (negative for noise). `centers` has one row per distinct label, ascending."""
        mask = cf_labels >= 0
        center_indices, costs = np.full(len(coreset), NOISE), np.zeros(len(coreset))
        labels, center_indices[mask] = np.unique(cf_labels[mask], return_inverse=True)
        offsets = apply_scale(coreset.points[mask] - centers[center_indices[mask]], coreset.scale)
        costs[mask] = coreset.weights[mask] * np.einsum("ij,ij->i", offsets, offsets) + coreset.sse[mask]
        return cls(coreset, centers, labels, center_indices, costs * coreset.cost_scale)

    def to_table(self) -> ClusterTable:
        finest = self.finest
        weight, cost = finest._sum_by_cluster(finest.coreset.weights), finest._sum_by_cluster(finest.costs)
        mean_cost = np.divide(cost, weight, out=np.full(len(cost), np.nan), where=weight > 0)
        radius = mean_cost if self.coreset.metric == "cosine" else np.sqrt(mean_cost)
        n_cfs = self._sum_by_cluster(np.ones(len(self.coreset))).astype(int)
        return ClusterTable(weight, weight / self.coreset.weights.sum(), radius, cost, n_cfs)

    def _sum_by_cluster(self, values: np.ndarray) -> np.ndarray:
        mask = self.center_indices != NOISE
        return np.bincount(self.center_indices[mask], values[mask], len(self.centers)).astype(float)


def compute_rounding_costs(points: np.ndarray, coreset: CoresetLike) -> np.ndarray:
    """Return, for each row of `points`, the largest cost that rounding to `coreset.dtype` can cause."""
    points = apply_scale(points, coreset.scale)
    return np.einsum("ij,ij->i", points, points, dtype=float) * float(4 * np.finfo(coreset.dtype).eps) ** 2


def get_feature_names(coreset: CoresetLike) -> list[str]:
    if coreset.feature_names is None:
        return [f"x{feature}" for feature in range(coreset.points.shape[1])]
    return [str(name) for name in coreset.feature_names]


def build_coreset_frame(coreset: CoresetLike) -> Any:
    columns = deduplicate_names([*get_feature_names(coreset), "weight", "sse"])
    values = np.column_stack([coreset.points, coreset.weights, coreset.sse])
    return import_pandas().DataFrame(values, columns=columns, copy=False)


def build_cluster_frame(clustering: Clustering) -> Any:
    return (
        import_pandas().DataFrame(clustering.to_table()._asdict(), clustering.labels).rename_axis("cluster")
    )


def import_pandas() -> Any:
    try:
        import pandas
    except ImportError as error:
        raise ImportError(f'{error}; install pandas, or the "plot" extra of gpu_birch') from error
    return pandas
