"""Readers of HDF5 and Zarr arrays, whose libraries are optional."""

import base64
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from gpu_birch.io.errors import InputError, import_optional_library
from gpu_birch.io.formats.arrays import ArrayReader, select_dataset, split_shape
from gpu_birch.io.formats.reader import Request
from gpu_birch.io.sources.paths import Url
from gpu_birch.io.sources.streams import ByteStream

_MAX_ALIGNED_BYTES = 256 << 20
_MASK_ATTRIBUTES = {"_FillValue", "missing_value", "valid_min", "valid_max", "valid_range"}
_CF_ATTRIBUTES = [*sorted(_MASK_ATTRIBUTES), "scale_factor", "add_offset"]


class StoreReader(ArrayReader):
    """Reads one named array of a store by slicing."""

    def __init__(self, request: Request, arrays: dict[str, Any]) -> None:
        shapes = {name: array.shape or () for name, array in arrays.items()}
        name, self.notices = select_dataset(request, shapes)
        self.array = arrays[name]
        super().__init__(request, *split_shape(request, self.array.shape), np.dtype(self.array.dtype))
        self.attributes = _read_cf_attributes(self.array)
        if self.attributes:
            applied = ", ".join(f"{name} = {value}" for name, value in self.attributes.items())
            self.notices = [*self.notices, f"applied {applied}"]

    def read_arrays(self, start: int) -> Iterator[np.ndarray]:
        if self.array.ndim == 1 and self.column_count > 1:  # The array is a single row.
            yield _decode_values(self.array[:].view(self.dtype), self.attributes)[None][start:]
            return
        slice_size = math.prod(self.array.shape[1:])
        start, skipped_rows = divmod(start, slice_size // self.column_count)
        slice_bytes = slice_size * self.dtype.itemsize
        step = self.request.compute_block_rows(slice_bytes)
        # A Zarr array on a rectilinear grid has no `chunks`.
        sizes = getattr(self.array, "read_chunk_sizes", None)
        stored_rows = sizes[0][0] if sizes else (self.array.chunks or [1])[0]
        # Align reads to stored chunks, up to _MAX_ALIGNED_BYTES, so that no chunk is decompressed twice.
        read_length = min(
            max(step // stored_rows, 1) * stored_rows, max(_MAX_ALIGNED_BYTES // slice_bytes, step)
        )
        block_rows = self.request.compute_block_rows(self.row_bytes)
        for read_start in range(start - start % read_length, self.array.shape[0], read_length):
            rows = (
                self.array[max(read_start, start) : read_start + read_length]
                .view(self.dtype)
                .reshape(-1, self.column_count)
            )
            for offset in range(skipped_rows if read_start <= start else 0, len(rows), block_rows):
                yield _decode_values(rows[offset : offset + block_rows], self.attributes)


def _read_cf_attributes(array: Any) -> dict[str, np.ndarray]:
    """Return the attributes of the CF conventions that mark missing values or pack values, as 1-d arrays."""
    attributes = {name: array.attrs[name] for name in _CF_ATTRIBUTES if name in array.attrs}
    # NetCDF's default fill value, and xarray's in Zarr 2, are stored only as the storage fill value.
    fill_value = array.fillvalue if hasattr(array, "fillvalue") else array.fill_value
    if "_ARRAY_DIMENSIONS" in array.attrs or (fill_value not in (0, 1) and array.dtype.itemsize > 1):
        attributes.setdefault("_FillValue", fill_value)
    arrays = {
        name: np.ravel(_parse_attribute(value)) for name, value in attributes.items() if value is not None
    }
    if array.dtype.kind == "i" and array.attrs.get("_Unsigned") in ("true", b"true"):
        arrays["_Unsigned"] = np.array([True])
    return {name: values for name, values in arrays.items() if not np.isnan(values).all()}


def _parse_attribute(value: Any) -> Any:
    if isinstance(value, str) and value.endswith("="):  # xarray's encoding of a float in Zarr 3.
        return np.frombuffer(base64.b64decode(value), "<f8")
    return float(value) if isinstance(value, str | bytes) else value


def _decode_values(stored: np.ndarray, attributes: dict[str, np.ndarray]) -> np.ndarray:
    """Apply `attributes` to `stored`: unpack it to floats, with NaN for missing values."""
    if not attributes:
        return stored
    if "_Unsigned" in attributes:
        signed, stored = stored.dtype, stored.view(stored.dtype.str.replace("i", "u"))
        attributes = {
            name: value.astype(signed).view(stored.dtype) if name in _MASK_ATTRIBUTES else value
            for name, value in attributes.items()
        }
    packing = {name: attributes[name] for name in ("scale_factor", "add_offset") if name in attributes}
    values = stored.astype(np.result_type(stored, np.float32, *packing.values()))
    for name in _MASK_ATTRIBUTES & attributes.keys():
        with np.errstate(over="ignore"):  # The attribute may be more precise than the stored floats.
            marker = attributes[name].astype(stored.dtype) if stored.dtype.kind == "f" else attributes[name]
        if name in ("_FillValue", "missing_value"):
            values[np.isin(stored, marker)] = np.nan
        if name in ("valid_min", "valid_range"):
            values[stored < marker[0]] = np.nan
        if name in ("valid_max", "valid_range"):
            values[stored > marker[-1]] = np.nan
    return values * packing.get("scale_factor", 1) + packing.get("add_offset", 0)


def open_hdf5(request: Request, stream: ByteStream) -> StoreReader:
    h5py = import_optional_library("h5py", "hdf5", request.name)
    # Prefer the path: HDF5 cannot follow external links from a file object.
    file = (stream.size and request.source.local_path) or stream.get_seekable_file(request.resources)
    try:
        root = request.resources.enter_context(h5py.File(file, "r"))
    except OSError as error:
        if not isinstance(error, BlockingIOError) and "already open" not in str(error):
            raise
        raise InputError(
            f"{request.name} is locked by a process that has it open for writing: close it in that process"
        ) from None
    names: list[str] = []
    root.visit_links(names.append)
    return StoreReader(
        request, {name: root[name] for name in names if isinstance(root.get(name), h5py.Dataset)}
    )


def open_zarr(request: Request) -> StoreReader:
    zarr = import_optional_library("zarr", "zarr", request.name)
    if isinstance(path := request.source.path, Url):
        from gpu_birch.io.sources.zarr_store import RemoteZarrStore  # Deferred, since it imports zarr.

        store = RemoteZarrStore(path)
    else:
        store = zarr.storage.LocalStore(path, read_only=True)
    root = zarr.open(store, mode="r")
    members = [(request.options.dataset or "", root)] if isinstance(root, zarr.Array) else root.members(None)
    return StoreReader(request, {name: member for name, member in members if isinstance(member, zarr.Array)})
