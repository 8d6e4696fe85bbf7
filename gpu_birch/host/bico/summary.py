"""The BICO summary: a tree with rebuilds that enforce its budget, merging, and weight decay.

Fichtenberger, Gillé, Schmidt, Schwiegelshohn, Sohler: "BICO: BIRCH meets coresets for k-means
clustering", ESA 2013.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpu_birch.host import thresholds
from gpu_birch.host.backends.base import Backend
from gpu_birch.host.backends.grouping.means import stack_matrices
from gpu_birch.host.backends.matrices import get_constant_vector, make_row_indices, select_all_rows
from gpu_birch.host.backends.records import Batch, IndexedRows, Matrix
from gpu_birch.host.bico import rebuild, training
from gpu_birch.host.bico.expansion import expand_cfs
from gpu_birch.host.bico.rebuild import DetachedCfs
from gpu_birch.host.bico.sample import Sample
from gpu_birch.host.bico.serialization import deserialize_tree, serialize_tree
from gpu_birch.host.bico.sizes import Sizes
from gpu_birch.host.bico.tree import Tree
from gpu_birch.host.runtime.interrupts import defer_interrupts
from gpu_birch.host.summary import Features, Levels, PointSets, SampledRows, State, Summary
from gpu_birch.kernels.rules import UNLIMITED

_NEGLIGIBLE_FRACTION = 2.0**-50  # A smaller fraction of the weight or cost is lost in float64 rounding.
_TRAVERSALS_PER_REBUILD = 4  # A rebuild takes about as long as this many tree traversals per CF.


class Settings(NamedTuple):
    budget: int
    min_size: int  # the minimum number of CFs after a rebuild
    max_children: int | None
    initial_threshold: float
    half_life: float | None
    seed: int
    sample_size: int = 0

    def to_json(self) -> dict[str, Any]:
        return {
            "budget": self.budget,
            "min_size": self.min_size,
            "max_children": self.max_children,
            "initial_threshold": self.initial_threshold,
            "half_life": self.half_life,
            "seed": self.seed,
            "sample_size": self.sample_size,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Settings":
        return cls(
            budget=stored["budget"],
            min_size=stored["min_size"],
            max_children=stored["max_children"],
            initial_threshold=stored["initial_threshold"],
            half_life=stored["half_life"],
            seed=stored["seed"],
            sample_size=stored["sample_size"],
        )


class BicoSummary(Summary):
    settings_type = Settings
    settings: Settings
    inserts_in_batches = True

    def __init__(self, backend: Backend, n_features: int, dtype: np.dtype, settings: Settings) -> None:
        super().__init__(backend, n_features, dtype, settings)
        self.n_rebuilds = 0
        self._unit_weight = 1.0
        self._tree, self._sample = self._create_tree(settings.initial_threshold), self._create_sample()
        self._detached_cfs: DetachedCfs | None = None
        self._threshold_multiplier = thresholds.INITIAL_MULTIPLIER
        # Rows since the last `_apply_decay`. In between, new weights are scaled up instead of old ones down.
        self._age = 0

    def _create_tree(self, threshold: float) -> Tree:
        tree = Tree(
            self.backend, self.n_columns, self.dtype, self.settings.budget, self.settings.max_children
        )
        tree.clear(threshold, self._unit_weight)
        self._reset_depth_limit(tree)
        return tree

    def _create_sample(self) -> Sample:
        return Sample(self.backend, self.n_columns, self.settings.sample_size, self.settings.seed)

    def insert_rows(self, rows: Matrix, weights: np.ndarray) -> None:
        self._sample.reserve_rows(len(weights))
        n_inserted, sse = 0, get_constant_vector(0.0, len(weights))
        while n_inserted < len(weights):
            tree = self.rebuild_if_needed()
            tree.reserve_rows(len(weights) - n_inserted)
            stop = min(len(weights), n_inserted + self._decay_period - self._age)
            batch = Batch(rows, weights, sse).slice_rows(n_inserted, stop)
            if half_life := self.settings.half_life:
                ages = self._age + np.arange(len(batch.weights))
                batch = batch._replace(weights=batch.weights * np.exp2(ages / half_life))
            n_inserted += tree.insert_rows(batch, self._on_batch_committed)

    def _on_batch_committed(self, batch: Batch, nodes: np.ndarray) -> None:
        self._sample.add_batch(batch, nodes, self._tree.references, self.n_rows)
        if self.settings.half_life:
            self._age += len(nodes)
        self._record_rows(len(nodes))

    def rebuild_if_needed(self) -> Tree:
        """Complete any pending decay or rebuild, and return the tree."""
        tree = self._tree
        if self._detached_cfs is None:
            if self._age == self._decay_period:
                self._apply_decay()
            elif tree.needs_rebuild:
                self._detach_cfs(tree.cfs, raise_threshold=tree.excess_depth <= tree.max_excess_depth)
        if self._detached_cfs is not None:
            with self.backend.trace_phase("rebuild"):
                self._rebuild_tree(self._detached_cfs)
        return tree

    def _detach_cfs(self, nodes: np.ndarray, raise_threshold: bool = False, scale: float = 1.0) -> None:
        """Start a rebuild from the CFs of `nodes`, with weights, SSE and threshold multiplied by `scale`.

        The other CFs are dropped, which requires `scale` < 1.
        """
        tree, weights = self._tree, self._tree.host_nodes.weight[nodes]
        median_cost = None
        if raise_threshold:
            median_cost = thresholds.compute_median_cost(weights * tree.compute_parent_distances())
        nodes = nodes[thresholds.draw_insertion_order(weights, self.settings.seed, self.n_rebuilds)]
        centroids, references = IndexedRows(tree.sums, nodes), self.backend.take_rows(tree.references, nodes)
        positions = self._get_positions(nodes)
        with defer_interrupts():
            weights, sse = tree.compute_centroids(nodes, centroids)
            if scale != 1:
                self._sample.scale_weights(scale, positions < len(nodes))
            self._sample.remap_nodes(positions)
            self._detached_cfs = DetachedCfs(
                centroids,
                select_all_rows(references),
                weights * scale,
                sse * scale,
                tree.threshold * scale,
                median_cost,
            )

    def _get_positions(self, nodes: np.ndarray) -> np.ndarray:
        """Return each slot's index in `nodes` as uint32 [slot], or 2³² - 1 if it is absent."""
        positions = np.full(self._tree.n_slots, -1).astype(np.uint32)
        positions[nodes] = make_row_indices(len(nodes))
        return positions

    def _copy_cfs(self) -> Batch:
        """Return the CFs on the device, with float64 centroids and decayed weights."""
        tree, scale = self.rebuild_if_needed(), self._current_decay_factor
        points = self.backend.allocate_matrix(len(tree.cfs), self.n_columns, np.float64)
        weights, sse = tree.compute_centroids(tree.cfs, select_all_rows(points))
        return Batch(points, weights * scale, sse * scale)

    def _rebuild_tree(self, cfs: DetachedCfs) -> None:
        tree, settings = self._tree, self.settings
        threshold, median_cost = cfs.min_threshold, cfs.median_cost
        if settings.max_children and len(cfs.weights) and not threshold:
            # Otherwise large weights would enlarge every radius, and the tree would degenerate into a list.
            self._unit_weight = float(np.median(cfs.weights))
        target = thresholds.TargetSizeRange.from_budget(settings.budget, settings.min_size)
        target_nodes = None
        if training.should_train(settings.budget, settings.min_size, settings.max_children) and len(
            cfs.weights
        ):
            target_nodes = rebuild.train_tree(
                tree, cfs, np.random.default_rng([settings.seed, self.n_rebuilds])
            )
        is_trained = target_nodes is not None
        if target_nodes is None:
            if median_cost is not None:
                threshold = thresholds.compute_next_threshold(
                    threshold, self._threshold_multiplier, median_cost
                )
            target_nodes = rebuild.reinsert_cfs(tree, cfs, threshold, target, self._unit_weight)
        with defer_interrupts():
            rebuild.accumulate_cfs(tree, cfs, target_nodes, is_trained, settings.sample_size)
            self._sample.change_references(cfs.references, IndexedRows(tree.references, target_nodes))
            self._reset_depth_limit(tree)
            self._detached_cfs = None
            self.n_rebuilds += 1
            if median_cost and not is_trained:
                self._threshold_multiplier = thresholds.compute_next_multiplier(
                    tree.threshold, tree.size, target, median_cost
                )

    def _reset_depth_limit(self, tree: Tree) -> None:
        """Set the excess depth limit of `tree` to the cost of a rebuild. Drift can create long paths."""
        if self.settings.max_children is not None:
            depths = tree.host_nodes.depth[tree.committed_nodes]
            tree.expected_depth = int(np.sort(depths)[-len(depths) // 10]) + 1 if len(depths) else 16
            tree.max_excess_depth = _TRAVERSALS_PER_REBUILD * tree.expected_depth * self.settings.budget
            tree.excess_depth = 0

    @property
    def _decay_period(self) -> int:
        half_life = self.settings.half_life
        if not half_life:
            return UNLIMITED
        return min(math.ceil(max(half_life, min(self.settings.budget, 64 * half_life))), UNLIMITED)

    def _apply_decay(self) -> None:
        """Multiply weights, costs and the threshold by the decay factor, and remove negligible CFs.

        A distant CF of low weight w can still dominate the cost. For any centers it adds at most 2·w·D²,
        where D is its distance to the CF of maximum weight, plus twice that CF's cost scaled to weight w.
        """
        nodes, scale = self._tree.cfs, self._get_decay_factor(self._age)
        weights = self._tree.host_nodes.weight[nodes]
        is_retained = weights * scale > 1e-200
        if (has_low_weight := weights < _NEGLIGIBLE_FRACTION * weights.max(initial=0)).any():
            points = self.backend.allocate_matrix(len(nodes), self.n_columns, self.dtype)
            _, sse = self._tree.compute_centroids(nodes, select_all_rows(points))
            max_weight_cf = np.full(len(nodes), weights.argmax(), np.uint32)
            costs = (
                weights * self.backend.distances.compute_assigned_distances(points, points, max_weight_cf)
                + sse
            )
            is_retained &= ~(has_low_weight & (costs < _NEGLIGIBLE_FRACTION * sse.sum()))
        with defer_interrupts():
            self._detach_cfs(nodes[is_retained], scale=scale)
            self._age = 0

    def _get_decay_factor(self, age: int) -> float:
        return 2.0 ** (-age / self.settings.half_life) if self.settings.half_life else 1.0

    @property
    def _current_decay_factor(self) -> float:
        """The factor from stored to decayed weights, in which the latest row has its original weight."""
        return self._get_decay_factor(self._age - 1)

    @property
    def size(self) -> int:
        return self._tree.size - self._tree.n_routers

    @property
    def threshold(self) -> float:
        return self._tree.threshold * self._current_decay_factor

    def get_features(self) -> Features:
        points, weights, sse = self._copy_cfs()
        return Features(self.backend.to_host(points)[:, : self.n_features], weights, sse)

    def get_point_sets(self) -> PointSets:
        with self.backend.trace_phase("expand"):
            return expand_cfs(self.rebuild_if_needed(), self._sample, self._current_decay_factor)

    def get_sampled_rows(self) -> SampledRows:
        tree = self.rebuild_if_needed()
        sample = self._sample.decode_rows(tree, self._get_positions(tree.cfs), self.n_features)
        return sample._replace(weights=sample.weights * self._current_decay_factor)

    def merge(self, other: "BicoSummary") -> None:
        own_cfs, other_cfs = self._copy_cfs(), other._copy_cfs()
        scale, n_own_cfs, seed = 1 / self._current_decay_factor, len(own_cfs.weights), self.settings.seed
        weights = np.append(own_cfs.weights, other_cfs.weights) * scale
        sse = np.append(own_cfs.sse, other_cfs.sse) * scale
        order = thresholds.draw_insertion_order(weights, seed, self.n_rebuilds).astype(np.uint32)
        centroids = IndexedRows(stack_matrices(self.backend, [own_cfs.points, other_cfs.points]), order)
        del own_cfs, other_cfs
        references = stack_matrices(
            self.backend,
            [self.backend.take_rows(tree.references, tree.cfs) for tree in (self._tree, other._tree)],
        )
        threshold = max(self.threshold, other.threshold) * scale
        cfs = DetachedCfs(centroids, IndexedRows(references, order), weights[order], sse[order], threshold)
        self._tree.reserve_rows(len(order))
        self._sample.reserve_rows(len(other._sample))
        other._sample.scale_weights(other._current_decay_factor * scale, np.ones(other._tree.n_slots, bool))
        other._sample.remap_nodes(other._get_positions(other._tree.cfs))
        with defer_interrupts():
            self._sample.remap_nodes(self._get_positions(self._tree.cfs))
            self._sample.merge(other._sample, n_own_cfs, np.random.default_rng([seed, self.n_rows]))
            self._sample.remap_nodes(np.argsort(order))
            self._detached_cfs = cfs
            self.n_rows += other.n_rows
        self.rebuild_if_needed()

    def create_checkpoint(self) -> Callable[[], None]:
        restore_tree = self.rebuild_if_needed().create_checkpoint()
        saved = vars(self) | {"_sample": self._sample.copy()}
        return lambda: vars(self).update(saved, _tree=restore_tree())

    def export_state(self) -> State:
        tree = self.rebuild_if_needed()
        values = {
            "n_rows": self.n_rows,
            "n_rebuilds": self.n_rebuilds,
            "threshold": tree.threshold,
            "unit_weight": self._unit_weight,
            "multiple": self._threshold_multiplier,
            "usual_depth": tree.expected_depth,
            "excess": tree.excess_depth,
            "max_excess": tree.max_excess_depth,
            "age": self._age,
        }
        stored_ids = self._get_positions(tree.committed_nodes) + np.uint32(1)  # The root wraps around to 0.
        sample_values, sample_arrays = self._sample.export_state(stored_ids, self.n_features)
        return values | sample_values, serialize_tree(tree, stored_ids, self.n_features) | sample_arrays

    def import_state(self, values: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        self._unit_weight = float(values["unit_weight"])
        if not 0 < self._unit_weight < math.inf:
            raise ValueError(f"unit_weight must be finite and > 0, got {self._unit_weight}")
        if not 0 <= values["age"] < self._decay_period:
            raise ValueError(f"age must be in [0, {self._decay_period}), got {values['age']}")
        if not 0 <= values["threshold"] < math.inf:
            raise ValueError(f"threshold must be finite and >= 0, got {values['threshold']}")
        tree = deserialize_tree(self._create_tree(values["threshold"]), arrays, self.n_features)
        sample = self._create_sample()
        sample.import_state(values, arrays, self.n_features, tree)
        tree.expected_depth, tree.excess_depth, tree.max_excess_depth = (
            int(values[key]) for key in ("usual_depth", "excess", "max_excess")
        )
        self._threshold_multiplier = float(values["multiple"])
        self._tree, self._sample, self._detached_cfs = tree, sample, None
        self.n_rows, self.n_rebuilds, self._age = (
            int(values[key]) for key in ("n_rows", "n_rebuilds", "age")
        )

    def use_larger_budget(self) -> None:
        """Rebuild from the initial threshold; at the current one, the added capacity would stay unused."""
        self._detach_cfs(self._tree.cfs)
        assert self._detached_cfs
        self._detached_cfs = self._detached_cfs._replace(min_threshold=self.settings.initial_threshold)
        self.rebuild_if_needed()

    def get_levels(self) -> Levels:
        """Return the references, each with the radius of its level."""
        tree = self.rebuild_if_needed()
        nodes = tree.committed_nodes
        radii = np.sqrt(tree.nodes.squared_radius[tree.host_nodes.parent[nodes]])
        return Levels(tree.host_references[nodes, : self.n_features], radii, tree.host_nodes.depth[nodes])

    def estimate_bytes(self, n_more_rows: int = 0) -> int:
        n_nodes = min(self._tree.size + n_more_rows, self.settings.budget)
        n_sampled = min(len(self._sample) + n_more_rows, self.settings.sample_size)
        return Sizes(n_nodes, n_sampled).estimate_resident_bytes(self.n_columns, self.dtype)

    def get_statistics(self) -> dict[str, Any]:
        tree = self.rebuild_if_needed()
        return {
            "depth": int(tree.host_nodes.depth[tree.committed_nodes].max(initial=0)),
            "n_rebuilds": self.n_rebuilds,
            "n_sampled_rows": len(self._sample),
        }
