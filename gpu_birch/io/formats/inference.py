"""Infer a column's kind from a sample of its values, for every format."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice, pairwise
from typing import Any

import numpy as np

from gpu_birch.io.formats.numbers import MISSING_MARKERS, is_numeric_text, parse_list_items
from gpu_birch.io.tables.columns import MAX_COLUMNS, Column, Kind
from gpu_birch.io.tables.selection import is_vector_candidate

SAMPLE_ROWS = 1000
LIST_SAMPLE_ROWS = 64  # Fewer rows, since lists and text are slower to inspect.
_TEXT_SAMPLE_CHARACTERS = 500
_MIN_COUNTER_ROWS = 10  # Fewer values may increment by chance.
_MAX_ID_LENGTH = 44  # The length of a SHA-256 digest in Base64.

_ID_NAME = re.compile(
    r"(?i:(.*[\W_])?(id|uid|uuid|guid)([\W_].*)?|(user|customer|item|doc|object|row)id|idx|index|key)"
    r"|.*[a-z0-9](ID|Id)|(?i:.+[\W_](idx|no|nr|key)\.?)"
)
_NUMBER = r"[-+\u2212]?(?:\d+(?:[.,]\d+)*|\.\d+)"
_WITH_UNIT = re.compile(
    rf"{_NUMBER}\s?(?!(?:st|nd|rd|th)$)((?:[^\W\d_]|°)(?:[^\W\d_]|/){{0,9}}[23²³.]?)|([A-Z]{{3}})\s{_NUMBER}"
)

_BRACKETED_NUMBERS = re.compile(r"[{(](?=.*\d[,:]\s*[-+\d.\[])[-+\d\s.,:eE(){}\[\]]*[})](/\d+)?")
_HEX_DIGEST = re.compile(r"(0x)?([0-9a-fA-F]{8}){1,16}")
_ESCAPED_BYTE = re.compile(r"\\x[0-9a-fA-F]{2}")
_BASE64 = re.compile(r"(?=.*\d)(?:[A-Za-z\d+/]+|[\w-]+)=*")  # Also matches hexadecimal.


def infer_nested_columns(name: str, position: int, values: Sequence[Any]) -> list[Column]:
    """Infer a column of Python objects, followed by the fields nested in its dictionaries."""
    paths = dict.fromkeys(path for value in values for path in _find_leaf_paths(value, ()) if path)
    nested = [
        infer_column(
            ".".join(map(str, (name, *path))), position, [get_nested_value(value, path) for value in values]
        )._replace(path=(name, *path))
        for path in paths
    ]
    if any(map(is_vector_candidate, nested)):
        return [Column(name, position, Kind.OTHER), *nested]
    return [infer_column(name, position, values), *nested]


def _find_leaf_paths(value: Any, path: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """Yield the key path of each leaf. Inside a list of dictionaries, only vectors are leaves."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _find_leaf_paths(item, (*path, key))
    elif is_sequence(value) and len(value) and isinstance(value[0], dict):
        for suffix in _find_leaf_paths(value[0], ()):
            if _classify_value(get_nested_value(value[0], suffix)) is Kind.VECTOR:
                yield (*path, *suffix)
    else:
        yield path


def get_nested_value(value: Any, path: Sequence[str]) -> Any:
    """Follow the keys in `path`, mapping over lists. Return None for a missing key."""
    for depth, key in enumerate(path):
        if not isinstance(value, dict):
            return [get_nested_value(item, path[depth:]) for item in value] if is_sequence(value) else None
        value = value.get(key)
    return value


