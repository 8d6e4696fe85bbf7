"""Several inputs read as one stream of rows."""

import zlib
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np

from gpu_birch.io.chunks.chunk import Chunk, Position
from gpu_birch.io.chunks.row_hashes import InputInfo, hash_block
from gpu_birch.io.errors import InputError, format_names, wrap_input_errors
from gpu_birch.io.formats.dispatch import open_reader
from gpu_birch.io.formats.partition_columns import find_varying_partition_keys
from gpu_birch.io.formats.reader import Block, Cursor, Reader
from gpu_birch.io.formats.value_options import apply_value_options
from gpu_birch.io.options import ReadOptions, to_string_list
from gpu_birch.io.output.permissions import read_permissions
from gpu_birch.io.sources.fingerprints import hash_values
from gpu_birch.io.sources.prefetch import Prefetcher
from gpu_birch.io.sources.source import Source
from gpu_birch.io.tables.columns import MAX_COLUMNS, Column, Kind, Template
from gpu_birch.io.tables.selection import (
    Selection,
    select_columns,
    select_matching_columns,
    select_passthrough_columns,
)


class Dataset:
    """Inputs whose columns have been checked against each other.

    Parameters
    ----------
    sources : sequence of Source
    options : ReadOptions
    id_columns : sequence of str, optional
        Passthrough columns, which are returned with the rows.
    model : Template, optional
        The features of a model, which the inputs must supply.
    first_selection : Selection, optional
        The columns chosen in an earlier input, which these inputs continue.
    all_columns : bool, default=False
        Make every column a passthrough column.
    hash_rows : bool, default=False
        Also read the non-feature columns, and give each chunk its `hashed_rows`.

    Attributes
    ----------
    first_selection : Selection
        The columns of the first input that has rows.
    n_rows : int or None
        The total row count, if every input's metadata has one.
    excluded_column_kinds : dict of str to Kind
        The columns that were excluded from the features automatically.
    notices : list of str
        Messages about decisions that were made automatically.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        options: ReadOptions,
        id_columns: Sequence[str] = (),
        model: Template | None = None,
        first_selection: Selection | None = None,
        all_columns: bool = False,
        hash_rows: bool = False,
    ) -> None:
        self.sources, self.options, self.model = sources, options, model
        self.id_columns, self.all_columns = to_string_list(id_columns), all_columns
        self.excluded_column_kinds: dict[str, Kind] = {}
        self.notices: list[str] = []
        self._partition_keys = find_varying_partition_keys(sources)
        self._first_selection, self.hash_rows = first_selection, hash_rows
        self._flat_length: int | None = None
        self._open_readers: dict[int, Reader] = {}
        try:
            row_counts = [self._inspect_source(index) for index in range(len(sources))]
            if self._first_selection is None:
                raise InputError(
                    f"{format_names([source.name for source in sources])}: the input has no rows of data, "
                    "expected at least 1"
                )
        except BaseException:
            self.close()
            raise
        self.first_selection: Selection = self._first_selection
        self.has_pipe: bool = any(source.is_pipe for source in sources)
        self._row_counts: list[int | None] = row_counts
        self.n_rows: int | None = None if None in row_counts else sum(filter(None, row_counts))
        sizes = row_counts if self.n_rows else [source.size for source in sources]
        self._size_fractions: np.ndarray = np.array(sizes, np.float64) / max(sum(filter(None, sizes)), 1)

    def _inspect_source(self, index: int) -> int | None:
        reader = self._open_readers[index] = open_reader(
            self.sources[index], self.options, self._partition_keys
        )
        if reader.n_rows != 0:
            self._reject_ambiguous_vector(reader)
            selection = self._select_columns(reader)
            self.excluded_column_kinds |= {
                column.name: column.kind
                for column in selection.excluded_columns
                if _should_report_column(column)
            }
        notices = ["the file has no rows"] if reader.n_rows == 0 else reader.notices
        self.notices += [f"{reader.schema.file}: {notice}" for notice in notices]
        # A pipe cannot be reopened, and a single file does not need reopening.
        if not self.sources[index].is_pipe and len(self.sources) > 1:
            self._open_readers.pop(index).request.resources.close()
        return reader.n_rows

    def _reject_ambiguous_vector(self, reader: Reader) -> None:
        """Raise if the length of a 1-d array, which is read as a column, suggests that it is one row."""
        length, template = (
            reader.flat_length,
            self._first_selection.template if self._first_selection else self.model,
        )
        if (
            length
            and 1 < length <= MAX_COLUMNS
            and length in (self._flat_length, template and template.width)
        ):
            raise InputError(
                f"{reader.schema.file} has {length:,} values in one dimension: pass --dim {length} if each "
                "file is one row, or --dim 1 if each value is"
            )
        self._flat_length = length

    def _select_columns(self, reader: Reader) -> Selection:
        schema, first_selection = reader.schema, self._first_selection
        is_selected_by_model = bool(self.model and self.model.feature_names and not self.options.columns)
        if first_selection is None or schema == first_selection.schema or is_selected_by_model:
            selection = select_columns(schema, self.options, self.id_columns, self.model)
        else:
            selection = select_matching_columns(schema, self.options, self.id_columns, first_selection)
        selection.passthrough_columns = select_passthrough_columns(
            selection, first_selection, self.all_columns
        )
        if self.hash_rows:
            numeric = set(selection.numeric_columns)
            selection.other_columns = [column for column in schema.columns if column not in numeric]
        reader.prepare_selection(selection)
        self._first_selection = first_selection or selection
        return selection

    def prefetch_chunks(self, start: Position = Position()) -> Prefetcher[Chunk]:  # noqa: B008
        """Prefetch the chunks from `start` onward in a thread. The caller must close the result."""
        chunks = (
            chunk
            for index in range(start.source, len(self.sources))
            if self._row_counts[index] != 0
            for chunk in self._read_source(index, start if index == start.source else Position(index))
        )
        return Prefetcher(chunks, depth=2, may_block=self.has_pipe)

    def _read_source(self, index: int, start: Position) -> Iterator[Chunk]:
        source, n_rows = self.sources[index], self._row_counts[index]
        reader = self._open_readers.pop(index, None) or open_reader(
            source, self.options, self._partition_keys
        )
        fraction_before = self._size_fractions[:index].sum()
        with reader.request.resources, wrap_input_errors(source.name, reader.request.format):
            selection = self._select_columns(reader)
            blocks = reader.read_blocks(
                selection, Cursor() if source.is_pipe else Cursor(start.row, start.offset)
            )
            blocks = (apply_value_options(block, selection, self.options) for block in blocks)
            input_info = _describe_input(source, self.options.dataset) if self.hash_rows else None

            def create_chunk(block: Block, end: Position, progress: float | None) -> Chunk:
                hashed_rows = hash_block(block, selection.other_columns, input_info) if input_info else None
                block.other_values = {}  # Free the values before the chunk is queued.
                return Chunk(block, selection, end, progress, hashed_rows)

            if source.is_pipe:
                chunks = (create_chunk(block, start, None) for block in blocks)
                yield from _resume_pipe(source, chunks, start)
                return
            for block in blocks:
                source_fraction = block.end.row / n_rows if n_rows else reader.get_progress()
                fraction = fraction_before + self._size_fractions[index] * source_fraction
                yield create_chunk(block, Position(index, *block.end), None if self.has_pipe else fraction)

    def get_nonempty_sources(self) -> list[Source]:
        return [source for source, count in zip(self.sources, self._row_counts, strict=True) if count != 0]

    def close(self) -> None:
        while self._open_readers:
            self._open_readers.popitem()[1].request.resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _describe_input(source: Source, array_name: str | None) -> InputInfo:
    path_hash = (
        None if source.path is None or source.is_pipe else hash_values(source.path.resolve(), array_name)
    )
    return InputInfo(path_hash, read_permissions([source.path]))


def _should_report_column(column: Column) -> bool:
    """Return False for the unnamed empty columns that trailing delimiters produce."""
    return column.kind is not Kind.EMPTY or column.name != str(column.position + 1)


def _resume_pipe(source: Source, chunks: Iterator[Chunk], start: Position) -> Iterator[Chunk]:
    """Skip the rows before `start`, and verify that their checksum is unchanged."""
    mismatch_error = InputError(
        f"{source.name} does not begin with the {start.row:,} rows recorded in the checkpoint. "
        "To add new rows to it instead, rename it to the model's name and use --update"
    )
    row = checksum = 0
    for chunk in chunks:
        if row < start.row:
            skipped_count = min(start.row - row, len(chunk))
            row, checksum = row + skipped_count, _update_checksum(chunk[:skipped_count].block, checksum)
            if row == start.row and checksum != start.checksum:
                raise mismatch_error
            if skipped_count == len(chunk):
                continue
            chunk = chunk[skipped_count:]
        row, checksum = row + len(chunk), _update_checksum(chunk.block, checksum)
        chunk.end = Position(start.source, row, 0, checksum)
        yield chunk
    if row < start.row:
        raise mismatch_error


def _update_checksum(block: Block, checksum: int) -> int:
    values = block.X if block.weights is None else np.column_stack([block.X, block.weights])
    return zlib.crc32(np.ascontiguousarray(values).view(np.uint8).data, checksum)
