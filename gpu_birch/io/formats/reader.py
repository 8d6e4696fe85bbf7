"""The interface that every format's reader implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from gpu_birch.io.options import ReadOptions
from gpu_birch.io.sources.source import Source
from gpu_birch.io.sources.streams import ByteStream
from gpu_birch.io.tables.columns import Column, Schema
from gpu_birch.io.tables.selection import Selection

# Limits chunks with few columns, so that signals and checkpoints are handled with low latency.
_MAX_CHUNK_ROWS = 1 << 18


class Cursor(NamedTuple):
    """A position in one file: the number of preceding rows and, for text, the byte offset."""

    row: int = 0
    offset: int = 0


class RowFault(NamedTuple):
    """The reason why a row is invalid, when no single column is the cause."""

    kind: str  # The category in the counts of skipped rows.
    cause: str


EMPTY_ROW = RowFault("empty", "all its fields are empty")  # Skipped even without --skip-invalid.


@dataclass
class Block:
    """Consecutive rows of one file: `X` (n_rows, n_features) and `weights` (n_rows,).

    A value that could not be parsed is NaN.
    """

    X: np.ndarray
    weights: np.ndarray | None
    passthrough_table: Any  # An Arrow table of the selection's passthrough columns, or None.
    row_numbers: Sequence[int] | np.ndarray  # 1-based, counting header rows.
    end: Cursor
    # Takes a row index into X and a column that is NaN there, and returns the cause.
    explain_value: Callable[[int, Column], str | None] = lambda index, column: None
    row_faults: dict[int, RowFault] = field(default_factory=dict)  # Keyed by row index into X.
    ignored_line_count: int = 0  # The count of blank and comment lines, which have no row in X.
    # The raw values of `Selection.other_columns` by name, as NumPy or Arrow arrays. Omits large columns.
    other_values: dict[str, Any] = field(default_factory=dict)


@dataclass
class Request:
    """A source to open, and the `ExitStack` that closes the resources opened for it."""

    source: Source
    format: str
    options: ReadOptions
    resources: ExitStack

    @property
    def name(self) -> str:
        return self.source.name

    def compute_block_rows(self, row_bytes: int) -> int:
        return min(max(self.options.chunk_bytes // max(row_bytes, 1), 1), _MAX_CHUNK_ROWS)


class Reader(ABC):
    """An open file whose schema has been inferred. Its blocks can be iterated once."""

    request: Request
    schema: Schema
    stream: ByteStream  # Needed only if `n_rows` is unknown.
    n_rows: int | None = None
    notices: Sequence[str] = ()
    flat_length: int | None = None  # The length of a 1-d array, unless --dim is given.

    def prepare_selection(self, selection: Selection) -> None:  # noqa: B027
        """Validate `selection` before any rows are read."""

    def get_progress(self) -> float:
        """Return the fraction of the file read so far. Called only if `n_rows` is None."""
        return self.stream.get_progress()

    @abstractmethod
    def read_blocks(self, selection: Selection, start: Cursor) -> Iterator[Block]:
        """Yield blocks of the selected columns, starting at `start`."""
