"""The tree interface of a back end: routing rows through a BICO tree, and the sums of its CFs."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpu_birch.host.backends.groups import Groups
from gpu_birch.host.backends.records import Batch, IndexedRows, Matrix
from gpu_birch.kernels.rules import CandidateNodes, Limits, Nodes

_revision_ids = itertools.count()


class Revision(NamedTuple):
    """Identifies one state of a tree's nodes, so that a GPU can update its copy incrementally."""

    id: int
    recent_batches: tuple[tuple[int, np.ndarray], ...]  # The previous revision id and the rows' nodes.

    @classmethod
    def create_root_revision(cls) -> "Revision":
        return cls(next(_revision_ids), ())

    def add_batch(self, nodes: np.ndarray) -> "Revision":
        """Return the next revision. It lists two batches, since a GPU that routes ahead lags by two."""
        return Revision(next(_revision_ids), (*self.recent_batches[-1:], (self.id, nodes)))

    def list_changed_nodes(self, revision_id: int | None) -> np.ndarray | None:
        """Return the nodes that have absorbed rows since `revision_id`, or None if that is too old."""
        for i, (previous_id, _) in enumerate(self.recent_batches):
            if previous_id == revision_id:
                return np.concatenate([nodes for _, nodes in self.recent_batches[i:]])
        return None


class RoutingTree(NamedTuple):
    """A back end's view of a BICO tree. Its vectors end at the last slot in use."""

    references: Matrix
    nodes: Nodes
    parents: np.ndarray
    limits: Limits
    revision: Revision


class Route(NamedTuple):
    candidates: CandidateNodes
    expanded: np.ndarray  # bool [node]: rows were routed into the node's children.
    routed_slots: int  # Later slots were not in use when the batch was routed.


class TreeOperations(ABC):
    can_route_ahead: bool  # The device routes the next batch while the host decides the current one.
    max_stale_rows: int  # The row count whose host search takes as long as rerouting a batch.
    min_rebuild_values: int  # From this many values on, the CFs of a rebuild stay on the device.
    max_batch_work: int  # The maximum multiply-adds per batch; bounds the latency of Ctrl-C.

    def start_task(self, function: Callable[[], None]) -> Callable[[], None]:
        """Call `function`, on another thread if that is faster. Return a function that waits for it."""
        function()
        return lambda: None

    @abstractmethod
    def route_batch(self, tree: RoutingTree, batch: Batch) -> Callable[[], Route] | None:
        """Start routing `batch`. Return a function that waits for the result, or None to search all rows."""

    @abstractmethod
    def get_search_rows(self, batch: Batch, rows: np.ndarray, is_routed: bool) -> tuple[Batch, np.ndarray]:
        """Return a host batch that contains `batch[rows]`, and their indices in it."""

    @abstractmethod
    def mirror_references(self, references: Matrix, n_rows: int, out: np.ndarray | None = None) -> np.ndarray:
        """Return `references` for host kernels: the matrix itself, or a copy of `n_rows` rows, in `out`."""

    @abstractmethod
    def add_references(self, references: IndexedRows, points: IndexedRows) -> None:
        """Copy `points` to the device's `references`. The host's mirror already has them."""

    @abstractmethod
    def accumulate_sums(
        self, points: Matrix, weights: np.ndarray, groups: Groups, references: Matrix, sums: Matrix
    ) -> None:
        """Add each group's rows to its target's float64 `sums`, in row order. `points` may be wider."""

    @abstractmethod
    def compute_centroids(
        self, references: Matrix, sums: Matrix, nodes: np.ndarray, weights: np.ndarray, out: IndexedRows
    ) -> np.ndarray:
        """Write the centroids of `nodes` to `out`, which may be their own sums. Return their float64 SSE."""

    @abstractmethod
    def encode_rows(
        self, source: IndexedRows, references: IndexedRows, codes: IndexedRows, adds_codes: bool
    ) -> None:
        """Write `source - references` to `codes`, rows of a code matrix (see `kernels/codes.py`).

        With `adds_codes`, the offsets in `codes` are added, which moves them from `source` to `references`.
        """

    @abstractmethod
    def expand_groups(
        self, codes: Matrix, groups: tuple[np.ndarray, ...], cfs: tuple[Matrix, np.ndarray], out: Matrix
    ) -> np.ndarray:
        """Decode groups of rows into `out`, each translated and scaled to the centroid and variance of a CF.

        `groups` is (ends, rows, fractions): group i is `codes[rows[ends[i] : ends[i + 1]]]`, with float64
        weights `fractions` that sum to 1. `cfs` is (centroids, float64 variances [group]). Return the
        variances reached, which may be lower.
        """
