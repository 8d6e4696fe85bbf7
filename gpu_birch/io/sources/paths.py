"""Local paths and URLs behind one interface."""

import errno
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote, urlsplit

from gpu_birch.io.sources import http
from gpu_birch.io.sources.credentials import hide_credentials, redact_fsspec_logs
from gpu_birch.io.sources.downloads import get_version, open_binary, set_read_ahead
from gpu_birch.io.sources.remote_errors import retry_transient_errors, translate_error

_PROTOCOL = re.compile(r"([a-zA-Z][a-zA-Z0-9+]+::)*[a-zA-Z][a-zA-Z0-9+.-]+://")
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "hf": "hf", "http": "http", "https": "http"}
_ARCHIVE_PROTOCOLS = ("zip", "tar")
# These protocols are retried by a lower layer: the client library, or the archive's download.
_SELF_RETRYING_PROTOCOLS = ("gs", "gcs", "hf", "abfs", "az", *_ARCHIVE_PROTOCOLS)


def parse_path(name: "str | os.PathLike[str] | Url") -> "Path | Url":
    """Return a `Url` if `name` begins with a protocol such as s3://, and otherwise a `Path`."""
    if isinstance(name, str) and name.startswith("file://"):
        return Path(unquote(name.removeprefix("file://")))
    if isinstance(name, str) and _PROTOCOL.match(name):
        return Url(name)
    return name if isinstance(name, Url) else Path(name)


