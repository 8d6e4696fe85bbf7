"""Readers of .npy, .npz, safetensors, the .fvecs and .fbin families, and raw binary."""

import json
import math
import struct
import sys
import zipfile
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.lib import format as npy

from gpu_birch.io.errors import InputError, make_pickle_error
from gpu_birch.io.formats.arrays import ArrayReader, parse_dtype, select_dataset, split_shape
from gpu_birch.io.formats.reader import Request
from gpu_birch.io.sources.streams import ByteStream

_DTYPES = {"fvecs": "<f4", "bvecs": "u1", "ivecs": "<i4", "fbin": "<f4", "u8bin": "u1", "i8bin": "i1"}
_DTYPES["f16bin"] = "<f2"
_WIDTH_PREFIX = np.dtype("<i4")
_SAFETENSORS_DTYPES = {"BOOL": "?", "BF16": "bfloat16"} | {
    f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "FIU" for size in (1, 2, 4, 8)
}
_SAFETENSORS_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.


class RecordReader(ArrayReader):
    """Reads contiguous fixed-size records. The first `prefix_bytes` of each store its length."""

    n_bytes = sys.maxsize  # The total size of the records, if other data follows them.

    def __init__(
        self,
        request: Request,
        stream: ByteStream,
        n_rows: int | None,
        row_shape: Sequence[int],
        dtype: np.dtype,
        prefix_bytes: int = 0,
    ) -> None:
        super().__init__(request, n_rows, row_shape, dtype)
        self.stream = stream
        self.data_offset = stream.offset
        self.prefix_bytes = prefix_bytes
        self.record_bytes = prefix_bytes + self.row_bytes
        if stream.size is not None:
            self.check_length(length := min(stream.size - stream.offset, self.n_bytes))
            self.n_rows = length // self.record_bytes

    def check_length(self, length: int) -> None:
        name, (rows, remainder) = self.request.name, divmod(length, self.record_bytes)
        if self.n_rows is None and remainder:
            raise InputError(
                f"{name} is truncated, or its rows are not {self.column_count:,} values of "
                f"{self.dtype.name}: {remainder:,} bytes remain after row {rows:,}"
            )
        if self.n_rows is not None and rows < self.n_rows:
            raise InputError(
                f"{name} is truncated: it has {rows:,} of the {self.n_rows:,} rows in its header"
            )
        if self.n_rows is not None and length > self.n_rows * self.record_bytes:
            raise InputError(
                f"{name} has more data than the {self.n_rows:,} rows in its header: expected "
                f"{self.n_rows * self.record_bytes:,} bytes of rows, got at least {length:,}"
            )

    def read_arrays(self, start: int) -> Iterator[np.ndarray]:
        self.stream.skip_to_offset(self.data_offset + start * self.record_bytes)
        row, step = start, self.request.compute_block_rows(self.record_bytes)
        max_rows = self.n_bytes // self.record_bytes
        while row < max_rows and len(
            data := self.stream.read_records(min(step, max_rows - row), self.record_bytes)
        ):
            count, remainder = divmod(len(data), self.record_bytes)
            if remainder or (self.n_rows is not None and row + count > self.n_rows):
                break
            records = data.reshape(count, self.record_bytes)
            if self.prefix_bytes:
                self._check_widths(records[:, : self.prefix_bytes].view(_WIDTH_PREFIX)[:, 0], row)
            yield records[:, self.prefix_bytes :].view(self.dtype)
            row += count
        self.check_length(self.stream.offset - self.data_offset)

    def _check_widths(self, widths: np.ndarray, first_row: int) -> None:
        if len(mismatches := np.flatnonzero(widths != self.column_count)):
            raise InputError(
                f"{self.request.name} is corrupt: row {first_row + mismatches[0] + 1:,} declares "
                f"{widths[mismatches[0]]:,} values, expected {self.column_count:,} as in the first row"
            )


