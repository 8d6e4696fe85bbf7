"""Copies the passthrough columns of chunks to output tables that all have one schema."""

from typing import Any

import pyarrow as pa

from gpu_birch.io.chunks.chunk import Chunk
from gpu_birch.io.errors import InputError
from gpu_birch.io.tables.columns import deduplicate_names


class PassthroughCaster:
    """Casts the passthrough columns of each chunk to their types in the first chunk."""

    def __init__(self) -> None:
        self._schema: pa.Schema | None = None

    def cast_columns(self, chunk: Chunk) -> pa.Table:
        passthrough = chunk.block.passthrough_table
        if self._schema is None:
            self._schema = pa.schema(
                [(field.name, _normalize_type(field.type)) for field in passthrough.schema]
            )
        columns = []
        for field, values in zip(self._schema, passthrough.columns, strict=True):
            try:
                columns.append(values if values.type == field.type else values.cast(field.type))
            except pa.ArrowException:
                raise InputError(
                    f"{chunk.selection.schema.file}: the column {field.name!r} has type {values.type}, which "
                    f"cannot be cast to {field.type}, its type in earlier rows"
                ) from None
        return pa.table(columns, self._schema.names)


def append_result_columns(table: pa.Table, result_columns: dict[str, Any]) -> pa.Table:
    """Append `result_columns`. A column of `table` with a conflicting name gets the prefix "input_"."""
    names = deduplicate_names(
        [f"input_{name}" if name in result_columns else name for name in table.column_names]
    )
    return pa.table([*table.columns, *result_columns.values()], [*names, *result_columns])


def _normalize_type(data_type: pa.DataType) -> pa.DataType:
    """Return a type that can be sorted and concatenated across files. An all-null column becomes text."""
    if pa.types.is_dictionary(data_type):
        return _normalize_type(data_type.value_type)
    if pa.types.is_string_view(data_type) or pa.types.is_null(data_type):
        return pa.string()
    return pa.binary() if pa.types.is_binary_view(data_type) else data_type
