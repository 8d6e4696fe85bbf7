"""The record of which input rows a model contains, so that no row is added twice."""

import copy
import secrets
from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from gpu_birch.io.chunks.row_hashes import HashedRows
from gpu_birch.io.model_file import sketches
from gpu_birch.io.model_file.segments import (
    MIN_DISTINCTIVE_CHANGES,
    Checksums,
    PrefixMatcher,
    Segment,
    SegmentIndex,
    hash_windows,
)
from gpu_birch.io.output.permissions import UNRESTRICTED, Permissions

_NO_HASHES = np.empty(0, np.uint64)


class RepeatedRowsError(ValueError):
    """Two models that are being merged contain some of the same rows."""

    def __str__(self) -> str:
        return self.format_message("allow_repeats=True")

    def format_message(self, option: str) -> str:
        return f"The models share {self.args[0]} rows, which would be counted twice. {option} permits that."


class _OpenSegment:
    """The rows read so far from the current input."""

    def __init__(self, rows: HashedRows, index: SegmentIndex) -> None:
        self.input, self.schema_hash, self.index = rows.input, rows.schema_hash, index
        self.first_row_hash, self.change_count = int(rows.feature_hashes[0]), 0
        self.checksums, self.sample, self.boundary = Checksums(), _NO_HASHES, sketches.BoundarySampler()
        self.matcher = PrefixMatcher(index, lambda segment: segment.is_distinctive)
        self.matched_windows: set[int] = set()
        self._last_feature_hashes = self._last_row_hash = _NO_HASHES

    def add_rows(self, rows: HashedRows) -> None:
        self.checksums.add_rows(rows)
        self.matcher.add_rows(rows)
        self.sample = sketches.add_to_sample(self.sample, rows.row_hashes)
        self.boundary.add_hashes(rows.row_hashes)
        if self.change_count < MIN_DISTINCTIVE_CHANGES:
            self.change_count += int(
                np.count_nonzero(np.diff(np.append(self._last_row_hash, rows.row_hashes)))
            )
            self._last_row_hash = rows.row_hashes[-1:]
        if self.index.by_window:
            hashes = np.append(self._last_feature_hashes, rows.feature_hashes)
            windows = hash_windows(hashes)
            self._last_feature_hashes = hashes[len(windows) :]
            known = np.fromiter(self.index.by_window, np.uint64)
            self.matched_windows.update(known[np.isin(known, windows)].tolist())

    def to_segment(self) -> Segment:
        return Segment(
            row_count=self.checksums.row_count,
            first_row_hash=self.first_row_hash,
            feature_checksum=self.checksums.features.intdigest(),
            row_checksum=self.checksums.rows.intdigest(),
            schema_hash=self.schema_hash,
            path_hash=self.input.path_hash,
            is_distinctive=self.change_count >= MIN_DISTINCTIVE_CHANGES,
        )


