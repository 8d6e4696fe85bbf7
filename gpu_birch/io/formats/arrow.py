"""Readers of Parquet and of Arrow's file and stream formats."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from statistics import mode

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gpu_birch.io.errors import InputError
from gpu_birch.io.formats.arrow_values import (
    compute_vector_lengths,
    find_leaf_types,
    is_list,
    is_number,
    is_text,
    is_vector,
    release_memory,
    select_field,
    stack_vectors,
    to_matrix,
    to_numbers,
    unwrap_array,
    unwrap_type,
)
from gpu_birch.io.formats.excluded import CounterMonitor, reject_late_features
from gpu_birch.io.formats.inference import (
    LIST_SAMPLE_ROWS,
    SAMPLE_ROWS,
    infer_vector_width,
    refine_column_kind,
)
from gpu_birch.io.formats.numbers import explain_cell
from gpu_birch.io.formats.reader import Block, Cursor, Reader, Request
from gpu_birch.io.options import ReadOptions
from gpu_birch.io.sources.streams import ByteStream
from gpu_birch.io.tables.columns import (
    Column,
    Kind,
    Schema,
    deduplicate_names,
    get_column_names,
    is_index_name,
)
from gpu_birch.io.tables.selection import Selection, is_vector_candidate

# Pages are read through a buffer, so that a large row group is never loaded entirely.
_COLUMN_BUFFER_BYTES = 1 << 16
# Each read of a URL is a request, so a row group's column chunks are prefetched, up to this size.
_REMOTE_BUFFER_BYTES = 256 << 20
# Larger columns are not read for row hashing. An embedding already identifies its text.
_MAX_OTHER_ROW_BYTES, _MAX_OTHER_ROW_BYTES_WITH_EMBEDDING, _MIN_EMBEDDING_WIDTH = 512, 192, 64


def infer_arrow_schema(
    file: str,
    fields: pa.Schema,
    read_samples: Callable[[list[str], int], Iterator[pa.RecordBatch]],
    options: ReadOptions,
) -> Schema:
    """Classify the columns and their nested fields.

    `read_samples(names, row_count)` yields the first batches of the named top-level columns.
    """
    types = _list_column_types(fields)

    def build_schema(columns: list[Column]) -> Schema:
        return Schema(file, columns[: len(fields)], named=True, nested_columns=columns[len(fields) :])

    # Only candidates for features are sampled, since each read of a remote file is a request.
    schema, candidates = build_schema(list(types)), list(types)
    with suppress(InputError):  # The options may name a partition column, which is not in the file.
        excluded = set(get_column_names(schema.resolve_columns(options.exclude, "--exclude")))
        candidates = [column for column in candidates if excluded.isdisjoint([column.name, column.root_name])]
        candidates = schema.resolve_columns(options.columns, "--columns") or candidates
    described = {
        column: _measure_vectors(column, types[column], read_samples([column.root_name], LIST_SAMPLE_ROWS))
        for column in candidates
        if column.kind is Kind.VECTOR
    }
    to_sample = [column for column in candidates if _needs_sample(column, types[column], bool(described))]
    root_names = list(dict.fromkeys(column.root_name for column in to_sample))
    row_count = LIST_SAMPLE_ROWS if described else SAMPLE_ROWS
    for batch in islice(read_samples(root_names, row_count), 1) if to_sample else []:
        for column in reversed(to_sample):  # Nested fields first: a vector field supersedes its root.
            if not any(
                other.root_name == column.name and is_vector_candidate(other) for other in described.values()
            ):
                described[column] = _describe_values(column, _get_values(batch, column)[:row_count])
    return build_schema([described.get(column, column) for column in types])


def _needs_sample(column: Column, data_type: pa.DataType, has_list_column: bool) -> bool:
    if has_list_column:  # Sample only binary columns, to avoid fetching documents and images.
        return not column.path and str(data_type).startswith(("binary", "large_binary", "fixed_size_binary"))
    is_decided = pa.types.is_floating(data_type) or pa.types.is_temporal(data_type) or data_type == pa.bool_()
    return column.kind is not Kind.INDEX and not is_decided


def _list_column_types(fields: pa.Schema) -> dict[Column, pa.DataType]:
    """Classify the top-level columns, then the nested fields, by their Arrow types alone."""
    index_names = (fields.pandas_metadata or {}).get("index_columns", [])
    entries = [(position, [field.name], unwrap_type(field.type)) for position, field in enumerate(fields)]
    for position, field in enumerate(fields):
        entries += [
            (position, [field.name, *path], leaf) for path, leaf in find_leaf_types(field.type) if path
        ]
    types = {}
    for position, path, data_type in entries:
        name = ".".join(path)
        kind = Kind.NUMBER if is_number(data_type) else Kind.TEXT if is_text(data_type) else Kind.OTHER
        if name in index_names or is_index_name(name):
            kind = Kind.INDEX
        elif is_vector(data_type):
            kind = Kind.VECTOR
        types[Column(name, position, kind, path=tuple(path) if len(path) > 1 else ())] = data_type
    return types


def _get_values(batch: pa.RecordBatch, column: Column) -> pa.Array:
    return select_field(batch[column.root_name], column.path[1:])


def _describe_values(column: Column, values: pa.Array) -> Column:
    if column.kind is Kind.NUMBER:
        return refine_column_kind(column, unwrap_array(values).to_pylist())
    sample = values.drop_null()[:LIST_SAMPLE_ROWS].to_pylist()
    return refine_column_kind(column, sample) if sample else column._replace(kind=Kind.EMPTY)


def _measure_vectors(column: Column, data_type: pa.DataType, batches: Iterator[pa.RecordBatch]) -> Column:
    if pa.types.is_fixed_size_list(data_type) and is_number(data_type.value_type):
        return column._replace(width=data_type.list_size)
    for batch in batches:
        if (lengths := compute_vector_lengths(_get_values(batch, column))).any():
            return infer_vector_width(column, lengths[lengths > 0][:LIST_SAMPLE_ROWS].tolist())
    return column._replace(width=0)


class BatchReader(Reader):
    """Reads Arrow record batches."""

    def __init__(self, request: Request, fields: pa.Schema) -> None:
        self.request, self.fields = request, fields
        request.resources.callback(release_memory)
        if deduplicate_names(fields.names) != fields.names:
            raise InputError(
                f"{request.name} has the duplicate column name {mode(fields.names)!r}, expected unique names"
            )
        self.schema = infer_arrow_schema(request.name, fields, self.read_samples, request.options)

    @abstractmethod
    def read_batches(self, names: list[str], start: int, batch_rows: int) -> Iterator[pa.RecordBatch]:
        """Yield the columns `names` from row `start`, in batches of at most `batch_rows` rows."""

    @abstractmethod
    def read_samples(self, names: list[str], batch_rows: int) -> Iterator[pa.RecordBatch]:
        """Yield the first batches of the columns `names`, without advancing `read_batches`."""

    def list_hashed_columns(self, selection: Selection) -> list[str]:
        """Return the names of the `selection.other_columns` that are within the size limit for hashing."""
        names = get_column_names(selection.other_columns)
        return [name for name in names if not is_list(unwrap_type(self.fields.field(name).type))]

    def prepare_selection(self, selection: Selection) -> None:
        for column in selection.numeric_columns:
            data_type = unwrap_type(self.fields.field(column.position).type)
            data_type = dict(find_leaf_types(data_type)).get(column.path[1:], data_type)
            is_convertible = (
                is_number(data_type) or is_text(data_type) or data_type in (pa.bool_(), pa.null())
            )
            if not is_convertible and column.kind is not Kind.VECTOR:
                raise InputError(
                    f"{self.request.name}: {column.name!r} has type {data_type}, expected numbers"
                )

    def read_blocks(self, selection: Selection, start: Cursor) -> Iterator[Block]:
        empty_columns = [column for column in selection.excluded_columns if column.kind is Kind.EMPTY]
        columns = [
            *selection.numeric_columns,
            *selection.passthrough_columns.values(),
            *selection.counters,
            *empty_columns,
        ]
        other_names = self.list_hashed_columns(selection)
        names = list(dict.fromkeys([*(column.root_name for column in columns), *other_names]))
        monitor = CounterMonitor(self.request.name)
        types = [self.fields.field(column.position).type for column in selection.features]
        are_all_primitive = all(
            pa.types.is_integer(kind) or kind in (pa.float32(), pa.float64()) for kind in types
        )
        feature_names, weight = get_column_names(selection.features), selection.weight
        row = start.row
        for batch in self.read_batches(
            names, row, self.request.compute_block_rows(4 * selection.feature_count)
        ):
            if not batch.num_rows:
                continue
            for column in selection.counters:
                monitor.check_values(column, to_numbers(batch[column.name]))
            for column in empty_columns:
                late_column = _describe_values(column._replace(kind=Kind.OTHER), batch[column.name])
                reject_late_features(selection, late_column, row + batch.num_rows)
            if are_all_primitive:
                X = to_matrix(pa.Table.from_batches([batch.select(feature_names)]))
            else:
                parts = [_to_rows(_get_values(batch, column), column) for column in selection.features]
                X = parts[0] if len(parts) == 1 else np.hstack(parts)
            first, row = row, row + len(X)
            yield Block(
                X=X,
                weights=to_numbers(_get_values(batch, weight)).astype(np.float64) if weight else None,
                passthrough_table=_build_passthrough_table(batch, selection.passthrough_columns),
                row_numbers=range(first + 1, row + 1),
                end=Cursor(row),
                explain_value=partial(_explain_batch_value, batch),
                other_values={name: batch[name] for name in other_names},
            )


class ParquetReader(BatchReader):
    def __init__(self, request: Request, stream: ByteStream) -> None:
        self.open_file = partial(
            pq.ParquetFile, _open_random_access(request, stream), page_checksum_verification=True
        )
        self.file = self.open_file(buffer_size=_COLUMN_BUFFER_BYTES, pre_buffer=False)
        self.is_remote = stream.size is not None and not request.source.local_path
        self.n_rows = self.file.metadata.num_rows
        self.leaf_roots = [path[0] for path in self.file.reader.column_paths]  # Top-level name of each leaf.
        super().__init__(request, self.file.schema_arrow)

    def read_samples(self, names: list[str], batch_rows: int) -> Iterator[pa.RecordBatch]:
        return self.file.iter_batches(batch_rows, columns=names)

    def list_hashed_columns(self, selection: Selection) -> list[str]:
        metadata, sizes = self.file.metadata, dict.fromkeys(super().list_hashed_columns(selection), 0)
        for group in map(metadata.row_group, range(metadata.num_row_groups)):
            for leaf, name in enumerate(self.leaf_roots):
                if name in sizes:
                    sizes[name] += group.column(leaf).total_uncompressed_size
        has_embedding = selection.feature_count >= _MIN_EMBEDDING_WIDTH
        max_row_bytes = _MAX_OTHER_ROW_BYTES_WITH_EMBEDDING if has_embedding else _MAX_OTHER_ROW_BYTES
        return [name for name in sizes if sizes[name] <= max_row_bytes * metadata.num_rows]

    def read_batches(self, names: list[str], start: int, batch_rows: int) -> Iterator[pa.RecordBatch]:
        metadata, group, row = self.file.metadata, 0, 0
        while group < metadata.num_row_groups and row + metadata.row_group(group).num_rows <= start:
            row += metadata.row_group(group).num_rows
            group += 1
        groups = range(group, metadata.num_row_groups)
        read = self._read_remote_batches if self.is_remote else self.file.iter_batches
        for batch in read(batch_rows, groups, names):
            yield batch.slice(max(start - row, 0))
            row += batch.num_rows
        if row != self.n_rows:
            raise InputError(f"{self.request.name} is corrupt: read {row:,} rows, expected {self.n_rows:,}")

    def _read_remote_batches(
        self, batch_rows: int, groups: range, names: list[str]
    ) -> Iterator[pa.RecordBatch]:
        metadata, requested_names = self.file.metadata, set(names)
        stored = [leaf for leaf, name in enumerate(self.leaf_roots) if name in requested_names]
        for group in groups:
            columns = map(metadata.row_group(group).column, stored)
            is_small = sum(column.total_compressed_size for column in columns) <= _REMOTE_BUFFER_BYTES
            buffer_size = 0 if is_small else _REMOTE_BUFFER_BYTES // 4 // len(stored)
            file = self.open_file(metadata=metadata, pre_buffer=is_small, buffer_size=buffer_size)
            yield from file.iter_batches(batch_rows, [group], names)


class IpcReader(BatchReader):
    """Reads the Arrow IPC formats, with one stored record batch in memory at a time."""

    def __init__(self, request: Request, stream: ByteStream) -> None:
        self.stream, self.file = stream, None
        if stream.peek(6) == b"ARROW1":
            self.file = pa.ipc.open_file(_open_random_access(request, stream))
            fields, stored = self.file.schema, map(self.file.get_batch, range(self.file.num_record_batches))
        else:
            stored = pa.ipc.open_stream(stream)
            fields = stored.schema  # type: ignore[attr-defined]
        self.stored_batches = map(_validate_batch, stored)
        self.first_batch = next((batch for batch in self.stored_batches if batch.num_rows), None)
        self.n_rows = 0 if self.first_batch is None else None
        super().__init__(request, fields)

    def get_progress(self) -> float:
        if self.file is None:
            return super().get_progress()
        return self.file.stats.num_record_batches / self.file.num_record_batches

    def read_samples(self, names: list[str], batch_rows: int) -> Iterator[pa.RecordBatch]:
        return iter([] if self.first_batch is None else [self.first_batch.select(names)])

    def read_batches(self, names: list[str], start: int, batch_rows: int) -> Iterator[pa.RecordBatch]:
        batches = chain(iter([] if self.first_batch is None else [self.first_batch]), self.stored_batches)
        self.first_batch = None  # Release the reference, so that the batch is freed after use.
        for batch in batches:
            for first in range(start, batch.num_rows, batch_rows):
                yield batch.select(names).slice(first, batch_rows)
            start = max(start - batch.num_rows, 0)


def _open_random_access(request: Request, stream: ByteStream) -> pa.NativeFile:
    if stream.size is not None and request.source.local_path:
        return request.resources.enter_context(pa.OSFile(str(request.source.path)))
    return pa.PythonFile(stream.get_seekable_file(request.resources), mode="r")


def _validate_batch(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Validate `batch`, since Arrow would follow corrupt offsets out of bounds."""
    batch.validate(full=True)
    return batch


def _to_rows(values: pa.Array, column: Column) -> np.ndarray:
    return stack_vectors(values, column.width) if column.kind is Kind.VECTOR else to_numbers(values)[:, None]


def _build_passthrough_table(batch: pa.RecordBatch, columns: dict[str, Column]) -> pa.Table | None:
    # Decode dictionaries: they differ between batches, and an output file allows only one.
    arrays = {name: _get_values(batch, column) for name, column in columns.items()}
    arrays |= {
        name: unwrap_array(array) for name, array in arrays.items() if pa.types.is_dictionary(array.type)
    }
    return pa.table(arrays) if arrays else None


def _explain_batch_value(batch: pa.RecordBatch, index: int, column: Column) -> str | None:
    return explain_value(_get_values(batch[index : index + 1], column), column)


def explain_value(cell: pa.Array, column: Column) -> str | None:
    """Return why the length-1 array `cell` was converted to NaN, or None if it contains NaN itself."""
    cell = unwrap_array(cell)
    if cell.null_count or is_text(cell.type):
        return explain_cell(cell[0].as_py(), column)
    if column.kind is Kind.VECTOR and (length := compute_vector_lengths(cell)[0]) != column.width:
        return f"the list has {length:,} values, expected {column.width:,}"
    return None
