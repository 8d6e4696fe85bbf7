"""The content of the report's per-cluster panels."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from sklearn.metrics import euclidean_distances

from gpu_birch.coreset.formatting import format_percent, format_size
from gpu_birch.coreset.keywords import WordCounts
from gpu_birch.coreset.profiles import ClusterProfile, ClusterProfiles
from gpu_birch.host.scaling import apply_scale
from gpu_birch.plot import common

_N_FEATURES, _N_NEIGHBORS = 6, 3
_MAX_TOTAL_NAME_LENGTH = 800_000  # Characters in all example names; bounds the page size.
_MAX_NAME_LENGTH = 1000


class Example(NamedTuple):
    name: str
    is_id: bool  # If False, `name` is the row's index in the input.
    values: np.ndarray


class RowSummary(NamedTuple):
    """The result of a pass over the input rows."""

    examples: Sequence[Sequence[Example]]  # Indexed by rank.
    word_counts: WordCounts  # Indexed by center index.
    previous_keywords: Mapping[int, str]  # Keyed by the labels of the previous model.


class ClusterPanel(NamedTuple):
    rank: int
    profile: ClusterProfile
    color: str
    size_text: str
    feature_text: str
    feature_indices: list[int]
    examples: list[Example]
    neighbor_labels: list[int]
    is_redacted: bool  # The center equals an input row, and the page must contain no rows.
    keywords: str
    change: Mapping[str, Any] | None  # The cluster's record in a `ChangeTable`.

    @property
    def first_id(self) -> str:
        return self.examples[0].name if self.examples and self.examples[0].is_id else ""

    @property
    def name(self) -> str:
        return self.keywords or self.first_id or self.feature_text

    @property
    def status(self) -> str:
        """The status, or "" if the cluster is stable or no models are compared."""
        return self.change["status"] if self.change and self.change["status"] != "stable" else ""

    @property
    def annotation(self) -> str:
        label = f"{self.profile.label} ({self.status})" if self.status else str(self.profile.label)
        name = ", ".join(self.keywords.split(", ")[:2]) or self.first_id
        return f"{label}: {common.truncate_text(name, 22)}" if name else label


def build_panels(
    profiles: ClusterProfiles,
    scale: np.ndarray | None,
    color_indices: np.ndarray,
    examples: Sequence[Sequence[Example]] | None,
    keywords: Mapping[int, str],
    changes: Mapping[int, Mapping[str, Any]],
) -> list[ClusterPanel]:
    """Build one panel for each of `profiles.largest`.

    `color_indices` and `examples` have the same order. `keywords` and `changes` are keyed by label.
    """
    centers = apply_scale(np.array([profile.center for profile in profiles.largest]), scale)
    distances = euclidean_distances(centers - centers.mean(axis=0))
    np.fill_diagonal(distances, np.inf)
    neighbors = distances.argsort(axis=1)[:, :_N_NEIGHBORS] if len(centers) > 2 * _N_NEIGHBORS else None
    n_examples = sum(map(len, examples or ()))
    max_length = min(_MAX_TOTAL_NAME_LENGTH // max(n_examples, 1), _MAX_NAME_LENGTH)

    def build_panel(rank: int, profile: ClusterProfile) -> ClusterPanel:
        is_redacted = profile.is_single_point and examples is None
        rows = examples[rank] if examples else ()
        size_text = format_size(profile.weight, profiles.weights_are_row_counts)
        return ClusterPanel(
            rank,
            profile,
            common.COLORS[color_indices[rank] % len(common.COLORS)],
            f"{size_text} ({format_percent(profile.weight_fraction)})",
            "" if is_redacted else profile.format_features(profiles.columns),
            [] if is_redacted else profile.find_distinctive_features(_N_FEATURES).tolist(),
            [row._replace(name=common.truncate_text(row.name, max_length)) for row in rows],
            [] if neighbors is None else [profiles.largest[other].label for other in neighbors[rank]],
            is_redacted,
            keywords[profile.label],
            changes.get(profile.label),
        )

    return [build_panel(rank, profile) for rank, profile in enumerate(profiles.largest)]
