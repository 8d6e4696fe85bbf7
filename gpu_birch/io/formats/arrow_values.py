"""Convert Arrow columns to NumPy arrays. A null becomes NaN."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_birch.io.formats.numbers import PADDING, NumberFormat, split_lists


def release_memory() -> None:
    """Return the Arrow pool's cached memory to the OS, so that it does not add to the solver's peak."""
    pa.default_memory_pool().release_unused()


def is_number(data_type: pa.DataType) -> bool:
    return pa.types.is_integer(data_type) or pa.types.is_floating(data_type) or pa.types.is_decimal(data_type)


def is_text(data_type: pa.DataType) -> bool:
    return data_type in (pa.string(), pa.large_string(), pa.string_view())


def is_list(data_type: pa.DataType) -> bool:
    lists = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
    return isinstance(data_type, lists)


def _is_nested_numbers(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is a list of numbers, at any nesting depth."""
    if not is_list(data_type):
        return False
    return is_number(data_type.value_type) or _is_nested_numbers(data_type.value_type)


def is_spark_vector(data_type: pa.DataType) -> bool:
    return pa.types.is_struct(data_type) and set(data_type.names) == {"type", "size", "indices", "values"}


def is_vector(data_type: pa.DataType) -> bool:
    return _is_nested_numbers(data_type) or is_spark_vector(data_type)


def unwrap_type(data_type: pa.DataType) -> pa.DataType:
    """Return the type of the array that `unwrap_array` returns."""
    data_type = getattr(data_type, "storage_type", data_type)
    return data_type.value_type if pa.types.is_dictionary(data_type) else data_type


def unwrap_array(values: pa.Array) -> pa.Array:
    """Return the storage of an extension array, such as tensors, and decode a dictionary array."""
    if isinstance(values, pa.ExtensionArray):
        values = values.storage
    return values.dictionary_decode() if isinstance(values, pa.DictionaryArray) else values


def find_leaf_types(data_type: pa.DataType) -> Iterator[tuple[tuple[str, ...], pa.DataType]]:
    """Yield the key path and type of each leaf. Inside a list of structs, only vectors are leaves."""
    data_type = unwrap_type(data_type)
    if pa.types.is_struct(data_type) and not is_spark_vector(data_type):
        for field in data_type:
            yield from (((field.name, *path), leaf) for path, leaf in find_leaf_types(field.type))
    elif is_list(data_type) and pa.types.is_struct(data_type.value_type) and not pa.types.is_map(data_type):
        for path, leaf in find_leaf_types(data_type.value_type):
            if _is_nested_numbers(leaf):
                yield path, pa.large_list(leaf)
    else:
        yield (), data_type


def select_field(values: pa.Array, path: Sequence[str]) -> pa.Array:
    """Follow the struct fields in `path`, mapping over lists. A null at any level gives a null."""
    if not path:
        return values
    if not is_list((values := unwrap_array(values)).type):
        return select_field(pc.struct_field(values, [path[0]]), path[1:])
    offsets = np.append(0, np.cumsum(pc.list_value_length(values).fill_null(0).to_numpy()))
    return pa.LargeListArray.from_arrays(offsets, select_field(values.flatten(), path), mask=values.is_null())


def to_numbers(values: pa.Array) -> np.ndarray:
    values = unwrap_array(values)
    if is_text(values.type):
        with suppress(pa.ArrowInvalid):  # Fast path: every value parses directly.
            return values.cast(pa.float64()).to_numpy(zero_copy_only=False, writable=True)
        return NumberFormat().parse_cells(pc.utf8_trim(values.cast(pa.string()), PADDING))
    if not (pa.types.is_integer(values.type) or pa.types.is_floating(values.type)):
        values = values.cast(pa.float64())
    numbers = values.to_numpy(zero_copy_only=False)
    is_promoted = values.null_count and pa.types.is_integer(values.type)
    return numbers.astype(np.result_type(to_numpy_dtype(values.type), np.float32)) if is_promoted else numbers


def compute_vector_lengths(vectors: pa.Array) -> np.ndarray:
    """Return the value count of each list, nested list or Spark ML vector, with shape (n_rows,)."""
    vectors = unwrap_array(vectors)
    if is_spark_vector(vectors.type):
        sizes = pc.struct_field(vectors, "size").fill_null(0).to_numpy()  # Null for dense vectors.
        return np.maximum(sizes, compute_vector_lengths(pc.struct_field(vectors, "values")))
    lengths = pc.list_value_length(vectors).fill_null(0).to_numpy()
    if not is_list(vectors.type.value_type):
        return lengths
    offsets = np.concatenate([[0], np.cumsum(compute_vector_lengths(vectors.flatten()))])
    return np.diff(offsets[np.cumsum(lengths)], prepend=0)


def stack_vectors(vectors: pa.Array, width: int) -> np.ndarray:
    """Return an array of shape (n_rows, width), without a copy if possible.

    A row that is null or has another length is filled with NaN.
    """
    if permutation := getattr(vectors.type, "permutation", None):
        # A tensor is stored in physical order, and its logical axis i is the physical axis permutation[i].
        logical_order = np.arange(width).reshape(vectors.type.shape).transpose(permutation).ravel()
        return stack_vectors(vectors.storage, width).take(logical_order, axis=1)
    vectors = unwrap_array(vectors)
    if is_text(vectors.type):
        vectors = split_lists(vectors)
    has_width = compute_vector_lengths(vectors) == width
    if has_width.all():
        return _stack_valid_vectors(vectors, width)
    values = _stack_valid_vectors(vectors.filter(has_width), width)
    rows = np.full((len(vectors), width), np.nan, np.result_type(values.dtype, np.float32))
    rows[has_width] = values
    return rows


def _stack_valid_vectors(vectors: pa.Array, width: int) -> np.ndarray:
    if not is_spark_vector(vectors.type):
        while is_list(vectors.type):
            vectors = vectors.flatten()
        return to_numbers(vectors).reshape(-1, width)
    is_dense = pc.struct_field(vectors, "type").to_numpy() == 1
    rows = np.zeros((len(vectors), width))
    rows[is_dense] = _stack_valid_vectors(pc.struct_field(vectors.filter(is_dense), "values"), width)
    indices, values = (pc.struct_field(vectors.filter(~is_dense), name) for name in ("indices", "values"))
    row_indices = np.repeat(np.flatnonzero(~is_dense), compute_vector_lengths(indices))
    rows[row_indices, indices.flatten().to_numpy()] = to_numbers(values.flatten())
    return rows


def to_matrix(table: pa.Table) -> np.ndarray:
    """Convert integer, float32 and float64 columns to an array of shape (n_rows, n_columns)."""
    types = set(table.schema.types)
    has_nulls = any(column.null_count for column in table.columns)
    dtypes = list(map(to_numpy_dtype, types))
    dtype = np.result_type(*dtypes, np.float32) if has_nulls else np.result_type(*dtypes)
    if types != {common := pa.from_numpy_dtype(dtype)}:
        table = table.cast(pa.schema([(name, common) for name in table.column_names]), safe=False)
    parts = [batch.to_tensor(null_to_nan=has_nulls).to_numpy() for batch in table.to_batches() if len(batch)]
    return parts[0] if len(parts) == 1 else np.concatenate(parts or [np.empty((0, table.num_columns))])


def to_numpy_dtype(data_type: pa.DataType) -> np.dtype:
    """Return the dtype of an integer or float type. `to_pandas_dtype` would import pandas."""
    kind = "f" if pa.types.is_floating(data_type) else "i" if pa.types.is_signed_integer(data_type) else "u"
    return np.dtype(f"{kind}{data_type.byte_width}")
