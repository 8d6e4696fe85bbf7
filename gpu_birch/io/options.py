"""Options that control how inputs are read."""

import codecs
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from gpu_birch.io.errors import InputError

FORMATS_BY_SUFFIX = {
    **dict.fromkeys([".csv", ".tsv", ".txt", ".data", ".vec"], "text"),
    **dict.fromkeys([".jsonl", ".ndjson"], "jsonl"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".arrow", ".arrows", ".feather", ".ipc"], "arrow"),
    **dict.fromkeys([".h5", ".hdf5"], "hdf5"),
    **{f".{name}": name for name in ["zarr", "npy", "npz", "safetensors", "raw"]},
    **{f".{name}": name for name in ["fvecs", "bvecs", "ivecs", "fbin", "f16bin", "u8bin", "i8bin"]},
}
FORMATS = tuple(dict.fromkeys(FORMATS_BY_SUFFIX.values()))
FLOAT_DTYPES = ("float32", "float64")  # The values of --dtype that apply to every format.
_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}


@dataclass
class ReadOptions:
    """The keyword arguments of `gpu_birch.read_chunks`, which documents them."""

    columns: Sequence[str] = ()
    exclude: Sequence[str] = ()
    weight_column: str | None = None
    skip_invalid: bool = False
    na_values: Sequence[str] = ()
    format: str | None = None
    dataset: str | None = None
    dim: int | None = None
    dtype: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    thousands: str | None = None
    header: bool | None = None
    quotes: bool | None = None
    skip_rows: int = 0
    encoding: str | None = None
    chunk_bytes: int = 8 << 20

    def __post_init__(self) -> None:
        self.columns, self.exclude = to_string_list(self.columns), to_string_list(self.exclude)
        self.na_values = [
            item.strip() for items in to_string_list(self.na_values) for item in items.split(",")
        ]
        self.weight_column = None if self.weight_column is None else str(self.weight_column)
        self.delimiter = _DELIMITER_NAMES.get(self.delimiter or "", self.delimiter)
        self.thousands = " " if self.thousands == "space" else self.thousands
        if self.decimal is None and self.thousands in (",", "."):
            self.decimal = "." if self.thousands == "," else ","

        self._check_option("format", self.format in (None, *FORMATS), f"one of {', '.join(FORMATS)}")
        is_float = self.dtype in (None, *FLOAT_DTYPES)
        self._check_option(
            "dtype", is_float or self.dim is not None, "float32 or float64 unless --dim is given"
        )
        self._check_option("dim", self.dim is None or self.dim > 0, "positive")
        self._check_option("decimal", self.decimal in (None, ".", ","), "'.' or ','")
        self._check_option(
            "thousands", self.thousands in (None, ",", ".", "'", " "), "one of , . ' and space"
        )
        if self.thousands and self.thousands == self.decimal:
            raise InputError(f"--thousands and --decimal must differ, got {self.decimal!r} for both")
        self._check_option("skip_rows", self.skip_rows >= 0, "non-negative")
        if self.chunk_bytes <= 0:
            raise InputError(f"chunk_bytes must be positive, got {self.chunk_bytes!r}")
        if self.delimiter is not None:
            is_valid = len(self.delimiter) == 1 and self.delimiter.isascii() and self.delimiter not in '"\r\n'
            self._check_option("delimiter", is_valid, "one ASCII character, 'tab' or 'space'")
        if self.encoding is not None:
            try:
                codecs.lookup(self.encoding)
            except LookupError:
                raise InputError(
                    f"--encoding {self.encoding!r} is not a known encoding: expected a Python codec name "
                    "such as utf-8 or latin-1"
                ) from None

    def _check_option(self, name: str, condition: bool, expected: str) -> None:
        if not condition:
            raise InputError(f"--{name.replace('_', '-')} must be {expected}, got {getattr(self, name)!r}")


def to_string_list(names: Any) -> list[str]:
    """Convert None, one value or an iterable of values to a list of strings."""
    if names is None:
        return []
    return list(map(str, names if isinstance(names, Iterable) and not isinstance(names, str) else [names]))