class Provenance:
    """The origin of a model's rows. Rows that were passed as in-memory arrays are not recorded.

    Attributes
    ----------
    stream_ids : list of str
        A random id for each fit that was merged into the model. Copies of a model share it.
    file_row_count : int
        The number of the model's rows that came from files, and so can be read again.
    repeated_row_count : int
        The estimated number of rows that were added although the model already contained them.
    permissions : Permissions
        The intersection of the inputs' permissions.
    """

    def __init__(self) -> None:
        self.stream_ids = [secrets.token_hex(8)]
        self.file_row_count = self.repeated_row_count = 0
        self.permissions = UNRESTRICTED
        self._index, self._sample, self._boundary_sample = SegmentIndex(), _NO_HASHES, _NO_HASHES
        self._open_segment: _OpenSegment | None = None

    def add_rows(self, parts: Iterable[HashedRows], valid_row_count: int) -> None:
        """Record consecutive chunks, of which the model ingested `valid_row_count` rows."""
        for rows in filter(len, parts):
            if self._open_segment is None or self._open_segment.input is not rows.input:
                self.close_segment()
                self._open_segment = _OpenSegment(rows, self._index)
                self.permissions = self.permissions.intersect(rows.input.permissions)
            self._open_segment.add_rows(rows)
        if self._open_segment and self._open_segment.input.path_hash is not None:
            self.file_row_count += valid_row_count

    def estimate_input_overlap(self) -> int:
        """Estimate the current input's rows that were already in the model. Piped rows count as new."""
        if (current := self._open_segment) is None or current.input.path_hash is None:
            return 0
        return max(
            current.matcher.suspect_row_count,
            self._index.count_window_overlap(current.matched_windows),
            self._estimate_sampled_overlap(current.sample, current.boundary.hashes),
        )

    def close_segment(self) -> int:
        """End the current input, and return `estimate_input_overlap` for it."""
        overlap = self.estimate_input_overlap()
        if current := self._open_segment:
            self._extend_record([current.to_segment()], current.sample, current.boundary.hashes, overlap)
            self._open_segment = None
        return overlap

    def count_ingested_rows(self, chunks: Iterable[HashedRows], same_path_only: bool) -> tuple[int, bool]:
        """Count an input's leading rows that are provably in the model, and return whether all its rows are.

        Chunks are consumed only until the result is known.
        """
        # If the rows are otherwise unique, even a short match is conclusive.
        unique_count = len(self._sample) if np.diff(self._sample).all() else 0

        def is_conclusive(segment: Segment) -> bool:
            is_improbable = unique_count ** min(segment.row_count, 5) >= MIN_DISTINCTIVE_CHANGES
            is_same_path = segment.path_hash == rows.input.path_hash
            return is_same_path or (not same_path_only and (segment.is_distinctive or is_improbable))

        matcher = PrefixMatcher(self._index, is_conclusive)
        for rows in chunks:
            matcher.add_rows(rows)
            if matcher.is_finished:
                break
        return matcher.ingested_row_count, matcher.ingested_row_count == matcher.row_count

    def estimate_model_overlap(self, other: "Provenance") -> int:
        """Estimate the number of recorded rows that are in both this model and `other`."""
        first, second = self.copy_with_closed_segment(), other.copy_with_closed_segment()
        return max(
            first._index.count_shared_rows(second._index.segments),
            first._estimate_sampled_overlap(second._sample, second._boundary_sample),
        )

    def merge_with(self, other: "Provenance", overlap: int) -> "Provenance":
        """Return the provenance of the merged model. `overlap` is the number of rows in both models."""
        merged, other = self.copy_with_closed_segment(), other.copy_with_closed_segment()
        overlap += other.repeated_row_count
        merged._extend_record(other._index.segments, other._sample, other._boundary_sample, overlap)
        merged.stream_ids = list(dict.fromkeys(self.stream_ids + other.stream_ids))
        merged.file_row_count += other.file_row_count
        merged.permissions = self.permissions.intersect(other.permissions)
        return merged

    def copy_with_closed_segment(self) -> Self:
        """Return a copy in which the current input's segment is closed."""
        result = copy.copy(self)
        result._index = SegmentIndex()
        result._index.add_segments(self._index.segments)
        result.close_segment()
        return result

    def _estimate_sampled_overlap(self, sample: np.ndarray, boundary_sample: np.ndarray) -> int:
        return sketches.estimate_overlap([self._sample, sample], [self._boundary_sample, boundary_sample])

    def _extend_record(
        self, segments: list[Segment], sample: np.ndarray, boundary_sample: np.ndarray, overlap: int
    ) -> None:
        self._index.add_segments(segments)
        self._sample = sketches.add_to_sample(self._sample, sample)
        self._boundary_sample = np.append(self._boundary_sample, boundary_sample)[-sketches.SAMPLE_SIZE :]
        self.repeated_row_count += overlap

    def to_state(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Return the header's `provenance` entry and the arrays that belong to it."""
        closed = self.copy_with_closed_segment()
        header = {
            "stream_ids": list(closed.stream_ids),
            "file_row_count": closed.file_row_count,
            "repeated_row_count": closed.repeated_row_count,
            "mode": closed.permissions.mode,
            "group_id": closed.permissions.group_id,
            "segments": [
                {
                    "row_count": segment.row_count,
                    "first_row_hash": segment.first_row_hash,
                    "feature_checksum": segment.feature_checksum,
                    "row_checksum": segment.row_checksum,
                    "schema_hash": segment.schema_hash,
                    "path_hash": segment.path_hash,
                    "is_distinctive": segment.is_distinctive,
                    "window_hashes": list(segment.window_hashes),
                }
                for segment in closed._index.segments
            ],
        }
        return header, {"row_hashes": closed._sample, "boundary_hashes": closed._boundary_sample}

    @classmethod
    def from_state(cls, header: dict[str, Any], arrays: dict[str, np.ndarray]) -> Self:
        """Invert `to_state`. A malformed state raises KeyError, TypeError, ValueError or OverflowError."""
        result = cls()
        result.stream_ids = list(map(str, header["stream_ids"]))
        result.file_row_count = int(header["file_row_count"])
        result.permissions = Permissions(int(header["mode"]), header["group_id"])
        segments = [
            Segment(
                row_count=int(entry["row_count"]),
                first_row_hash=int(entry["first_row_hash"]),
                feature_checksum=int(entry["feature_checksum"]),
                row_checksum=entry["row_checksum"],
                schema_hash=entry["schema_hash"],
                path_hash=entry["path_hash"],
                is_distinctive=bool(entry["is_distinctive"]),
                window_hashes=np.array(entry["window_hashes"], np.uint64).ravel().tolist(),
            )
            for entry in header["segments"]
        ]
        if (min_count := min((segment.row_count for segment in segments), default=1)) < 1:
            raise ValueError(f"a segment's row_count must be positive, got {min_count}")
        sample, boundary_sample = (
            arrays.get(name, _NO_HASHES).astype(np.uint64, casting="equiv").ravel()
            for name in ("row_hashes", "boundary_hashes")
        )
        result._extend_record(segments, sample, boundary_sample, int(header["repeated_row_count"]))
        return result
