"""Detect the delimiter, the header and the column kinds from a table's first lines."""

import csv
import io
import re
from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

from gpu_birch.io.errors import InputError, format_count, make_encoding_error
from gpu_birch.io.formats.inference import SAMPLE_ROWS, refine_column_kind
from gpu_birch.io.formats.numbers import MISSING_MARKERS, PADDING, count_numbers_and_words, is_numeric_text
from gpu_birch.io.options import ReadOptions
from gpu_birch.io.tables.columns import MAX_COLUMNS, Column, Kind, Schema, deduplicate_names, is_index_name

# Delimiters in order of preference: later ones also occur inside fields that earlier ones separate.
_DELIMITERS = "\t;|, "
_DELIMITER_SAMPLE_CELLS = 5000
_SPREADSHEET_ERROR = re.compile(r"#N/A|#[A-Z][A-Z/0]+[!?]")


class Row(NamedTuple):
    number: int  # The 1-based row number.
    cells: list[str]

    @property
    def non_empty_count(self) -> int:
        return sum(map(bool, self.cells))

    @property
    def has_empty_first_cell(self) -> bool:
        """True for a header above an unnamed pandas or R index."""
        return not self.cells[0]


@dataclass
class Layout:
    delimiter: str
    schema: Schema
    rows_before_data: int
    sample: list[list[str]]  # The first data rows.
    notices: list[str]
    quotes: bool  # Whether double quotes enclose fields.
    # Used by `is_comment`; empty if the format has no comments.
    kinds: list[Kind] = field(default_factory=list)

    def has_comment_line(self, text: bytes) -> bool:
        """Return whether any line of `text` is a comment, without regard to multiline quoted fields."""
        if b"#" not in text or not (text[:1] == b"#" or b"\n#" in text or b"\r#" in text or b" #" in text):
            return False
        return any(map(self.is_comment_line, text.splitlines()))

    def is_comment_line(self, line: bytes) -> bool:
        if not self.kinds or not (line := line.lstrip(b" ")).startswith(b"#"):
            return False
        if line[1:2].isalnum() and self.kinds[0] is not Kind.NUMBER and self.delimiter.encode() in line:
            return False  # Fast path for a first column of hashtags or colors.
        rows = _parse_rows(line, self.delimiter, ReadOptions(quotes=self.quotes), max_cells=0)
        return is_comment(rows[0].cells, self.kinds)


def collapse_whitespace(text: bytes) -> bytes:
    """Replace each run of spaces or tabs with one space, and strip each line."""
    paddings = (b"  ", b"\t", b" \n", b" \r", b"\n ", b"\r ")
    if not text.startswith(b" ") and not any(padding in text for padding in paddings):
        return text
    return b"".join([b" ".join(line.split()) + b"\n" for line in text.splitlines()])


def has_numbers(head: bytes, options: ReadOptions) -> bool:
    """Return whether `head` extends past the title and header to a numeric cell."""
    lines = head.decode(errors="replace").splitlines()[options.skip_rows :]
    return len(lines) > 1 and any(
        is_numeric_text(cell) for cell in re.split(r'[\s;|,"]', " ".join(lines[1:]))
    )


