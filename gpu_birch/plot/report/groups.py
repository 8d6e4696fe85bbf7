"""Nests the panels of many clusters in the groups of the cluster hierarchy."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from gpu_birch.coreset.changes.table import STATUSES
from gpu_birch.coreset.formatting import format_percent
from gpu_birch.coreset.keywords import WordCounts
from gpu_birch.coreset.tables import Clustering
from gpu_birch.host.assignment import Assigner
from gpu_birch.host.assignment.hierarchy import build_hierarchy, choose_levels, compute_ancestors
from gpu_birch.plot import common
from gpu_birch.plot.report.panels import ClusterPanel

_MIN_GROUPED_CLUSTERS, _MIN_GROUP_COUNT = 50, 7


class PanelGroup(NamedTuple):
    children: list["PanelGroup | ClusterPanel"]  # In descending order of weight.
    name: str
    size_text: str
    status_counts: list[tuple[str, int]]
    color: str


def compute_group_labels(clustering: Clustering, center_indices: np.ndarray) -> list[np.ndarray]:
    """Return the group of each of `center_indices` at each level, coarsest first, or [] for few clusters."""
    if (k := len(center_indices)) < _MIN_GROUPED_CLUSTERS:
        return []
    # Use the same order as `model.build_hierarchy`.
    coreset, indices = clustering.coreset, np.sort(center_indices)
    assigner = Assigner(clustering.centers[indices], coreset.metric == "cosine", coreset.scale)
    hierarchy = build_hierarchy(assigner, choose_levels(k) or [_MIN_GROUP_COUNT])
    return [labels[indices.searchsorted(center_indices)] for labels in reversed(compute_ancestors(hierarchy))]


def nest_panels(
    panels: list[ClusterPanel], group_labels: list[np.ndarray], word_counts: WordCounts | None
) -> list[PanelGroup | ClusterPanel]:
    """Return the top level of the tree. A group with one child is replaced by that child."""
    center_indices = np.array([panel.profile.center_index for panel in panels])
    keywords = [
        word_counts.merge_clusters(center_indices, labels).find_keywords()
        if word_counts
        else [""] * len(panels)
        for labels in group_labels
    ]

    def build_nodes(members: list[ClusterPanel], level: int) -> list[PanelGroup | ClusterPanel]:
        if level == len(group_labels):
            return list(members)
        groups: dict[int, list[ClusterPanel]] = {}
        for panel in members:
            groups.setdefault(group_labels[level][panel.rank], []).append(panel)
        labels = sorted(groups, key=lambda label: -_sum_weight_fractions(groups[label]))
        return [build_node(groups[label], level, keywords[level][label]) for label in labels]

    def build_node(members: list[ClusterPanel], level: int, name: str) -> PanelGroup | ClusterPanel:
        if len(children := build_nodes(members, level + 1)) == 1:
            return children[0]
        counts = Counter(panel.status for panel in members)
        return PanelGroup(
            children,
            name or common.truncate_text(members[0].name, 70) or f"Around cluster {members[0].profile.label}",
            f"{len(members):,} clusters ({format_percent(_sum_weight_fractions(members))})",
            [(status, counts[status]) for status in STATUSES if counts[status]],
            members[0].color,
        )

    return build_nodes(panels, 0)


def _sum_weight_fractions(panels: list[ClusterPanel]) -> float:
    return sum(panel.profile.weight_fraction for panel in panels)
