"""In-memory tables: pandas, Arrow exporters, dictionaries of columns and lists of records."""

import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from gpu_birch.errors import InvalidRowError
from gpu_birch.host.backends.arrays import unwrap_tensor
from gpu_birch.io.errors import format_names
from gpu_birch.io.formats.arrow import explain_value, infer_arrow_schema
from gpu_birch.io.formats.arrow_values import is_number, is_vector, select_field, stack_vectors, unwrap_type
from gpu_birch.io.formats.inference import (
    LIST_SAMPLE_ROWS,
    get_nested_value,
    infer_nested_columns,
    is_sequence,
)
from gpu_birch.io.in_memory.masks import reject_masked_values
from gpu_birch.io.options import ReadOptions
from gpu_birch.io.tables.columns import Column, Kind
from gpu_birch.io.tables.selection import select_default_features

_MAX_STACKED_VALUES = 1 << 21  # A larger column is converted lazily, by slice.
AMBIGUOUS_DICTIONARY = (
    "is a dictionary that may be one record or a table of columns. Pass records together as one list, "
    "or columns as pandas.DataFrame(columns)."
)


class ListRows:
    """A list column as a lazy matrix, which back ends densify by slice as they do a sparse matrix."""

    ndim = 2

    def __init__(self, column: Column, values: Any) -> None:
        self.column, self.values = column, values
        self.shape = len(values), column.width

    @cached_property
    def dtype(self) -> np.dtype:
        if isinstance(self.values, pa.ChunkedArray):
            return self[:1].dtype
        # Inspect every cell, since the first list may contain only integers.
        return np.result_type(
            *{cell.dtype if isinstance(cell, np.ndarray) else float for cell in self.values}
        )

    def __len__(self) -> int:
        return len(self.values)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self[:], dtype, copy=copy)

    def toarray(self) -> np.ndarray:
        return self[:]

    def copy(self) -> np.ndarray:
        return np.array(self)

    def __getitem__(self, row_slice: slice) -> np.ndarray:
        """Return an array of shape (n_rows, width). A slice within one Arrow chunk is not copied."""
        lists = self.values[row_slice]
        if not isinstance(lists, pa.ChunkedArray):
            reject_masked_values(lists, row_slice.start or 0)
            with suppress(TypeError, ValueError):  # The Arrow path parses text and locates errors.
                return np.array(list(lists), self.dtype).reshape(len(lists), self.column.width)
            lists = self._to_arrow(lists)
        parts = [stack_vectors(part, self.column.width) for part in lists.chunks if len(part)]
        rows = parts[0] if len(parts) == 1 else np.concatenate(parts)
        # `stack_vectors` returns a row of NaN for a null list or one of the wrong length.
        for index in np.flatnonzero(rows[:, 0] != rows[:, 0])[:1].tolist():
            if cause := explain_value(lists.slice(index, 1).combine_chunks(), self.column):
                row_index = (row_slice.start or 0) + index
                raise InvalidRowError(row_index, f"is invalid in column {self.column.name!r}: {cause}")
        # Integers become floats in a slice with nulls, and all slices must have the same dtype.
        return rows if rows.dtype.kind == "f" else rows.astype(np.result_type(rows.dtype, np.float32))

    def _to_arrow(self, cells: np.ndarray) -> pa.ChunkedArray:
        try:
            lists = pa.chunked_array([pa.array(cells, from_pandas=True)])
        except pa.ArrowException as error:
            raise ValueError(
                f"X, column {self.column.name!r} must contain only numeric lists: {error}"
            ) from None
        return lists.cast(pa.string()) if lists.type == pa.null() else lists


def extract_table_features(table: Any, width_if_empty: int) -> Any:
    """Return the rows of the vector column, selected as in a file, or else a table of numeric columns."""
    if isinstance(table, list | tuple):  # `table` is a sequence of records.
        names = dict.fromkeys(name for record in table for name in record)
        table = {name: [record.get(name) for record in table] for name in names}
    elif isinstance(table, Mapping):
        if len(table) == 1 and is_record(table):
            raise ValueError(f"X {AMBIGUOUS_DICTIONARY}")
    elif not hasattr(type(table), "__array__"):  # Export only once, since an export may run a query.
        table = _import_arrow_table(table)
    non_numeric = _get_non_numeric_columns(table)
    if non_numeric and not any(map(len, non_numeric.values())):  # An empty table has no values to infer from.
        return np.empty((0, width_if_empty), np.float32)
    # Sampling the other columns is slow, so it is done only if no column has a list type.
    lists = {name: values for name, values in non_numeric.items() if _has_list_values(values)}
    for candidates in (lists, non_numeric):
        columns = [column for name, values in candidates.items() for column in _infer_columns(name, values)]
        for column in select_default_features("X", columns, "select the feature columns of X first"):
            if column.kind is Kind.VECTOR and column.width:
                return _to_rows(column, non_numeric[column.root_name])
    if isinstance(table, Mapping):
        return extract_table_features(_convert_dictionary(table), width_if_empty)
    for name, values in non_numeric.items():
        _check_numbers(name, values)
    return table


