"""Read one version of a remote file, and resume after a dropped connection."""

import io
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import xxhash

from gpu_birch.io.sources.http import check_response
from gpu_birch.io.sources.remote_errors import VersionMismatchError

# A small buffer limits the bytes fetched from unused Parquet columns. Longer reads bypass it.
_BUFFER_BYTES = 1 << 14
_SKIP_BYTES = 1 << 20
_MAX_READ_AHEAD_BYTES = 16 << 20  # The allocator does not reuse larger buffers.
# The read-ahead size is this multiple of the bytes read sequentially, so a header read fetches few bytes.
_READ_AHEAD_FACTOR = 7
# Keys of fsspec's file info whose value changes with the content, the most reliable first.
_VERSION_KEYS = (
    *("ETag", "etag", "generation", "blob_id", "CRC"),
    *("Last-Modified", "last_modified", "mtime", "modify", "modificationTime"),
)


class RemotePath(Protocol):
    """The subset of the `paths.Url` interface that a download uses."""

    protocol: str
    is_http: bool

    @property
    def filesystem(self) -> Any: ...
    @property
    def key(self) -> str: ...
    def get_metadata(self) -> dict[str, Any]: ...
    def fetch_metadata(self) -> dict[str, Any]: ...
    def run_request[T](self, request: Callable[[], T]) -> T: ...


def open_binary(path: Path | RemotePath) -> BinaryIO:
    """Open `path` for reading. It is seekable unless an HTTP server lacks range requests or validators."""
    return path.open("rb") if isinstance(path, Path) else io.BufferedReader(_Download(path), _BUFFER_BYTES)


def set_read_ahead(file: Any, enabled: bool) -> None:
    """Declare whether `file` will be read sequentially. A URL is then fetched in fewer, larger requests."""
    if isinstance(download := getattr(file, "raw", None), _Download):
        download.is_read_ahead_enabled = enabled


def get_version(metadata: dict[str, Any]) -> str:
    """Return the version identifier in fsspec's file info, or "" if the server provides none."""
    return next((str(metadata[key]).strip('"') for key in _VERSION_KEYS if metadata.get(key)), "")


def _pin_hub_revision(filesystem: Any, key: str) -> str:
    """Replace the branch in a Hugging Face path by its commit, since metadata requests are rate-limited."""
    from huggingface_hub import HfApi

    path = filesystem.resolve_path(key)
    api = HfApi(filesystem.endpoint, filesystem.token)
    commit = api.repo_info(path.repo_id, repo_type=path.repo_type, revision=path.revision).sha
    type_prefix = "" if path.repo_type == "model" else f"{path.repo_type}s/"
    return f"{type_prefix}{path.repo_id}@{commit}/{path.path_in_repo}"


