"""The tree interface on the CPU."""

from collections.abc import Callable

import numpy as np

from gpu_birch.host import tuning
from gpu_birch.host.backends.groups import Groups
from gpu_birch.host.backends.matrices import estimate_work
from gpu_birch.host.backends.records import Batch, IndexedRows
from gpu_birch.host.backends.tree import Route, RoutingTree, TreeOperations
from gpu_birch.host.runtime import threads
from gpu_birch.host.runtime.interrupts import split_row_range
from gpu_birch.kernels.cpu import route as cpu_route
from gpu_birch.kernels.cpu import sample as cpu_sample
from gpu_birch.kernels.cpu import sums as cpu_sums
from gpu_birch.kernels.rules import MAX_CANDIDATE_NODES, ROOT, UNLIMITED, CandidateNodes

_THREAD_PADDING = 32  # Padding values that prevent false sharing between per-thread workspace rows.


class CpuTreeOperations(TreeOperations):
    can_route_ahead, max_stale_rows, min_rebuild_values, max_batch_work = False, UNLIMITED, UNLIMITED, 10**10

    def route_batch(self, tree: RoutingTree, batch: Batch) -> Callable[[], Route] | None:
        """Routing only distributes the batch among threads, so it stops at subtrees of one thread's size."""
        n_rows, n_slots = len(batch.weights), len(tree.parents)
        workspace = create_traversal_workspace(tree, n_rows)
        if (n_threads := len(workspace.sibling_counts)) == 1:
            return None
        sizes = np.ones(n_slots, np.uint32)
        cpu_route.sum_subtree_sizes(tree.parents, sizes)
        expanded = sizes > max((n_slots - 1) // (tuning.SUBTREES_PER_THREAD * n_threads), 1)
        if not expanded[ROOT]:
            return None
        shape, dtype = (MAX_CANDIDATE_NODES, n_rows), tree.references.dtype
        candidates = CandidateNodes(
            np.empty(shape, np.uint32), np.empty(shape, dtype), np.empty(n_rows, np.uint8)
        )
        arguments = batch, tree.references, tree.nodes, tree.limits, expanded, workspace, candidates
        threads.run_kernel(cpu_route.route_batch, n_threads, *arguments)
        return lambda: Route(candidates, expanded, n_slots)

    def get_search_rows(self, batch: Batch, rows: np.ndarray, is_routed: bool) -> tuple[Batch, np.ndarray]:
        return batch, rows

    def mirror_references(
        self, references: np.ndarray, n_rows: int, out: np.ndarray | None = None
    ) -> np.ndarray:
        return references

    def add_references(self, references: IndexedRows, points: IndexedRows) -> None:
        """Do nothing: on the CPU, the host's mirror is the only copy of `references`."""

    def accumulate_sums(
        self,
        points: np.ndarray,
        weights: np.ndarray,
        groups: Groups,
        references: np.ndarray,
        sums: np.ndarray,
    ) -> None:
        n_threads = threads.choose_thread_count(
            estimate_work(len(groups.members), points.shape[1], 2 * tuning.MEMORY_COST)
        )
        for span in split_row_range(len(groups.targets), points.shape[1]):
            batch = groups._replace(targets=groups.targets[span], ends=groups.ends[span.start :])
            threads.run_kernel(cpu_sums.accumulate_sums, n_threads, points, weights, batch, references, sums)

    def compute_centroids(
        self,
        references: np.ndarray,
        sums: np.ndarray,
        nodes: np.ndarray,
        weights: np.ndarray,
        out: IndexedRows,
    ) -> np.ndarray:
        sse, n_columns = np.empty(len(nodes)), references.shape[1]
        n_threads = threads.choose_thread_count(estimate_work(len(nodes), n_columns, 4 * tuning.MEMORY_COST))
        for span in split_row_range(len(nodes), n_columns):
            outputs = out.matrix, out.rows[span], sse[span]
            threads.run_kernel(
                cpu_sums.compute_centroids, n_threads, references, sums, nodes[span], weights[span], outputs
            )
        return sse

    def encode_rows(
        self, source: IndexedRows, references: IndexedRows, codes: IndexedRows, adds_codes: bool
    ) -> None:
        n_rows, n_columns = len(codes.rows), source.matrix.shape[1]
        n_threads = threads.choose_thread_count(estimate_work(n_rows, n_columns, 2 * tuning.MEMORY_COST))
        workspace = np.empty((n_threads, n_columns + _THREAD_PADDING), source.matrix.dtype)
        arguments = tuple(source), tuple(references), tuple(codes), adds_codes, workspace
        threads.run_kernel(cpu_sample.encode_rows, n_threads, *arguments)

    def expand_groups(
        self,
        codes: np.ndarray,
        groups: tuple[np.ndarray, ...],
        cfs: tuple[np.ndarray, np.ndarray],
        out: np.ndarray,
    ) -> np.ndarray:
        n_threads = threads.choose_thread_count(estimate_work(len(out), out.shape[1], 4 * tuning.MEMORY_COST))
        workspace, variances = np.empty((n_threads, out.shape[1] + _THREAD_PADDING)), np.empty(len(cfs[1]))
        arguments = codes, groups, cfs, (out, variances), workspace
        threads.run_kernel(cpu_sample.expand_groups, n_threads, *arguments)
        return variances


def create_traversal_workspace(tree: RoutingTree, n_rows: int) -> cpu_route.TraversalWorkspace:
    """Allocate a workspace for `n_rows` rows, with one row of sibling counts per thread."""
    max_nodes = len(tree.parents) + n_rows
    total_work = estimate_work(n_rows, tree.references.shape[1], min(max_nodes, tuning.TRAVERSAL_DISTANCES))
    n_threads = threads.choose_thread_count(total_work) if total_work > tuning.MIN_PARALLEL_BATCH_WORK else 1
    counts = np.empty((n_threads, min(tree.limits.max_children, max_nodes) + _THREAD_PADDING), np.uint32)
    rows, segment_end, segment_parent, descending_rows, siblings = np.empty((5, n_rows), np.uint32)
    return cpu_route.TraversalWorkspace(
        rows, segment_end, segment_parent, descending_rows, siblings, counts, np.empty(counts.shape)
    )
