"""External sorting of rows by label, and selection of rows from each cluster."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa

LABEL, ROW = "label", "row"
_RUN_BYTES = 64 << 20  # The size of a run, which is sorted in memory and written to the spill file.
_MERGE_BYTES = 32 << 20  # The total size read from all runs in one merge step.
_SLICE_BYTES = 64 << 10  # The minimum size read from each run. Smaller slices take quadratic time.


class ClusterSorter:
    """A stable external sort of tables by their `label`, which is in [-1, `n_clusters` - 1].

    It keeps one file open. Memory use is constant up to 32 GiB of rows, and a few thousandths of their
    size above that.
    """

    def __init__(self, n_clusters: int, spill_path: Path) -> None:
        self.byte_count = 0
        self._counts = np.zeros(n_clusters + 1, np.int64)  # Indexed by label + 1.
        self._path = spill_path
        self._spill: pa.ipc.RecordBatchFileWriter | None = None
        self._pending_tables: list[pa.Table] = []
        self._pending_bytes = self._run_count = 0

    def add_table(self, table: pa.Table) -> None:
        self._counts += np.bincount(table[LABEL].to_numpy() + 1, minlength=len(self._counts))
        self.byte_count += table.nbytes
        if len(table):
            self._pending_tables.append(table)
            self._pending_bytes += table.nbytes
        if self._pending_bytes >= _RUN_BYTES:
            self._write_run()

    def close(self) -> None:
        if self._spill is not None:
            self._spill.close()
            self._spill = None

    def iterate_sorted_tables(self) -> Iterator[pa.Table]:
        """Yield all rows in order of label. A cluster is split between tables only if it is large."""
        if not self._run_count:
            if self._pending_tables:
                yield _sort_by_label(self._pending_tables)
            return
        self._write_run()
        self.close()
        step_bytes = max(_MERGE_BYTES, _SLICE_BYTES * self._run_count)
        labels = (
            compute_cluster_boundaries(self._counts, step_bytes * int(self._counts.sum()) // self.byte_count)
            - 1
        )
        # The file is mapped again for each step, so that its pages do not accumulate in this process.
        starts = np.array([self._find_label_offsets(run, labels) for run in range(self._run_count)])
        for step, (first, last) in enumerate(pairwise(labels)):
            runs = np.flatnonzero(starts[:, step] < starts[:, step + 1])
            # A single cluster may exceed memory, so it is yielded one run at a time.
            groups = runs[:, None] if last - first == 1 else [runs]
            for group in filter(len, groups):
                yield self._gather_rows(group, starts[:, step], starts[:, step + 1])

    def _write_run(self) -> None:
        if self._pending_tables:
            run = _sort_by_label(self._pending_tables).combine_chunks()
            self._pending_tables, self._pending_bytes = [], 0
            self._spill = self._spill or pa.ipc.new_file(str(self._path), run.schema)
            for batch in run.to_batches():
                self._spill.write_batch(batch)
                self._run_count += 1

    def _find_label_offsets(self, run: int, labels: np.ndarray) -> np.ndarray:
        with pa.memory_map(str(self._path)) as file:
            stored = pa.ipc.open_file(file).get_batch(run)[LABEL].to_numpy()
            return np.searchsorted(stored, labels.astype(stored.dtype))

    def _gather_rows(self, runs: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> pa.Table:
        with pa.memory_map(str(self._path)) as file:
            spill = pa.ipc.open_file(file)
            parts = [spill.get_batch(run)[starts[run] : stops[run]] for run in runs]
            return _sort_by_label([pa.Table.from_batches(parts)])


def compute_cluster_boundaries(counts: np.ndarray, max_rows: int) -> np.ndarray:
    """Split clusters with sizes `counts` into ranges of at most `max_rows` rows, or of a single cluster."""
    starts, boundaries = np.append(0, np.cumsum(counts)), [0]
    while boundaries[-1] < len(counts):
        last_fitting = int(np.searchsorted(starts, starts[boundaries[-1]] + max_rows, side="right")) - 1
        boundaries.append(max(last_fitting, boundaries[-1] + 1))
    return np.array(boundaries)


def _sort_by_label(tables: list[pa.Table]) -> pa.Table:
    table = pa.concat_tables(tables)
    return table.take(np.argsort(table[LABEL].to_numpy(), kind="stable"))


class SmallestKeySelector:
    """Finds the `count` rows of each cluster that have the smallest keys. Ties go to the earlier row.

    It stores only labels, keys and row indices. The caller retains the candidate rows for `select_rows`.
    """

    def __init__(self, n_clusters: int, count: int) -> None:
        self._count = count
        self._limits = np.full(n_clusters, np.inf)
        self._candidates: list[tuple[np.ndarray, ...]] = []  # Labels, keys and row indices.
        self._retained_count = self._added_count = 0

    def add_candidates(self, labels: np.ndarray, keys: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return the mask of the rows that are candidates for selection. Rows with label -1 are excluded."""
        mask = (labels >= 0) & (keys < self._limits[labels])
        self._candidates.append((labels[mask], keys[mask], rows[mask]))
        self._added_count += int(mask.sum())
        if self._added_count > self._retained_count:
            self._prune_candidates()
        return mask

    def get_selected_rows(self) -> np.ndarray:
        """Return the selected row indices, sorted by label and then by key."""
        self._prune_candidates()
        return self._candidates[0][2]

    def _prune_candidates(self) -> None:
        labels, keys, rows = map(np.concatenate, zip(*self._candidates, strict=True))
        order = np.lexsort((rows, keys, labels))
        retained = order[self._select_candidates(labels[order], keys[order])]
        self._candidates = [(labels[retained], keys[retained], rows[retained])]
        self._retained_count, self._added_count = len(retained), 0

    def _select_candidates(self, labels: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """For candidates sorted by label and key, return the mask of those to retain. Updates the limits."""
        ranks = _compute_ranks(labels)
        is_last = ranks == self._count - 1
        self._limits[labels[is_last]] = keys[is_last]
        return ranks < self._count


class BalancedSelector(SmallestKeySelector):
    """Finds `count` rows in total. Each node of `hierarchy` divides its rows evenly among its children.

    The rows of a cluster are ranked by key, and a parent ranks the rows of its children round-robin. More
    rows can only increase the rank of a row at the root, so a discarded row is never needed again.
    """

    def __init__(
        self, n_clusters: int, count: int, hierarchy: Sequence[np.ndarray], rng: np.random.Generator
    ) -> None:
        super().__init__(n_clusters, count)
        top_count = int(hierarchy[-1].max()) + 1 if hierarchy else n_clusters
        # A random order of the siblings determines which of them receive the remainder of the division.
        self._levels = [
            (parents, rng.permutation(len(parents)))
            for parents in (*hierarchy, np.zeros(top_count, np.int32))
        ]

    def _select_candidates(self, labels: np.ndarray, keys: np.ndarray) -> np.ndarray:
        nodes, ranks = labels, _compute_ranks(labels)
        for parents, priorities in self._levels:
            order = np.lexsort((ranks * len(priorities) + priorities[nodes], parents[nodes]))
            nodes = parents[nodes]
            ranks[order] = _compute_ranks(nodes[order])
        is_discarded = ranks >= self._count
        np.minimum.at(self._limits, labels[is_discarded], keys[is_discarded])
        return ~is_discarded


def _compute_ranks(sorted_labels: np.ndarray) -> np.ndarray:
    """Return the rank of each entry of `sorted_labels` among the entries with the same label."""
    return np.arange(len(sorted_labels)) - np.searchsorted(sorted_labels, sorted_labels)


def select_rows(tables: Iterator[pa.Table], selected_rows: np.ndarray) -> Iterator[pa.Table]:
    """Filter `tables`, which are sorted by label, to the row indices `selected_rows`, in that order."""
    row_order = np.argsort(selected_rows)
    sorted_rows = selected_rows[row_order]
    pending_tables: list[pa.Table] = []
    ranks, emitted_count = np.empty(0, np.int64), 0
    for table in tables:
        rows = table[ROW].to_numpy()
        indices = np.searchsorted(sorted_rows, rows).clip(max=len(selected_rows) - 1)
        is_selected = sorted_rows[indices] == rows
        pending_tables.append(table.filter(is_selected))
        ranks = np.append(ranks, row_order[indices[is_selected]])
        # A large cluster spans several tables, and is complete when no rank is missing.
        if len(ranks) and ranks.max() == emitted_count + len(ranks) - 1:
            yield pa.concat_tables(pending_tables).take(np.argsort(ranks))
            pending_tables, ranks, emitted_count = [], ranks[:0], emitted_count + len(ranks)
