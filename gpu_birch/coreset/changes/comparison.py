"""Matches the clusters of two models by the data that they cover, and determines the status of each.

The data of both models is assigned to the same centers. So a status describes a change in the data, not
k-means converging to another local optimum on the same data.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from gpu_birch.coreset.changes import significance
from gpu_birch.coreset.changes.neighborhoods import scan_neighborhoods
from gpu_birch.coreset.changes.partition import (
    Partition,
    build_partition,
    compare_cluster_means,
    compute_radii,
    exclude_old_points,
)
from gpu_birch.coreset.changes.snapshot import ModelSnapshot, find_shared_rows
from gpu_birch.coreset.changes.table import NO_LABEL, STATUSES, ChangeTable
from gpu_birch.host.scaling import apply_scale

# Minimum effect sizes. In a large stream, negligible differences are statistically significant.
_MIN_ODDS_RATIO = 1.5
_MIN_MEAN_DISTANCE = 0.2  # In units of the cluster radius.
# Between unrelated models, a cluster without a predecessor is "new" only at this odds ratio or above.
_MIN_NEW_ODDS_RATIO = 3
_MIN_INHERITED_FRACTION = 1 / 3  # The minimum covered fraction of a predecessor's weight.


class _Findings(NamedTuple):
    """The significant differences. All fields except the last are masks over the current clusters."""

    is_grown: np.ndarray
    is_shrunk: np.ndarray
    is_moved: np.ndarray
    is_former_shrunk: np.ndarray


class _Geometry:
    def __init__(self, old: ModelSnapshot, new: ModelSnapshot, former: Partition, current: Partition) -> None:
        self._old, self._new = old, new
        self._old_radii, self._new_radii = compute_radii(old, former.old), compute_radii(new, current.new)

    def compare_centers(
        self, old_clusters: np.ndarray, clusters: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each pair's center distance / larger radius, and whether the distance > the radii's sum."""
        k = len(self._new_radii)
        pairs, inverse = np.unique(old_clusters.astype(np.int64) * k + clusters, return_inverse=True)
        offsets = apply_scale(
            self._new.centers[pairs % k] - self._old.centers[pairs // k], self._new.assigner.scale
        )
        distances = np.linalg.norm(offsets, axis=1)[inverse]
        radii = self._old_radii[old_clusters], self._new_radii[clusters]
        with np.errstate(all="ignore"):
            return np.where(distances > 0, distances / np.maximum(*radii), 0), distances > sum(radii)


def compare_snapshots(old: ModelSnapshot, new: ModelSnapshot) -> ChangeTable:
    shared_rows = find_shared_rows(old, new)
    is_later = shared_rows is not None
    former, current = (build_partition(model, old, new, shared_rows) for model in (old, new))
    geometry = _Geometry(old, new, former, current)
    current = exclude_old_points(current, old, _find_removed_points(former, current, geometry))
    is_grown, is_shrunk, is_moved, is_removed = _test_differences(old, new, former, current, shared_rows)

    predecessors, inherited_fractions = _find_predecessors(old, new, former, current, is_later)
    shifts, is_distant = geometry.compare_centers(predecessors, np.arange(len(predecessors)))
    is_disjoint, is_successor = (
        is_distant & (is_grown | is_moved),
        inherited_fractions >= _MIN_INHERITED_FRACTION,
    )
    is_new = is_disjoint | (
        is_grown & ~is_successor & (is_later | (current.odds_ratios >= _MIN_NEW_ODDS_RATIO))
    )
    is_removed[predecessors[is_successor & is_disjoint]] = True
    is_removed |= is_later & np.isin(old.labels, new.labels[is_new])
    is_removed[predecessors[is_successor & ~is_disjoint]] = False
    removed = np.flatnonzero(is_removed)

    statuses = np.select(
        [is_new, is_grown, is_shrunk, is_moved], ["new", "grown", "shrunk", "moved"], "stable"
    )
    # A cluster that replaces a distant one has no data in common with it, but may cover its Voronoi cell.
    replaced_shares = np.bincount(predecessors, current.after.values * is_disjoint, len(old.labels))
    added_shares = np.append(
        current.after.values, np.maximum(former.after.values - replaced_shares, 0)[removed]
    )
    table = ChangeTable(
        label=np.append(new.labels, np.full(len(removed), NO_LABEL)),
        previous_label=np.append(np.where(is_new, NO_LABEL, old.labels[predecessors]), old.labels[removed]),
        status=np.append(statuses, np.full(len(removed), "removed")),
        previous_share=np.append(current.old_shares * ~is_disjoint, former.old_shares[removed]),
        share=np.append(current.new_shares, np.zeros(len(removed))),
        added_share=added_shares if is_later else np.full(len(added_shares), np.nan),
        shift=np.append(np.where(is_new, np.nan, shifts), np.full(len(removed), np.nan)),
    )
    status_ranks = (table.status[:, None] == np.array(STATUSES)).argmax(axis=1)
    magnitudes = np.abs(added_shares - table.previous_share) * (table.status != "stable")
    order = np.lexsort((-magnitudes, status_ranks))
    return ChangeTable(*(column[order] for column in table if column is not None))


def _compute_former_p_values(former: Partition) -> np.ndarray:
    """Return the p-value of the decrease in each old cluster's weight fraction."""
    p_values = significance.compute_fraction_p_values(former.before, former.after)
    return np.where(former.odds_ratios <= 1 / _MIN_ODDS_RATIO, p_values, 1)


def _find_removed_points(former: Partition, current: Partition, geometry: _Geometry) -> np.ndarray:
    """Return the old points far from all current clusters whose cluster's weight fraction decreased."""
    p_values = _compute_former_p_values(former)
    vanished = np.flatnonzero(p_values <= significance.find_significance_level(p_values))
    is_noise = current.old.clusters == len(current.old_shares)
    indices = np.flatnonzero(np.isin(former.old.clusters, vanished) & ~is_noise)
    return indices[geometry.compare_centers(former.old.clusters[indices], current.old.clusters[indices])[1]]


def _test_differences(
    old: ModelSnapshot,
    new: ModelSnapshot,
    former: Partition,
    current: Partition,
    shared_rows: np.ndarray | None,
) -> _Findings:
    odds_ratios, former_p_values = current.odds_ratios, _compute_former_p_values(former)
    mean_p_values, mean_distances = compare_cluster_means(old, new, current, shared_rows)
    share_p_values = significance.compute_fraction_p_values(current.before, current.after)
    # Effect sizes are applied first, so that negligible differences do not raise the significance level.
    share_p_values[np.abs(np.log(odds_ratios)) < np.log(_MIN_ODDS_RATIO)] = 1
    mean_p_values[~(mean_distances >= _MIN_MEAN_DISTANCE)] = 1
    level = significance.find_significance_level(np.r_[share_p_values, former_p_values, mean_p_values])
    is_resized, is_moved = share_p_values <= level, mean_p_values <= level
    if shared_rows is not None:
        gained, lost = scan_neighborhoods(
            new.points.rows, shared_rows < 0, current.new.clusters, new.assigner.scale
        )
        is_moved[np.append(gained, lost)] = True
        is_resized[gained[odds_ratios[gained] >= _MIN_ODDS_RATIO]] = True
        is_resized[lost[odds_ratios[lost] <= 1 / _MIN_ODDS_RATIO]] = True
    return _Findings(
        is_resized & (odds_ratios > 1), is_resized & (odds_ratios < 1), is_moved, former_p_values <= level
    )


def _find_predecessors(
    old: ModelSnapshot, new: ModelSnapshot, former: Partition, current: Partition, is_later: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return each current cluster's predecessor as an index, and the fraction of its weight that it covers.

    The predecessor is the old cluster with the most weight in it. In a later snapshot, the cluster of the
    same label takes precedence, so that a cluster that absorbed a larger one keeps its predecessor.
    """
    n_old, n_new = len(old.centers), len(new.centers)
    weights, indices = old.points.weights / old.points.weights.sum(), np.arange(n_new)
    entries = weights, (current.old.clusters, former.old.clusters)
    overlaps = sparse.csr_array(entries, shape=(n_new + 1, n_old + 1))[:n_new, :n_old]
    predecessors = overlaps.argmax(axis=1)
    if len(empty := np.flatnonzero(overlaps.sum(axis=1) == 0)):
        predecessors[empty] = np.minimum(old.assign_rows(new.centers[empty]).clusters, n_old - 1)

    def compute_fractions(candidates: np.ndarray) -> np.ndarray:
        return overlaps[indices, candidates] / np.maximum(former.old_shares[candidates], 1e-300)

    if is_later:
        same_label = np.minimum(old.labels.searchsorted(new.labels), n_old - 1)
        is_retained = (old.labels[same_label] == new.labels) & (compute_fractions(same_label) > 0.5)
        predecessors = np.where(is_retained, same_label, predecessors)
    return predecessors, compute_fractions(predecessors)
