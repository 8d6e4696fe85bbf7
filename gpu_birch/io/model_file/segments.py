"""Exact recognition of an input, or of its first rows, by checksums.

A *segment* is a run of consecutive rows that a model read from one input. A file that begins with complete
segments is a copy of earlier inputs with appended rows, and only the appended rows are new.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from gpu_birch.io.chunks.row_hashes import HashedRows, get_multipliers

# With this many changes between consecutive rows, not even binary data equals a segment by chance.
MIN_DISTINCTIVE_CHANGES = 32
_WINDOW_ROWS = 8
_MIN_WINDOW_MATCHES = 3


class Segment(NamedTuple):
    row_count: int
    first_row_hash: int  # The hash of the first row's features, used as the lookup key.
    feature_checksum: int
    row_checksum: int | None  # None if format 2 recorded the segment, since it hashed only features.
    schema_hash: int | None
    path_hash: str | None
    is_distinctive: bool
    window_hashes: Sequence[int] = ()  # Format 2 only: the hashes of the 8-row windows at both ends.

    def has_same_rows(self, row_checksum: int | None, schema_hash: int | None) -> bool | None:
        """Compare with rows that have equal features. Return None if their other columns are incomparable."""
        if self.row_checksum is None or row_checksum is None:
            return True if 0 in (self.schema_hash, schema_hash) else None
        return self.row_checksum == row_checksum or (False if self.schema_hash == schema_hash else None)


class Checksums:
    """Running checksums of consecutive rows, independent of how they are chunked."""

    def __init__(self) -> None:
        self.row_count, self.features, self.rows = 0, xxhash.xxh3_64(), xxhash.xxh3_64()

    def add_rows(self, rows: HashedRows) -> None:
        # An integer column is read as float64 in the chunks where it has a missing value.
        dtype = np.float64 if rows.X.dtype.kind in "iu" and rows.X.itemsize > 2 else None
        self.row_count += len(rows)
        self.features.update(np.ascontiguousarray(rows.X, dtype).reshape(-1).view(np.uint8).data)
        self.rows.update(rows.row_hashes.data)


class SegmentIndex:
    """A model's segments, indexed so that the cost of a lookup does not depend on their number."""

    def __init__(self) -> None:
        self.segments: list[Segment] = []
        self.by_first_row: dict[int, list[Segment]] = {}
        self.by_window: dict[int, list[Segment]] = {}

    def add_segments(self, segments: Iterable[Segment]) -> None:
        for segment in segments:
            self.segments.append(segment)
            self.by_first_row.setdefault(segment.first_row_hash, []).append(segment)
            for window_hash in segment.window_hashes:
                self.by_window.setdefault(window_hash, []).append(segment)

    def count_shared_rows(self, segments: Iterable[Segment]) -> int:
        """Count the rows of the `segments` that are, or may be, in the index."""
        return sum(
            segment.row_count
            for segment in segments
            if self.count_window_overlap(segment.window_hashes)
            or any(
                segment.is_distinctive
                and known.feature_checksum == segment.feature_checksum
                and known.has_same_rows(segment.row_checksum, segment.schema_hash) is not False
                for known in self.by_first_row.get(segment.first_row_hash, ())
            )
        )

    def count_window_overlap(self, window_hashes: Iterable[int]) -> int:
        """Return a lower bound on the rows shared with a format 2 segment, given distinct window hashes."""
        matches = Counter(id(segment) for key in window_hashes for segment in self.by_window.get(key, ()))
        count = max(matches.values(), default=0)
        return count * _WINDOW_ROWS if count >= _MIN_WINDOW_MATCHES else 0


class PrefixMatcher:
    """Matches the first rows of an input against a chain of indexed segments.

    Attributes
    ----------
    ingested_row_count : int
        The length of the longest prefix that consists of segments for which `is_conclusive` is true.
    suspect_row_count : int
        The same, but also counting a segment of which only the features can be compared.
    is_finished : bool
        Whether further rows cannot change these counts.
    """

    def __init__(self, index: SegmentIndex, is_conclusive: Callable[[Segment], bool]) -> None:
        self._index, self._is_conclusive = index, is_conclusive
        self.row_count = self.ingested_row_count = self.suspect_row_count = self._chain_end = 0
        self.is_finished = False
        # Each segment list is sorted by descending length.
        self._candidates: list[tuple[Checksums, list[Segment]]] = []
        self._matched_ids: set[int] = set()  # A second occurrence in one input is new data.

    def add_rows(self, rows: HashedRows) -> None:
        while len(rows) and not self.is_finished:
            segments = self._index.by_first_row.get(int(rows.feature_hashes[0]))
            if segments and self.row_count == self._chain_end:
                self._candidates.append((Checksums(), sorted(segments, key=lambda item: -item.row_count)))
            self.is_finished = not self._candidates
            count = min(
                [len(rows), *(rest[-1].row_count - sums.row_count for sums, rest in self._candidates)]
            )
            self.row_count += count
            for checksums, remaining in self._candidates:
                checksums.add_rows(rows[:count])
                while remaining and remaining[-1].row_count == checksums.row_count:
                    self._compare_segment(remaining.pop(), checksums, rows.schema_hash)
            self._candidates = [candidate for candidate in self._candidates if candidate[1]]
            rows = rows[count:]

    def _compare_segment(self, segment: Segment, checksums: Checksums, schema_hash: int) -> None:
        if segment.feature_checksum != checksums.features.intdigest() or id(segment) in self._matched_ids:
            return
        is_same = segment.has_same_rows(checksums.rows.intdigest(), schema_hash)
        if is_same is False or self.ingested_row_count == self.row_count:
            return
        # Format 2 stored neither paths nor a sample, so a short match cannot be identified as accidental.
        is_format_2 = segment.row_checksum is None
        is_conclusive = self._is_conclusive(segment) or (is_format_2 and self.ingested_row_count > 0)
        if not (is_conclusive or is_format_2):
            return
        self.suspect_row_count = self.row_count
        if is_same:
            self._chain_end = self.row_count
            self._matched_ids.add(id(segment))
            if is_conclusive:
                self.ingested_row_count = self.row_count


def hash_windows(feature_hashes: np.ndarray) -> np.ndarray:
    """Hash every window of 8 consecutive rows, as format 2 did."""
    count = max(len(feature_hashes) - _WINDOW_ROWS + 1, 0)
    hashes = np.zeros(count, np.uint64)
    for offset, multiplier in enumerate(get_multipliers(_WINDOW_ROWS)):
        hashes += feature_hashes[offset : offset + count] * multiplier
    return hashes
