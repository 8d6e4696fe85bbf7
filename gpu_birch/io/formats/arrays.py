"""The base class and helpers of the formats that store a dense array."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gpu_birch.io.errors import InputError, format_names
from gpu_birch.io.formats.reader import Block, Cursor, Reader, Request
from gpu_birch.io.tables.columns import Column, Kind, Schema
from gpu_birch.io.tables.selection import Selection


class ArrayReader(Reader):
    """Reads an array row by row."""

    def __init__(
        self, request: Request, n_rows: int | None, row_shape: Sequence[int], dtype: np.dtype
    ) -> None:
        if dtype == "V2":  # The .npy header stores bfloat16 as a 2-byte void type.
            dtype = parse_dtype("bfloat16")
            self.notices = [*self.notices, "read its 2-byte values as bfloat16"]
        if dtype.kind not in "biuf" and dtype.name != "bfloat16":
            raise InputError(f"{request.name} has dtype {dtype}, expected real numbers")
        if min([n_rows or 0, *row_shape]) < 0:
            raise InputError(
                f"{request.name} is corrupt: its shape {(n_rows, *row_shape)} has a negative size, expected "
                "sizes >= 0"
            )
        if not row_shape and (dim := request.options.dim):
            if dim not in (1, n_rows):
                raise InputError(
                    f"{request.name} contains a vector of {n_rows:,} values, but --dim is {dim:,}: expected "
                    f"--dim 1 or --dim {n_rows}"
                )
            n_rows, row_shape = (n_rows if dim == 1 else 1), [dim]
        self.flat_length = None if row_shape else n_rows
        self.request = request
        self.n_rows = n_rows
        self.dtype = dtype
        self.column_count = math.prod(row_shape)
        self.schema = Schema.from_array_width(request.name, self.column_count)
        self.row_bytes = self.column_count * dtype.itemsize

    @abstractmethod
    def read_arrays(self, start: int) -> Iterator[np.ndarray]:
        """Yield arrays of shape (n_rows, column_count), starting at row `start`."""

    def read_blocks(self, selection: Selection, start: Cursor) -> Iterator[Block]:
        positions = selection.template.positions
        selects_all = positions == list(range(self.column_count))
        row = start.row
        for array in self.read_arrays(row):
            dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
            dtype = dtype if dtype.itemsize <= 8 else np.dtype(np.float64)
            with np.errstate(over="ignore"):
                values = np.ascontiguousarray(array.reshape(len(array), self.column_count), dtype)
            first_row, row = row, row + len(values)
            yield Block(
                X=values if selects_all else values.take(positions, axis=1),
                weights=values[:, selection.weight.position].astype(np.float64) if selection.weight else None,
                passthrough_table=_build_passthrough_table(values, selection.passthrough_columns)
                if selection.passthrough_columns
                else None,
                row_numbers=range(first_row + 1, row + 1),
                end=Cursor(row),
                other_values={column.name: values[:, column.position] for column in selection.other_columns},
            )


def parse_dtype(name: str) -> np.dtype:
    if name == "bfloat16":
        import ml_dtypes  # Deferred, since the import takes half a second.

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(name)


def _build_passthrough_table(values: np.ndarray, columns: Mapping[str, Column]) -> Any:
    import pyarrow as pa  # Deferred, so that fitting an array does not import pyarrow.

    values = values.astype(np.float32) if values.dtype.name == "bfloat16" else values
    return pa.table(
        {
            name: pa.FixedSizeListArray.from_arrays(values.ravel(), column.width)
            if column.kind is Kind.VECTOR
            else values[:, column.position].copy()
            for name, column in columns.items()
        }
    )


def select_dataset(request: Request, shapes: Mapping[str, Sequence[int]]) -> tuple[str, list[str]]:
    """Return the name of the array to read (--dataset, the only array or the only matrix), and notices."""
    names, requested_name = list(shapes), request.options.dataset
    if not names:
        raise InputError(f"{request.name} contains no array, expected at least one")
    if requested_name is not None:
        if requested_name.strip("/") not in shapes:
            raise InputError(
                f"{request.name} has no array {requested_name!r}: its arrays are {format_names(names)}"
            )
        return requested_name.strip("/"), []
    if len(names) == 1:
        return names[0], []
    matrices = [name for name in names if len(shapes[name]) > 1]
    if len(matrices) != 1:
        raise InputError(
            f"{request.name} contains the arrays {format_names(names)}: select one with --dataset"
        )
    return matrices[0], [f"read the array {matrices[0]!r} out of {format_names(names)}"]


def split_shape(request: Request, shape: Sequence[int]) -> tuple[int, Sequence[int]]:
    """Split `shape` into the row count and the shape of one row, as selected by --dim."""
    if not shape:
        raise InputError(f"{request.name} contains a scalar of shape (), expected an array of rows")
    dim = request.options.dim
    # Each choice of trailing axes gives one row length: images are flattened, and token embeddings are not.
    axis_by_width = {math.prod(shape[axis:]): axis for axis in range(1, len(shape))}
    widths = [width for width in axis_by_width if width > 1]
    if len(widths) > 1 and dim not in axis_by_width:
        choices = (f"--dim {width} for {math.prod(shape) // width:,} rows" for width in widths)
        raise InputError(
            f"{request.name} contains an array of shape {tuple(shape)}: pass {' or '.join(choices)}"
        )
    axis = axis_by_width.get(dim, 1) if dim else 1
    return math.prod(shape[:axis]), shape[axis:]