def is_record(dictionary: Mapping[str, Any]) -> bool:
    """Return whether `dictionary` could be a single row: none of its values is a sequence of vectors."""
    return not any(
        getattr(value, "ndim", 1) > 1 or any(is_sequence(item) or str(item)[:1] == "[" for item in value[:1])
        for value in filter(is_sequence, dictionary.values())
    )


def _convert_dictionary(columns: Mapping[str, Any]) -> pa.Table:
    try:
        return pa.table({str(name): unwrap_tensor(values) for name, values in columns.items()})
    except (TypeError, pa.ArrowException) as error:
        raise ValueError(
            f"X is a dictionary with the keys {format_names(list(map(str, columns)))}, "
            f"expected a vector column or numeric columns of equal length: {error}"
        ) from None


def _import_arrow_table(data: Any) -> pa.Table:
    stream = pa.chunked_array(data if hasattr(data, "__arrow_c_stream__") else [data])
    # Arrow exports a table as one column of structs.
    is_table = pa.types.is_struct(stream.type) and not is_vector(stream.type)
    return pa.Table.from_arrays(stream.flatten(), stream.type.names) if is_table else pa.table({"0": stream})


def _to_rows(column: Column, values: Any) -> Any:
    if getattr(values, "ndim", 1) > 1:  # A dictionary value may be an array or a tensor.
        return values
    if column.path and isinstance(values, pa.ChunkedArray):
        values = pa.chunked_array([select_field(chunk, column.path[1:]) for chunk in values.chunks])
    elif column.path:
        values = [get_nested_value(value, column.path[1:]) for value in values]
    rows = ListRows(column, values)
    return rows if len(rows) * column.width > _MAX_STACKED_VALUES else rows[:]


def _get_non_numeric_columns(table: Any) -> dict[str, Any]:
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(table, pandas.Series):
        table = table.to_frame()
    if pandas and isinstance(table, pandas.DataFrame):
        positions = [position for position, dtype in enumerate(table.dtypes) if dtype.kind not in "biufc"]
        return {
            str(table.columns[position]): _get_series_values(table.iloc[:, position])
            for position in positions
        }
    if isinstance(table, np.ndarray):
        return {"0": table}
    if isinstance(table, Mapping):
        return {str(name): values for name, values in table.items() if is_sequence(values)}
    table = table if isinstance(table, pa.Table) else _import_arrow_table(table)
    return {
        field.name: table[position]
        for position, field in enumerate(table.schema)
        if not is_number(unwrap_type(field.type)) and field.type != pa.bool_()
    }


def _get_series_values(series: Any) -> Any:
    """Return the values of a pandas column without copying them."""
    if isinstance(series.array, sys.modules["pandas"].arrays.ArrowExtensionArray):
        return pa.chunked_array(series)
    return series.to_numpy() if series.dtype == object else series.array


def _has_list_values(values: Any) -> bool:
    if isinstance(values, pa.ChunkedArray):
        return is_vector(unwrap_type(values.type))
    return getattr(values, "ndim", 1) > 1 or any(map(is_sequence, values[:LIST_SAMPLE_ROWS]))


def _infer_columns(name: str, values: Any) -> list[Column]:
    if isinstance(values, pa.ChunkedArray):
        table = pa.table({name: values})
        schema = infer_arrow_schema(
            "X", table.schema, lambda _, rows: iter(table.to_reader(rows)), ReadOptions()
        )
        return schema.columns + schema.nested_columns
    if getattr(values, "ndim", 1) > 1:
        return [Column(name, 0, Kind.VECTOR, values.shape[1])]
    return infer_nested_columns(name, 0, list(values[:LIST_SAMPLE_ROWS]))


def _check_numbers(name: str, values: Any) -> None:
    array = np.asarray(values)
    try:
        if array.dtype.kind not in "mM":
            array.astype(np.float64)
            return
    except (TypeError, ValueError):
        pass
    kind = getattr(values, "type", None) or getattr(values, "dtype", array.dtype)
    raise ValueError(f"X, column {name!r} has type {kind}, expected numbers. Convert or drop the column.")
