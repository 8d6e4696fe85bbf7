"""An approximate index over many centers: a beam search down a tree of them, in about log k steps."""

import numpy as np

from gpu_birch.host import tuning
from gpu_birch.host.backends.base import Backend
from gpu_birch.host.backends.distances import CenterIndex, DistanceOperations
from gpu_birch.host.backends.grouping.division import divide_points
from gpu_birch.host.backends.grouping.lists import count_selection_threads, list_members, order_by_group
from gpu_birch.host.backends.grouping.means import WeightedPoints
from gpu_birch.host.backends.matrices import make_row_indices
from gpu_birch.host.backends.records import IndexedRows, Lists, Matrix, Nearest
from gpu_birch.host.runtime import threads
from gpu_birch.kernels.cpu.selection import select_k_nearest_entries

_CELL_SIZE = 32
_BEAM_WIDTH = 16  # The number of nodes retained per point on each level.
_N_NEIGHBORS = 32


class CenterTree(CenterIndex):
    def __init__(self, backend: Backend, centers: Matrix, beam_width: int = _BEAM_WIDTH) -> None:
        super().__init__(centers)
        problem = WeightedPoints(backend, centers, np.ones(len(centers)))
        self._backend, self._beam_width = backend, beam_width
        self._division = divide_points(problem, _CELL_SIZE, np.random.default_rng(0))
        # A cell stays on the beam as its own child. The last list is empty, for a beam's unused slots.
        parents, leaves = self._division.parents, np.unique(self._division.cells)
        children = np.concatenate([make_row_indices(len(parents))[1:], leaves])
        lists = list_members(np.concatenate([parents[1:], leaves]), len(parents) + 1)
        self._children = lists._replace(entries=children[lists.entries])
        self._members = list_members(self._division.cells, len(parents) + 1)
        self._is_inner = np.append(self._members.lengths[:-1] == 0, False)

    def find_nearest_center(self, points: Matrix, rows: np.ndarray | None = None) -> Nearest:
        labels, distances = self._search_tree(
            IndexedRows(points, make_row_indices(len(points)) if rows is None else rows), 2
        )
        return Nearest(labels[:, 0].copy(), distances[:, 0].copy(), distances[:, 1].copy())

    def rank_centers(
        self, operations: DistanceOperations, points: Matrix, count: int, rows: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        rows = make_row_indices(len(points)) if rows is None else rows
        if count > self._beam_width:  # The search is guaranteed to reach only one center per beam node.
            return super().rank_centers(operations, points, count, rows)
        return self._search_tree(IndexedRows(points, rows), count)

    def find_neighbors(self) -> Lists:
        """List each center's nearest centers. The first is itself, or the representative of equal centers."""
        order = order_by_group(self._division.cells, len(self._division.parents))
        labels, distances = self._search_tree(IndexedRows(self.centers, order), _N_NEIGHBORS)
        lengths, missed = np.count_nonzero(distances < np.inf, axis=1), np.flatnonzero(distances[:, 0] > 0)
        labels[missed, 1:], labels[missed, 0] = labels[missed, :-1], order[missed]
        lists = Lists(np.empty_like(labels), np.empty(len(self.centers), np.uint32))
        lists.entries[order], lists.lengths[order] = labels, lengths
        return lists

    def _search_tree(self, points: IndexedRows, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the labels and squared distances [point, count] of the nearest centers that were found."""
        shape = len(points.rows), count
        labels, distances = np.empty(shape, np.uint32), np.empty(shape, self.centers.dtype)
        batch_size = max(4 * tuning.TABLE_ENTRIES // (self._beam_width * _CELL_SIZE), 1)
        for start in range(0, shape[0], batch_size):
            part = slice(start, start + batch_size)
            batch = IndexedRows(points.matrix, points.rows[part])
            nodes = np.zeros((len(batch.rows), 1), np.uint32)
            penalties = np.zeros(nodes.shape, self.centers.dtype)
            while self._is_inner[nodes].any():
                nodes, penalties = self._advance_beam(batch, nodes, penalties, self._beam_width)
                nodes[penalties == np.inf] = len(self._is_inner) - 1
            labels[part], distances[part] = self._advance_beam(batch, nodes, None, count)
        return labels, distances

    def _advance_beam(
        self, points: IndexedRows, beam: np.ndarray, penalties: np.ndarray | None, count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the best `count` children of each point's nodes or, without `penalties`, their centers.

        Centers descended to the nearest sibling on every level. So a node's penalty is not its distance, but
        how much farther than the nearest sibling it and its ancestors are.
        """
        references, lists = (
            (self.centers, self._members) if penalties is None else (self._division.centers, self._children)
        )
        order = order_by_group(beam.ravel(), len(lists.lengths))
        pairs, list_ids = IndexedRows(points.matrix, points.rows[order // beam.shape[1]]), beam.take(order)
        table = self._backend.distances.compute_list_table(pairs, list_ids, references, lists)
        table_rows = np.empty_like(order)
        table_rows[order] = make_row_indices(len(order))
        out = np.empty((len(beam), count), np.uint32), np.empty((len(beam), count), table.dtype)
        offsets = table[:0] if penalties is None else penalties
        arguments = table, table_rows.reshape(beam.shape), offsets, list_ids, tuple(lists), out
        threads.run_kernel(select_k_nearest_entries, count_selection_threads(table), *arguments)
        return out