class Url:
    """A file or directory on an fsspec file system, with a subset of the interface of `Path`.

    Its string form and its errors omit credentials. Its metadata is fetched once and cached, and
    downloads read the cached version or fail.

    Attributes
    ----------
    address : str
        The complete URL, including credentials.
    """

    def __init__(self, address: str) -> None:
        self.address = address
        # In zip://inner.csv::s3://bucket/outer.zip, the path is inner.csv and the tail starts at "::".
        start = match.end() if (match := _PROTOCOL.match(address)) else 0
        self.protocol = address[:start].removesuffix("://").rpartition("::")[2].lower()
        self.is_http = self.protocol in ("http", "https")
        end = re.compile(r"\?|$" if self.is_http else r"::|$").search(address, start)
        stop = end.start() if end else None
        self._prefix, self._path, self._tail = address[:start], address[start:stop], address[stop:]

    def __str__(self) -> str:
        return hide_credentials(self.address.replace(" ", "%20") if self.is_http else self.address)

    def __repr__(self) -> str:
        return f"Url({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Url) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __reduce__(self) -> tuple[Any, ...]:
        return Url, (self.address,)

    @property
    def _identity(self) -> tuple[str, str, str]:
        return self._prefix, self._path.rstrip("/"), self._tail

    @property
    def name(self) -> str:
        return PurePosixPath(hide_credentials("://" + self._path)[3:]).name

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> "Url":
        return self._replace_path(self._path.rstrip("/").rpartition("/")[0])

    @property
    def parents(self) -> list["Url"]:
        """The ancestor directories, up to the bucket or the server."""
        return [self.parent, *self.parent.parents] if "/" in self._path.strip("/") else []

    def __truediv__(self, name: str) -> "Url":
        return self._replace_path(f"{self._path.rstrip('/')}/{name}" if self._path else name)

    def with_name(self, name: str) -> "Url":
        return self.parent / name

    def resolve(self) -> "Url":
        return self

    absolute = resolve

    def _replace_path(self, path: str) -> "Url":
        other = Url(self._prefix + path + self._tail)
        if "filesystem" in vars(self):  # Reuse the file system, so that an archive's index is read only once.
            other.filesystem = self.filesystem
        return other

    @cached_property
    def filesystem(self) -> Any:
        """The fsspec file system for reading, with its own retries disabled where that is possible."""
        redact_fsspec_logs()
        protocols = re.findall(r"(?:^|::)([a-z0-9]+)(?=://)", self.address.lower())
        try:
            if self.protocol in _ARCHIVE_PROTOCOLS and _PROTOCOL.match(self._tail[2:]):
                return self._open_remote_archive(parse_path(self._tail[2:]))
            with self.translate_errors():
                return self._create_filesystem(protocols)
        except ImportError as error:
            extras = ",".join(_EXTRAS[name] for name in protocols if name in _EXTRAS)
            advice = f"pip install 'gpu_birch[{extras}]'" if extras else error
            raise ImportError(f"{self} requires a library that is not installed: {advice}") from None

    def _create_filesystem(self, protocols: list[str]) -> Any:
        import fsspec

        if self._prefix.lower() in ("http://", "https://"):  # `url_to_fs` would split a query at "::".
            return fsspec.filesystem(self.protocol, **http.get_http_options())
        if self._prefix in ("s3://", "s3a://"):
            user_config = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
            config = user_config | {"retries": {"total_max_attempts": 1}}
            filesystem = fsspec.url_to_fs(self.address, config_kwargs=config)[0]
            filesystem.retries = 1  # s3fs counts total attempts, so 1 disables retries.
            return filesystem
        options = {name: http.get_http_options() for name in protocols if name in ("http", "https")}
        return fsspec.url_to_fs(self.address, **options)[0]

    def _open_remote_archive(self, archive: "Path | Url") -> Any:
        """Read `archive` through `open_binary`, which checks its version and retries requests."""
        import fsspec

        file = open_binary(archive)
        set_read_ahead(file, True)
        if not file.seekable():
            with file as download, tempfile.TemporaryFile() as copy:
                shutil.copyfileobj(download, copy)
                copy.seek(0)
                # GzipFile infers its mode from the file object's mode.
                file = os.fdopen(os.dup(copy.fileno()), "rb")
        options = (
            {"compression": fsspec.utils.infer_compression(archive.name)} if self.protocol == "tar" else {}
        )
        with self.translate_errors():
            return fsspec.filesystem(self.protocol, fo=file, skip_instance_cache=True, **options)

    @property
    def key(self) -> str:
        """The path within `filesystem`."""
        if self.is_http:
            return http.encode_url(f"{self.protocol}://{self._path}{self._tail}")
        from fsspec.core import strip_protocol

        return strip_protocol(f"{self.protocol}://{self._path}")

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Convert any error of a file system library to an `OSError` without credentials."""
        try:
            yield
        except ImportError:
            raise
        except Exception as error:
            # fsspec raises FileNotFoundError from any failure of an HTTP metadata request.
            is_wrapped = self.is_http and isinstance(error, FileNotFoundError)
            cause = error.__cause__ if is_wrapped and error.__cause__ else error
            raise translate_error(cause, self.address, str(self)) from None

    def run_request[T](self, request: Callable[[], T]) -> T:
        """Call `request` with error translation, and retry it unless a lower layer already does."""
        _ = self.filesystem  # Create it outside the retry loop, since opening an archive also retries.
        run_attempt = self.translate_errors()(request)
        return (
            run_attempt()
            if self.protocol in _SELF_RETRYING_PROTOCOLS
            else retry_transient_errors(run_attempt)
        )

    def fetch_metadata(self) -> dict[str, Any]:
        """Request fsspec's file info, bypassing every cache. Call it inside `run_request`."""
        self.filesystem.invalidate_cache()
        return self.filesystem.info(self.key)

    @cached_property
    def _metadata(self) -> dict[str, Any] | None:
        try:
            metadata = self.run_request(self.fetch_metadata)
        except FileNotFoundError:
            return None
        has_trailing_slash = self.is_http and (urlsplit(metadata["url"]).path or "/").endswith("/")
        is_index_page = has_trailing_slash and metadata.get("mimetype") == "text/html"
        return metadata | {"type": "directory"} if is_index_page else metadata

    def get_metadata(self) -> dict[str, Any]:
        """Return the cached file info, or raise FileNotFoundError."""
        if self._metadata is None:
            raise FileNotFoundError(errno.ENOENT, "no such file or directory", str(self))
        return self._metadata

    def invalidate_metadata(self) -> "Url":
        """Discard the cached metadata, and return `self`."""
        vars(self).pop("_metadata", None)
        return self

    def exists(self) -> bool:
        return self._metadata is not None

    def is_dir(self) -> bool:
        return self._metadata is not None and self._metadata["type"] == "directory"

    def is_file(self) -> bool:
        return self.exists() and not self.is_dir()

    @property
    def size(self) -> int | None:
        """The size in bytes, or None if the server does not report it."""
        return self.get_metadata().get("size")

    @property
    def version(self) -> str:
        """An identifier that changes with the content, or "" if the server provides none."""
        return get_version(self._metadata or {})

    def iterdir(self) -> list["Url"]:
        if self.is_http:
            return self._list_index_page()
        self.filesystem.invalidate_cache()
        directory, children = self.key.rstrip("/"), {}
        for entry in self.run_request(lambda: self.filesystem.ls(directory, detail=True)):
            name = entry["name"].removeprefix(directory).strip("/")
            if name and "/" not in name:  # An object store may list a directory as its own entry.
                children[name] = child = self / name
                if entry["type"] in ("file", "directory"):  # A link's entry does not describe its target.
                    child._metadata = entry
        return list(children.values())

    def _list_index_page(self) -> list["Url"]:
        html = self.run_request(lambda: self.filesystem.cat_file((self / "").key)).decode(errors="replace")
        links = http.parse_index_page(html, self.get_metadata()["url"])  # The URL after redirects.
        return [
            Url(f"{self._prefix}{self._path.rstrip('/')}/{name}?{query}") if query else self / name
            for name, query in links
        ]

    def glob(self) -> list["Url"]:
        """Return the URLs that match this URL as a pattern. Hidden files are excluded, as in a shell."""
        filesystem = self.filesystem
        literal_prefix = re.split(r"[*?\[]", self._path)[0]
        root = self._replace_path(literal_prefix.rpartition("/")[0])
        pattern = self._path.removeprefix(root._path).strip("/")
        if literal_prefix == self._path or (self.is_http and self._tail):
            return []
        if pattern == "**":
            return [root] if root.exists() else []
        if self.is_http:  # fsspec's listing mishandles relative links.
            return list(root._match_descendants(unquote(pattern).split("/")))
        filesystem.invalidate_cache()
        matches = self.run_request(lambda: filesystem.glob(self.key))
        names = [match.removeprefix(root.key).strip("/") for match in matches]
        return [root / name for name in names if "/." not in f"/{name}"]

    def _match_descendants(self, segments: list[str]) -> Iterator["Url"]:
        if not segments:
            yield self
            return
        if segments[0] == "**":
            yield from self._match_descendants(segments[1:])
        for child in self.iterdir() if self.is_dir() else []:
            if not child.name.startswith(".") and fnmatchcase(unquote(child.name), segments[0]):
                yield from child._match_descendants(segments if segments[0] == "**" else segments[1:])

    def upload_file(self, file: Path) -> None:
        """Replace the content with the local `file`. An object store makes the replacement atomic."""
        import fsspec

        _ = self.filesystem  # Raises ImportError with the extra to install.
        with self.translate_errors():
            # Use the library's default retries, which repeat only the failed part of a multipart upload.
            fsspec.url_to_fs(self.address)[0].put_file(str(file), self.key)
        self.invalidate_metadata()

    def unlink(self, missing_ok: bool = False) -> None:
        if self.invalidate_metadata().exists() or not missing_ok:
            self.run_request(lambda: self.filesystem.rm_file(self.key))
            self.invalidate_metadata()


AnyPath = Path | Url


def get_file_size(path: AnyPath) -> int:
    """Return the size in bytes, or 0 if a server does not report it."""
    return path.stat().st_size if isinstance(path, Path) else path.size or 0