class ColumnMajorReader(RecordReader):
    """Reads a Fortran-ordered .npy array, with one seek per column and block."""

    def __init__(self, request: Request, stream: ByteStream, shape: Sequence[int], dtype: np.dtype) -> None:
        super().__init__(request, stream, *split_shape(request, shape), dtype)
        self.shape = shape

    def read_arrays(self, start: int) -> Iterator[np.ndarray]:
        file = self.stream.get_seekable_file(self.request.resources)
        data_start, n_rows = file.tell(), self.shape[0]
        self.check_length(file.seek(0, 2) - data_start)
        slice_size = math.prod(self.shape[1:])
        start, skipped_rows = divmod(start, slice_size // self.column_count)
        step = self.request.compute_block_rows(slice_size * self.dtype.itemsize)
        for block_start in range(start, n_rows, step):
            columns = np.empty((slice_size, min(step, n_rows - block_start)), self.dtype)
            for position, column in enumerate(columns):
                file.seek(data_start + (position * n_rows + block_start) * self.dtype.itemsize)
                if file.readinto(column.view(np.uint8).data) < column.nbytes:  # type: ignore[attr-defined]
                    raise InputError(
                        f"{self.request.name} was truncated while it was being read: expected "
                        f"{column.nbytes:,} bytes of column {position + 1:,} from row {block_start + 1:,}"
                    )
            rows = columns.T.reshape(-1, *self.shape[1:], order="F").reshape(-1, self.column_count)
            yield rows[skipped_rows if block_start == start else 0 :]


class TensorReader(RecordReader):
    """Reads one tensor of a safetensors file. The library's reader cannot stream from a pipe or a URL."""

    def __init__(self, request: Request, stream: ByteStream) -> None:
        (length,) = struct.unpack("<Q", stream.read(8))
        if length > _SAFETENSORS_MAX_HEADER_BYTES:
            raise ValueError(
                f"the header length is {length:,} bytes, above {_SAFETENSORS_MAX_HEADER_BYTES:,}, the limit "
                "for safetensors"
            )
        tensors = json.loads(stream.read(length))
        tensors.pop("__metadata__", None)
        name, self.notices = select_dataset(request, {name: item["shape"] for name, item in tensors.items()})
        kind, (start, end) = tensors[name]["dtype"], tensors[name]["data_offsets"]
        if kind not in _SAFETENSORS_DTYPES:
            raise InputError(f"{request.name} has the unsupported dtype {kind}: convert it to float16")
        self.n_bytes = end - start
        stream.skip_to_offset(stream.offset + start)
        dtype = parse_dtype(_SAFETENSORS_DTYPES[kind])
        super().__init__(request, stream, *split_shape(request, tensors[name]["shape"]), dtype)


def open_npy(request: Request, stream: ByteStream) -> RecordReader:
    shape, fortran_order, dtype = _read_npy_header(stream)
    n_rows, row_shape = split_shape(request, shape)
    if fortran_order and row_shape:
        return ColumnMajorReader(request, stream, shape, dtype)
    return RecordReader(request, stream, n_rows, row_shape, dtype)


def open_npz(request: Request, stream: ByteStream) -> RecordReader:
    archive = request.resources.enter_context(zipfile.ZipFile(stream.get_seekable_file(request.resources)))
    shapes = {}
    for member in archive.namelist():
        if member.endswith(".npy"):
            with archive.open(member) as file:
                shapes[member.removesuffix(".npy")] = _read_npy_header(ByteStream(file))[0]
    if any(member.endswith("/data.pkl") for member in archive.namelist()):
        raise make_pickle_error(request.name)
    if not shapes:
        raise InputError(
            f"{request.name} is a zip archive without .npy members: extract it, or save a workbook as CSV"
        )
    if {"format", "data", "shape"} <= set(shapes) and request.options.dataset is None:
        raise InputError(f"{request.name} is a SciPy sparse matrix: pass it to partial_fit in Python")
    name, notices = select_dataset(request, shapes)
    reader = open_npy(request, ByteStream(request.resources.enter_context(archive.open(f"{name}.npy"))))
    reader.notices = [*notices, *reader.notices]
    return reader


def open_vecs(request: Request, stream: ByteStream) -> RecordReader:
    (width,) = struct.unpack("<i", stream.peek(4))
    return RecordReader(request, stream, None, [width], np.dtype(_DTYPES[request.format]), prefix_bytes=4)


def open_bin(request: Request, stream: ByteStream) -> RecordReader:
    n_rows, width = struct.unpack("<II", stream.read(8))
    if not width:  # The two header fields are the halves of a 64-bit row count.
        (width,) = struct.unpack("<Q", stream.read(8))
    return RecordReader(request, stream, n_rows, [width], np.dtype(_DTYPES[request.format]))


def open_raw(request: Request, stream: ByteStream) -> RecordReader:
    options = request.options
    if options.dim is None or options.dtype is None:
        raise InputError(
            f"{request.name} is raw binary, which requires --dim and --dtype, got dim={options.dim} and "
            f"dtype={options.dtype!r}"
        )
    try:
        dtype = parse_dtype(options.dtype)
    except (TypeError, ValueError, SyntaxError):
        raise InputError(f"--dtype {options.dtype!r} is not a NumPy type such as float32 or uint8") from None
    return RecordReader(request, stream, None, [options.dim], dtype)


def _read_npy_header(stream: ByteStream) -> tuple[tuple[int, ...], bool, np.dtype]:
    major, _ = npy.read_magic(stream)
    return npy.read_array_header_1_0(stream) if major == 1 else npy.read_array_header_2_0(stream)
