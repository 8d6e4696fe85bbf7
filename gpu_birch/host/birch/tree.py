"""The arrays of BIRCH's tree: allocation, growth and serialization."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpu_birch.host.backends.matrices import allocate_host_matrix, get_padded_width
from gpu_birch.host.runtime.interrupts import defer_interrupts
from gpu_birch.host.runtime.memory import check_memory
from gpu_birch.host.summary import check_cfs, get_validated_array
from gpu_birch.kernels.cpu import cf_tree
from gpu_birch.kernels.cpu.cf_tree import (
    FIRST_LEAF,
    HEIGHT,
    MAX_HEIGHT,
    MIN_BRANCHING_FACTOR,
    N_CFS,
    N_NODES,
    N_SUBCLUSTERS,
    ROOT_NODE,
    Cfs,
    InsertionRules,
    NodeLists,
    Workspace,
)
from gpu_birch.kernels.lanes import ROWS_PER_BLOCK

MEMORY_ADVICE = "Raise threshold, set max_subclusters, or project to fewer features first."


class CfTree:
    """A height-balanced CF tree. The CFs in its leaves are the subclusters."""

    def __init__(self, n_features: int, dtype: np.dtype, rules: InsertionRules) -> None:
        self.n_features, self.dtype, self.rules = n_features, dtype, rules
        self.bytes_per_cf = get_padded_width(n_features) * dtype.itemsize + n_features * 8 + 32
        self._node_capacity = max(rules.branching_factor, MIN_BRANCHING_FACTOR) + 1
        self._workspace = Workspace(
            np.zeros(MAX_HEIGHT, np.intp),
            np.zeros(MAX_HEIGHT, np.intp),
            np.zeros((2, self._node_capacity + ROWS_PER_BLOCK), dtype),
        )
        counts = np.zeros(6, np.intp)
        counts[[N_NODES, HEIGHT]] = 1
        self.cfs = self._allocate_cfs(4)
        self.nodes = NodeLists(*self._allocate_nodes(4), np.zeros(4, np.intp), counts)

    @property
    def size(self) -> int:
        return int(self.nodes.counts[N_SUBCLUSTERS])

    @property
    def height(self) -> int:
        return int(self.nodes.counts[HEIGHT])

    @property
    def is_overfull(self) -> bool:
        return self.size > self.rules.budget

    def insert_cfs(
        self,
        source: Cfs,
        start: int = 0,
        on_insert: Callable[[int], None] = lambda n_rows: None,
        min_size: int = 0,
    ) -> int:
        """Insert `source[start:]` until the tree exceeds its budget. Return the index of the next row."""

        def run_kernel(row: int) -> int:
            return cf_tree.insert_cfs(
                self.cfs, self.nodes, self.rules, self._workspace, source, row, min_size
            )

        stop = len(source.weight)
        run_kernel(stop)  # An empty call triggers compilation while Ctrl-C is still enabled.
        while start < stop and not self.is_overfull:
            self._grow_arrays()
            with defer_interrupts():
                next_row = run_kernel(start)
                on_insert(next_row - start)
            start = next_row
        return start

    def copy_subclusters(self) -> Cfs:
        """Return a copy of the leaf CFs in leaf order, in which the halves of a split leaf are adjacent."""
        return self._copy_cfs(self._get_members(self._get_leaves()))

    def _get_leaves(self) -> np.ndarray:
        counts = self.nodes.counts
        next_leaf, leaves = self.nodes.next_leaf[: counts[N_NODES]].tolist(), [int(counts[FIRST_LEAF])]
        while next_leaf[leaves[-1]] >= 0:
            leaves.append(next_leaf[leaves[-1]])
        return np.array(leaves)

    def _get_members(self, nodes: np.ndarray) -> np.ndarray:
        return self.nodes.members[_get_member_indices(nodes, self.nodes.size[nodes])]

    def _copy_cfs(self, index: np.ndarray) -> Cfs:
        copies = self._allocate_cfs(len(index))
        for copy, array in zip(copies, self.cfs, strict=True):
            array.take(index, axis=0, out=copy, mode="clip")
        return copies

    def _allocate_cfs(self, count: int) -> Cfs:
        rounded = allocate_host_matrix(count, get_padded_width(self.n_features), self.dtype)
        return Cfs(rounded, np.zeros((count, self.n_features)), np.zeros(count), np.zeros(count))

    def _allocate_nodes(self, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        members = np.zeros((count, self._node_capacity), np.uint32)
        return members, np.zeros(count, np.intp), np.full(count, -1, np.intp)

    def _grow_arrays(self) -> None:
        has_cf_capacity, has_node_capacity = cf_tree.has_capacity(self.cfs, self.nodes)
        cfs, nodes = self.cfs, self.nodes
        n_cfs, n_nodes = nodes.counts[[N_CFS, N_NODES]].tolist()
        if not has_cf_capacity:
            capacity = 2 * n_cfs + self.height + 2
            n_bytes = 2 * n_cfs * self.bytes_per_cf  # the old arrays and their copies
            check_memory(
                n_bytes, f"More than {self.size:,} subclusters of {self.n_features:,} features", MEMORY_ADVICE
            )
            cfs, child = self._allocate_cfs(capacity), np.zeros(capacity, np.intp)
            for new, old in zip((*cfs, child), (*self.cfs, nodes.child), strict=True):
                new[:n_cfs] = old[:n_cfs]
            nodes = nodes._replace(child=child)
        if not has_node_capacity:
            members, size, next_leaf = self._allocate_nodes(2 * n_nodes + self.height + 2)
            size[:n_nodes], next_leaf[:n_nodes] = nodes.size[:n_nodes], nodes.next_leaf[:n_nodes]
            used = slice(n_nodes), slice(size.max())  # Pages that are never written use no memory.
            members[used] = nodes.members[used]
            nodes = nodes._replace(members=members, size=size, next_leaf=next_leaf)
        with defer_interrupts():
            self.cfs, self.nodes = cfs, nodes

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Serialize nodes and CFs in breadth-first order, so that the child of CF i is node i + 1."""
        levels = [self.nodes.counts[[ROOT_NODE]]]
        for _ in range(self.height - 1):
            levels.append(self.nodes.child[self._get_members(levels[-1])])
        order = np.concatenate(levels)
        ranks = np.zeros(len(order), np.uint32)
        ranks[levels[-1]] = np.arange(len(levels[-1]))
        index = self._get_members(order)
        return {
            "centroids": self.cfs.rounded[index, : self.n_features],
            "residuals": self.cfs.residual[index],
            "weights": self.cfs.weight[index],
            "sse": self.cfs.sse[index],
            "node_sizes": self.nodes.size[order].astype(np.uint32),
            "leaf_order": ranks[self._get_leaves()],
        }

    def load_arrays(self, arrays: dict[str, Any]) -> None:
        """Load the result of `to_arrays`. Raise ValueError if it is invalid."""
        n_cfs, n_nodes = len(arrays["weights"]), len(arrays["node_sizes"])
        centroids, residuals = (
            get_validated_array(arrays, name, "f", n_cfs, self.n_features)
            for name in ("centroids", "residuals")
        )
        weights, sse = (get_validated_array(arrays, name, "f", n_cfs) for name in ("weights", "sse"))
        sizes = get_validated_array(arrays, "node_sizes", "u", n_nodes)
        leaves = get_validated_array(arrays, "leaf_order", "u", len(arrays["leaf_order"])).astype(np.intp)
        check_cfs(centroids, weights, sse, self.dtype)
        if not n_nodes or sizes.sum() != n_cfs:
            raise ValueError(f"node_sizes must sum to the {n_cfs} CFs, got {sizes.sum()} in {n_nodes} nodes")
        min_size = min(n_cfs, 1)
        max_size = self._node_capacity - 1
        if sizes.min() < min_size or sizes.max() > max_size:
            raise ValueError(
                f"node_sizes must be in [{min_size}, {max_size}], got {sizes.min()} to {sizes.max()}"
            )
        sizes = sizes.astype(np.intp)
        height, first_leaf, end = 1, 0, 1
        while end < n_nodes and height < MAX_HEIGHT // 2:
            height, first_leaf, end = height + 1, end, end + int(sizes[first_leaf:end].sum())
        n_subclusters = int(sizes[first_leaf:].sum())
        if end != n_nodes:
            raise ValueError(f"node_sizes must describe a balanced tree of {n_nodes} nodes, got one of {end}")
        if not np.array_equal(np.sort(leaves), np.arange(n_leaves := n_nodes - first_leaf)):
            raise ValueError(f"array 'leaf_order' must be a permutation of range({n_leaves}), got {leaves}")
        if n_subclusters > self.rules.budget:
            raise ValueError(
                f"the tree has {n_subclusters:,} subclusters, expected at most budget={self.rules.budget:,}"
            )

        self.cfs = self._allocate_cfs(n_cfs)
        self.cfs.rounded[:, : self.n_features], self.cfs.residual[:] = centroids, residuals
        self.cfs.weight[:], self.cfs.sse[:] = weights, sse
        members, size, next_leaf = self._allocate_nodes(n_nodes)
        members[_get_member_indices(np.arange(n_nodes), sizes)], size[:] = np.arange(n_cfs), sizes
        leaves += first_leaf
        next_leaf[leaves[:-1]] = leaves[1:]
        counts = np.zeros_like(self.nodes.counts)  # The root is node 0.
        counts[[N_CFS, N_NODES, N_SUBCLUSTERS]] = n_cfs, n_nodes, n_subclusters
        counts[[HEIGHT, FIRST_LEAF]] = height, leaves[0]
        self.nodes = NodeLists(members, size, next_leaf, np.arange(1, n_cfs + 1), counts)


def _get_member_indices(nodes: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (node, position) indices of the members of `nodes` in `NodeLists.members`."""
    return nodes.repeat(sizes), np.arange(sizes.sum()) - (sizes.cumsum() - sizes).repeat(sizes)
