"""The bytes of a file or a pipe, decompressed, with look-ahead."""

import bz2
import codecs
import gzip
import io
import lzma
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, BinaryIO

import numpy as np

from gpu_birch.io.sources.downloads import set_read_ahead
from gpu_birch.io.sources.prefetch import Prefetcher
from gpu_birch.io.sources.source import Source


def _open_zstd(file: Any) -> Any:
    from compression import zstd  # Imported lazily: the GPU check runs on Python 3.12, which lacks it.

    # Required for files from `zstd --long`.
    return zstd.open(file, options={zstd.DecompressionParameter.window_log_max: 31})


_BLOCK_BYTES = 1 << 20
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7z": lzma.open,
    # The magic number of a zstd frame, and of the skippable frame that pzstd writes first.
    **dict.fromkeys([b"\x28\xb5\x2f", b"\x50\x2a\x4d"], _open_zstd),
}
# Formats without a magic number, whose first bytes can match a compression signature.
_HEADERLESS_SUFFIXES = (".raw", ".bin", ".fbin", ".f16bin", ".u8bin", ".i8bin")


class ByteStream:
    """A binary file with look-ahead. If `live` (a pipe), it can return available bytes without blocking.

    Attributes
    ----------
    offset : int
        The number of bytes consumed.
    size : int or None
        The total size in bytes if the file is uncompressed and seekable, and otherwise None.
    """

    closed = False  # pyarrow requires this attribute of a file object.

    def __init__(self, file: Any, *, live: bool = False, size: int | None = None) -> None:
        self.live = live
        self.size = size
        self.offset = 0
        self.exhausted = False
        self.get_progress: Callable[[], float] = lambda: 0.0
        self._file = file
        self._pending = b""
        self._decoder: codecs.IncrementalDecoder | None = None
        read_some = getattr(file, "read1", file.read)
        blocks = iter(lambda: read_some(_BLOCK_BYTES), b"")
        self._prefetcher = Prefetcher(blocks, depth=16, may_block=True) if live else None

    @property
    def at_end(self) -> bool:
        """Whether every byte is known to have been consumed."""
        return self.exhausted and not self._pending

    def stop_prefetching(self) -> None:
        """Stop the prefetch thread."""
        if self._prefetcher:
            self._prefetcher.close()

    def transcode_to_utf8(self, encoding: str) -> None:
        """Transcode the remaining bytes from `encoding` to UTF-8."""
        self._decoder = codecs.getincrementaldecoder(encoding)()
        self._pending = self._decoder.decode(self._pending).encode()
        self.size = None

    def _read_block(self, limit: int, timeout: float | None = None) -> bytes:
        """Read about `limit` bytes, or those available. Return b"" at EOF or on timeout."""
        while not self.exhausted:
            data = (
                self._read_available_bytes(self._prefetcher, limit, timeout)
                if self._prefetcher
                else self._file.read(limit)
            )
            if data is None:
                break
            self.exhausted = not data
            if self._decoder:
                data = self._decoder.decode(data, self.exhausted).encode()
            if data:
                return data
        return b""

    @staticmethod
    def _read_available_bytes(
        prefetcher: Prefetcher[bytes], limit: int, timeout: float | None
    ) -> bytes | None:
        blocks: list[bytes] = []
        try:
            while limit > 0 and (block := prefetcher.get_item(0 if blocks else timeout)):
                blocks.append(block)
                limit -= len(block)
        except StopIteration:
            return b"".join(blocks)
        return b"".join(blocks) or None

    def peek(self, count: int, timeout: float | None = None) -> bytes:
        """Return the next `count` bytes without consuming them: fewer at EOF or after `timeout`."""
        blocks, length = [self._pending], len(self._pending)
        deadline = time.monotonic() + (timeout or 0)
        while length < count:
            remaining_seconds = None if timeout is None else max(deadline - time.monotonic(), 0)
            # Reads are bounded, so that a corrupt length field allocates no more than the file's size.
            if not (block := self._read_block(min(count - length, 64 << 20), remaining_seconds)):
                break
            blocks.append(block)
            length += len(block)
        self._pending = b"".join(filter(None, blocks))
        return self._pending[:count]

    def read(self, count: int = -1, /) -> bytes:
        """Return `count` bytes, or fewer at EOF."""
        data = self.peek(count if count >= 0 else sys.maxsize)
        self._pending = self._pending[len(data) :]
        self.offset += len(data)
        return data

    def read_available_bytes(self, limit: int, unit: int = 1) -> bytes:
        """Return up to `limit` bytes, a multiple of `unit`. A live stream blocks only for the first unit."""
        if self.live:
            self.peek(unit)
            limit = max(len(self.peek(limit, timeout=0)) // unit, 1) * unit
        return self.read(limit)

    def read_records(self, limit: int, record_bytes: int) -> np.ndarray:
        """Return up to `limit` records as a writable 1-d uint8 array. A partial record implies EOF."""
        if self.size is None:
            return np.frombuffer(
                self.read_available_bytes(limit * record_bytes, record_bytes), np.uint8
            ).copy()
        self.skip_to_offset(self.offset)
        data = np.empty(min(limit * record_bytes, self.size - self.offset), np.uint8)
        filled_bytes = 0
        while filled_bytes < len(data) and (count := self._file.readinto(data[filled_bytes:].data)):
            filled_bytes += count
        self.offset += filled_bytes
        return data[:filled_bytes]

    def skip_to_offset(self, offset: int) -> None:
        if self.size is None:
            while self.offset < offset and self.read(min(offset - self.offset, _BLOCK_BYTES)):
                pass
        else:
            self._file.seek(offset)
            self._pending, self.offset, self.exhausted = b"", offset, False

    def get_seekable_file(self, resources: ExitStack) -> BinaryIO:
        """Return a file positioned at the next byte: a temporary copy if the stream is not seekable."""
        if self.size is not None:
            set_read_ahead(self._file, False)
            self.skip_to_offset(self.offset)
            return self._file
        copy = resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        shutil.copyfileobj(self, copy, _BLOCK_BYTES)
        copy.seek(0)
        return copy


def open_stream(source: Source, resources: ExitStack) -> ByteStream:
    """Open `source`, decompressing it if necessary, and register it with `resources` for closing."""
    file = resources.enter_context(source.open())
    if source.is_pipe:
        _enlarge_pipe_buffer(file)
        stream = ByteStream(file, live=True)
    else:
        set_read_ahead(file, True)
        size = source.size
        stream = ByteStream(file, size=size if file.seekable() else None)
    resources.callback(stream.stop_prefetching)
    decompress = _DECOMPRESSORS.get(stream.peek(3))
    if decompress and source.normalized_name.suffix not in _HEADERLESS_SUFFIXES:
        stream = ByteStream(decompress(stream), live=source.is_pipe)
        resources.callback(stream.stop_prefetching)
    if not source.is_pipe and size:
        stream.get_progress = lambda: file.tell() / size
    return stream


def _enlarge_pipe_buffer(file: io.IOBase | BinaryIO) -> None:
    """Enlarge the pipe buffer: at the default 64 KiB, the writer blocks while another thread has the GIL."""
    if sys.platform == "linux":
        import fcntl

        with suppress(OSError):
            fcntl.fcntl(file.fileno(), fcntl.F_SETPIPE_SZ, _BLOCK_BYTES)
