"""The model file: a JSON header and named arrays, checksummed. docs/model-file.md gives the layout."""

import json
import math
import os
import struct
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from gpu_birch.io.model_file.migrations import FORMAT_VERSION, migrate_header
from gpu_birch.io.output.atomic import open_atomic_writer
from gpu_birch.io.output.permissions import UNRESTRICTED, Permissions
from gpu_birch.io.sources.downloads import open_binary
from gpu_birch.io.sources.paths import AnyPath, Url, get_file_size, parse_path
from gpu_birch.io.sources.signature import MAGIC

# Magic, format version, CRC-32 of the index, length of the index.
_PREAMBLE = struct.Struct("<8sIIQ")
_BATCH_BYTES = 4 << 20
_DTYPES = frozenset(["|b1", "|i1", "|u1", "<i2", "<u2", "<i4", "<u4", "<i8", "<u8", "<f2", "<f4", "<f8"])

FileName = str | os.PathLike[str] | Url


class ModelFileError(ValueError):
    """The file is not a model, or is truncated, corrupt or from a newer version."""


class _ArrayEntry(NamedTuple):
    name: str
    dtype: str
    shape: list[int]
    crc32: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


def write_model(
    path: FileName,
    header: dict[str, Any],
    arrays: dict[str, np.ndarray],
    permissions: Permissions = UNRESTRICTED,
) -> None:
    """Write a model file atomically.

    Parameters
    ----------
    path : path-like or URL
        The destination.
    header : dict
        JSON values. NumPy scalars are stored as Python numbers.
    arrays : dict of str to ndarray
        Boolean, integer or floating-point arrays of any shape.
    permissions : Permissions, optional
        An upper bound on the file's mode.
    """
    entries = [_describe_array(name, array) for name, array in arrays.items()]
    index = json.dumps({"header": header, "arrays": entries}, default=_to_python_scalar).encode()
    with open_atomic_writer(path, permissions) as file:
        file.write(_PREAMBLE.pack(MAGIC, FORMAT_VERSION, zlib.crc32(index), len(index)))
        file.write(index)
        for array in arrays.values():
            file.writelines(_iterate_bytes(array))


def read_model(path: FileName) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Read a model file. No code in it is executed, and allocations are bounded by the file size.

    Parameters
    ----------
    path : path-like or URL
        A file made by `write_model`.

    Returns
    -------
    header : dict
        Migrated to the current format, with the file's own `format_version`.
    arrays : dict of str to ndarray
        Writable, C-contiguous and in the machine's byte order.

    Raises
    ------
    ModelFileError
        If the file is not a model, or is truncated, corrupt or from a newer version.
    """
    with open_binary(path := parse_path(path)) as file:
        header, entries = _read_index(file, path)
        arrays = {entry.name: _read_array(file, path, entry) for entry in entries}
    return _migrate_file_header(path, header, arrays), arrays


def read_header(path: FileName) -> dict[str, Any]:
    """Read only the header of a model file. The arrays' checksums are not verified."""
    with open_binary(path := parse_path(path)) as file:
        return _migrate_file_header(path, _read_index(file, path)[0], {})


def read_index_checksum(path: AnyPath) -> str:
    """Return the preamble in hexadecimal. Its checksum covers the header and every array's checksum."""
    with open_binary(path) as file:
        return file.read(_PREAMBLE.size).hex()


def _migrate_file_header(
    path: AnyPath, header: dict[str, Any], arrays: dict[str, np.ndarray]
) -> dict[str, Any]:
    try:
        return migrate_header(header, header["format_version"], arrays)
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise _create_corruption_error(path, f"its header is malformed ({error})") from None


def _describe_array(name: str, array: np.ndarray) -> dict[str, Any]:
    dtype = array.dtype.newbyteorder("<").str
    if dtype not in _DTYPES:
        raise TypeError(
            f"array {name!r} has dtype {array.dtype}, which a model file cannot store: expected a boolean, "
            "integer or floating-point dtype of at most 64 bits"
        )
    checksum = 0
    for batch in _iterate_bytes(array):
        checksum = zlib.crc32(batch, checksum)
    return {"name": name, "dtype": dtype, "shape": list(array.shape), "crc32": checksum}


