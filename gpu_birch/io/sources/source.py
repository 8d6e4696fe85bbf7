"""One input: a file, a Zarr store or a pipe."""

import os
import re
import sys
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePath
from typing import BinaryIO

from gpu_birch.io.options import FORMATS_BY_SUFFIX
from gpu_birch.io.sources.downloads import open_binary
from gpu_birch.io.sources.paths import AnyPath, Url, get_file_size

_COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zstd")
_CHECKSUM_BYTES = 1 << 16


@dataclass(frozen=True)
class Source:
    """An input. `path` is None for standard input."""

    path: AnyPath | None

    @property
    def name(self) -> str:
        return "standard input" if self.path is None else str(self.path)

    @property
    def local_path(self) -> Path | None:
        """`path` if it is on the local file system, and otherwise None."""
        return self.path if isinstance(self.path, Path) else None

    @cached_property
    def is_pipe(self) -> bool:
        """Whether the source can be read only once."""
        if isinstance(self.path, Url):
            return False
        return self.path is None or not (self.path.is_file() or self.path.is_dir())

    @property
    def suffix(self) -> str:
        """The lowercase suffix, ignoring a compression suffix."""
        name = self.normalized_name
        return (name.with_suffix("") if name.suffix in _COMPRESSED_SUFFIXES else name).suffix

    @property
    def normalized_name(self) -> PurePath:
        """The lowercase file name, without the .crop_nb_<count> suffix of a big-ann-benchmarks subset."""
        return PurePath(re.sub(r"\.crop_nb_[0-9]+$", "", self.path.name.lower() if self.path else ""))

    @property
    def format(self) -> str | None:
        """The format that the suffix implies, or None."""
        return "zarr" if self.path and self.path.is_dir() else FORMATS_BY_SUFFIX.get(self.suffix)

    @property
    def size(self) -> int:
        """The size in bytes, or 0 if unknown."""
        return sum(map(get_file_size, self._list_paths()))

    @property
    def version(self) -> str:
        """The modification time in nanoseconds, or the server's version identifier."""
        if isinstance(self.path, Url):
            return ",".join(sorted(path.version for path in self._list_paths() if isinstance(path, Url)))
        times = [path.stat().st_mtime_ns for path in self._list_paths() if isinstance(path, Path)]
        return str(max(times, default=0))

    def to_absolute(self) -> "Source":
        return Source(self.path and self.path.absolute())

    def open(self) -> BinaryIO:
        if self.path is None:
            return open(sys.stdin.fileno(), "rb", buffering=0, closefd=False)
        return self.path.open("rb", buffering=0) if isinstance(self.path, Path) else open_binary(self.path)

    def compute_head_tail_checksum(self, size: int) -> int:
        """Return the CRC-32 of the head and tail of the first `size` bytes, or of a Zarr store's path."""
        if self.path is None:
            return 0
        if not self.path.is_file():
            return zlib.crc32(os.fsencode(str(self.path.resolve())))
        if isinstance(self.path, Url) and self.path.protocol == "zip":
            return 0  # Seeking in a zip member is slow, and its version is already a CRC of the content.
        is_size_unknown = not size and isinstance(self.path, Url)
        length = _CHECKSUM_BYTES if is_size_unknown else min(size, _CHECKSUM_BYTES)
        with self.open() as file:
            head = file.read(length)
            if not file.seekable():
                return zlib.crc32(head)
            file.seek(size - len(head))
            return zlib.crc32(head + file.read(length))

    def _list_paths(self) -> list[AnyPath]:
        if self.path is None or self.is_pipe:
            return []
        return list(_walk_directory(self.path)) if self.path.is_dir() else [self.path]


def _walk_directory(directory: AnyPath) -> Iterator[AnyPath]:
    for path in directory.iterdir():
        yield path
        if path.is_dir():
            yield from _walk_directory(path)
