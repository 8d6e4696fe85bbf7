"""The part of a model that a comparison reads, and the assignment of its points to clusters."""

from typing import NamedTuple, Self

import numpy as np

from gpu_birch.host.assignment import Assigner
from gpu_birch.host.scaling import apply_scale
from gpu_birch.host.summary import Features, SampledRows

_ID_TOLERANCE = 1e-13  # A relative tolerance, since each weight decay rounds the ids.
_CHECKED_ROW_COUNT = 64


class SnapshotPoints(NamedTuple):
    """The sampled rows, followed by the centroids of the CFs that have none."""

    rows: np.ndarray  # (n_points, n_features); the next four fields have shape (n_points,).
    cfs: np.ndarray
    weights: np.ndarray  # A CF's weight is divided among its sampled rows.
    cf_variances: np.ndarray  # The mean squared distance of the CF's rows to its centroid.
    probabilities: np.ndarray  # The row's sampling probability; 0 for a centroid.
    sample_weights: np.ndarray  # (n_sampled_rows,), the decayed weight of each row itself.
    sample_ids: np.ndarray  # (n_sampled_rows,)

    @classmethod
    def from_summary(cls, cfs: Features, sample: SampledRows) -> Self:
        weights = sample.weights / sample.probabilities
        sampled_weights = np.bincount(sample.cfs, weights, len(cfs.weights))
        unsampled = np.flatnonzero(sampled_weights == 0)
        cf_indices = np.append(sample.cfs, unsampled)
        return cls(
            np.concatenate([sample.rows, cfs.points[unsampled]], dtype=sample.rows.dtype),
            cf_indices,
            np.append(
                weights / sampled_weights[sample.cfs] * cfs.weights[sample.cfs], cfs.weights[unsampled]
            ),
            (cfs.sse / cfs.weights)[cf_indices],
            np.append(sample.probabilities, np.zeros(len(unsampled))),
            sample.weights,
            sample.ids,
        )


class Assignment(NamedTuple):
    """Points assigned to the clusters of one model. All shapes are (n_points,)."""

    clusters: np.ndarray  # Indices into `centers`, or `len(centers)` for noise.
    squared_distances: np.ndarray
    margins: np.ndarray  # A lower bound on the distance to the cluster's boundary.


class ModelSnapshot(NamedTuple):
    """A model's data. Rows and centers are in the input's units, and normalized under the cosine metric."""

    points: SnapshotPoints
    centers: np.ndarray  # (n_clusters, n_features)
    labels: np.ndarray  # (n_clusters,), ascending.
    assigner: Assigner  # Searches `centers`, or BIRCH's subclusters, by Euclidean distance.
    center_clusters: np.ndarray  # The cluster of each center of `assigner`, as in `Assignment.clusters`.
    row_count: int
    half_life: float | None
    has_bounds: bool  # Whether the CFs partition the stream.
    stream_id: str
    device: str

    @property
    def row_weight(self) -> float:
        """Estimate the weighted mean of the rows' weights, which is the variance of a unit of weight."""
        if len(self.points.sample_weights):
            return float(
                np.average(
                    self.points.sample_weights, weights=self.points.weights[: len(self.points.sample_ids)]
                )
            )
        return float(self.points.weights.sum() / min(self.row_count, self.half_life or np.inf))

    def assign_rows(self, rows: np.ndarray) -> Assignment:
        nearest, costs, second_costs = self.assigner.approximate.find_two_nearest_centers(rows, self.device)
        margins = (np.sqrt(np.maximum(second_costs, costs)) - np.sqrt(costs)) / 2
        clusters = self.center_clusters[nearest]
        if self.assigner.centers is not self.centers:
            centers = self.centers.take(self.center_clusters, axis=0, mode="clip")
            costs += np.square(apply_scale(self.assigner.centers - centers, self.assigner.scale)).sum(axis=1)[
                nearest
            ]
        return Assignment(clusters, costs, margins)


def find_shared_rows(old: ModelSnapshot, new: ModelSnapshot) -> np.ndarray | None:
    """Return each sampled row of `new` as an index into the sample of `old`, or -1 if it was added since.

    Return None unless `new` is a later snapshot of the stream of `old`.
    """
    if new.row_count <= old.row_count or new.half_life != old.half_life:
        return None
    indices = np.full(len(new.points.sample_ids), -1)
    if len(old.points.sample_ids):
        order = np.argsort(old.points.sample_ids)
        positions = old.points.sample_ids[order].searchsorted(new.points.sample_ids * (1 - _ID_TOLERANCE))
        candidates = order.take(positions, mode="clip")
        is_shared = np.abs(old.points.sample_ids[candidates] / new.points.sample_ids - 1) <= _ID_TOLERANCE
        indices[is_shared] = candidates[is_shared]
    if not len(shared := np.flatnonzero(indices >= 0)[-_CHECKED_ROW_COUNT:]):
        return indices if new.stream_id == old.stream_id else None
    # Ids depend only on the seed and the row index, so unrelated streams and forks can share them.
    old_rows, new_rows = old.points.rows[indices[shared]], new.points.rows[shared]
    errors, extents = (
        np.linalg.norm(apply_scale(offsets, new.assigner.scale), axis=1)
        for offsets in (new_rows - old_rows, new_rows - np.roll(old_rows, 1, axis=0))
    )
    if len(shared) == 1:
        return indices if new.stream_id == old.stream_id else None
    return indices if np.quantile(errors, 0.9) <= 0.01 * extents.mean() else None
