"""A BICO tree at one threshold, and the insertion of a batch: route, decide, accumulate."""

import copy
from collections.abc import Callable
from functools import partial

import numpy as np

from gpu_birch.host import tuning
from gpu_birch.host.backends.base import Backend
from gpu_birch.host.backends.cpu.tree import create_traversal_workspace
from gpu_birch.host.backends.groups import Groups, group_rows, make_single_group
from gpu_birch.host.backends.matrices import estimate_work, get_sums_width, make_row_indices, select_all_rows
from gpu_birch.host.backends.records import Batch, IndexedRows, Matrix
from gpu_birch.host.backends.tree import Revision, Route, RoutingTree
from gpu_birch.host.bico import decide
from gpu_birch.host.bico.decide import (
    EXCESS_DEPTH,
    N_CHILD_ENTRIES,
    N_NODES,
    N_SLOTS,
    DeferredRows,
    HostNodeArrays,
)
from gpu_birch.host.runtime import threads
from gpu_birch.host.runtime.interrupts import defer_interrupts, split_row_range
from gpu_birch.kernels.lanes import ROWS_PER_BLOCK
from gpu_birch.kernels.rules import ROOT, UNLIMITED, Limits, Nodes


class Tree:
    """Node arrays indexed by slot. Once `needs_rebuild` is set, only the CFs are valid until `clear`."""

    def __init__(
        self, backend: Backend, n_columns: int, dtype: np.dtype, max_size: int, max_children: int | None
    ) -> None:
        self.backend, self.n_columns, self.dtype = backend, n_columns, dtype
        self.max_size, self.max_children = max_size, max_children or UNLIMITED
        self._wait_for_sums: Callable[[], None] | None = None
        self.capacity = 0
        self._rows_to_depth_limit = UNLIMITED  # estimated from the last overflow; persists across rebuilds
        self.host_nodes = HostNodeArrays._make([*[np.empty(0)] * 5, np.zeros(4, np.int64)])
        self._allocate_slots(1)
        self.clear(0.0)

    @property
    def size(self) -> int:
        return int(self.host_nodes.counters[N_NODES])

    @property
    def n_slots(self) -> int:
        return int(self.host_nodes.counters[N_SLOTS])

    @property
    def committed_nodes(self) -> np.ndarray:
        """The slots of the committed nodes, in creation order."""
        return self.host_nodes.creation_order[: self.size]

    @property
    def cfs(self) -> np.ndarray:
        """The slots of the CFs: `committed_nodes` without the routers."""
        return self.committed_nodes[self.n_routers :]

    @property
    def limits(self) -> Limits:
        return Limits(self.threshold, self.max_children)

    @property
    def kernel_arrays(self) -> tuple[Nodes, HostNodeArrays, Limits]:
        """The `tree` argument of the decision kernels."""
        return self.nodes, self.host_nodes, self.limits

    @property
    def excess_depth(self) -> int:
        """The sum, over the inserted rows, of their node's depth beyond `expected_depth`."""
        return int(self.host_nodes.counters[EXCESS_DEPTH])

    @excess_depth.setter
    def excess_depth(self, n_levels: int) -> None:
        self.host_nodes.counters[EXCESS_DEPTH] = n_levels

    def clear(self, threshold: float, unit_weight: float = 1.0) -> None:
        """Remove all nodes. The radius rule counts a weight of `unit_weight` as one point."""
        self.threshold = float(threshold)
        self.needs_rebuild, self.n_routers = False, 0
        self._revision = (
            Revision.create_root_revision()
        )  # Allows direct writes to the node arrays until the next batch.
        self.expected_depth, self.max_excess_depth = 0, UNLIMITED
        self.host_nodes.counters[:] = 0
        self.host_nodes.counters[N_SLOTS] = 1
        self.nodes.n_children[ROOT], self.nodes.squared_radius[ROOT] = 0, threshold / (16 * unit_weight)
        self.nodes.max_sibling_distance[ROOT] = 0
        self._n_committed_rows, self._creation_rate, self._deferred_fraction = 0, 1.0, 1.0

    def reserve_rows(self, n_rows: int) -> None:
        """Allocate the slots for `n_rows` more rows, so that a MemoryError precedes any modification."""
        n_extra_slots = min(self.backend.get_batch_size(self.n_columns, self.dtype), tuning.MAX_SEARCH_ROWS)
        max_capacity = self.max_size + n_extra_slots + 1
        required = min(self.n_slots + n_rows, max_capacity)
        if required > self.capacity:
            initial_capacity = min(tuning.INITIAL_TREE_BYTES // (8 * self.n_columns + 128), 16 * required)
            capacity = max(required, 2 * self.capacity, initial_capacity)
            # Old and new arrays coexist during the copy; keep their total within the final allocation.
            self._allocate_slots(capacity if 2 * capacity <= max_capacity else max_capacity)

    def _allocate_slots(self, capacity: int) -> None:
        n_slots, backend = self.n_slots, self.backend
        references = backend.allocate_matrix(capacity, self.n_columns, self.dtype)
        sums = backend.allocate_matrix(capacity, get_sums_width(self.n_columns), np.float64)
        index, real = np.uint32, np.float64
        # A list of n children occupies at most 4n entries, including its earlier, smaller allocations.
        nodes = Nodes(
            np.empty(ROWS_PER_BLOCK * capacity, index),
            *(np.zeros(capacity, dtype) for dtype in (index, index, real, real, real)),
        )
        vectors = [np.zeros(capacity, dtype) for dtype in (index, index, real, real, index)]
        host_nodes = HostNodeArrays._make([*vectors, self.host_nodes.counters.copy()])
        if n_slots:
            for span in split_row_range(n_slots, self.n_columns):
                references[span], sums[span] = self.references[span], self.sums[span]
            for new, old in zip((*nodes, *host_nodes), (*self.nodes, *self.host_nodes), strict=True):
                new[: len(old)] = old
        host_references = backend.tree.mirror_references(references, n_slots)
        with defer_interrupts():
            self.references: Matrix = references
            self.sums: Matrix = sums
            self.host_references: np.ndarray = host_references
            self.nodes: Nodes = nodes
            self.host_nodes = host_nodes
            self._is_dirty = np.zeros(capacity, np.bool_)
            self.capacity = capacity

    def create_checkpoint(self) -> Callable[[], "Tree"]:
        """Return a function that restores and returns the current tree. Matrix copies stay on the device."""
        saved = copy.copy(self)
        saved.nodes = Nodes(*(array.copy() for array in self.nodes))
        saved.host_nodes = HostNodeArrays(*(array.copy() for array in self.host_nodes))
        references, sums = self.references[: self.n_slots].copy(), self.sums[: self.n_slots].copy()

        def restore_tree() -> "Tree":
            saved.references[: len(sums)], saved.sums[: len(sums)] = references, sums
            saved.host_references[: len(sums)] = self.backend.to_host(references)
            return saved

        return restore_tree

    def link_nodes(self, parents: np.ndarray, n_routers: int) -> None:
        """Create the nodes of an empty tree: slot i + 1 is a child of `parents[i]`. The caller fills them."""
        decide.append_children(self.nodes, self.host_nodes, parents)
        self.host_nodes.creation_order[: len(parents)] = np.arange(1, len(parents) + 1)
        self.host_nodes.counters[N_NODES] = self._n_committed_rows = len(parents)
        self.n_routers, self.nodes.node_cost[1 : n_routers + 1] = n_routers, np.inf

    def copy_references_to_host(self) -> None:
        self.backend.tree.mirror_references(self.references, self.n_slots, self.host_references)

    def set_sums(
        self, centroids: IndexedRows, weights: np.ndarray, nodes: np.ndarray, recenter: bool
    ) -> np.ndarray:
        """Set each node's sums to those of its `centroids`, which may be stored in `self.sums` itself.

        `weights` and `nodes` have one entry per centroid. With `recenter`, move each reference to its node's
        centroid and return the SSE about it, as float64 [slot].
        """
        backend, first_cf = self.backend, self.n_routers + 1
        matrix, indices = centroids.matrix, centroids.rows.copy()
        # Indexed by matrix row: the centroid that is stored there (-1 if none), and its weight.
        centroid_ids, row_weights = np.full(len(matrix), -1), np.empty(len(matrix))
        centroid_ids[indices], row_weights[indices] = np.arange(len(indices)), weights
        batch_size, sse = backend.get_batch_size(self.n_columns, self.sums.dtype), np.zeros(self.n_slots)
        batches = group_rows((nodes - np.uint32(first_cf)) // np.uint32(batch_size), self.n_slots)
        buffer = backend.allocate_matrix(
            min(batch_size, self.n_slots - first_cf), self.sums.shape[1], np.float64
        )
        for batch in np.argsort(batches.targets):
            start = first_cf + batch_size * int(batches.targets[batch])
            span = slice(start, min(start + batch_size, self.n_slots))
            members = batches.members[batches.ends[batch] : batches.ends[batch + 1]]
            references = self.references[span]
            groups = group_rows(nodes[members] - np.uint32(start), batch_size, indices[members])
            backend.tree.accumulate_sums(matrix, row_weights, groups, references, buffer)
            if recenter:
                rows, node_weights = make_row_indices(len(references)), self.host_nodes.weight[span]
                sse[span] = backend.tree.compute_centroids(
                    references, buffer, rows, node_weights, select_all_rows(references)
                )
                backend.tree.accumulate_sums(matrix, row_weights, groups, references, buffer)
            centroid_ids[indices[members]] = -1
            if matrix is self.sums and len(pending := np.flatnonzero(centroid_ids[span] >= 0) + start):
                # Move unprocessed centroids out of `span`, into rows whose centroids have been processed.
                free = np.flatnonzero(centroid_ids < 0)
                free = free[(free < first_cf) | (free >= span.stop)][-len(pending) :].astype(np.uint32)
                backend.copy_rows(
                    IndexedRows(self.sums, pending.astype(np.uint32)), IndexedRows(self.sums, free)
                )
                indices[centroid_ids[pending]] = free
                centroid_ids[free], row_weights[free] = centroid_ids[pending], row_weights[pending]
            backend.copy_rows(select_all_rows(buffer[: len(references)]), select_all_rows(self.sums[span]))
        return sse

    def insert_rows(
        self, rows: Batch, on_commit: Callable[[Batch, np.ndarray], None], update_sums: bool = True
    ) -> int:
        """Insert `rows` until `needs_rebuild` is set, and return the number inserted.

        `on_commit(batch, nodes)` is called after each batch, with the nodes of its first `len(nodes)` rows.
        """
        n_inserted, next_batch = 0, None
        try:
            while n_inserted < len(rows.weights) and not self.needs_rebuild:
                batch, wait_for_route = next_batch or self._start_routing(rows, n_inserted)
                with self.backend.trace_phase("route"):
                    route = wait_for_route() if wait_for_route else None
                next_start = n_inserted + len(batch.weights)
                # A GPU can route the next batch while the host decides this one. Rows that reach this batch's
                # new nodes must then be searched, so the overlap is faster only while few nodes are created.
                overlaps = (
                    self.backend.tree.can_route_ahead
                    and self._deferred_fraction < tuning.OVERLAP_DEFERRED_FRACTION
                )
                has_next = overlaps and next_start < len(rows.weights)
                next_batch = self._start_routing(rows, next_start) if has_next else None
                with defer_interrupts(), self.backend.trace_phase("commit"):
                    nodes = self._insert_batch(batch, route, update_sums)
                    n_inserted += len(nodes)
                    on_commit(batch, nodes)
                if n_inserted < next_start:
                    next_batch = None
        finally:
            self._synchronize_sums()
        return n_inserted

    def _synchronize_sums(self) -> None:
        if self._wait_for_sums:
            with defer_interrupts(), self.backend.trace_phase("accumulate"):
                wait_for_sums, self._wait_for_sums = self._wait_for_sums, None
                wait_for_sums()

    def _choose_batch_size(self) -> int:
        # Routing is wasted if the batch changes much of the tree, and so is all work on rows after a rebuild.
        growth_limit = tuning.BATCH_GROWTH * self._n_committed_rows
        capacity_limit = 1.1 * (self.max_size - self.size) / self._creation_rate
        latency_limit = self.backend.tree.max_batch_work // (
            self.n_columns * min(4 * self.max_children, self.size + 1)
        )
        depth_limit = self._rows_to_depth_limit if self.max_excess_depth < UNLIMITED else UNLIMITED
        min_rows = tuning.WORK_PER_BATCH // estimate_work(1, self.n_columns, tuning.TRAVERSAL_DISTANCES)
        size = min(max(min(growth_limit, capacity_limit), min_rows), depth_limit, latency_limit)
        return min(
            max(int(size), tuning.MIN_BATCH_ROWS), self.backend.get_batch_size(self.n_columns, self.dtype)
        )

    def _start_routing(self, rows: Batch, start: int) -> tuple[Batch, Callable[[], Route] | None]:
        """Return the batch at `start`, and a function that waits for its route (None if not routed)."""
        batch = rows.slice_rows(start, start + self._choose_batch_size())
        with self.backend.trace_phase("route"):
            wait_for_route = (
                self.backend.tree.route_batch(self.get_routing_view(), batch) if self.size else None
            )
        return (batch if wait_for_route else batch.slice_rows(0, self._get_search_capacity())), wait_for_route

    def _get_search_capacity(self) -> int:
        """Each searched row needs a free slot. Nodes beyond `max_size` are created but never committed."""
        return min(self.capacity - self.n_slots, tuning.MAX_SEARCH_ROWS)

    def _insert_batch(self, batch: Batch, route: Route | None, accumulate: bool) -> np.ndarray:
        """Insert a prefix of `batch`, and return its rows' nodes."""
        n_rows, first_new_slot = len(batch.weights), self.n_slots
        target_nodes = np.zeros(n_rows, np.uint32)
        self._revision = self._revision.add_batch(target_nodes)
        if route:
            with self.backend.trace_phase("screen"):
                n_rows, segments = self._screen_batch(batch, route, target_nodes)
        else:
            rows = make_row_indices(n_rows)
            segments = make_single_group(ROOT, rows if batch.weights.all() else rows[batch.weights > 0])
        if len(segments.members):
            with self.backend.trace_phase("search"):
                self._search_subtrees(batch, segments, target_nodes, is_routed=route is not None)
        self._deferred_fraction = len(segments.members) / n_rows
        nodes, creating_rows = self.commit_batch(batch, target_nodes[:n_rows])
        if len(creating_rows):
            new_nodes = IndexedRows(self.references, nodes[creating_rows])
            self.backend.tree.add_references(new_nodes, IndexedRows(batch.points, creating_rows))
        if accumulate and len(nodes):
            self._synchronize_sums()
            task = partial(self._accumulate_sums, batch.points, batch.weights, nodes, first_new_slot)
            self._wait_for_sums = self.backend.tree.start_task(task)
        return nodes

    def commit_batch(self, batch: Batch, target_nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Commit rows to `target_nodes`. Return its committed prefix, and the rows that created a node."""
        initial_size, creating_rows = self.size, np.empty(len(target_nodes), np.uint32)
        budget = self.max_size, self.expected_depth, self.max_excess_depth
        weights = batch.weights[: len(target_nodes)]
        n_committed = decide.commit_rows(self.host_nodes, target_nodes, weights, budget, creating_rows)
        n_created = self.size - initial_size
        self.needs_rebuild = n_committed < len(target_nodes)
        self._n_committed_rows += n_committed
        self._creation_rate = (n_created + 1) / (n_committed + 1)
        # In a degenerate tree the search time is quadratic in the batch size, and uncommitted rows are
        # searched again.
        if self.excess_depth > self.max_excess_depth:
            self._rows_to_depth_limit = max(
                min(n_committed, self._rows_to_depth_limit), tuning.MIN_BATCH_ROWS
            )
        elif n_committed == self._rows_to_depth_limit and self.max_excess_depth < UNLIMITED:
            self._rows_to_depth_limit += n_committed // 2
        return target_nodes[:n_committed], creating_rows[:n_created]

    def _accumulate_sums(
        self, points: Matrix, weights: np.ndarray, nodes: np.ndarray, first_new_slot: int
    ) -> None:
        groups = group_rows(nodes, self.n_slots, first_new=first_new_slot)
        self.backend.tree.accumulate_sums(points, weights, groups, self.references, self.sums)

    def _screen_batch(self, batch: Batch, route: Route, target_nodes: np.ndarray) -> tuple[int, Groups]:
        """Return the number of screened rows, and the deferred rows grouped by subtree."""
        rows, subtree_roots = np.empty((2, min(self._get_search_capacity(), len(target_nodes))), np.uint32)
        deferred = DeferredRows(rows, subtree_roots, self._is_dirty, np.empty(self.n_slots, np.uint32))
        arguments = route, batch.weights, batch.sse, self.backend.tree.max_stale_rows, target_nodes, deferred
        n_screened, n_deferred = decide.screen_rows(self.kernel_arrays, *arguments)
        return n_screened, group_rows(subtree_roots[:n_deferred], self.n_slots, rows[:n_deferred])

    def _search_subtrees(
        self, batch: Batch, segments: Groups, target_nodes: np.ndarray, is_routed: bool
    ) -> None:
        """Insert the rows of `segments` into their subtrees, and write their entries of `target_nodes`."""
        n_rows = len(segments.members)
        with self.backend.trace_phase("download rows"):
            host_batch, indices = self.backend.tree.get_search_rows(batch, segments.members, is_routed)
        workspace, starts = create_traversal_workspace(self.get_routing_view(), n_rows), segments.ends[:-1]
        n_threads = len(workspace.sibling_counts)
        workspace.rows[:] = indices
        workspace.segment_end[starts], workspace.segment_parent[starts] = segments.ends[1:], segments.targets

        (nodes, postponed_starts), n_postponed = np.empty((2, n_rows), np.uint32), np.zeros(1, np.int64)
        arguments = self.kernel_arrays, self.host_references, host_batch, workspace, nodes
        rows_per_thread = UNLIMITED if n_threads == 1 else n_rows // n_threads
        for max_length in (rows_per_thread, UNLIMITED):
            if len(starts):
                postponed = max_length, postponed_starts, n_postponed
                threads.run_kernel(
                    decide.search_segments, min(n_threads, len(starts)), *arguments, starts, postponed
                )
            starts = postponed_starts[: n_postponed[0]]
        rows = workspace.rows if host_batch is batch else segments.members.take(workspace.rows)
        decide.scatter_values(nodes, rows, target_nodes)

    def compute_centroids(self, nodes: np.ndarray, out: IndexedRows) -> tuple[np.ndarray, np.ndarray]:
        """Write the centroids of `nodes` to `out`, and return their weights and SSE."""
        weights = self.host_nodes.weight[nodes]
        sse = self.backend.tree.compute_centroids(self.references, self.sums, nodes, weights, out)
        return weights, sse + self.host_nodes.inherited_sse[nodes]

    def compute_parent_distances(self) -> np.ndarray:
        """Return each CF's squared distance to its parent or, on the top level, to the oldest node."""
        parents = self.host_nodes.parent[: self.n_slots]
        neighbors = np.where(parents == ROOT, self.committed_nodes[0], parents)
        return self.backend.distances.compute_assigned_distances(self.references, self.references, neighbors)[
            self.cfs
        ]

    def get_routing_view(self) -> RoutingTree:
        children, *vectors = self.nodes
        nodes = Nodes(
            children[: self.host_nodes.counters[N_CHILD_ENTRIES]],
            *(vector[: self.n_slots] for vector in vectors),
        )
        parents = self.host_nodes.parent[: self.n_slots]
        return RoutingTree(self.references, nodes, parents, self.limits, self._revision)