class _Download(io.RawIOBase):
    """Fetches byte ranges on demand, and returns only bytes of the version that `url` has cached."""

    def __init__(self, url: RemotePath) -> None:
        self._file: Any = None
        self._url, self._metadata = url, url.get_metadata()
        self._size: int | None = self._metadata.get("size")
        self.is_read_ahead_enabled = False
        self._buffer, self._buffer_offset = memoryview(b""), 0
        self._sequential_bytes = 0  # Bytes fetched since the last seek outside the buffer.
        self._position = 0
        self._is_version_pinned = False  # If False, the metadata is requested again after each fetch.
        self._stream_hash = xxhash.xxh3_64()  # The hash of all fetched bytes, if the file is not seekable.
        self._is_seekable = self._size is not None
        if url.is_http and self._size:
            # Without a validator, ranges of different versions are indistinguishable.
            has_validator = bool(get_version(self._metadata))
            self._is_seekable = has_validator and self._run_request(self._probe_range_support)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._is_seekable

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._size or 0)[whence], 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        # A traceback may reference this frame, and since Python 3.15 `read` fails while a view exists.
        with memoryview(buffer).cast("B") as target:
            offset = self._position - self._buffer_offset
            if not 0 <= offset < len(self._buffer):
                is_sequential = offset == len(self._buffer)
                self._sequential_bytes = self._sequential_bytes + offset if is_sequential else 0
                self._refill_buffer(len(target))
                offset = 0
            data = self._buffer[offset : offset + len(target)]
            target[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _refill_buffer(self, byte_count: int) -> None:
        if self.is_read_ahead_enabled:
            byte_count = max(
                byte_count, min(_READ_AHEAD_FACTOR * self._sequential_bytes, _MAX_READ_AHEAD_BYTES)
            )
        if self._size is not None:
            byte_count = min(byte_count, self._size - self._position)
        self._buffer, self._buffer_offset = memoryview(b""), self._position
        if byte_count > 0:
            self._buffer = memoryview(self._run_request(partial(self._fetch_bytes, byte_count)))

    def _run_request[T](self, request: Callable[[], T]) -> T:
        def run_attempt() -> T:
            try:
                return request()
            except BaseException:
                self._close_connection()
                raise

        return self._url.run_request(run_attempt)

    def _probe_range_support(self) -> bool:
        """Request the last byte, since the Accept-Ranges header is optional."""
        try:
            self._read_range(self._metadata["size"] - 1, 1)
        except ValueError:  # fsspec raises this if the server ignored the Range header.
            self._close_connection()
            return False
        return True

    def _fetch_bytes(self, byte_count: int) -> bytes:
        data = (
            self._read_range(self._position, byte_count)
            if self._is_seekable
            else self._read_stream(byte_count)
        )
        if not self._is_version_pinned:
            self._check_version(self._url.fetch_metadata())
        if not data and self._size is not None:
            raise ConnectionError(f"the response ended at byte {self._position:,} of {self._size:,}")
        if not self._is_seekable:
            self._stream_hash.update(data)
        return data

    def _read_range(self, offset: int, byte_count: int) -> bytes:
        if self._file is None:
            self._file = self._open_connection(cache_type="none")
        self._file.seek(offset)
        try:
            return self._file.read(byte_count)
        except OSError as error:
            if type(error).__name__ == "FileExpired":  # s3fs raises this when If-Match fails.
                raise VersionMismatchError(f"expected ETag {get_version(self._metadata)}") from None
            raise

    def _read_stream(self, byte_count: int) -> bytes:
        if self._file is None:
            self._file = self._open_connection(block_size=0)
            prefix_hash = xxhash.xxh3_64()
            while (remaining := self._position - self._file.tell()) and (
                data := self._file.read(min(remaining, _SKIP_BYTES))
            ):
                prefix_hash.update(data)
            if remaining:
                raise ConnectionError(
                    f"the response ended {remaining:,} bytes before byte {self._position:,}"
                )
            if prefix_hash.digest() != self._stream_hash.digest():
                raise VersionMismatchError(f"its first {self._position:,} bytes differ after reconnecting")
        return self._file.read(byte_count)

    def _open_connection(self, **options: Any) -> Any:
        filesystem, key, protocol = self._url.filesystem, self._url.key, self._url.protocol
        is_hub_repository = protocol == "hf" and not key.startswith("buckets/")
        if is_hub_repository:
            key = _pin_hub_revision(filesystem, key)
        if self._url.is_http:  # aiohttp calls `raise_for_status` with each final response.
            options |= {"size": self._size, "raise_for_status": partial(check_response, self._metadata)}
        file = filesystem.open(key, "rb", **options)
        # s3fs makes each request conditional on the ETag in `details`.
        if has_pinned_details := is_hub_repository or protocol in ("s3", "s3a"):
            self._check_version(file.details)
        self._is_version_pinned = has_pinned_details or self._url.is_http
        return file

    def _check_version(self, metadata: dict[str, Any]) -> None:
        expected, actual = ((each.get("size"), get_version(each)) for each in (self._metadata, metadata))
        if actual != expected:
            raise VersionMismatchError(f"expected size and version {expected}, got {actual}")

    def _close_connection(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with suppress(OSError, RuntimeError):
                file.close()

    def close(self) -> None:
        self._close_connection()
        self._buffer = memoryview(b"")
        super().close()
