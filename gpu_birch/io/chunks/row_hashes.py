"""The identity of an input row: a hash of its features, its weight and its other columns."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import xxhash

from gpu_birch.io.formats.reader import Block
from gpu_birch.io.output.permissions import Permissions
from gpu_birch.io.tables.columns import Column, Kind, is_index_name
from gpu_birch.kernels.cpu.row_hashes import (
    MISSING_HASH,
    add_mixed_hashes,
    hash_coded_rows,
    hash_matrix_rows,
    hash_strings,
)

_MAX_ROW_NUMBER = 1 << 40
# An embedding identifies its document, so long text in the same row is ignored. Parquet readers may skip it.
_MIN_EMBEDDING_WIDTH = 64
_MAX_BYTES_BESIDE_EMBEDDING = 128


@dataclass(eq=False)
class InputInfo:
    """One sequential read of one input. Chunks of the same read share the instance."""

    path_hash: str | None  # None for a pipe.
    permissions: Permissions


@dataclass
class HashedRows:
    """Consecutive rows of one input, including the invalid ones."""

    input: InputInfo
    X: np.ndarray
    feature_hashes: np.ndarray  # (n,) uint64.
    row_hashes: np.ndarray  # (n,) uint64, uniformly distributed.
    schema_hash: int  # The hash of the non-feature columns' names and types; 0 if there are none.

    def __len__(self) -> int:
        return len(self.X)

    def __getitem__(self, rows: slice) -> "HashedRows":
        return replace(
            self, X=self.X[rows], feature_hashes=self.feature_hashes[rows], row_hashes=self.row_hashes[rows]
        )


def hash_block(block: Block, other_columns: list[Column], input_info: InputInfo) -> HashedRows:
    """Hash each row of `block`. The result does not depend on the order of `other_columns`."""
    feature_hashes, row_hashes = _hash_features(block.X), np.zeros(len(block.X), np.uint64)
    max_length = _MAX_BYTES_BESIDE_EMBEDDING if block.X.shape[1] >= _MIN_EMBEDDING_WIDTH else sys.maxsize
    add_mixed_hashes(feature_hashes, np.uint64(0), row_hashes)

    fields = [] if block.weights is None else list(_hash_column("\0weight", block.weights, max_length))
    for column in other_columns:
        if (values := block.other_values.get(column.name)) is not None:
            is_unnamed = is_index_name(column.name) or column.name == str(column.position + 1)
            for name, type_name, hashes in _hash_column(column.name, values, max_length):
                # pandas renumbers an unnamed index when rows are sorted or concatenated.
                if not (is_unnamed and column.kind is Kind.INDEX and (hashes < _MAX_ROW_NUMBER).all()):
                    fields.append((name, type_name, hashes))
    for name, _, hashes in fields:
        add_mixed_hashes(hashes, np.uint64(_hash_text(name)), row_hashes)
    schema_hash = sum(_hash_text(f"{name}\0{type_name}") for name, type_name, _ in fields) % 2**64
    return HashedRows(input_info, block.X, feature_hashes, row_hashes, schema_hash)


@cache
def get_multipliers(count: int) -> np.ndarray:
    """Return `count` odd uint64 constants. Model files depend on them, so no random generator is used."""
    return np.array([_hash_text(str(index)) | 1 for index in range(count)], np.uint64)


def _hash_features(X: np.ndarray) -> np.ndarray:
    """Hash the rows of `X` as float32, so that a file that is converted to another dtype keeps its hashes."""
    hashes, multipliers = np.empty(len(X), np.uint64), get_multipliers(X.shape[1])
    if X.itemsize <= 2:
        codes = np.ascontiguousarray(X).view(f"u{X.itemsize}")
        hash_coded_rows(_as_read_only(codes), _get_float32_table(X.dtype), multipliers, hashes)
    else:
        with np.errstate(over="ignore"):
            bits = np.ascontiguousarray(X, np.float32).view(np.uint32)
        hash_matrix_rows(_as_read_only(bits), multipliers, hashes)
    return hashes


@cache
def _get_float32_table(dtype: np.dtype) -> np.ndarray:
    """Map every bit pattern of a 1- or 2-byte dtype to its float32 bits. NumPy converts float16 slowly."""
    with np.errstate(invalid="ignore"):
        patterns = np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}")
        return patterns.view(dtype).astype(np.float32).view(np.uint32)


def _hash_column(name: str, values: Any, max_length: int) -> Iterator[tuple[str, str, np.ndarray]]:
    """Yield the name, the type and the (n,) uint64 hashes of each scalar field of a NumPy or Arrow column."""
    if isinstance(values, np.ndarray):
        dtype = np.int64 if values.dtype.kind in "biu" else np.float64
        yield name, dtype.__name__, values.astype(dtype).view(np.uint64)
        return
    import pyarrow as pa  # Deferred, so that fitting an array does not import it.

    values = values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
    values = getattr(values, "storage", values)
    values = values.dictionary_decode() if pa.types.is_dictionary(values.type) else values
    if pa.types.is_struct(values.type):
        for field, child in zip(values.type, values.flatten(), strict=True):
            yield from _hash_column(f"{name}.{field.name}", child, max_length)
    if pa.types.is_nested(values.type) or pa.types.is_null(values.type) or not len(values):
        return
    count, type_name = len(values), str(values.type)
    hashes = np.empty(count, np.uint64)
    if pa.types.is_integer(values.type) or pa.types.is_boolean(values.type):
        values = values.cast(pa.int64(), safe=False)
        hashes[:] = np.frombuffer(values.buffers()[1], np.uint64, count, 8 * values.offset)
    else:
        if pa.types.is_primitive(values.type) or pa.types.is_decimal(values.type):
            values = values.view(pa.binary(values.type.byte_width))
        else:
            type_name = "text"
        values = values.cast(pa.large_binary())
        _, offsets, data = values.buffers()
        offsets = np.frombuffer(offsets, np.int64, count + 1, 8 * values.offset)
        data = np.frombuffer(data or b"", np.uint8)
        hash_strings(_as_read_only(offsets), _as_read_only(data), max_length, hashes)
    if values.null_count:
        hashes[np.from_dlpack(values.is_null().cast(pa.uint8())).view(bool)] = MISSING_HASH
    yield name, type_name, hashes


def _as_read_only(array: np.ndarray) -> np.ndarray:
    """Return `array` as read-only. Numba compiles separate kernels for writable and read-only arrays."""
    view = array.view()
    view.flags.writeable = False
    return view


def _hash_text(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="backslashreplace"))
