"""A block of rows with its position in the inputs, and the validation of those rows."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np

from gpu_birch.errors import InvalidRowError
from gpu_birch.host.backends.validation import MAX_WEIGHT, find_invalid_rows
from gpu_birch.io.chunks.row_hashes import HashedRows
from gpu_birch.io.errors import InputError
from gpu_birch.io.formats.reader import EMPTY_ROW, Block
from gpu_birch.io.tables.columns import Column, Kind
from gpu_birch.io.tables.selection import Selection

T = TypeVar("T")


class Position(NamedTuple):
    """A position in the inputs at which reading can resume."""

    source: int = 0
    row: int = 0
    offset: int = 0
    checksum: int = 0  # For a pipe: the CRC-32 of the preceding rows.


class Rows(NamedTuple):
    X: np.ndarray
    weights: np.ndarray | None


@dataclass
class Chunk:
    block: Block
    selection: Selection
    end: Position
    progress: float | None  # The fraction of all inputs that has been read, if known.
    hashed_rows: HashedRows | None = None  # Set if the dataset has `hash_rows=True`.

    def __len__(self) -> int:
        return len(self.block.X)

    def __getitem__(self, rows: slice) -> "Chunk":
        """Return a chunk of consecutive rows, with the same `end`."""
        block, indices = self.block, range(len(self))[rows]
        faults = {
            indices.index(index): fault for index, fault in block.row_faults.items() if index in indices
        }
        part = replace(
            block,
            X=block.X[rows],
            weights=None if block.weights is None else block.weights[rows],
            passthrough_table=None if block.passthrough_table is None else block.passthrough_table[rows],
            row_numbers=block.row_numbers[rows],
            explain_value=lambda index, column: block.explain_value(indices[index], column),
            row_faults=faults,
        )
        return replace(self, block=part, hashed_rows=self.hashed_rows and self.hashed_rows[rows])

    def filter_valid_rows(self, metric: str, skip_invalid: bool) -> tuple[Rows, np.ndarray]:
        """Return the valid rows and their mask. Raise on an invalid row unless `skip_invalid`."""
        X, weights = self.block.X, self.block.weights
        invalid_mask = find_invalid_rows(X, metric)
        if weights is not None:
            invalid_mask = invalid_mask | _is_invalid_weight(weights)
        if not invalid_mask.any():
            return Rows(X, weights), ~invalid_mask
        if not skip_invalid:
            for index in np.flatnonzero(invalid_mask).tolist():
                if self.block.row_faults.get(index) != EMPTY_ROW:
                    raise InputError(f"{self._describe_fault(index)}. --skip-invalid skips such rows")
        return Rows(X[~invalid_mask], None if weights is None else weights[~invalid_mask]), ~invalid_mask

    def apply_to_valid_rows(
        self, function: Callable[[Rows], T], metric: str, skip_invalid: bool
    ) -> tuple[T | None, np.ndarray]:
        """Call `function` on the valid rows, if there are any. Return its result and their mask.

        Estimators validate their input, so the rows are filtered only after an `InvalidRowError`.
        """
        if len(self):
            with suppress(InvalidRowError):
                return function(Rows(self.block.X, self.block.weights)), np.ones(len(self), bool)
        rows, valid_mask = self.filter_valid_rows(metric, skip_invalid)
        try:
            return function(rows) if len(rows.X) else None, valid_mask
        except InvalidRowError as error:
            location = self.format_location(np.flatnonzero(valid_mask)[error.row])
            raise InputError(f"{location} {error.cause}") from None

    def count_skipped_rows(self, valid_mask: np.ndarray) -> Counter[str]:
        """Count the invalid rows by their first invalid column, or by another cause in parentheses."""
        indices, faults = np.flatnonzero(~valid_mask).tolist(), self.block.row_faults
        return Counter(
            f"({faults[index].kind})" if index in faults else column.name if column else "(all zeros)"
            for index, (column, _) in zip(indices, self._find_invalid_cells(indices), strict=True)
        )

    def format_location(self, index: int) -> str:
        return f"{self.selection.schema.file}, row {self.block.row_numbers[index]}"

    def _describe_fault(self, index: int) -> str:
        """Return the file, row, column and cause of the invalid row at `index`."""
        if fault := self.block.row_faults.get(index):
            return f"{self.format_location(index)}: {fault.cause}"
        [(column, feature)] = self._find_invalid_cells([index])
        if column is None:
            return f"{self.format_location(index)}: --metric cosine cannot normalize a row of all zeros"
        weights = self.block.weights if column == self.selection.weight else None
        value = float(self.block.X[index, feature] if weights is None else weights[index])
        if np.isfinite(value):
            cause = f"{'' if weights is None else 'the weight '}{value:g} is out of range"
        else:
            subject = "the value"
            if column.kind is Kind.VECTOR:
                subject = f"item {feature - self.selection.slices[column].start + 1} of the list"
            cause = f"{subject} is {'missing (NaN)' if np.isnan(value) else 'infinite'}"
            cause = self.block.explain_value(index, column) or cause
        name = repr(column.name) if self.selection.schema.named else column.name
        return f"{self.format_location(index)}, column {name}: {cause}"

    def _find_invalid_cells(self, indices: list[int]) -> list[tuple[Column | None, int]]:
        """Return (invalid column or None, index of the largest feature) for each row in `indices`."""
        rows, weights, selection = self.block.X[indices], self.block.weights, self.selection
        values = rows.astype(np.float64)
        features = np.where(np.isfinite(values), np.abs(values), np.inf).argmax(axis=1)
        column_indices = np.searchsorted([span.stop for span in selection.slices.values()], features, "right")
        invalid_weight_mask = (
            np.zeros(len(rows), bool) if weights is None else _is_invalid_weight(weights[indices])
        )
        return [
            (
                selection.features[column_index]
                if is_value_invalid
                else selection.weight
                if is_weight_invalid
                else None,
                feature,
            )
            for feature, column_index, is_value_invalid, is_weight_invalid in zip(
                features, column_indices, find_invalid_rows(rows), invalid_weight_mask, strict=True
            )
        ]


def _is_invalid_weight(weights: np.ndarray) -> np.ndarray:
    return ~((weights >= 0) & (weights <= MAX_WEIGHT))
