"""Range search between rows that share a cluster, on either device."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpu_birch.host.backends.base import Backend
from gpu_birch.host.backends.matrices import estimate_work
from gpu_birch.host.backends.records import IndexedRows, Lists, Matrix
from gpu_birch.host.runtime import threads
from gpu_birch.kernels.cpu import range_search

_MAX_WORK_PER_CALL = 10**10  # Bounds the latency of Ctrl-C. Most distance computations terminate early.
# The member, query and pair counts from which a cluster amortizes an index: int8 codes or tensor cores.
_MIN_INDEXED_ROWS, _MIN_INDEXED_PAIRS = 256, 1_000_000
_LENGTH_CLASS_BITS = 4  # The lists of one call are padded to the longest, by a factor of at most 2**4.


class Members(NamedTuple):
    """(cluster, row) pairs as two uint32 vectors, sorted by cluster. A row may be in several clusters."""

    labels: np.ndarray
    rows: np.ndarray

    def select_pairs(self, selection: np.ndarray | slice) -> "Members":
        return Members(self.labels[selection], self.rows[selection])

    def find_clusters(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the offset and the length of each cluster that has pairs."""
        starts = np.flatnonzero(np.diff(self.labels, prepend=-1))
        return starts, np.diff(starts, append=len(self.labels))

    def create_lists(self, starts: np.ndarray, lengths: np.ndarray) -> Lists:
        entries = self.rows.take(starts[:, None] + np.arange(lengths.max()), mode="clip")
        return Lists(entries, lengths.astype(np.uint32))


class Matches(NamedTuple):
    rows: np.ndarray
    neighbors: np.ndarray  # Rows of the reference matrix.
    distances: np.ndarray  # Squared distances.


def iterate_matches(
    backend: Backend,
    points: Matrix,
    queries: Members,
    references: Matrix,
    members: Members,
    max_distance: float,
) -> Iterator[Matches]:
    """For each of `queries`, find its nearest member of the same cluster within the squared `max_distance`.

    `queries` index `points`, and `members` index `references`. A row can match once in each of its clusters.
    """
    starts, lengths = members.find_clusters()
    query_starts = np.searchsorted(queries.labels, members.labels[starts])
    query_counts = np.searchsorted(queries.labels, members.labels[starts], "right") - query_starts
    is_indexed = (np.minimum(lengths, query_counts) >= _MIN_INDEXED_ROWS) & (
        lengths * query_counts >= _MIN_INDEXED_PAIRS
    )
    for cluster in np.flatnonzero(is_indexed):
        entries = members.rows[starts[cluster] :][: lengths[cluster]]
        rows = queries.rows[query_starts[cluster] :][: query_counts[cluster]]
        index = backend.distances.create_index(backend.take_rows(references, entries))
        positions, distances = index.rank_centers(backend.distances, points, 1, rows)
        yield _select_matches(rows, entries[positions[:, 0]], distances[:, 0], max_distance)
    length_classes, is_listed = np.frexp(lengths)[1] // _LENGTH_CLASS_BITS, ~is_indexed & (query_counts > 0)
    for length_class in np.unique(length_classes[is_listed]):
        clusters = np.flatnonzero(is_listed & (length_classes == length_class))
        lists, counts = members.create_lists(starts[clusters], lengths[clusters]), query_counts[clusters]
        list_ids = np.repeat(np.arange(len(clusters), dtype=np.uint32), counts)
        offsets = query_starts[clusters] - (np.cumsum(counts) - counts)
        rows = queries.rows[np.repeat(offsets, counts) + np.arange(len(list_ids))]
        batch_size = max(_MAX_WORK_PER_CALL // estimate_work(1, points.shape[1], lists.entries.shape[1]), 1)
        for start in range(0, len(rows), batch_size):
            part = slice(start, start + batch_size)
            batch = IndexedRows(points, rows[part])
            neighbors, distances = _search_lists(
                backend, batch, list_ids[part], references, lists, max_distance
            )
            yield _select_matches(batch.rows, neighbors, distances, max_distance)


def _select_matches(
    rows: np.ndarray, neighbors: np.ndarray, distances: np.ndarray, max_distance: float
) -> Matches:
    is_match = distances <= max_distance
    return Matches(rows[is_match], neighbors[is_match], distances[is_match])


def _search_lists(
    backend: Backend,
    points: IndexedRows,
    list_ids: np.ndarray,
    references: Matrix,
    lists: Lists,
    max_distance: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Return each point's nearest entry and squared distance, which are exact if within `max_distance`."""
    if nearest := backend.distances.find_nearest_in_lists(points, list_ids, references, lists):
        return nearest.labels, nearest.min_distances
    out = np.empty(len(list_ids), np.uint32), np.empty(len(list_ids), references.dtype)
    work = estimate_work(len(list_ids), references.shape[1], lists.entries.shape[1])
    arguments = *points, list_ids, references, tuple(lists), max_distance, out
    threads.run_kernel(range_search.find_nearest_in_range, threads.choose_thread_count(work), *arguments)
    return out