def detect_layout(file: str, head: bytes, options: ReadOptions) -> Layout:
    """Detect the layout from `head`, or raise an `InputError` naming the option that resolves it."""
    csv.field_size_limit(max(csv.field_size_limit(), len(head)))
    delimiter = options.delimiter or _detect_delimiter(head, options)
    if _exceeds_column_limit(head, delimiter):
        raise InputError(f"{file} has a row of more than {MAX_COLUMNS:,} fields, the limit for text")
    rows = _parse_rows(head, delimiter, options, max_cells=len(head))
    width = _find_modal_width(_drop_hash_rows(rows)) if rows else 0
    table_kinds = _infer_kinds(_filter_data_rows(_drop_hash_rows(rows), width))
    comments = {row.number: row for row in rows if is_comment(row.cells, table_kinds)}
    rows = [row for row in rows if row.number not in comments]
    if not rows:
        details = ", apart from comments" if comments else ""
        raise InputError(f"{file} is empty{details}: expected at least 1 row of data")
    numeric_positions = [position for position, kind in enumerate(table_kinds) if kind is Kind.NUMBER]

    # numpy.savetxt writes the header as the last comment above the data, and "#" is a common column name.
    first_data_number = next((row.number for row in rows if _has_number(row)), rows[0].number)
    if last_comment := max((number for number in comments if number < first_data_number), default=0):
        cells = comments[last_comment].cells
        candidate = Row(last_comment, cells[1:] if delimiter == " " and not cells[0].strip("#") else cells)
        has_other_header = any(
            row.number < first_data_number and row.non_empty_count >= candidate.non_empty_count
            for row in rows
        )
        is_header = options.header or (
            options.header is None and _has_column_names(candidate, numeric_positions)
        )
        if is_header and candidate.non_empty_count <= width <= len(candidate.cells) and not has_other_header:
            rows = sorted([candidate, *rows])

    header, body = _split_header(file, rows, width, numeric_positions, options.header)
    names = (
        _get_header_names(file, header, body, width)
        if header
        else [str(position + 1) for position in range(width)]
    )
    notices = []
    if above := sum(row.number < (header or body[0]).number for row in rows):
        notices.append(f"ignored {format_count(above, 'row')} above the table")
    kinds = _infer_kinds(_filter_data_rows(body, width)) or [Kind.EMPTY] * width
    rows_before_data = header.number if header else body[0].number - 1
    if header and body and _is_column_index_row(body[0], kinds):
        notices.append(f"ignored row {body[0].number}, which holds column indices")
        rows_before_data, body = body[0].number, body[1:]

    sample = [row.cells for row in body if len(row.cells) == width]
    columns = _build_columns(names, kinds, sample)
    schema = Schema(file, columns, named=bool(header))
    return Layout(
        delimiter, schema, rows_before_data, sample, notices, options.quotes is not False, table_kinds
    )


def _build_columns(names: list[str], kinds: list[Kind], sample: list[list[str]]) -> list[Column]:
    columns = []
    first_named = next((position for position, name in enumerate(names) if name), 1)
    for position, name in enumerate(deduplicate_names([name or str(i + 1) for i, name in enumerate(names)])):
        is_index = is_index_name(name) or (position < first_named and kinds[position] is not Kind.EMPTY)
        column = Column(name, position, Kind.INDEX if is_index else kinds[position])
        columns.append(refine_column_kind(column, [row[position] for row in sample]))
    return columns


def _parse_rows(head: bytes, delimiter: str, options: ReadOptions, max_cells: int) -> list[Row]:
    """Parse the first non-empty rows of `head`, up to about `max_cells` cells."""
    text = (collapse_whitespace(head) if delimiter == " " else head).decode(errors="replace")
    rows: list[Row] = []
    quoting: Any = csv.QUOTE_NONE if options.quotes is False else csv.QUOTE_MINIMAL
    records = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, quoting=quoting)
    for number, cells in enumerate(records, 1):
        cells = [cell.strip(PADDING) for cell in cells]
        if options.na_values:
            cells = [
                "NA" if cell in options.na_values and not is_numeric_text(cell) else cell for cell in cells
            ]
        if number > options.skip_rows and any(cells):
            rows.append(Row(number, cells))
            max_cells -= len(cells)
        if len(rows) >= SAMPLE_ROWS or (max_cells < 0 and len(rows) >= 20):
            break
    return rows


def _has_number(row: Row) -> bool:
    return any(map(is_numeric_text, row.cells))


def is_comment(cells: list[str], kinds: list[Kind]) -> bool:
    """Return whether a row starts with # and is not data, as rows starting with #ff0000 or #DIV/0! are."""
    first = cells[0]
    if not first.startswith("#") or _SPREADSHEET_ERROR.fullmatch(first):
        return False
    has_marker = re.match(r"#+(\s|$)", first) is not None
    if len(cells) != len(kinds):
        return has_marker or len(cells) == 1 or kinds[0] is Kind.NUMBER
    numeric_cells = (cell for cell, kind in zip(cells[1:], kinds[1:], strict=True) if kind is Kind.NUMBER)
    number_count, word_count = count_numbers_and_words(numeric_cells)
    if kinds[0] is Kind.NUMBER:  # A spreadsheet shows ##### for a number that overflows its cell.
        return not (re.fullmatch("#{3,}", first) and number_count and not word_count)
    return has_marker and word_count > 0


def _drop_hash_rows(rows: list[Row]) -> list[Row]:
    """Remove the `rows` that may be comments, unless no other row contains numbers."""
    others = [row for row in rows if not row.cells[0].startswith("#")]
    return others if any(map(_has_number, others)) else rows


