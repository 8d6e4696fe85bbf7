"""A Zarr store at a URL, read with the same version check and retries as any other remote file."""

import asyncio
from typing import Any
from urllib.parse import unquote

from zarr.abc.store import OffsetByteRequest, RangeByteRequest, SuffixByteRequest
from zarr.core.buffer import default_buffer_prototype
from zarr.storage import MemoryStore

from gpu_birch.io.sources.downloads import open_binary
from gpu_birch.io.sources.paths import AnyPath, Url, get_file_size


class RemoteZarrStore(MemoryStore):
    """A read-only snapshot of a listing. `MemoryStore` handles key lookups; `get` downloads the values.

    An object that is replaced or deleted after the listing raises, instead of giving other rows or
    Zarr's fill value.
    """

    def __init__(self, url: Url) -> None:
        self._files = _list_files(url, "")
        super().__init__(dict[str, Any](self._files), read_only=True)

    async def get(self, key: str, prototype: Any = None, byte_range: Any = None) -> Any:
        return await asyncio.to_thread(self.get_sync, key, prototype=prototype, byte_range=byte_range)

    def get_sync(self, key: str, *, prototype: Any = None, byte_range: Any = None) -> Any:
        if (path := self._files.get(key)) is None:
            return None
        start, stop = 0, get_file_size(path) or None
        match byte_range:
            case RangeByteRequest():
                start, stop = byte_range.start, byte_range.end
            case OffsetByteRequest():
                start = byte_range.offset
            case SuffixByteRequest():
                start = -byte_range.suffix
        with open_binary(path) as file:
            if stop is None or not file.seekable():
                data = file.read()[start:stop]
            else:
                data = file.read(stop - file.seek(start if start >= 0 else max(stop + start, 0)))
        return (prototype or default_buffer_prototype()).buffer.from_bytes(data)


def _list_files(directory: Url, key_prefix: str) -> dict[str, AnyPath]:
    files: dict[str, AnyPath] = {}
    for child in directory.iterdir():
        key = key_prefix + (unquote(child.name) if child.is_http else child.name)
        files |= _list_files(child, f"{key}/") if child.is_dir() else {key: child}
    return files
