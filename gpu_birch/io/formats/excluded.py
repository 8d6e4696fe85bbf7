"""Verify that the columns excluded on the basis of their first rows contain no features in later rows."""

import numpy as np

from gpu_birch.io.errors import InputError
from gpu_birch.io.tables.columns import Column
from gpu_birch.io.tables.selection import Selection, could_be_features

_MAX_EXACT_INTEGER = 2**53


def reject_late_features(selection: Selection, column: Column, row_number: int) -> None:
    """Raise if `column`, as classified from the rows up to `row_number`, could be the features."""
    if selection.is_default and could_be_features(column, selection.features):
        raise InputError(
            f"{selection.schema.file}, column {column.name!r} is initially non-numeric but numeric by row "
            f"{row_number:,}: name the features in --columns, or this column in --exclude"
        )


class CounterMonitor:
    """Checks that the columns in `Selection.counters` keep increasing within one file."""

    def __init__(self, file: str) -> None:
        self.file = file
        self.last_values: dict[Column, float] = {}

    def check_values(self, column: Column, values: np.ndarray) -> None:
        """Check the next `values` of `column`, of shape (n_rows,), ignoring NaN."""
        values = np.append(self.last_values.get(column, np.nan), values)
        values = values[np.abs(values) < _MAX_EXACT_INTEGER]
        for index in np.flatnonzero(np.diff(values) <= 0)[:1]:
            raise InputError(
                f"{self.file}, column {column.name!r} increments like an id in the first rows, but later "
                f"{values[index + 1]:.15g} follows {values[index]:.15g}: name it in --columns with the other "
                "features, or in --exclude"
            )
        if len(values):
            self.last_values[column] = values[-1]
