"""Select a source's reader by --format, then by suffix, then by file signature."""

from collections.abc import Collection
from contextlib import ExitStack
from importlib import import_module

from gpu_birch.io.errors import InputError, make_pickle_error, wrap_input_errors
from gpu_birch.io.formats.partition_columns import add_partition_columns
from gpu_birch.io.formats.reader import Reader, Request
from gpu_birch.io.formats.stores import open_zarr
from gpu_birch.io.options import FLOAT_DTYPES, ReadOptions
from gpu_birch.io.sources.signature import MAGIC
from gpu_birch.io.sources.source import Source
from gpu_birch.io.sources.streams import open_stream

# (module, function) names, imported lazily so that reading an array does not import pyarrow.
_OPENERS = {
    "text": ("text.delimited", "TextReader"),
    "jsonl": ("text.jsonl", "JsonLinesReader"),
    "parquet": ("arrow", "ParquetReader"),
    "arrow": ("arrow", "IpcReader"),
    "hdf5": ("stores", "open_hdf5"),
    "npy": ("binary", "open_npy"),
    "npz": ("binary", "open_npz"),
    "safetensors": ("binary", "TensorReader"),
    "raw": ("binary", "open_raw"),
    **dict.fromkeys(["fvecs", "bvecs", "ivecs"], ("binary", "open_vecs")),
    **dict.fromkeys(["fbin", "f16bin", "u8bin", "i8bin"], ("binary", "open_bin")),
}
_SIGNATURES = {
    b"\x93NUMPY": "npy",
    b"PK\x03\x04": "npz",
    b"PAR1\x15": "parquet",
    b"ARROW1": "arrow",
    b"\xff\xff\xff\xff": "arrow",
    b"\x89HDF": "hdf5",
    b"{": "jsonl",
    b"[": "jsonl",
}
_PICKLE_SIGNATURES = tuple(bytes([0x80, protocol]) for protocol in range(2, 6))


def open_reader(source: Source, options: ReadOptions, varying_keys: Collection[str] = ()) -> Reader:
    """Open `source` and infer its schema. The caller closes the reader's `request.resources`.

    `varying_keys` are the partition keys that may be default features.
    """
    with ExitStack() as resources:
        reader = add_partition_columns(_open_format_reader(source, options, resources), varying_keys)
        reader.request.resources = resources.pop_all()
        return reader


def _open_format_reader(source: Source, options: ReadOptions, resources: ExitStack) -> Reader:
    name = options.format or source.format or ("raw" if options.dim and options.dtype else None)
    with wrap_input_errors(source.name, name or "readable"):
        if name == "zarr":
            return open_zarr(Request(source, name, options, resources))
        stream = open_stream(source, resources)
        if not stream.peek(1):
            raise InputError(f"{source.name} is empty (0 bytes), expected at least 1 row of data")
        head = stream.peek(len(MAGIC), timeout=1.0)
    if head == MAGIC:
        raise InputError(f"{source.name} is a model file, expected a data file")
    name = _resolve_format(source.name, name, head, options)
    module, opener = _OPENERS[name]
    open_format = getattr(import_module(f"gpu_birch.io.formats.{module}"), opener)
    with wrap_input_errors(source.name, name):
        reader = open_format(Request(source, name, options, resources), stream)
    if options.dim and not (reader.schema.is_array and len(reader.schema.columns) == options.dim):
        raise InputError(
            f"--dim {options.dim} conflicts with the columns that {source.name} declares: "
            "omit --dim, or pass --format raw"
        )
    if options.dim and name != "raw" and options.dtype not in (None, *FLOAT_DTYPES):
        raise InputError(
            f"{source.name} is not raw binary, so --dtype must be float32 or float64, got {options.dtype!r}"
        )
    return reader


def _resolve_format(file: str, declared: str | None, head: bytes, options: ReadOptions) -> str:
    """Resolve the format from `declared` (--format or the suffix) and the leading bytes `head`."""
    detected = next((found for start, found in _SIGNATURES.items() if head.startswith(start)), None)
    name = declared or detected or "text"
    if name == "npy" and detected != "npy":
        if options.dim and options.dtype:
            return "raw"
        raise InputError(
            f"{file} has no .npy header. If numpy.memmap or tofile wrote it, it is raw binary: "
            "pass --dim and --dtype"
        )
    if name == "text" and head.startswith(_PICKLE_SIGNATURES):
        raise make_pickle_error(file)
    if name == "raw" and detected == "npy" and not options.format:
        return "npy"
    return name
