"""The BIRCH summary: a CF tree, and the rebuilds that keep it within a budget.

Zhang, Ramakrishnan, Livny: "BIRCH: an efficient data clustering method for very large databases",
SIGMOD 1996.
"""

import copy
import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from gpu_birch.host.backends.base import Backend
from gpu_birch.host.backends.records import Matrix
from gpu_birch.host.backends.validation import MAX_CFS
from gpu_birch.host.birch.tree import MEMORY_ADVICE, CfTree
from gpu_birch.host.runtime.interrupts import defer_interrupts
from gpu_birch.host.summary import Features, Levels, State, Summary
from gpu_birch.host.thresholds import TargetSizeRange, search_threshold
from gpu_birch.kernels.cpu.cf_tree import Cfs, InsertionRules

_MIN_GROWTH_FACTOR = 1.2  # Applies to the squared radius. In high dimensions, a larger factor merges all CFs.


class Settings(NamedTuple):
    budget: int | None
    threshold: float
    branching_factor: int
    criterion: str

    def to_json(self) -> dict[str, Any]:
        return {
            "budget": self.budget,
            "threshold": self.threshold,
            "branching_factor": self.branching_factor,
            "criterion": self.criterion,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Settings":
        return cls(
            budget=stored["budget"],
            threshold=stored["threshold"],
            branching_factor=stored["branching_factor"],
            criterion=stored["criterion"],
        )


class BirchSummary(Summary):
    settings_type = Settings
    settings: Settings
    runs_on_gpu = False

    def __init__(self, backend: Backend, n_features: int, dtype: np.dtype, settings: Settings) -> None:
        super().__init__(backend, n_features, dtype, settings)
        budget, threshold, branching_factor, criterion = settings
        if not 2 <= branching_factor <= MAX_CFS:
            raise ValueError(f"branching_factor must be in [2, {MAX_CFS:,}], got {branching_factor}")
        if budget is not None and not 1 <= budget <= MAX_CFS:
            raise ValueError(f"budget must be None or in [1, {MAX_CFS:,}], got {budget}")
        self._rules = InsertionRules(
            0.0, int(branching_factor), int(budget or MAX_CFS), criterion == "variance"
        )
        self.n_rebuilds = 0
        self._tree = self._create_tree(min(threshold, 1e150) ** 2)

    def _create_tree(self, squared_radius: float) -> CfTree:
        return CfTree(self.n_features, self.dtype, self._rules._replace(squared_radius=float(squared_radius)))

    def insert_rows(self, rows: Matrix, weights: np.ndarray) -> None:
        self._insert_cfs(
            Cfs(rows, np.zeros((1, self.n_features)), weights, np.zeros(len(weights))), self._record_rows
        )

    def _insert_cfs(self, source: Cfs, on_insert: Callable[[int], None]) -> None:
        if self.settings.budget is None and self.size + len(source.weight) > MAX_CFS:
            raise MemoryError(
                f"Adding {len(source.weight):,} rows to {self.size:,} subclusters could exceed the limit of "
                f"{MAX_CFS:,} subclusters. {MEMORY_ADVICE}"
            )
        n_inserted = 0
        while n_inserted < len(source.weight):
            n_inserted = self._rebuild_if_needed().insert_cfs(source, n_inserted, on_insert)
        self._rebuild_if_needed()

    def _rebuild_if_needed(self) -> CfTree:
        """Rebuild the tree if it exceeds the budget, and return it. The old tree is replaced atomically."""
        if not self._tree.is_overfull:
            return self._tree
        subclusters = self._tree.copy_subclusters()
        min_threshold = self._tree.rules.squared_radius
        trial_tree = self._tree
        # In high dimensions, a slightly higher threshold can merge all CFs into one. Merging therefore stops
        # at half the budget, and a trial that reaches that size is reported as too small.
        min_size = self._rules.budget // 2

        def build_tree(squared_radius: float) -> int:
            nonlocal trial_tree
            trial_tree = self._create_tree(squared_radius)
            trial_tree.insert_cfs(subclusters, min_size=min_size)
            return trial_tree.size if trial_tree.size > min_size else 1

        initial_threshold = max(
            _MIN_GROWTH_FACTOR * min_threshold, 0 if self.n_rebuilds else _estimate_merge_radius(subclusters)
        )
        search_threshold(
            build_tree, min_threshold, initial_threshold, TargetSizeRange.from_budget(self._rules.budget, 1)
        )
        with defer_interrupts():
            self._tree = trial_tree
            self.n_rebuilds += 1
        return trial_tree

    @property
    def size(self) -> int:
        return min(self._tree.size, self._rules.budget)  # The tree exceeds the budget just before a rebuild.

    @property
    def threshold(self) -> float:
        return math.sqrt(self._tree.rules.squared_radius)

    def get_features(self) -> Features:
        rounded, centroids, weights, sse = self._rebuild_if_needed().copy_subclusters()
        centroids += rounded[:, : self.n_features]
        return Features(centroids, weights, sse)

    def merge(self, other: "BirchSummary") -> None:
        other_tree, merged = other._rebuild_if_needed(), copy.copy(self)
        merged._tree = self._create_tree(
            max(self._rebuild_if_needed().rules.squared_radius, other_tree.rules.squared_radius)
        )
        merged._tree.load_arrays(self._tree.to_arrays())
        merged._insert_cfs(other_tree.copy_subclusters(), lambda n_rows: None)
        merged.n_rows += other.n_rows
        vars(self).update(vars(merged))

    def export_state(self) -> State:
        tree = self._rebuild_if_needed()
        values = {"n_rows": self.n_rows, "n_rebuilds": self.n_rebuilds, "radius2": tree.rules.squared_radius}
        return values, tree.to_arrays()

    def import_state(self, values: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        tree = self._create_tree(values["radius2"])
        tree.load_arrays(arrays)
        if not 0 <= tree.rules.squared_radius < math.inf:
            raise ValueError(f"radius2 must be finite and >= 0, got {values['radius2']}")
        if values["n_rows"] < tree.size:
            raise ValueError(f"n_rows must be at least the {tree.size:,} subclusters, got {values['n_rows']}")
        self._tree, self.n_rows, self.n_rebuilds = tree, int(values["n_rows"]), int(values["n_rebuilds"])

    def get_levels(self) -> Levels:
        """Return the centroids of all levels, each with its own radius."""
        return _compute_levels(self._rebuild_if_needed().to_arrays())

    def estimate_bytes(self, n_more_rows: int = 0) -> int:
        """Estimate the memory use. With a budget, include a rebuild's two trees and its subclusters."""
        n_copies = 3 if self.settings.budget else 1
        return n_copies * self._get_max_cf_count(n_more_rows) * self._tree.bytes_per_cf

    def get_statistics(self) -> dict[str, Any]:
        return {"depth": self._rebuild_if_needed().height, "n_rebuilds": self.n_rebuilds}


def _estimate_merge_radius(subclusters: Cfs) -> float:
    """Estimate the squared radius at which 10% of the adjacent pairs of subclusters would merge."""
    differences = np.diff(subclusters.rounded, axis=0)
    return float(np.quantile(np.einsum("ij,ij->i", differences, differences), 0.1)) / 4


def _compute_levels(arrays: dict[str, np.ndarray]) -> Levels:
    """Compute the levels from `CfTree.to_arrays`, in which the child of CF i is node i + 1."""
    centers = arrays["centroids"] + arrays["residuals"]
    weights, sse, sizes = arrays["weights"], arrays["sse"].copy(), arrays["node_sizes"].astype(np.intp)
    parents, node_ends = np.repeat(np.arange(len(sizes)) - 1, sizes), np.cumsum(sizes)
    starts = [0]
    while starts[-1] < len(weights):
        starts.append(node_ends[starts[-1]])
    # Only leaves store their SSE, so accumulate it bottom-up.
    sse[: starts[-2]] = 0
    for start, stop in reversed(list(pairwise(starts[1:]))):
        children = slice(start, stop)
        distances = np.square(centers[children] - centers[parents[children]]).sum(axis=1)
        np.add.at(sse, parents[children], sse[children] + weights[children] * distances)
    return Levels(centers, np.sqrt(sse / weights), np.repeat(np.arange(1, len(starts)), np.diff(starts)))