def _exceeds_column_limit(head: bytes, delimiter: str) -> bool:
    """Check the field count of each line without creating more than MAX_COLUMNS fields."""
    separator = None if delimiter == " " else delimiter.encode()
    long_lines = (line for line in head.splitlines() if len(line) > MAX_COLUMNS)
    quoted_field = re.compile(rb'"(?<![^%s]")(?:[^"]++|"")*+"' % re.escape(delimiter.encode()))
    unquoted_lines = (quoted_field.sub(b"x", line, count=2 * MAX_COLUMNS) for line in long_lines)
    return any(len(line.split(separator, MAX_COLUMNS)) > MAX_COLUMNS for line in unquoted_lines)


def _count_numeric_cells(row: Row, numeric_positions: list[int]) -> tuple[int, int]:
    """Count the numbers and the words that `row` has at `numeric_positions`."""
    return count_numbers_and_words(
        row.cells[position] for position in numeric_positions if position < len(row.cells)
    )


def _has_column_names(row: Row, numeric_positions: list[int]) -> bool:
    numbers, words = _count_numeric_cells(row, numeric_positions)
    return words > 0 and numbers == 0 and 2 * (words + row.has_empty_first_cell) > len(numeric_positions)


def _find_modal_width(rows: list[Row]) -> int:
    counts = Counter(len(row.cells) for row in list(filter(_has_number, rows)) or rows)
    return max(
        counts, key=lambda width: counts[width] * width**0.5
    )  # Weighted, since titles have few fields.


def _filter_data_rows(rows: list[Row], width: int) -> list[Row]:
    matching_rows = [row for row in rows if len(row.cells) == width]
    return list(filter(_has_number, matching_rows)) or matching_rows


def _detect_delimiter(head: bytes, options: ReadOptions) -> str:
    """Select the delimiter that gives the most rows with an equal field count and a numeric column."""

    def score_delimiter(delimiter: str) -> float:
        if _exceeds_column_limit(head, delimiter):
            return 1.5  # This delimiter is selected, then rejected, unless another gives a numeric table.
        rows = _drop_hash_rows(_parse_rows(head, delimiter, options, _DELIMITER_SAMPLE_CELLS))
        if not rows or (width := _find_modal_width(rows)) == 1:
            return 0
        fraction = sum(len(row.cells) == width for row in rows) / len(rows)
        # A delimiter that yields a numeric column outranks any that does not.
        return fraction + (Kind.NUMBER in _infer_kinds(_filter_data_rows(rows, width)))

    scores = {
        delimiter: score_delimiter(delimiter) for delimiter in _DELIMITERS if delimiter.encode() in head
    }
    return max(scores, key=scores.__getitem__) if any(scores.values()) else ","


def _infer_kinds(rows: list[Row]) -> list[Kind]:
    """Classify each column by majority, so that an occasional word does not exclude a numeric column."""
    counts = map(count_numbers_and_words, zip(*(row.cells for row in rows), strict=True))
    return [
        Kind.TEXT if words > numbers else Kind.NUMBER if numbers else Kind.EMPTY for numbers, words in counts
    ]


def _split_header(
    file: str, rows: list[Row], width: int, numeric_positions: list[int], has_header: bool | None
) -> tuple[Row | None, list[Row]]:
    """Return the header, if there is one, and the rows after it."""
    if has_header is not None or not numeric_positions:
        return (None, rows) if has_header is False else (rows[0], rows[1:])

    complete_indices = (
        index
        for index, row in enumerate(rows)
        if len(row.cells) == width
        and _count_numeric_cells(row, numeric_positions)[0] == len(numeric_positions)
    )
    above = rows[: next(complete_indices, len(rows))]
    # The candidate with the most non-empty cells is the header; the others are titles or group names.
    if matching_rows := [
        row
        for row in above
        if row.non_empty_count <= width <= len(row.cells) and _has_column_names(row, numeric_positions)
    ]:
        header = max(matching_rows, key=lambda row: row.non_empty_count + row.has_empty_first_cell)
        return header, rows[rows.index(header) + 1 :]

    def is_data(row: Row) -> bool:
        numbers, words = count_numbers_and_words(row.cells)
        return not words or (len(row.cells) == width and numbers > 0)

    start = next((index for index, row in enumerate(rows) if is_data(row)), 0)
    body = rows[start:]
    if _is_numeric_header(file, body, numeric_positions):
        return body[0], body[1:]
    preceding_row = rows[start - 1] if start else None
    return (_pad_header(file, preceding_row, body, width) if preceding_row else None), body


