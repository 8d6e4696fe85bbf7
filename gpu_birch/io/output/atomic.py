"""Atomic replacement of files, and the lock that serializes their writers."""

import glob
import hashlib
import os
import secrets
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from gpu_birch.io.output.permissions import UNRESTRICTED, Permissions
from gpu_birch.io.sources.paths import AnyPath, Url, parse_path

_TOKEN_BYTES = 4
# Windows cannot replace or delete a file while another process has it open.
_RETRY_DELAY_SECONDS = (0.05, 0.2, 1, 3, 10) if os.name == "nt" else ()


@contextmanager
def open_atomic_writer(
    path: str | os.PathLike[str] | Url, permissions: Permissions = UNRESTRICTED
) -> Iterator[BinaryIO]:
    """Open a binary file that replaces `path` once the block ends without an error.

    Parameters
    ----------
    path : path-like or URL
        The destination. A symbolic link is followed. A device or a named pipe cannot be replaced,
        so it is written directly.
    permissions : Permissions, optional
        An upper bound on the mode, which is otherwise that of the replaced file or the default.

    Yields
    ------
    file : binary file
        A hidden file in the destination's directory or, for a URL, a temporary file to upload. It is
        removed if the block fails.
    """
    target = parse_path(path)
    if isinstance(target, Url):
        with tempfile.TemporaryDirectory() as directory:
            with (temporary_path := Path(directory, "upload")).open("wb") as file:
                yield file
            target.upload_file(temporary_path)
        return
    if target.exists() and not target.is_file():
        with target.open("wb") as file:
            yield file
        return

    target = target.resolve()
    temporary_path = target.with_name(_get_hidden_prefix(target) + secrets.token_hex(_TOKEN_BYTES) + ".tmp")
    try:
        with _create_file(temporary_path, target, permissions) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        _retry_while_open(lambda: temporary_path.replace(target))
    except OSError as error:
        if error.errno is not None and error.filename in (None, str(temporary_path)):
            error.filename = str(path)
        raise
    finally:
        with suppress(OSError):
            temporary_path.unlink()
    _sync_directory(target.parent)


def _create_file(path: Path, replaced_path: Path, permissions: Permissions) -> BinaryIO:
    """Create `path` with its final mode, since a descriptor that is opened before a chmod stays usable."""
    path.touch(exist_ok=False)  # Probe the default mode and group of new files in this directory.
    default = path.stat()
    path.unlink()
    if replaced_path.exists():
        replaced = replaced_path.stat()
        permissions = permissions.intersect(Permissions(replaced.st_mode & 0o777, replaced.st_gid))
    else:
        permissions = permissions.intersect(Permissions(default.st_mode & 0o777))
    mode = permissions.get_mode_for_group(default.st_gid)
    file = open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode))  # noqa: SIM115
    if mode & ~default.st_mode:  # The umask removed these bits.
        with suppress(OSError):
            path.chmod(mode)
    return file


def remove_file(path: AnyPath) -> None:
    """Delete `path` if it exists, and any temporary files of interrupted writes to it."""
    _retry_while_open(lambda: path.unlink(missing_ok=True))
    remove_temporary_files(path)


def remove_temporary_files(path: AnyPath) -> None:
    """Delete the temporary files of interrupted writes to `path`. The caller must hold its lock."""
    if isinstance(path, Path):
        target = path.resolve()
        for temporary_path in target.parent.glob(
            glob.escape(_get_hidden_prefix(target)) + "??" * _TOKEN_BYTES + ".tmp"
        ):
            with suppress(PermissionError):  # Another user owns the file, in a sticky directory.
                temporary_path.unlink(missing_ok=True)


@contextmanager
def lock_path(path: AnyPath, on_wait: Callable[[], None]) -> Iterator[None]:
    """Hold an exclusive lock on `path`, calling `on_wait` before blocking. A URL's lock is machine-local."""
    import filelock

    target = path.resolve()
    directory = target.parent if isinstance(target, Path) else Path(tempfile.gettempdir())
    # The empty lock file is never deleted, and every user who writes `path` must be able to open it.
    lock = filelock.FileLock(directory / (_get_hidden_prefix(target) + "write.lock"), mode=0o666)
    try:
        acquired_lock = lock.acquire(blocking=False)
    except filelock.Timeout:
        on_wait()
        acquired_lock = lock.acquire()
    with acquired_lock:
        yield


def _get_hidden_prefix(target: AnyPath) -> str:
    # A suffix could exceed the file system's name length limit, so the name is truncated and hashed.
    full_name = os.fsencode(target.name if isinstance(target, Path) else str(target))
    return f".{target.name[:40]}.{hashlib.sha256(full_name).hexdigest()[:16]}."


def _retry_while_open(operation: Callable[[], object]) -> None:
    for delay in _RETRY_DELAY_SECONDS:
        with suppress(PermissionError):
            operation()
            return
        time.sleep(delay)
    operation()


def _sync_directory(directory: Path) -> None:
    """Make the rename durable, on systems that can open a directory."""
    with suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
