"""Detect a totals row, which contains the column sums of the rows above it."""

import re

import numpy as np

from gpu_birch.io.formats.numbers import PADDING
from gpu_birch.io.formats.reader import Block, RowFault

_LABEL = re.compile(r"(grand )?(totals?|sum|summe|gesamt|totale|somme|合计|合計|итого):?", re.IGNORECASE)
_TOTALS_ROW = RowFault("totals", "the row contains the totals of the preceding rows")


class TotalsDetector:
    """Accumulates the column sums, and compares them with the last numeric row of each block."""

    def __init__(self, delimiter: str, feature_count: int) -> None:
        self.delimiter = delimiter
        self.n_rows = 0
        self.sums = np.zeros(feature_count)
        self.nonzero_counts = np.zeros(feature_count, int)  # The counts saturate at 2.

    def add_rows(self, rows: np.ndarray) -> None:
        with np.errstate(all="ignore"):
            sums = rows.sum(axis=0)
            has_missing = ~np.isfinite(sums)
            sums[has_missing] = rows[:, has_missing].sum(axis=0, where=np.isfinite(rows[:, has_missing]))
            self.sums += sums
        is_unsaturated = self.nonzero_counts < 2
        self.nonzero_counts[is_unsaturated] += np.count_nonzero(rows[:, is_unsaturated], axis=0)
        self.n_rows += len(rows)

    def flag_totals_row(self, block: Block, text: bytes) -> None:
        """Accumulate `block.X`, and overwrite its last numeric row with NaN if that equals the sums."""
        last_index = _find_last_numeric_row(block.X)
        self.add_rows(block.X[:last_index])
        if last_index < len(block.X) and self.n_rows >= 3:
            matches = np.isclose(self.sums, block.X[last_index], rtol=1e-4, atol=0) & (
                self.nonzero_counts > 1
            )
            all_match = matches.all() and len(matches) > 1 and self.n_rows > 4
            if all_match or (matches.any() and self._has_totals_label(block, text, last_index)):
                block.X[last_index], block.row_faults[last_index] = np.nan, _TOTALS_ROW
        self.add_rows(block.X[last_index : last_index + 1])

    def may_have_totals_row(self, block: Block, text: bytes) -> bool:
        """Return whether `block` may end with a totals row, which requires recomputing the sums."""
        last_index = _find_last_numeric_row(block.X)
        if last_index == len(block.X):
            return False
        largest = np.fmax.reduce(np.abs(block.X[:last_index]), axis=0, initial=0)
        return np.mean(np.abs(block.X[last_index]) > largest) >= 0.5 or self._has_totals_label(
            block, text, last_index
        )

    def _has_totals_label(self, block: Block, text: bytes, index: int) -> bool:
        lines_below = block.end.row - block.row_numbers[index]
        line = text.splitlines()[-1 - lines_below].decode(errors="replace")
        return any(_LABEL.fullmatch(cell.strip(PADDING)) for cell in line.split(self.delimiter))


def _find_last_numeric_row(X: np.ndarray) -> int:
    """Return the index of the last row of `X` with a finite value, or len(X) if there is none."""
    return next((index for index in reversed(range(len(X))) if np.isfinite(X[index]).any()), len(X))
