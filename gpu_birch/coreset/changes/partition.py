"""Partitions the data of two models by the clusters of one, and estimates weight fractions and means."""

from typing import NamedTuple

import numpy as np

from gpu_birch.coreset.changes import significance
from gpu_birch.coreset.changes.significance import Moments, Shares, WeightedRows
from gpu_birch.coreset.changes.snapshot import Assignment, ModelSnapshot


class Partition(NamedTuple):
    """The data of both models, divided among the clusters of one of them."""

    old: Assignment
    new: Assignment
    old_shares: np.ndarray
    new_shares: np.ndarray
    before: Shares
    after: Shares  # Estimated on the added rows if the new model is a later snapshot, else on all its rows.

    @property
    def odds_ratios(self) -> np.ndarray:
        before, after = self.before.values, self.after.values
        return (after * (1 - before) + 1e-12) / (before * (1 - after) + 1e-12)


def build_partition(
    model: ModelSnapshot, old: ModelSnapshot, new: ModelSnapshot, shared_rows: np.ndarray | None
) -> Partition:
    """Assign the points of `old` and `new` to the clusters of `model`, and estimate weight fractions."""
    k, old_assignment = len(model.centers), model.assign_rows(old.points.rows)
    if shared_rows is None:
        new_assignment = model.assign_rows(new.points.rows)
    else:
        sources = np.append(shared_rows, np.full(len(new.points.rows) - len(shared_rows), -1))
        new_assignment = Assignment(*(array[sources] for array in old_assignment))
        for array, values in zip(
            new_assignment, model.assign_rows(new.points.rows[sources < 0]), strict=True
        ):
            array[sources < 0] = values
    before, after = (
        Shares.from_points(side.clusters, snapshot.points.weights, _compute_variances(snapshot, side), k)
        for snapshot, side in ((old, old_assignment), (new, new_assignment))
    )
    partition = Partition(old_assignment, new_assignment, before.values, after.values, before, after)
    if shared_rows is None:
        return partition
    return partition._replace(after=_estimate_added_fractions(old, new, partition, shared_rows))


def exclude_old_points(partition: Partition, old: ModelSnapshot, indices: np.ndarray) -> Partition:
    k, assignment = len(partition.old_shares), partition.old._replace(clusters=partition.old.clusters.copy())
    assignment.clusters[indices] = k
    before = Shares.from_points(
        assignment.clusters, old.points.weights, _compute_variances(old, assignment), k
    )
    return partition._replace(old=assignment, old_shares=before.values, before=before)


def _compute_boundary_variances(snapshot: ModelSnapshot, assignment: Assignment) -> np.ndarray:
    """Return the variance that each point adds to its cluster's weight, if its CF may overlap another."""
    points = snapshot.points
    if not snapshot.has_bounds:
        return points.weights**2
    with np.errstate(all="ignore"):
        overlaps = np.exp(-(assignment.margins**2) / (2 * points.cf_variances))
    return points.weights**2 * np.where(points.cf_variances > 0, overlaps, 0) * (1 - points.probabilities)


def _compute_variances(snapshot: ModelSnapshot, assignment: Assignment) -> np.ndarray:
    """Return `_compute_boundary_variances` plus the sampling variance of the stream."""
    row_weights = np.full(len(snapshot.points.weights), snapshot.row_weight)
    row_weights[: len(snapshot.points.sample_weights)] = snapshot.points.sample_weights
    return snapshot.points.weights * row_weights + _compute_boundary_variances(snapshot, assignment)


def _estimate_added_fractions(
    old: ModelSnapshot, new: ModelSnapshot, partition: Partition, shared_rows: np.ndarray
) -> Shares:
    """Estimate each cluster's added fraction from the sample or, if more precise, the weight difference."""
    k = len(partition.old_shares)
    decay = 2 ** ((old.row_count - new.row_count) / new.half_life) if new.half_life else 1
    old_total, new_total = decay * old.points.weights.sum(), new.points.weights.sum()
    if (added_total := new_total - old_total) <= 1e-9 * new_total:  # The added rows have zero weight.
        return Shares(partition.old_shares, np.ones(k))
    values = np.clip(
        (partition.new_shares * new_total - partition.old_shares * old_total) / added_total, 0, 1
    )
    old_noise, new_noise = (
        np.bincount(side.clusters, _compute_boundary_variances(snapshot, side), k)[:k]
        for snapshot, side in ((old, partition.old), (new, partition.new))
    )
    # Without a sample, the mean weight of the added rows may differ from the model's.
    row_units = np.maximum(new.row_weight / added_total, 1 / (new.row_count - old.row_count))
    null_values = np.maximum(np.maximum(values, partition.old_shares), row_units)
    units = row_units + (decay**2 * old_noise + new_noise) / added_total**2 / null_values
    if len(added := np.flatnonzero(shared_rows < 0)):
        rows = _select_sampled_rows(new, partition.new, added)
        sampled = Shares.from_points(rows.clusters, rows.weights, rows.variances, k)
        use_sample = sampled.units <= 2 * units
        values, units = (
            np.where(use_sample, sampled.values, values),
            np.where(use_sample, sampled.units, units),
        )
    return Shares(values, units)


def _select_sampled_rows(
    snapshot: ModelSnapshot, assignment: Assignment, indices: np.ndarray
) -> WeightedRows:
    weights = snapshot.points.sample_weights[indices] / snapshot.points.probabilities[indices]
    clusters = assignment.clusters[indices]
    return WeightedRows(snapshot.points.rows, indices, clusters, weights, weights**2, np.zeros(len(indices)))


def _select_all_points(snapshot: ModelSnapshot, assignment: Assignment) -> WeightedRows:
    """Select the sample or, if there is none, the CFs."""
    points, indices = snapshot.points, np.arange(len(snapshot.points.sample_ids) or len(assignment.clusters))
    if len(snapshot.points.sample_ids):
        return _select_sampled_rows(snapshot, assignment, indices)
    variances = _compute_variances(snapshot, assignment)
    return WeightedRows(
        points.rows, indices, assignment.clusters, points.weights, variances, points.cf_variances
    )


def compare_cluster_means(
    old: ModelSnapshot, new: ModelSnapshot, current: Partition, shared_rows: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    before = _select_all_points(old, current.old)
    if shared_rows is None or not len(shared_rows):
        after = _select_all_points(new, current.new)
    else:
        after = _select_sampled_rows(new, current.new, np.flatnonzero(shared_rows < 0))
    moments = (Moments.from_rows(rows, new.centers, new.assigner.scale) for rows in (before, after))
    return significance.compare_means(*moments)


def compute_radii(snapshot: ModelSnapshot, assignment: Assignment) -> np.ndarray:
    """Return the root mean square distance of each cluster's rows to its center, or 0 if it is empty."""
    points, k = snapshot.points, len(snapshot.centers)
    costs = assignment.squared_distances + points.cf_variances * (points.probabilities == 0)
    weights = np.bincount(assignment.clusters, points.weights, k)[:k]
    return np.sqrt(
        np.bincount(assignment.clusters, points.weights * costs, k)[:k] / np.maximum(weights, 1e-300)
    )