def _iterate_bytes(array: np.ndarray) -> Iterator[memoryview]:
    """Yield the bytes of `array` in little-endian C order, copying at most one batch at a time."""
    for rows in np.array_split(np.atleast_1d(array), array.nbytes // _BATCH_BYTES + 1):
        yield _view_as_bytes(np.ascontiguousarray(rows, array.dtype.newbyteorder("<")))


def _view_as_bytes(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _to_python_scalar(value: object) -> object:
    if isinstance(value, np.bool_ | np.integer | np.floating):
        return value.item()
    raise TypeError(
        f"a model file's header cannot store {type(value).__name__} values: expected numbers, strings, "
        "booleans, None, lists or dictionaries"
    )


def _read_index(file: BinaryIO, path: AnyPath) -> tuple[dict[str, Any], list[_ArrayEntry]]:
    size = os.fstat(file.fileno()).st_size if isinstance(path, os.PathLike) else get_file_size(path)
    preamble = file.read(_PREAMBLE.size)
    if not preamble:
        raise ModelFileError(f"{path} is empty, not a gpu_birch model file")
    if not MAGIC.startswith(preamble[: len(MAGIC)]):
        raise ModelFileError(
            f"{path} is not a gpu_birch model file: expected the signature {MAGIC!r} at offset 0"
        )
    if len(preamble) < _PREAMBLE.size:
        raise _create_truncation_error(path, size, _PREAMBLE.size)

    _, version, checksum, index_bytes = _PREAMBLE.unpack(preamble)
    if version > FORMAT_VERSION:
        raise ModelFileError(
            f"{path} has format version {version}, newer than the version {FORMAT_VERSION} "
            "that this gpu_birch reads: upgrade gpu_birch"
        )
    if version < 1:
        raise _create_corruption_error(path, "its format version is 0, expected at least 1")
    if size < _PREAMBLE.size + index_bytes:
        raise _create_truncation_error(path, size, _PREAMBLE.size + index_bytes)
    index = file.read(index_bytes)
    if zlib.crc32(index) != checksum:
        raise _create_corruption_error(
            path,
            f"the checksum of its header does not match: expected CRC-32 {checksum}, got {zlib.crc32(index)}",
        )

    try:
        header, entries = _parse_index(index)
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise _create_corruption_error(path, f"its header is malformed ({error})") from None
    expected_size = _PREAMBLE.size + index_bytes + sum(entry.nbytes for entry in entries)
    if size < expected_size:
        raise _create_truncation_error(path, size, expected_size)
    if size > expected_size:
        raise _create_corruption_error(
            path,
            f"{size - expected_size:,} bytes follow its last array: expected a file of {expected_size:,} "
            f"bytes, got {size:,}",
        )
    return header | {"format_version": version}, entries


def _parse_index(index: bytes) -> tuple[dict[str, Any], list[_ArrayEntry]]:
    content = json.loads(index)
    header = content["header"]
    entries = [
        _ArrayEntry(item["name"], item["dtype"], item["shape"], item["crc32"]) for item in content["arrays"]
    ]
    if not isinstance(header, dict):
        raise TypeError(f"header must be a JSON object, got {type(header).__name__}")
    for entry in entries:
        if not isinstance(entry.name, str) or entry.dtype not in _DTYPES:
            raise TypeError(
                f"array {entry.name!r} of dtype {entry.dtype!r} must have a string name and a real dtype"
            )
        if not all(type(length) is int and 0 <= length < 2**63 for length in entry.shape):
            raise ValueError(f"array {entry.name!r} has shape {entry.shape}, expected integers in [0, 2**63)")
    if len({entry.name for entry in entries}) < len(entries):
        raise ValueError(f"array names must be unique, got {[entry.name for entry in entries]}")
    return header, entries


def _read_array(file: BinaryIO, path: AnyPath, entry: _ArrayEntry) -> np.ndarray:
    try:
        array = np.empty(entry.shape, entry.dtype)
    except (ValueError, TypeError):
        raise _create_corruption_error(
            path, f"array {entry.name!r} has shape {entry.shape}, which exceeds NumPy's array limits"
        ) from None
    content = _view_as_bytes(array)
    if file.readinto(content) < array.nbytes or zlib.crc32(content) != entry.crc32:  # type: ignore[attr-defined]
        raise _create_corruption_error(
            path,
            f"the checksum of array {entry.name!r} does not match: expected CRC-32 {entry.crc32!r}, got "
            f"{zlib.crc32(content)}",
        )
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _create_truncation_error(path: AnyPath, size: int, expected_size: int) -> ModelFileError:
    return ModelFileError(f"{path} is truncated: it has {size:,} bytes, expected at least {expected_size:,}")


def _create_corruption_error(path: AnyPath, cause: str) -> ModelFileError:
    return ModelFileError(f"{path} is corrupt: {cause}")
