"""The reader of JSON Lines: one object, or one bare array, on each line."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from gpu_birch.io.errors import InputError
from gpu_birch.io.formats.arrow_values import to_numbers
from gpu_birch.io.formats.excluded import CounterMonitor, reject_late_features
from gpu_birch.io.formats.inference import get_nested_value, infer_nested_columns
from gpu_birch.io.formats.numbers import parse_list_items
from gpu_birch.io.formats.reader import Block, Cursor, Reader, Request, RowFault
from gpu_birch.io.formats.text.lines import (
    configure_utf8_decoding,
    find_end_of_lines,
    peek_lines,
    read_record_blocks,
)
from gpu_birch.io.formats.text.passthrough import build_passthrough_table, get_text_passthrough_columns
from gpu_birch.io.sources.streams import ByteStream
from gpu_birch.io.tables.columns import Column, Kind, Schema
from gpu_birch.io.tables.selection import Selection, is_vector_candidate

_BARE_ARRAY_FIELD = "values"


class JsonLinesReader(Reader):
    def __init__(self, request: Request, stream: ByteStream) -> None:
        self.request, self.stream = request, stream
        configure_utf8_decoding(request, stream)
        fields: dict[str, list[Any]] = {}
        lines = peek_lines(request.name, stream, lambda head: bool(head.strip())).strip().splitlines()
        for line in lines:
            with suppress(ValueError):
                for name, value in _parse_record(line).items():
                    fields.setdefault(name, []).append(value)
        if not fields or _is_json_document(lines, stream.exhausted):
            raise InputError(
                f"{request.name} is not JSON Lines, which has one complete record per line. "
                "pandas writes that with to_json(path, orient='records', lines=True)"
            )
        self.schema = Schema(request.name, [], named=True)
        for position, (name, values) in enumerate(fields.items()):
            column, *nested = infer_nested_columns(name, position, values)
            self.schema.columns.append(column)
            self.schema.nested_columns += nested

    def read_blocks(self, selection: Selection, start: Cursor) -> Iterator[Block]:
        row, monitor = start.row, CounterMonitor(self.request.name)
        for text, offset in read_record_blocks(self.request, self.stream, start.offset, find_end_of_lines):
            lines = text.splitlines()
            lines_by_number = {number: line for number, line in enumerate(lines, row + 1) if line.strip()}
            record_lines, row = list(lines_by_number.values()), row + len(lines)
            values, texts, row_faults = self._parse_lines(lines_by_number, selection)
            for column in selection.counters:
                monitor.check_values(column, to_numbers(texts[column]))
            X = np.ascontiguousarray(values[:, : selection.feature_count])
            yield Block(
                X=X,
                weights=values[:, -1].copy() if selection.weight else None,
                passthrough_table=build_passthrough_table(selection, X, texts),
                row_numbers=list(lines_by_number),
                end=Cursor(row, offset),
                explain_value=partial(_explain_value, record_lines),
                row_faults=row_faults,
                ignored_line_count=len(lines) - len(record_lines),
                other_values={column.name: texts[column] for column in _get_scalar_columns(selection)},
            )

    def _parse_lines(
        self, lines: dict[int, bytes], selection: Selection
    ) -> tuple[np.ndarray, dict[Column, pa.Array], dict[int, RowFault]]:
        """Parse `lines`, keyed by row number.

        Return float64 values (n_rows, features then weight), the string columns, and faults by row index.
        """
        columns = selection.numeric_columns
        starts = np.cumsum([0, *(column.width for column in columns)]).tolist()
        values = np.full((len(lines), starts[-1]), np.nan)
        text_columns = (
            get_text_passthrough_columns(selection) + selection.counters + _get_scalar_columns(selection)
        )
        texts: dict[Column, list[str | None]] = {column: [] for column in text_columns}
        empty_names = {column.name for column in selection.excluded_columns if column.kind is Kind.EMPTY}
        known_names = {column.name for column in self.schema.columns} - empty_names
        row_faults = {}
        for index, (number, line) in enumerate(lines.items()):
            try:
                record = _parse_record(line)
            except ValueError as error:
                record, cause = {}, getattr(error, "msg", error)
                row_faults[index] = RowFault("malformed", f"the line is not valid JSON ({cause})")
            for name in record.keys() - known_names:
                self._check_late_field(name, record[name], number, selection)
            for column, cells in texts.items():
                # Serialize as text, since the JSON type may differ between lines.
                value = _get_value(record, column)
                cells.append(value if value is None or isinstance(value, str) else json.dumps(value))
            for column, start in zip(columns, starts, strict=False):
                with suppress(ValueError):
                    values[index, start : start + column.width] = _convert_value(
                        _get_value(record, column), column
                    )
        return values, {column: _to_string_array(cells) for column, cells in texts.items()}, row_faults

    def _check_late_field(self, name: str, value: Any, row: int, selection: Selection) -> None:
        """Raise for a field absent from the sample that could be a feature or must be passed through."""
        column, *nested = infer_nested_columns(name, 0, [value])
        for candidate in [column, *filter(is_vector_candidate, nested)]:
            reject_late_features(selection, candidate, row)
        if len(selection.passthrough_columns) == len(self.schema.columns) and not self.schema.get_column(
            column.name
        ):
            raise InputError(
                f"{self.request.name}, field {column.name!r} first appears in row {row:,}, after the "
                "output schema was inferred: name the output fields with --id-column"
            )


def _is_json_document(lines: list[bytes], is_entire_file: bool) -> bool:
    """Detect a JSON array document, some of whose lines may parse as records on their own."""
    if len(lines) == 1 and is_entire_file:
        return re.match(rb"\[\s*[\[{]", lines[0]) is not None
    return lines[0].startswith(b"[") and not lines[0].rstrip().endswith(b"]")


def _parse_record(line: bytes) -> dict[str, Any]:
    try:
        value = json.loads(line.decode(errors="surrogateescape"))
    except RecursionError:
        raise ValueError("the JSON nesting depth exceeds the recursion limit") from None
    if isinstance(value, list):
        return {_BARE_ARRAY_FIELD: value}
    if not isinstance(value, dict):
        raise ValueError(f"expected an object or an array, got {_format_excerpt(value)}")
    return value


def _get_scalar_columns(selection: Selection) -> list[Column]:
    """Return the `other_columns` that contain no vectors, which would be slow to serialize again."""
    roots = {column.position for column in selection.features}
    return [
        column
        for column in selection.other_columns
        if column.kind is not Kind.VECTOR and column.position not in roots
    ]


def _to_string_array(cells: list[str | None]) -> pa.Array:
    """Convert `cells` to Arrow, escaping lone surrogates, which JSON allows and UTF-8 cannot encode."""
    return pa.array([cell and cell.encode(errors="backslashreplace") for cell in cells], pa.string())


def _get_value(record: dict[str, Any], column: Column) -> Any:
    return get_nested_value(record, column.path) if column.path else record.get(column.name)


def _convert_value(value: Any, column: Column) -> np.ndarray:
    if value is None:
        raise ValueError("the value is missing")
    if column.kind is Kind.VECTOR and isinstance(value, str):
        value = parse_list_items(value) or value
    if isinstance(value, list) != (column.kind is Kind.VECTOR):
        raise ValueError(
            f"{_format_excerpt(value)} is not a {'list' if column.kind is Kind.VECTOR else 'number'}"
        )
    try:
        numbers = np.array(value, np.float64)
    except (ValueError, TypeError, OverflowError):
        raise ValueError(f"{_format_excerpt(value)} is not numeric") from None
    if numbers.size != column.width:
        raise ValueError(f"the list has {numbers.size:,} values, expected {column.width:,}")
    return numbers.ravel()


def _format_excerpt(value: Any) -> str:
    return repr(value)[:40]


def _explain_value(lines: list[bytes], index: int, column: Column) -> str | None:
    try:
        _convert_value(_get_value(_parse_record(lines[index]), column), column)
    except ValueError as error:
        return str(error)
    return None