def infer_vector_width(column: Column, lengths: Sequence[int]) -> Column:
    """Set the width to the most frequent of `lengths`. If over a tenth differ from it, the kind is RAGGED."""
    width, count = Counter(lengths).most_common(1)[0] if lengths else (0, 0)
    if len(lengths) - count > max(len(lengths) // 10, 1):
        example = f"[{min(lengths):,} values], [{max(lengths):,} values]"
        return column._replace(kind=Kind.RAGGED, example=example, estimated_width=max(lengths))
    return column._replace(kind=Kind.VECTOR, width=width)


def infer_column(name: str, position: int, values: Sequence[Any]) -> Column:
    """Infer the kind of a column of Python objects, as from JSON or pandas."""
    non_empty = [value for value in values if _is_non_empty(value)]
    kinds = Counter(map(_classify_value, non_empty))
    kind = max(kinds, key=lambda kind: (kinds[kind], kind in (Kind.NUMBER, Kind.VECTOR)), default=Kind.EMPTY)
    if kind is not Kind.VECTOR:
        return refine_column_kind(Column(name, position, kind), non_empty)
    lengths = [_count_values(value) for value in non_empty if _classify_value(value) is Kind.VECTOR]
    return infer_vector_width(Column(name, position), lengths)


def refine_column_kind(column: Column, values: Sequence[Any]) -> Column:
    """Reclassify `column` from its first `values`: detect ids, and vectors stored as text or bytes."""
    if column.kind not in (Kind.NUMBER, Kind.TEXT, Kind.OTHER):
        return column
    non_empty = (value for value in values if value is not None and _to_text(value) not in MISSING_MARKERS)
    sample = list(islice(non_empty, LIST_SAMPLE_ROWS))
    cells = list(map(_to_text, sample))

    def is_majority(matches: Sequence[Any]) -> bool:
        return 2 * len(matches) > len(cells)

    def mark_column_unreadable(kind: Kind, example: str, estimated_width: int) -> Column:
        return column._replace(kind=kind, example=_truncate_example(example), estimated_width=estimated_width)

    if is_majority(lists := [cell for cell in cells if cell.startswith("[")]):
        if is_majority(truncated := [cell for cell in lists if re.search(r"\d[.,\s]\s*\.\.\.[,\s\]]", cell)]):
            return mark_column_unreadable(Kind.TRUNCATED, truncated[0], MAX_COLUMNS)
        lengths = [length for cell in lists if (length := len(parse_list_items(cell)))]
        if 2 * len(lengths) > len(lists) and isinstance(sample[0], str):
            return infer_vector_width(column, lengths)
        column = column._replace(kind=Kind.TEXT if column.kind is Kind.NUMBER else column.kind)
    if _are_bit_strings(cells):
        return mark_column_unreadable(Kind.ENCODED, cells[0], len(cells[0]))
    if column.kind is Kind.NUMBER:
        return _detect_id(column, values)
    if is_majority(
        sequences := [(count, cell) for cell in cells if (count := _estimate_sequence_length(cell))]
    ):
        return mark_column_unreadable(Kind.SEQUENCES, sequences[0][1], max(sequences)[0])
    lengths = [len(value) for value in sample if isinstance(value, str | bytes)]
    has_fixed_length = len(lengths) > 1 and len(set(lengths)) == 1
    if is_majority(encoded := [cell for cell in cells if _is_encoded(cell, has_fixed_length)]):
        # Variable-length values, such as images, are ignored if a vector column is readable.
        return mark_column_unreadable(Kind.ENCODED, encoded[0], lengths[0] // 4 if has_fixed_length else 0)
    with_unit = [match for cell in cells if (match := _WITH_UNIT.fullmatch(cell))]
    # Distinguish units, which have few distinct suffixes, from codes such as 12A and 7F.
    if is_majority(with_unit) and len({match[1] or match[2] for match in with_unit}) <= 3:
        return mark_column_unreadable(Kind.UNITS, with_unit[0][0], 0)
    return column


def _detect_id(column: Column, values: Sequence[Any]) -> Column:
    """Classify integers as an id if they increment, or if they are unique and the name matches _ID_NAME."""
    numbers = []
    for cell in map(_to_text, values):
        if re.fullmatch(r"-?[0-9]{1,40}(\.0)?", cell):
            numbers.append(int(cell.removesuffix(".0")))
        elif is_numeric_text(cell):
            return column
    if _ID_NAME.fullmatch(column.name.strip()):
        return column._replace(kind=Kind.ID) if len(set(numbers)) == len(numbers) > 0 else column
    if len(numbers) >= _MIN_COUNTER_ROWS and all(
        previous + 1 == current for previous, current in pairwise(numbers)
    ):
        return column._replace(kind=Kind.ID, is_counter=True)
    return column


def _estimate_sequence_length(cell: str) -> int:
    """Estimate the length of a dense or sparse sequence of numbers. Return 0 for a date or other text."""
    head = cell[:_TEXT_SAMPLE_CHARACTERS]
    tokens = re.findall(r"[^\s,;|()\[\]{}]+", head)
    tokens = [token.split(":", 1)[-1].strip("'\"") for token in tokens if not token.startswith("np.")]
    numbers = [token for token in tokens if is_numeric_text(token) or token.lower() in ("true", "false")]
    if not _BRACKETED_NUMBERS.fullmatch(head):
        if 2 * len(numbers) + 1 < len(tokens) or re.fullmatch(r"[-+]?[\d,]+\.\d+", cell):
            return 0
        if len(numbers) < 6 and sum("." in number[:-1] for number in numbers) < 2:
            return 0
    return len(numbers) * len(cell) // len(head)


def _are_bit_strings(cells: Sequence[str]) -> bool:
    """Return whether all `cells` are equal-length strings of 0 and 1, unlikely to be decimal numbers."""
    if not cells or any(cell.strip("01") or len(cell) != len(cells[0]) for cell in cells):
        return False
    return len(cells[0]) >= 16 or (len(cells[0]) >= 4 and len({cell[0] for cell in cells}) == 2)


def _is_encoded(cell: str, has_fixed_length: bool) -> bool:
    """Return whether `cell` is escaped bytes, or hexadecimal or Base64 longer than an id or digest."""
    head = cell[:_TEXT_SAMPLE_CHARACTERS]
    if _ESCAPED_BYTE.search(head) and (head.startswith("\\") or head.count("\\x") > 2):
        return True
    min_length = _MAX_ID_LENGTH if has_fixed_length else 4 * _MAX_ID_LENGTH
    return len(cell) > min_length and bool(_BASE64.fullmatch(head)) and not _HEX_DIGEST.fullmatch(cell)


def is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def _is_non_empty(value: Any) -> bool:
    return len(value) > 0 if is_sequence(value) else value is not None


def _classify_value(value: Any) -> Kind:
    if not is_sequence(value):
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        return Kind.NUMBER if is_number else Kind.TEXT if isinstance(value, str) else Kind.OTHER
    if len(value) and is_sequence(value[0]):
        return _classify_value(value[0])
    if isinstance(value, np.ndarray) and value.dtype.kind in "iuf":
        return Kind.VECTOR
    first = value[:10].tolist() if hasattr(value, "tolist") else value[:10]
    numbers = sum(not is_sequence(item) and is_numeric_text(str(item)) for item in first)
    return Kind.VECTOR if numbers and 2 * numbers >= len(first) else Kind.OTHER


def _count_values(value: Any) -> int:
    if hasattr(value, "shape") and not isinstance(value[0], list | np.ndarray):
        return math.prod(value.shape)
    return sum(map(_count_values, filter(_is_non_empty, value))) if is_sequence(value[0]) else len(value)


def _to_text(value: Any) -> str:
    if isinstance(value, bytes):
        with suppress(UnicodeDecodeError):  # Some Parquet writers store strings without their annotation.
            if "".join((text := value.decode()).split()).isprintable():
                return text.strip()
        return "\\x" + value[:_TEXT_SAMPLE_CHARACTERS].hex()
    return value.strip() if isinstance(value, str) else str(value)


def _truncate_example(cell: str) -> str:
    cell = " ".join(cell[:_TEXT_SAMPLE_CHARACTERS].split())
    return cell if len(cell) <= 80 else f"{cell[:77]}..."
