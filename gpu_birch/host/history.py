"""The growth history of a summary, in bounded memory."""

from collections.abc import Iterable

import numpy as np

_MAX_ENTRIES = 512


class History:
    """Entries of (row count, CF count, threshold, elapsed seconds), evenly spaced over the stream."""

    def __init__(self, entries: np.ndarray | None = None) -> None:
        self._entries: list[list[float]] = [] if entries is None else entries.tolist()

    def extend(self, new_entries: Iterable[tuple[int, int, float, float]]) -> None:
        """Append entries whose seconds are relative to the current last entry."""
        entries = self._entries
        elapsed = entries[-1][3] if entries else 0.0
        for n_rows, n_cfs, threshold, seconds in new_entries:
            # The last entry is the current state. Replace it if it is too close to its predecessor.
            if len(entries) > 1 and entries[-1][0] - entries[-2][0] < 2 * n_rows / _MAX_ENTRIES:
                entries.pop()
            entries.append([n_rows, n_cfs, threshold, elapsed + seconds])
            if len(entries) > _MAX_ENTRIES:
                del entries[1:-1:2]

    def to_array(self) -> np.ndarray:
        return np.array(self._entries, np.float64).reshape(-1, 4)
