"""Rebuilds a tree in place: its CFs are detached, and then inserted into a new tree in the same arrays."""

from typing import NamedTuple

import numpy as np

from gpu_birch.host import thresholds
from gpu_birch.host.backends.cpu.tree import create_traversal_workspace
from gpu_birch.host.backends.grouping.lists import count_selection_threads
from gpu_birch.host.backends.grouping.means import WeightedPoints
from gpu_birch.host.backends.matrices import make_row_indices, select_all_rows
from gpu_birch.host.backends.records import Batch, IndexedRows, Lists
from gpu_birch.host.bico import rounds, training
from gpu_birch.host.bico.tree import Tree
from gpu_birch.host.runtime import threads
from gpu_birch.kernels.rules import ROOT, UNLIMITED

# A round creates only a few children per node, so thousands of children would need too many rounds.
_MAX_CHILDREN_FOR_ROUNDS = 64


class DetachedCfs(NamedTuple):
    """The CFs during a rebuild. They hold the complete summary, so an interrupted rebuild can resume."""

    centroids: IndexedRows  # float64, usually stored in the old tree's sums matrix
    references: IndexedRows  # the old references, relative to which the sampled rows are encoded
    weights: np.ndarray
    sse: np.ndarray
    min_threshold: float
    # the median cost of merging a CF into its parent; set only if the threshold must increase
    median_cost: float | None = None


def reinsert_cfs(
    tree: Tree,
    cfs: DetachedCfs,
    initial_threshold: float,
    target: thresholds.TargetSizeRange,
    unit_weight: float,
) -> np.ndarray:
    """Insert `cfs`, with centroids as references, at a threshold that meets `target`. Return their nodes."""
    backend, (matrix, indices) = tree.backend, cfs.centroids
    batch_size = backend.get_batch_size(tree.n_columns, tree.dtype)
    buffer = backend.allocate_matrix(min(batch_size, len(indices)), tree.n_columns, tree.dtype)
    uses_rounds = (
        tree.max_children <= _MAX_CHILDREN_FOR_ROUNDS
        and backend.tree.min_rebuild_values <= len(indices) * tree.n_columns
        and len(indices) <= batch_size
    )
    target_nodes = [np.empty(0, np.uint32)]

    def build_tree(threshold: float) -> int:
        tree.clear(threshold, unit_weight)
        del target_nodes[1:]
        for start in range(0, len(indices), batch_size):
            span = slice(start, start + batch_size)
            batch = Batch(buffer[: len(indices[span])], cfs.weights[span], cfs.sse[span])
            backend.copy_rows(IndexedRows(matrix, indices[span]), select_all_rows(batch.points))
            if uses_rounds:
                target_nodes.append(_insert_in_rounds(tree, batch))
            else:
                tree.insert_rows(batch, lambda _, nodes: target_nodes.append(nodes), update_sums=False)
            if tree.needs_rebuild:
                return UNLIMITED
        return tree.size

    thresholds.search_threshold(build_tree, cfs.min_threshold, initial_threshold, target)
    if uses_rounds:
        tree.copy_references_to_host()
    return np.concatenate(target_nodes)


def _insert_in_rounds(tree: Tree, batch: Batch) -> np.ndarray:
    """Fill an empty tree, except `host_references`. Return each row's node, invalid if `needs_rebuild`."""
    n_rows = len(batch.weights)
    (nearest, farthest), (positions, target_nodes) = np.empty((2, n_rows)), np.empty((2, n_rows), np.uint32)
    state = rounds.RowState(batch.weights, batch.sse, nearest, positions, farthest, target_nodes)
    workspace, arrays = create_traversal_workspace(tree.get_routing_view(), n_rows), tree.kernel_arrays
    workspace.rows[:], workspace.segment_end[0], workspace.segment_parent[0] = (
        make_row_indices(n_rows),
        n_rows,
        ROOT,
    )
    current, next_round = rounds.allocate_round(n_rows), rounds.allocate_round(n_rows)
    rounds.enqueue_new_segments(arrays, state, workspace, current, 0, n_rows)
    while current.packed_size[0]:
        if tree.n_slots > tree.max_size + 1:
            tree.needs_rebuild = True
            return target_nodes
        segments, table_rows = map(slice, divmod(current.packed_size[0], rounds.SEGMENT_INCREMENT))
        points = IndexedRows(batch.points, current.rows[table_rows])
        lists = Lists(current.candidates[segments], current.n_candidates[segments])
        table = tree.backend.distances.compute_list_table(
            points, current.segment_ids[table_rows], batch.points, lists
        )
        next_round.packed_size[0], n_threads = (
            0,
            min(len(workspace.sibling_counts), count_selection_threads(table)),
        )
        arguments = arrays, state, workspace, table, (current, next_round), tree.max_size + 2
        threads.run_kernel(rounds.decide_round, n_threads, *arguments)
        current, next_round = next_round, current
    _, creating_rows = tree.commit_batch(batch, target_nodes)
    new_references = IndexedRows(tree.references, target_nodes[creating_rows])
    tree.backend.copy_rows(IndexedRows(batch.points, creating_rows), new_references)
    return target_nodes


def train_tree(tree: Tree, cfs: DetachedCfs, rng: np.random.Generator) -> np.ndarray | None:
    """Build the tree top-down, and return each CF's node. Return None if it exceeds 90% of the budget."""
    backend, (matrix, indices) = tree.backend, cfs.centroids
    if len(indices) <= tree.capacity:
        points = tree.references[: len(indices)]
    else:
        points = backend.allocate_matrix(len(indices), tree.n_columns, tree.dtype)
    backend.copy_rows(cfs.centroids, select_all_rows(points))
    problem = WeightedPoints.from_batch(backend, Batch(points, cfs.weights, cfs.sse))
    plan = training.plan_tree(problem, tree.max_size, tree.max_children, rng)
    if len(plan.parents) > 0.9 * tree.max_size:
        return None
    n_routers = len(plan.routers)
    tree.clear(cfs.min_threshold)
    tree.reserve_rows(len(plan.parents))
    tree.link_nodes(plan.parents, n_routers)
    tree.references[1 : n_routers + 1] = plan.routers
    cf_references = tree.references[n_routers + 1 : tree.n_slots]
    backend.copy_rows(IndexedRows(matrix, indices[plan.representatives]), select_all_rows(cf_references))
    tree.nodes.squared_radius[: tree.n_slots] = np.append(
        plan.squared_radii, np.zeros(len(plan.representatives))
    )
    tree.host_nodes.weight[: tree.n_slots] = np.bincount(plan.target_nodes, cfs.weights)
    return plan.target_nodes


def accumulate_cfs(
    tree: Tree, cfs: DetachedCfs, target_nodes: np.ndarray, is_trained: bool, sample_size: int
) -> None:
    """Add `cfs` to the sums of their `target_nodes`. This overwrites `cfs`, so it must not be interrupted."""
    centroid_sse = tree.set_sums(cfs.centroids, cfs.weights, target_nodes, recenter=is_trained)
    inherited_sse = np.bincount(target_nodes, cfs.sse, tree.n_slots)
    tree.host_nodes.inherited_sse[: tree.n_slots] = inherited_sse
    if is_trained:
        tree.copy_references_to_host()
        tree.nodes.node_cost[tree.cfs] = node_costs = (centroid_sse + inherited_sse)[tree.cfs]
        if len(node_costs) < len(target_nodes):
            threshold = training.choose_threshold(node_costs, sample_size / tree.max_size)
            tree.threshold = max(cfs.min_threshold, threshold)
