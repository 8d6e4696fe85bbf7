"""Write a table incrementally as .npy, CSV, Parquet or JSON Lines. A file appears only when complete."""

import json
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.lib import format as npy

from gpu_birch.io.formats.arrow_values import is_text, to_numpy_dtype
from gpu_birch.io.output.atomic import open_atomic_writer
from gpu_birch.io.output.permissions import UNRESTRICTED, Permissions
from gpu_birch.io.sources.paths import AnyPath

WriteTable = Callable[[pa.Table], None]

# Text that a spreadsheet evaluates as a formula, unless it is a signed number such as -7.
_FORMULA = r"^(\s*[=+\-@＝＋－＠]|[\t\r\n])"
_SIGNED_NUMBER = r"^[+-][0-9]+(\.[0-9]+)?([eE][+-]?[0-9]+)?$"


@contextmanager
def open_table_writer(
    path: AnyPath | None,
    suffix: str,
    print_notice: Callable[[str], None],
    permissions: Permissions = UNRESTRICTED,
) -> Iterator[WriteTable]:
    """Yield a function that appends rows. All tables must have the same schema.

    Parameters
    ----------
    path : Path, Url or None
        None is standard output, where a single CSV column has no header.
    suffix : {".npy", ".csv", ".parquet", ".jsonl"}
    print_notice : callable
        Called at the end for each column in which text was escaped.
    permissions : Permissions, optional
        An upper bound on the file's mode.
    """
    with ExitStack() as resources:
        file = (
            sys.stdout.buffer
            if path is None
            else resources.enter_context(open_atomic_writer(path, permissions))
        )
        write: WriteTable | None = None

        def append_table(table: pa.Table) -> None:
            nonlocal write
            if write is None:
                needs_header = path is not None or table.num_columns > 1
                writer = (
                    _open_csv_writer(file, needs_header, print_notice)
                    if suffix == ".csv"
                    else _WRITERS[suffix](file, table.schema)
                )
                write = resources.enter_context(writer)
            write(table)
            if path is None:
                file.flush()

        yield append_table


def to_arrow_array(values: np.ndarray) -> pa.Array:
    """Wrap contiguous numeric `values`. `pa.array` would import pandas: a sixth of a short command's time."""
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(values)])


def _to_numpy(values: pa.ChunkedArray) -> np.ndarray:
    """Convert `values` to NumPy. Unless it has nulls, avoid `to_numpy`, which imports pandas."""
    if values.null_count or not len(values):
        return values.to_numpy()
    return np.from_dlpack(values.combine_chunks())


def create_parquet_writer(file: BinaryIO | Path, schema: pa.Schema) -> Any:
    import pyarrow.parquet as pq

    # Dictionary encoding of floats and embeddings is slow and saves no space.
    dictionary_columns = [
        field.name for field in schema if is_text(field.type) or pa.types.is_integer(field.type)
    ]
    # With the default batch of 1,024 values, the overhead per batch is 40% of the time for embeddings.
    return pq.ParquetWriter(file, schema, use_dictionary=dictionary_columns, write_batch_size=1 << 16)


@contextmanager
def _open_csv_writer(
    file: BinaryIO, needs_header: bool, print_notice: Callable[[str], None]
) -> Iterator[WriteTable]:
    escaped_counts: Counter[str] = Counter()

    def escape_formulas(values: Any, location: str) -> Any:
        """Prefix an apostrophe to any text that a spreadsheet would evaluate as a formula."""
        if not is_text(values.type):
            return values
        text = values.cast(pa.string())
        is_formula = pc.and_not(
            pc.match_substring_regex(text, _FORMULA), pc.match_substring_regex(text, _SIGNED_NUMBER)
        )
        escaped_counts[location] += pc.sum(is_formula).as_py() or 0
        return pc.if_else(is_formula, pc.binary_join_element_wise("'", text, ""), text)

    def write_table(table: pa.Table) -> None:
        nonlocal needs_header
        names = table.column_names
        columns = [escape_formulas(_to_csv_cells(table[name]), f"the column {name!r}") for name in names]
        if needs_header and not all(map(str.isidentifier, names)):
            names = escape_formulas(pa.array(names), "the header").to_pylist()
        text = pa.BufferOutputStream()
        pyarrow.csv.write_csv(
            pa.table(columns, names), text, pyarrow.csv.WriteOptions(include_header=needs_header)
        )
        file.write(text.getvalue())
        needs_header = False

    yield write_table
    for location, count in (+escaped_counts).items():
        print_notice(
            f"an apostrophe was put before {count:,} of the values in {location}, which a spreadsheet would "
            "evaluate as formulas; Parquet and JSON Lines store them unchanged"
        )


def _to_csv_cells(values: pa.ChunkedArray) -> Any:
    """Serialize bytes, UUIDs, lists and structs as in JSON Lines, since CSV has no notation for them."""
    values = _convert_bytes_to_text(values)
    if pa.types.is_nested(values.type) or isinstance(values.type, pa.BaseExtensionType):
        cells = [
            cell if cell is None or isinstance(cell, str) else _to_json(cell) for cell in values.to_pylist()
        ]
        return pa.array(cells, pa.string())
    return values


def _convert_bytes_to_text(values: pa.ChunkedArray) -> Any:
    """Convert bytes to text: hexadecimal if they are not valid UTF-8, and the canonical form for a UUID."""
    if values.type in (pa.binary(), pa.large_binary()):
        with suppress(pa.ArrowInvalid):
            return values.cast(pa.string())
    elif values.type != pa.uuid() and not pa.types.is_fixed_size_binary(values.type):
        return values
    return pa.array([None if value is None else _to_text(value) for value in values.to_pylist()], pa.string())


def _to_text(value: object) -> str:
    return value.hex() if isinstance(value, bytes) else str(value)


def _to_json(value: object) -> str:
    try:
        return json.dumps(value, default=_to_text, allow_nan=False)
    except ValueError:  # JSON has no NaN and no infinity.
        return json.dumps(json.loads(json.dumps(value, default=_to_text), parse_constant=lambda name: None))


@contextmanager
def _open_parquet_writer(file: BinaryIO, schema: pa.Schema) -> Iterator[WriteTable]:
    with create_parquet_writer(file, schema) as writer:
        yield writer.write_table


@contextmanager
def _open_json_lines_writer(file: BinaryIO, schema: pa.Schema) -> Iterator[WriteTable]:
    def write_table(table: pa.Table) -> None:
        rows = pa.table(list(map(_convert_bytes_to_text, table.columns)), table.column_names).to_pylist()
        file.write("".join(_to_json(row) + "\n" for row in rows).encode())

    yield write_table


@contextmanager
def _open_npy_writer(file: BinaryIO, schema: pa.Schema) -> Iterator[WriteTable]:
    """Write one column as an unstructured array, and several columns as a structured array."""
    records = np.dtype([(field.name, to_numpy_dtype(field.type)) for field in schema])
    description = npy.dtype_to_descr(records if len(schema) > 1 else records[0])
    row_count = 0

    def write_header() -> None:
        # NumPy pads the header so that its length does not depend on the number of rows.
        npy.write_array_header_1_0(
            file, {"descr": description, "fortran_order": False, "shape": (row_count,)}
        )

    def write_table(table: pa.Table) -> None:
        nonlocal row_count
        file.write(np.rec.fromarrays(list(map(_to_numpy, table.columns)), records).tobytes())
        row_count += len(table)

    write_header()
    yield write_table
    file.seek(0)
    write_header()


_WRITERS = {".npy": _open_npy_writer, ".parquet": _open_parquet_writer, ".jsonl": _open_json_lines_writer}
