"""Distinguish a quoted line break from two unmatched quotes that merge several rows into one field."""

import re
from functools import cache

from gpu_birch.io.errors import InputError
from gpu_birch.io.formats.numbers import PADDING, count_numbers_and_words
from gpu_birch.io.formats.text.layout import Layout
from gpu_birch.io.tables.columns import Kind


def reject_joined_rows(text: bytes, layout: Layout) -> None:
    """Raise if a multiline field has text after its closing quote, or has lines that parse as rows."""
    delimiter, position = layout.delimiter.encode(), 0
    while match := _compile_multiline_field_pattern(delimiter).match(text, position):
        start, position = match.span(1)
        if match[2] not in (b"", b"\r", b"\n", delimiter):
            raise make_joined_rows_error(layout.schema.file, match[1])
        if match[1].count(delimiter) >= len(layout.schema.columns) - 1:
            start = text.rfind(b"\n", 0, start) + 1 or text.rfind(b"\r", 0, start) + 1
            lines = text[start : match.end(3)].decode(errors="replace").splitlines()
            if sum(_is_data_row(line, layout) for line in lines) > 1:
                raise make_joined_rows_error(layout.schema.file, match[1])


def make_joined_rows_error(file: str, text: bytes) -> InputError:
    lines = text.splitlines()
    return InputError(
        f"{file} has quotes that join {len(lines):,} lines, from {lines[0][:60].decode(errors='replace')!r} "
        "on: pass --no-quotes if the lines are rows, or --quotes if they are text"
    )


@cache
def _compile_multiline_field_pattern(delimiter: bytes) -> re.Pattern[bytes]:
    """Compile a pattern that captures the next multiline field, the next byte and the rest of its line."""
    field_byte = rb"[^\r\n" + re.escape(delimiter) + rb"]"
    skipped_prefix = rb'(?:[^"]++|(?<=%s)"|"(?:[^"\r\n]++|"")*+")*+' % field_byte
    padding = b"" if delimiter == b" " else b" *+"
    return re.compile(skipped_prefix + rb'("(?:[^"]++|"")*+")(?=%s((?s:.?)))(?=([^\r\n]*+))' % padding)


def _is_data_row(line: str, layout: Layout) -> bool:
    cells, columns = line.split(layout.delimiter), layout.schema.columns
    if len(cells) != len(columns):
        return False
    numeric_positions = [column.position for column in columns if column.kind in (Kind.NUMBER, Kind.ID)]
    number_count, word_count = count_numbers_and_words(
        cells[position].strip(PADDING) for position in numeric_positions
    )
    return number_count > word_count
