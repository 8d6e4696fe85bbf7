"""Parse numbers and lists of numbers from text, in locale-specific formats."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_birch.io.errors import InputError
from gpu_birch.io.tables.columns import MAX_COLUMNS, Column, Kind

MISSING_MARKERS = frozenset(
    ["", "?", "-", ".", "--", "NA", "na", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "-nan", "NAN"]
    + ["NULL", "null", "None", "\\N"]
)
PADDING = ' \t\u00a0"'

_SPACES = " \u00a0\u202f\u2009"
_DECIMAL_PATTERN = r"^-?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?$"
_GROUPED = rf"\d{{1,3}}([.,'\u2019{_SPACES}])\d{{3}}(?:\1\d{{3}})*(?:(?!\1)[.,]\d+)?"
_NUMBER_LIKE = re.compile(
    rf"[-+\u2212($€£¥]{{0,2}}(?:(?:\d+(?:[.,\uff0e]\d+|\.)?|[.,]\d+)(?:[eE][-+]?\d+)?|{_GROUPED}|[iI]nf(?:inity)?)"
    rf"(?:[{_SPACES}]?[%€$£]|[-)])?"
)
_LIST = re.compile(r"\[[-+.\s\[]*[0-9][-+.,0-9eE\s\[\]]*\]")
_BOOLEAN_TEXTS = ["False", "True", "false", "true", "FALSE", "TRUE"]
# In 1,234 and 1.234, the mark is a decimal or a thousands separator depending on the locale.
_AMBIGUOUS = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")


def is_numeric_text(cell: str) -> bool:
    """Return whether `cell` denotes a number or a numeric list, including 1,234.5, $7, (4) and [1, 2]."""
    return (_LIST if cell.startswith("[") else _NUMBER_LIKE).fullmatch(cell) is not None


def parse_list_items(cell: str) -> list[str]:
    """Split a list printed by Python or NumPy, flattening nested lists. Return [] for other text."""
    if not _LIST.fullmatch(cell):
        return []
    return cell.replace(",", " ").replace("[", " ").replace("]", " ").split(maxsplit=MAX_COLUMNS)


def split_lists(cells: pa.Array) -> pa.Array:
    """Split each string in `cells` as `parse_list_items` does, returning an Arrow list array."""
    items = pc.utf8_trim(cells.cast(pa.large_string()), "[]" + PADDING)
    for mark in ",[]":
        items = pc.replace_substring(items, mark, " ")
    return pc.ascii_split_whitespace(pc.ascii_trim_whitespace(items))


def count_numbers_and_words(cells: Iterable[str]) -> tuple[int, int]:
    present = [cell for cell in cells if cell not in MISSING_MARKERS]
    numbers = sum(map(is_numeric_text, present))
    return numbers, len(present) - numbers


@dataclass(frozen=True)
class NumberFormat:
    """The separators of a file. `decimal` is None while only integers have been read."""

    decimal: str | None = "."
    thousands: str | None = None

    def parse_cells(self, cells: pa.Array) -> np.ndarray:
        """Convert trimmed strings to float64, with NaN for those that are not numbers. True is 1."""
        cells = pc.utf8_ltrim(pc.replace_substring(cells, "\u2212", "-"), "+")
        if self.thousands:
            mark = f"[{_SPACES if self.thousands == ' ' else self.thousands}]"
            grouped = pc.match_substring_regex(cells, f"^-?[0-9]{{1,3}}({mark}[0-9]{{3}})+([^0-9][0-9]*)?$")
            cells = pc.if_else(grouped, pc.replace_substring_regex(cells, mark, ""), cells)
        if self.decimal == ",":
            # Replace periods first, so that a cell that contains one fails to parse.
            cells = pc.replace_substring(pc.replace_substring(cells, ".", "?"), ",", ".")
        numbers = pc.if_else(pc.match_substring_regex(cells, _DECIMAL_PATTERN), cells, None)
        numbers = numbers.cast(pa.float64())
        if numbers.null_count:
            booleans = pc.bit_wise_and(pc.index_in(cells, pa.array(_BOOLEAN_TEXTS)), 1)
            numbers = pc.coalesce(numbers, booleans.cast(pa.float64()))
        return numbers.to_numpy(zero_copy_only=False, writable=True)


def detect_decimal_mark(file: str, cells: Iterable[str], delimiter: str) -> str | None:
    """Return the decimal mark used in `cells`, or None if they do not determine it."""
    mark_counts = {".": 0, ",": 0}
    ambiguous_cells: dict[str, str] = {}
    for cell in cells:
        mark_index = max(cell.rfind("."), cell.rfind(","))
        if mark_index < 0 or not _NUMBER_LIKE.fullmatch(cell):
            continue
        mark = cell[mark_index]
        if _AMBIGUOUS.fullmatch(cell):
            ambiguous_cells.setdefault(mark, cell)
        elif cell.count(mark) == 1:
            mark_counts[mark] += 1
    if any(mark_counts.values()):
        return "," if mark_counts[","] > mark_counts["."] else "."
    # Spreadsheets use semicolon delimiters in locales with a decimal comma.
    if "," in ambiguous_cells or ("." in ambiguous_cells and delimiter == ";"):
        mark = "," if "," in ambiguous_cells else "."
        raise InputError(
            f"{file}: the '{mark}' in {ambiguous_cells[mark]!r} may be a decimal or thousands separator: "
            f"pass --decimal '{mark}' or --thousands '{mark}'"
        )
    return "." if ambiguous_cells or delimiter == "," else None


def explain_cell(cell: str | None, column: Column) -> str:
    """Return why `cell` could not be parsed as a finite number or vector."""
    if not cell:
        return "the value is missing"
    excerpt = repr(cell[:40])
    if cell in MISSING_MARKERS:
        return f"the value is missing ({excerpt})"
    if column.kind is Kind.VECTOR:
        return f"{excerpt} is not a list of {column.width:,} numbers"
    if match := re.fullmatch(rf"[-+]?{_GROUPED}", cell):
        mark = "space" if match[1] in _SPACES else repr(match[1])
        return f"{excerpt} is not a valid number; if it has a thousands separator, pass --thousands {mark}"
    if re.fullmatch(r"[-+]?\d*[.,]\d+", cell) and cell.isascii():
        return f"{excerpt} has a different decimal mark from the rest of the file; set it with --decimal"
    return f"{excerpt} is not a finite decimal number"
