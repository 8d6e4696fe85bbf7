"""Greedy deduplication in input order: a row is removed if it is similar to an earlier row that was kept.

Each row is a member of its few nearest clusters, and two rows are compared if they share one. Rows are
decided in blocks. A block is compared with the stored kept rows, and then recursively with itself. Removed
rows are never references, so a large group of equal rows takes linear time.
"""

import math
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpu_birch.host import devices
from gpu_birch.host.backends.grouping.means import normalize_rows
from gpu_birch.host.backends.matrices import get_padded_width, make_row_indices
from gpu_birch.host.backends.records import IndexedRows, Matrix
from gpu_birch.host.backends.validation import FLOAT32, get_working_dtype
from gpu_birch.host.deduplication.search import Members, iterate_matches
from gpu_birch.host.deduplication.store import KeptRowStore
from gpu_birch.kernels.cpu.range_search import NO_NEIGHBOR, mark_duplicates_in_order

# A row is assigned to its nearest clusters whose squared distance exceeds the minimum by at most a margin. A
# displacement by the search radius changes that excess by about 2 * radius / sqrt(n_features), and by more on
# embeddings, whose intrinsic dimension is lower. These factors of the radius are fitted for 99% recall.
_MEMBERSHIP_MARGIN, _ISOTROPIC_MARGIN = 0.36, 3.5
_CLUSTERS_PER_RADIUS, _MIN_CLUSTER_LIMIT, _MAX_CLUSTER_LIMIT = 14, 4, 8  # The limit is 6 at similarity 0.9.

_BLOCK_BYTES, _MAX_BLOCK_BYTES, _MIN_ROW_BYTES = 128 << 20, 2 << 30, 512
# Every block reads all stored rows. This many rows per cluster amortize that read.
_BLOCK_ROWS_PER_CLUSTER = 32
_MAX_TABLE_ENTRIES = 1 << 19  # A range of rows with a larger distance table is halved.
_DISTANCES_PER_ROW = 1000  # A typical distance count, used for device selection.
# Bounds on the float32 rounding error of a distance between unit vectors.
_RELATIVE_ERROR, _ABSOLUTE_ERROR = 1e-5, 5e-7


class Duplicates(NamedTuple):
    """The removed rows, in input order.

    Attributes
    ----------
    row : int64 array
        The index of each removed row.
    duplicate_of : int64 array
        The index of an earlier row that is kept.
    similarity : float64 array
        The cosine similarity of the two rows.
    """

    row: np.ndarray
    duplicate_of: np.ndarray
    similarity: np.ndarray


def validate_similarity(similarity: Any) -> float:
    if isinstance(similarity, bool) or not isinstance(similarity, Real) or not 0 < float(similarity) <= 1:
        raise ValueError(f"similarity must be a cosine in (0, 1], such as 0.95, got {similarity!r}.")
    return float(similarity)