def _is_numeric_header(file: str, body: list[Row], numeric_positions: list[int]) -> bool:
    """Return whether the first row with numbers is a header, as in "id,0,1,2"."""
    first, *rest = [
        [row.cells[position] for position in numeric_positions if position < len(row.cells)]
        for row in body[:20]
    ]
    words = [cell for cell in first if cell not in MISSING_MARKERS and not is_numeric_text(cell)]
    differs_from_body = rest and (
        (_is_index_sequence(first) and not _parse_progression(rest[0]))
        or (_is_increasing(first) and not any(map(_is_increasing, rest)))
    )
    if not words and not differs_from_body:
        return False
    if _is_index_sequence(first):
        counts_from_zero = [cell for cell in first if cell.isdigit()][:3] == ["0", "1", "2"]
        fractions_below = any(
            is_numeric_text(cell) and not cell.lstrip("-").isdigit() for row in rest for cell in row
        )
        if words or body[0].has_empty_first_cell or (counts_from_zero and fractions_below):
            return True
    excerpt = ", ".join(body[0].cells[:6])[:80] + (f", with the word {words[0][:40]!r}" if words else "")
    raise InputError(
        f"{file}, row {body[0].number} ({excerpt}) may be a header or data: pass --header or --no-header"
    )


def _parse_progression(cells: list[str]) -> range:
    """Return the numeric cells as a range if they are an increasing integer progression, else range(0)."""
    numbers = list(filter(is_numeric_text, cells))
    if len(numbers) < 2 or not all(cell.isascii() and cell.isdigit() and len(cell) < 10 for cell in numbers):
        return range(0)
    values = list(map(int, numbers))
    step = max(values[1] - values[0], 1)
    expected = range(values[0], values[0] + step * len(values), step)
    return expected if list(expected) == values else range(0)


def _is_increasing(cells: list[str]) -> bool:
    """Return whether `cells` are at least 8 strictly increasing numbers, such as wavelengths."""
    try:
        return len(cells) >= 8 and all(
            float(previous) < float(current) for previous, current in pairwise(cells)
        )
    except ValueError:
        return False


def _is_index_sequence(cells: list[str]) -> bool:
    """Return whether the numeric cells resemble column indices or consecutive years."""
    values = _parse_progression(cells)
    return len(values) > 4 or (bool(values) and values.step == 1 and values[0] in (0, *range(1900, 2100)))


def _pad_header(file: str, row: Row, body: list[Row], width: int) -> Row | None:
    """Pad `row`, which precedes the data, to a header of `width` fields. Return None if it is a title."""
    cells = row.cells
    data = _filter_data_rows(body, width)
    if len(cells) < width and not any(cell for line in data for cell in line.cells[len(cells) :]):
        return Row(row.number, cells + [""] * (width - len(cells)))
    if len(cells) == width - 1 > 1:  # R writes no header field for its row names.
        labels = [line.cells[0] for line in data]
        if labels == [str(number + 1) for number in range(len(data))] or not any(
            map(is_numeric_text, labels)
        ):
            return Row(row.number, ["", *cells])
    if len(cells) == width or row.number + 1 < body[0].number or (len(cells) == 1 and width > 2):
        return None
    raise InputError(
        f"{file}, row {row.number} has {format_count(len(cells), 'field')} and the data has {width}: "
        f"if it is a title, pass --skip-rows {row.number}; if the delimiter is wrong, pass --delimiter"
    )


def _get_header_names(file: str, header: Row, body: list[Row], width: int) -> list[str]:
    cells = header.cells
    if any("\ufffd" in cell for cell in cells):
        raise make_encoding_error(file)
    if any(cells[width:]) or len(cells) < width:
        padded = _pad_header(file, header, body, width) if body else None
        if padded is None:
            raise InputError(
                f"{file}, row {header.number} has {len(cells)} names for {width} columns, expected one name "
                "per column"
            )
        cells = padded.cells
    return [cells[0].removeprefix("# "), *cells[1:width]]  # numpy.savetxt prefixes the header with "# ".


def _is_column_index_row(row: Row, kinds: list[Kind]) -> bool:
    """Return whether `row` is 0, 1, 2, ... even in text columns, as pandas writes default names."""
    cells = list(filter(None, row.cells))
    in_text = any(cell and kind is Kind.TEXT for cell, kind in zip(row.cells, kinds, strict=False))
    return in_text and len(cells) > 2 and cells == [str(position) for position in range(len(cells))]
