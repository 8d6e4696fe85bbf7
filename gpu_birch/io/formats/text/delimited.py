"""The reader of CSV, TSV and space-separated text. pyarrow parses it, one block of rows at a time."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import islice, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from gpu_birch.io.errors import InputError, format_count, make_encoding_error
from gpu_birch.io.formats.arrow_values import release_memory, stack_vectors, to_matrix, to_numbers
from gpu_birch.io.formats.excluded import CounterMonitor, reject_late_features
from gpu_birch.io.formats.inference import refine_column_kind
from gpu_birch.io.formats.numbers import (
    MISSING_MARKERS,
    PADDING,
    NumberFormat,
    count_numbers_and_words,
    detect_decimal_mark,
    explain_cell,
    is_numeric_text,
)
from gpu_birch.io.formats.reader import EMPTY_ROW, Block, Cursor, Reader, Request, RowFault
from gpu_birch.io.formats.text.dialects import detect_word_vector_layout, reject_unsupported_formats
from gpu_birch.io.formats.text.layout import collapse_whitespace, detect_layout, has_numbers
from gpu_birch.io.formats.text.lines import (
    configure_utf8_decoding,
    find_end_of_lines,
    make_quoted_record_finder,
    peek_lines,
    read_record_blocks,
)
from gpu_birch.io.formats.text.passthrough import build_passthrough_table, get_text_passthrough_columns
from gpu_birch.io.formats.text.quotes import make_joined_rows_error, reject_joined_rows
from gpu_birch.io.formats.text.totals import TotalsDetector
from gpu_birch.io.sources.streams import ByteStream, open_stream
from gpu_birch.io.tables.columns import Column, Kind
from gpu_birch.io.tables.selection import Selection

_MONITORED_CELLS = 50
_DECIMAL_SAMPLE_CELLS = 100_000
_NO_DECIMAL_MARK = "\x01"  # Makes pyarrow fail at the first fraction, which triggers detection.


class TextReader(Reader):
    """Reads every number as float64, so that the dtype does not depend on the sampled rows."""

    def __init__(self, request: Request, stream: ByteStream) -> None:
        self.request, self.stream = request, stream
        name, options = request.name, request.options
        request.resources.callback(release_memory)
        configure_utf8_decoding(request, stream)
        head = peek_lines(request.name, stream, partial(has_numbers, options=options))
        reject_unsupported_formats(name, head)
        self.layout = detect_word_vector_layout(name, head, options) or detect_layout(name, head, options)
        self.schema, self.notices = self.layout.schema, self.layout.notices
        self.keys = [str(column.position) for column in self.schema.columns]
        # Small blocks fit the CPU cache and parallelize, but each has a per-column overhead.
        self.parser_block_bytes = max(1 << 20, 3000 * len(self.keys))
        self.number_format = NumberFormat(options.decimal, options.thousands)
        self.markers = [marker for marker in options.na_values if not is_numeric_text(marker)]
        self.monitor = CounterMonitor(name)
        self.find_record_end = (
            make_quoted_record_finder(self.layout.delimiter) if self.layout.quotes else find_end_of_lines
        )
        self._reject_joined_rows(
            collapse_whitespace(head) if self.layout.delimiter == " " else head, n_rows=0
        )
        if not self.layout.sample and stream.exhausted:
            self.n_rows = 0

    def prepare_selection(self, selection: Selection) -> None:
        if self.number_format.decimal is None:
            numeric = selection.numeric_columns
            self._detect_decimal_mark(
                row[column.position] for row in self.layout.sample for column in numeric
            )

    def _detect_decimal_mark(self, cells: Iterable[str]) -> None:
        decimal = detect_decimal_mark(self.request.name, cells, self.layout.delimiter)
        self.number_format = NumberFormat(decimal, self.number_format.thousands)

    def read_blocks(self, selection: Selection, start: Cursor) -> Iterator[Block]:
        row, self.totals = start.row, TotalsDetector(self.layout.delimiter, selection.feature_count)
        for text, offset in read_record_blocks(self.request, self.stream, start.offset, self.find_record_end):
            if self.layout.delimiter == " ":
                text = collapse_whitespace(text)
            if row < self.layout.rows_before_data:
                text, row = self._skip_header(text, row)
            if text:
                block = self._read_numbers(text, selection, row) or self._read_strings(text, selection, row)
                self._reject_joined_rows(text, block.end.row - row)
                self._reject_split_marker(block)
                if start.offset and self.stream.at_end and self.totals.may_have_totals_row(block, text):
                    self._sum_preceding_rows(selection, row)
                self.totals.flag_totals_row(block, text)
                row = block.end.row
                block.end = Cursor(row, offset)
                yield block

    def _reject_joined_rows(self, text: bytes, n_rows: int) -> None:
        is_ambiguous = self.layout.quotes and self.request.options.quotes is None and b'"' in text
        if is_ambiguous and max(text.count(b"\n"), text.count(b"\r")) > n_rows:
            reject_joined_rows(text, self.layout)

    def _reject_split_marker(self, block: Block) -> None:
        """Raise if a decimal-comma number, as in `--na-values -999,9`, was split into two markers."""
        if self.number_format.decimal != ",":
            return
        for integer_part, fraction in pairwise(self.request.options.na_values):
            marker, number = f"{integer_part},{fraction}", f"{integer_part}.{fraction}"
            if re.fullmatch(r"-?[0-9]+\.[0-9]+", number) and float(number) in block.X:
                raise InputError(
                    f"{self.request.name} contains the number {marker}, but --na-values parses that as two "
                    f"markers: write one as {number}, or pass two in reverse order"
                )

    def _sum_preceding_rows(self, selection: Selection, row: int) -> None:
        """After resuming, recompute the column sums of the rows up to `row`."""
        second_reader = TextReader(self.request, open_stream(self.request.source, self.request.resources))
        second_reader.number_format, self.totals = (
            self.number_format,
            TotalsDetector(self.layout.delimiter, selection.feature_count),
        )
        for block in second_reader.read_blocks(selection, Cursor()):
            self.totals.add_rows(block.X[np.asarray(block.row_numbers) <= row])

    def _iterate_records(self, text: bytes) -> Iterator[tuple[int, int]]:
        """Yield the start and end byte offsets of each record in `text`."""
        start = 0
        for line_end in re.finditer(rb"\r\n?|\n", text):
            record = text[start : line_end.start()] + b"\n"
            if self.find_record_end(record) == len(record):
                yield start, line_end.end()
                start = line_end.end()

    def _skip_header(self, text: bytes, row: int) -> tuple[bytes, int]:
        ends = [
            0,
            *(end for _, end in islice(self._iterate_records(text), self.layout.rows_before_data - row)),
        ]
        return text[ends[-1] :], row + len(ends) - 1

    def _parse_table(
        self, text: bytes, types: dict[str, pa.DataType], ragged: list | None = None
    ) -> pa.Table:
        """Parse the columns in `types`. A row with a wrong field count raises, or is appended to `ragged`."""

        def collect_ragged_row(row: pyarrow.csv.InvalidRow) -> str:
            ragged.append(row)  # type: ignore[union-attr]
            return "skip"

        strict = ragged is None
        return pyarrow.csv.read_csv(
            pa.BufferReader(text),
            pyarrow.csv.ReadOptions(
                column_names=self.keys,
                use_threads=strict,  # pyarrow reports row numbers only when single-threaded.
                block_size=self.parser_block_bytes if strict else len(text) + 1,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self.layout.delimiter,
                quote_char='"' if self.layout.quotes else False,
                newlines_in_values=b'"' in text,
                ignore_empty_lines=False,
                invalid_row_handler=None if strict else collect_ragged_row,
            ),
            pyarrow.csv.ConvertOptions(
                column_types=types,
                include_columns=list(types),
                null_values=[*MISSING_MARKERS, *self.markers],
                decimal_point=self.number_format.decimal or _NO_DECIMAL_MARK,
            ),
        )

    def _read_numbers(self, text: bytes, selection: Selection, row: int) -> Block | None:
        """Fast path: parse a block of well-formed numeric rows, or return None."""
        text_columns = get_text_passthrough_columns(selection)
        if set(text_columns) & set(selection.numeric_columns) or selection.template.has_vector:
            return None
        if self.layout.has_comment_line(text):
            return None
        types = {
            str(column.position): pa.binary()
            for column in selection.excluded_columns + selection.other_columns
        }
        types |= {str(column.position): pa.float64() for column in selection.numeric_columns}
        types |= {str(column.position): pa.string() for column in text_columns + selection.counters}
        try:
            table = self._parse_table(text, types)
        except pa.ArrowInvalid:
            return None
        features = table.select([str(column.position) for column in selection.features])
        X = to_matrix(features)
        if features.column(0).null_count and np.isnan(X).all(axis=1).any():
            return None  # The block may have empty rows, which the slow path classifies.
        self._check_excluded_columns(table, selection, row + len(X))
        reparse_as_strings = cache(lambda: self._read_strings(text, replace(selection, counters=[]), row))
        weight = selection.weight
        return Block(
            X=X,
            weights=to_matrix(table.select([str(weight.position)]))[:, 0] if weight else None,
            passthrough_table=build_passthrough_table(
                selection, X, {column: table[str(column.position)] for column in text_columns}
            ),
            row_numbers=range(row + 1, row + len(X) + 1),
            end=Cursor(row + len(X)),
            explain_value=lambda index, column: reparse_as_strings().explain_value(index, column),
            other_values={column.name: table[str(column.position)] for column in selection.other_columns},
        )

    def _read_strings(self, text: bytes, selection: Selection, row: int) -> Block:
        """Slow path: parse any block as strings, then convert the selected cells."""
        ragged: list[pyarrow.csv.InvalidRow] = []
        clean_text = text.decode(errors="replace").encode()
        table = self._parse_table(clean_text, dict.fromkeys(self.keys, pa.string()), ragged)
        count = table.num_rows + len(ragged)

        # All cells in column-major order, plus one empty cell that ragged rows index.
        raw_cells = pa.concat_arrays([*(part for column in table for part in column.chunks), pa.array([""])])
        cells = pc.utf8_trim_whitespace(raw_cells)
        blank = pc.equal(cells[:-1], "").to_numpy(zero_copy_only=False).reshape(len(self.keys), len(table))
        table_rows = np.full(count, -1)
        table_rows[np.delete(np.arange(count), [item.number - 1 for item in ragged])] = np.arange(len(table))
        faults = {item.number - 1: self._classify_ragged_row(item) for item in ragged}
        faults |= dict.fromkeys(np.flatnonzero(table_rows >= 0)[blank.all(axis=0)].tolist(), EMPTY_ROW)
        record_indices = np.delete(
            np.arange(count), self._find_ignored_records(text, EMPTY_ROW in faults.values())
        )
        table_rows = table_rows[record_indices, None]
        if selection.excluded_columns or selection.counters:
            self._check_excluded_columns(table.take(table_rows[table_rows >= 0]), selection, row + count)

        def take_cells(
            columns: list[Column], rows: np.ndarray = table_rows, cells: pa.Array = cells
        ) -> pa.Array:
            starts = np.array([column.position for column in columns]) * table.num_rows
            return cells.take(np.where(rows >= 0, starts + rows, len(cells) - 1).ravel())

        def parse_columns(columns: list[Column]) -> np.ndarray:
            if not any(column.kind is Kind.VECTOR for column in columns):
                return self._parse_numbers(take_cells(columns)).reshape(len(record_indices), len(columns))
            if len(columns) > 1:
                return np.hstack([parse_columns([column]) for column in columns])
            return stack_vectors(take_cells(columns), columns[0].width)

        def explain_value(index: int, column: Column) -> str:
            cell = take_cells([column], table_rows[index])[0].as_py()
            return explain_cell(None if cell in self.markers else cell, column)

        texts = {
            column: take_cells([column], cells=raw_cells)
            for column in get_text_passthrough_columns(selection)
        }
        has_invalid_utf8 = (pc.any(pc.match_substring(values, "\ufffd")).as_py() for values in texts.values())
        if clean_text != text and any(has_invalid_utf8):
            raise make_encoding_error(self.request.name)
        X = parse_columns(selection.features)
        return Block(
            X=X,
            weights=parse_columns([selection.weight])[:, 0] if selection.weight else None,
            passthrough_table=build_passthrough_table(selection, X, texts),
            row_numbers=row + 1 + record_indices,
            end=Cursor(row + count),
            explain_value=explain_value,
            row_faults={
                index: faults[line] for index, line in enumerate(record_indices.tolist()) if line in faults
            },
            ignored_line_count=count - len(record_indices),
            other_values={
                column.name: take_cells([column], cells=raw_cells) for column in selection.other_columns
            },
        )

    def _classify_ragged_row(self, row: pyarrow.csv.InvalidRow) -> RowFault:
        if not row.text.strip(PADDING + self.layout.delimiter):
            return EMPTY_ROW
        if "\n" in row.text and self.request.options.quotes is None:
            raise make_joined_rows_error(self.request.name, row.text.encode())
        return RowFault(
            "malformed",
            f"the row has {format_count(row.actual_columns, 'field')}, expected {len(self.keys):,}",
        )

    def _find_ignored_records(self, text: bytes, has_empty_rows: bool) -> list[int]:
        """Return the indices of comments and blank lines. Inside a single column, blank lines are rows."""
        if not has_empty_rows and not self.layout.has_comment_line(text):
            return []
        records = [text[start:end] for start, end in self._iterate_records(text)]
        is_comment = np.array([self.layout.is_comment_line(record) for record in records], bool)
        is_blank = np.array([not record.strip() for record in records], bool)
        if len(self.keys) == 1:
            last_row = np.flatnonzero(~is_blank & ~is_comment).max(initial=-1)
            is_blank[: last_row + 1 if self.stream.at_end else None] = False
        return np.flatnonzero(is_comment | is_blank).tolist()

    def _parse_numbers(self, cells: pa.Array) -> np.ndarray:
        cells = pc.utf8_trim(cells, PADDING)
        if self.number_format.decimal is None:
            fractions = cells.filter(pc.match_substring_regex(cells, "[.,][0-9]"))
            self._detect_decimal_mark(fractions[:_DECIMAL_SAMPLE_CELLS].to_pylist())
        return self.number_format.parse_cells(cells)

    def _check_excluded_columns(self, table: pa.Table, selection: Selection, last_row: int) -> None:
        """Raise if a counter restarts, or a column with initially non-numeric rows could be a feature."""
        for column in selection.counters:
            self.monitor.check_values(column, to_numbers(table[str(column.position)].combine_chunks()))
        for column in selection.excluded_columns:
            if column.kind not in (Kind.TEXT, Kind.EMPTY):
                continue
            cells = table[str(column.position)].cast(pa.binary())
            if is_empty := column.kind is Kind.EMPTY:
                cells = cells.filter(pc.match_substring_regex(cells, "[0-9]"))
            last_cells = [
                cell.decode(errors="replace").strip(PADDING) for cell in cells[-_MONITORED_CELLS:].to_pylist()
            ]
            number_count, word_count = count_numbers_and_words(last_cells)
            if not word_count and number_count >= (1 if is_empty else _MONITORED_CELLS // 2):
                kind = Kind.VECTOR if last_cells[-1].startswith("[") else Kind.NUMBER
                reject_late_features(selection, column._replace(kind=kind), last_row)
            elif is_empty:
                reject_late_features(
                    selection, refine_column_kind(column._replace(kind=Kind.TEXT), last_cells), last_row
                )