class DuplicateFinder:
    """Call `stage_rows` and `add_rows` for each chunk, then `decide_pending_rows`, and finally `close`.

    Parameters
    ----------
    centers : array of shape (n_clusters, n_features)
        Only their directions are used, whatever the metric of their model.
    similarity : float
    device : str
    row_count : int or None
        The expected total, for the choice of a device.
    scratch_directory : Path or None
        For the kept rows. None is the system's temporary directory.

    Attributes
    ----------
    pending_row_count : int
        The number of added rows that are not decided yet. They are the most recent ones.
    """

    def __init__(
        self,
        centers: np.ndarray,
        similarity: float,
        device: str,
        row_count: int | None = None,
        scratch_directory: Path | None = None,
    ) -> None:
        self._similarity = validate_similarity(similarity)
        radius = math.sqrt(2 - 2 * self._similarity)
        # Rounding never removes a row below the threshold. The minimum accepts scaled copies at similarity 1.
        self._max_distance: Any = np.float32(
            max(radius * (1 - _RELATIVE_ERROR) - _ABSOLUTE_ERROR, _ABSOLUTE_ERROR) ** 2
        )
        (n_clusters, n_features), width = centers.shape, get_padded_width(centers.shape[1])
        margin_factor = max(_MEMBERSHIP_MARGIN, _ISOTROPIC_MARGIN / math.sqrt(n_features))
        self._margin = margin_factor * radius + 10 * _ABSOLUTE_ERROR
        cluster_limit = max(round(_CLUSTERS_PER_RADIUS * radius), _MIN_CLUSTER_LIMIT)
        self._max_clusters_per_row = min(cluster_limit, _MAX_CLUSTER_LIMIT, n_clusters)
        row_bytes = max(width * FLOAT32.itemsize, _MIN_ROW_BYTES)
        block_bytes = max(
            _BLOCK_BYTES, min(_BLOCK_ROWS_PER_CLUSTER * n_clusters * row_bytes, _MAX_BLOCK_BYTES)
        )
        capacity = max(block_bytes // row_bytes, 1)
        work = devices.estimate_job_work(
            n_features, labeled=row_count or capacity, k=n_clusters + _DISTANCES_PER_ROW
        )
        self._backend = backend = devices.create_backend(devices.choose_device(device, work, block_bytes))
        with backend.activate_device():
            unit_centers = normalize_rows(backend, backend.to_device(centers, np.float64))[0]
            directions = backend.to_device(backend.to_host(unit_centers), FLOAT32)
            self._index = backend.distances.create_index(directions, n_features)
            self._points = backend.allocate_matrix(capacity, width, FLOAT32)
        self._store = KeptRowStore(n_clusters, width, scratch_directory)
        self._row_indices, self._duplicate_of = np.empty((2, capacity), np.int64)
        self._distances = np.empty(capacity, FLOAT32)
        self.pending_row_count = 0

    def stage_rows(self, X: Any) -> Matrix:
        """Return the rows of `X` as unit vectors on the device. Raises InvalidRowError."""
        with self._backend.activate_device():
            rows = self._backend.allocate_matrix(
                X.shape[0], self._points.shape[1], get_working_dtype(X.dtype)
            )
            self._backend.stage_rows(X, rows, normalize=True)
        return rows

    def add_rows(self, rows: Matrix, row_indices: np.ndarray) -> Duplicates:
        """Append staged `rows` with their indices in the input. Return the duplicates of the full blocks."""
        results, start = [], 0
        while start < len(rows):
            if self.pending_row_count == len(self._points):
                results.append(self._decide_block(is_last=False))
            offset = self.pending_row_count
            count = min(len(rows) - start, len(self._points) - offset)
            positions = make_row_indices(count)
            with self._backend.activate_device():
                self._backend.copy_rows(
                    IndexedRows(rows, positions + start), IndexedRows(self._points, positions + offset)
                )
            self._row_indices[offset : offset + count] = row_indices[start : start + count]
            self.pending_row_count, start = offset + count, start + count
        return concatenate_duplicates(results)

    def decide_pending_rows(self) -> Duplicates:
        """Return the remaining duplicates. No rows may be added afterwards."""
        return concatenate_duplicates([self._decide_block(is_last=True)] if self.pending_row_count else [])

    def close(self) -> None:
        self._store.close()

    def _decide_block(self, is_last: bool) -> Duplicates:
        backend, count = self._backend, self.pending_row_count
        self._duplicate_of[:], self._distances[:] = NO_NEIGHBOR, np.inf
        with backend.activate_device():
            members = self._assign_clusters(count)
            for page in self._store.iterate_pages():
                for start, vectors in backend.iterate_batches(page.vectors, FLOAT32, normalize=False):
                    rows = page.members.rows - np.uint32(start)  # Rows of earlier batches wrap around.
                    stored = Members(page.members.labels, rows).select_pairs(rows < len(vectors))
                    self._mark_duplicates(members, vectors, stored, page.row_indices[start:])
            members = self._decide_range(self._select_retained_members(members), 0, count)
            if not is_last:
                self._store.append_run(backend, self._points, members, self._row_indices)
        self.pending_row_count = 0
        removed = np.flatnonzero(self._duplicate_of != NO_NEIGHBOR)
        similarities = np.maximum(1 - self._distances[removed].astype(np.float64) / 2, self._similarity)
        return Duplicates(self._row_indices[removed], self._duplicate_of[removed], similarities)

    def _assign_clusters(self, row_count: int) -> Members:
        """Return the memberships of the pending rows, sorted by cluster and then by row."""
        points, count = self._points[:row_count], self._max_clusters_per_row
        labels, distances = self._index.rank_centers(self._backend.distances, points, count)
        rows, ranks = np.nonzero(distances <= distances[:, :1] + self._margin)
        members = Members(labels[rows, ranks], rows.astype(np.uint32))
        return members.select_pairs(np.argsort(members.labels, kind="stable"))

    def _select_retained_members(self, members: Members) -> Members:
        return members.select_pairs(self._duplicate_of[members.rows] == NO_NEIGHBOR)

    def _mark_duplicates(
        self, queries: Members, references: Matrix, members: Members, reference_indices: np.ndarray
    ) -> None:
        """Remove the `queries` that are in range of one of `members`, which are kept rows of `references`."""
        for rows, neighbors, distances in iterate_matches(
            self._backend, self._points, queries, references, members, self._max_distance
        ):
            np.minimum.at(self._distances, rows, distances)
            is_nearest = distances == self._distances[rows]
            self._duplicate_of[rows[is_nearest]] = reference_indices[neighbors[is_nearest]]

    def _decide_range(self, members: Members, start: int, stop: int) -> Members:
        """Return the kept subset of `members`: rows in [start, stop) that duplicate no row before `start`."""
        starts, lengths = members.find_clusters()
        if not len(starts):
            return members
        if len(members.rows) * lengths.max() <= _MAX_TABLE_ENTRIES:
            lists = members.create_lists(starts, lengths)
            list_ids = np.repeat(make_row_indices(len(starts)), lengths)
            points, out = IndexedRows(self._points, members.rows), (self._duplicate_of, self._distances)
            table = self._backend.distances.compute_list_table(points, list_ids, self._points, lists)
            arguments = members.rows, list_ids, lists.entries, self._row_indices, self._max_distance, out
            mark_duplicates_in_order(table, np.argsort(members.rows, kind="stable"), *arguments)
        else:
            middle = (start + stop) // 2
            is_earlier = members.rows < middle
            kept = self._decide_range(members.select_pairs(is_earlier), start, middle)
            later = members.select_pairs(~is_earlier)
            self._mark_duplicates(later, self._points, kept, self._row_indices)
            self._decide_range(self._select_retained_members(later), middle, stop)
        return self._select_retained_members(members)


def concatenate_duplicates(parts: list[Duplicates]) -> Duplicates:
    empty = Duplicates(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0))
    return Duplicates(*map(np.concatenate, zip(empty, *parts, strict=True)))
