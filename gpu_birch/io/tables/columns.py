"""Column metadata, and the resolution of the column names, numbers and ranges given in options."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

from gpu_birch.io.errors import InputError, format_names

MAX_COLUMNS = 1 << 17


class Kind(StrEnum):
    NUMBER = "number"
    VECTOR = "vector"
    TEXT = "text"
    EMPTY = "empty"
    INDEX = "index"
    ID = "id"
    UNITS = "numbers with a unit"
    SEQUENCES = "number sequences"
    TRUNCATED = "truncated lists"
    ENCODED = "binary or encoded data"
    RAGGED = "lists of varying length"
    OTHER = "not numeric"
    CONSTANT = "constant partition column"
    UNUSED = "not in the model"


class Column(NamedTuple):
    name: str
    position: int
    kind: Kind = Kind.NUMBER
    width: int = 1  # The number of values per row.
    example: str = ""  # For an unreadable column, one value to show in the error message.
    estimated_width: int = 0  # For an unreadable column, the estimated number of values per cell.
    is_counter: bool = False  # Whether it is classified as an id only because its first values increment.
    path: tuple[str, ...] = ()  # For a nested field, its keys, starting with the top-level column's name.

    @property
    def root_name(self) -> str:
        return self.path[0] if self.path else self.name


class Template(NamedTuple):
    """The features of a model or an earlier file, which a later file must supply.

    The field names are keys in the model file.
    """

    width: int
    names: Sequence[str] = ()  # Empty if the file had no header.
    positions: Sequence[int] = ()
    n_columns: int = 0
    has_vector: bool = False

    @property
    def feature_names(self) -> Sequence[str]:
        """One name per feature; empty if the features are a vector column or unnamed."""
        return () if self.has_vector else self.names


@dataclass
class Schema:
    """The columns of one file. Without a header, each is named by its 1-based position."""

    file: str
    columns: list[Column]
    named: bool
    is_array: bool = False
    nested_columns: list[Column] = field(default_factory=list)  # Each has the position of its root column.

    @classmethod
    def from_array_width(cls, file: str, width: int) -> "Schema":
        check_width(file, width)
        columns = [Column(str(position + 1), position) for position in range(width)]
        return cls(file, columns, named=False, is_array=True)

    @cached_property
    def _columns_by_name(self) -> dict[str, Column]:
        columns = self.nested_columns + self.columns
        counts = Counter(_normalize_name(column.name) for column in columns)
        normalized = {
            _normalize_name(column.name): column
            for column in columns
            if counts[_normalize_name(column.name)] == 1
        }
        return normalized | {column.name: column for column in columns}

    def get_column(self, name: str) -> Column | None:
        """Find a column by name, ignoring case and surrounding spaces where that is unambiguous."""
        return self._columns_by_name.get(name) or self._columns_by_name.get(_normalize_name(name))

    def find_matching_column(self, column: Column) -> Column | None:
        """Find the match for another file's `column`: by name, or by position if `named` is False."""
        if self.named:
            return self.get_column(column.name)
        return self.columns[column.position] if column.position < len(self.columns) else None

    def resolve_columns(self, specs: Sequence[str], option: str) -> list[Column]:
        """Resolve `specs` (names, 1-based numbers, ranges, comma-separated lists) given for `option`."""
        found: list[Column] = []
        for spec in specs:
            for item in [spec] if self.get_column(spec) else filter(None, spec.split(",")):
                found += self._resolve_item(item, option)
        return list(dict.fromkeys(found))

    def _resolve_item(self, item: str, option: str) -> list[Column]:
        if column := self.get_column(item):
            return [column]
        if match := re.fullmatch(r"\s*([0-9]+)(?:-([0-9]+))?\s*", item):
            first, last = int(match[1]), int(match[2] or match[1])
            if 1 <= first <= last <= len(self.columns):
                return self.columns[first - 1 : last]
        names = format_names(get_column_names(self.columns + self.nested_columns))
        available = names if self.named else f"numbered 1 to {len(self.columns)}"
        raise InputError(f"{self.file} has no column {item!r} for {option}: its columns are {available}")

    def resolve_scalar_column(self, spec: str | None, option: str) -> Column | None:
        if spec is None:
            return None
        found = self.resolve_columns([spec], option)
        if len(found) != 1 or found[0].kind is Kind.VECTOR:
            raise InputError(f"{option} must name one column of scalars, got {spec!r}")
        return found[0]


def get_column_names(columns: Sequence[Column]) -> list[str]:
    return [column.name for column in columns]


def deduplicate_names(names: Sequence[str]) -> list[str]:
    """Deduplicate `names` with the suffixes .1, .2 and so on, as pandas does."""
    unique: dict[str, None] = {}
    duplicate_counts: Counter[str] = Counter()
    for name in names:
        candidate = name
        while candidate in unique:
            duplicate_counts[name] += 1
            candidate = f"{name}.{duplicate_counts[name]}"
        unique[candidate] = None
    return list(unique)


def is_index_name(name: str) -> bool:
    """Return whether `name` is one that pandas generates for an unnamed index."""
    return re.fullmatch(r"Unnamed: 0(\.\d+)*|__index_level_\d+__", name) is not None


def check_width(file: str, width: int) -> None:
    if not 0 < width <= MAX_COLUMNS:
        raise InputError(f"{file} has rows of {width:,} values, expected 1 to {MAX_COLUMNS:,}")


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip()).casefold()
