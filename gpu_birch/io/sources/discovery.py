"""Expand files, directories, globs, URLs and "-" into a list of sources without duplicates."""

import glob
import json
import os
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from gpu_birch.io.errors import InputError, format_names
from gpu_birch.io.sources import tables
from gpu_birch.io.sources.paths import AnyPath, Url, parse_path
from gpu_birch.io.sources.signature import is_model_file
from gpu_birch.io.sources.source import Source

_ZARR_MARKERS = {"zarr.json", ".zarray", ".zgroup"}
# Names of files that contain no rows: documentation, code, configuration, checksums and images.
_NON_DATA_NAME = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation|changelog|makefile|dockerfile|\w+sums|thumbs\.db|~\$)"
    r"((?<=\$).*|\.txt)?|.*\.(md|rst|pdf|docx?|html?|names|py|pyc|ipynb|sh|r|sql|ya?ml|toml|ini|cfg|cff|lock"
    r"|log|crc|md5|sha\d+|png|jpe?g|gif|svg)",
    re.IGNORECASE,
)
_MAX_CONFIG_BYTES = 1 << 20


def find_sources(inputs: Iterable[str | os.PathLike[str]]) -> tuple[list[Source], list[str]]:
    """Return the sources of `inputs` in order, and notices that name the skipped files."""
    collector = _SourceCollector()
    for item in inputs:
        collector.add_input(os.fspath(item))
    if not collector.sources:
        raise InputError("inputs is empty: expected at least one file, directory, glob or URL")
    skipped_paths = {"non-data files": collector.non_data_paths, "duplicate paths": collector.duplicate_paths}
    notices = [
        f"skipped {kind}: {format_names(list(map(str, paths)))}"
        for kind, paths in skipped_paths.items()
        if paths
    ]
    if len(collector.sources) > 1:  # A single file is read even if its table's manifest no longer lists it.
        collector.reject_outdated_files()
    return collector.sources, notices


class _SourceCollector:
    def __init__(self) -> None:
        self.sources: list[Source] = []
        self.non_data_paths: list[AnyPath] = []
        self.duplicate_paths: list[AnyPath] = []
        self._visited: set[Hashable] = set()
        self._unverified_paths: list[AnyPath] = []  # Sources that no table manifest supplied.

    def add_input(self, name: str) -> None:
        if name == "-":
            if Source(None) in self.sources:
                raise InputError("'-' is given twice, but standard input can be read only once")
            self.sources.append(Source(None))
            return
        previous_count = len(self.sources) + len(self.duplicate_paths)
        for path in _expand_input(name):
            self._unverified_paths += self._collect_files(path, in_directory=False)
        if len(self.sources) + len(self.duplicate_paths) == previous_count:
            raise InputError(
                f"{parse_path(name)} contains no file in a supported format: expected a suffix such as "
                ".parquet, .csv or .npy"
            )

    def _collect_files(self, path: AnyPath, in_directory: bool) -> Iterator[AnyPath]:
        """Add the sources at or below `path`, and yield those that no table manifest supplied."""
        children = sorted(path.iterdir(), key=_get_natural_sort_key) if path.is_dir() else None
        names = {child.name for child in children or []}
        if children is None or names & _ZARR_MARKERS:
            if (not in_directory or self._is_data_file(path)) and self._mark_visited(path):
                self.sources.append(Source(path))
                yield path
        elif self._mark_visited(path):
            if (table_files := tables.list_current_files(path, names)) is not None:
                self.sources += [Source(file) for file in table_files if self._mark_visited(file)]
                return
            for child in children:
                # Skip marker files such as Spark's _SUCCESS and macOS's ._name.
                if not child.name.startswith((".", "_")) and not _is_link_to_ancestor(child):
                    yield from self._collect_files(child, in_directory=True)

    def _mark_visited(self, path: AnyPath) -> bool:
        """Record `path`, and return whether this is the first visit to its inode or URL."""
        identity: Hashable = path
        if isinstance(path, Path):
            stat = path.stat()
            identity = (stat.st_dev, stat.st_ino) if stat.st_ino else path.resolve()
        if identity in self._visited:
            self.duplicate_paths.append(path)
            return False
        self._visited.add(identity)
        return True

    def _is_data_file(self, path: AnyPath) -> bool:
        """Classify a file in a directory. An unknown type raises, since skipping it could lose rows."""
        source = Source(path)
        if _NON_DATA_NAME.fullmatch(path.name) or (source.suffix == ".json" and _is_json_config(source)):
            self.non_data_paths.append(path)
            return False
        if not source.format and not is_model_file(path):
            raise InputError(
                f"{path} may contain rows, but its suffix names no supported format: move it out of the "
                f"directory, or name the files to read{_suggest_selection(path.parent)}"
            )
        return bool(source.format)

    def reject_outdated_files(self) -> None:
        """Raise if a glob or a subdirectory matched a file that its table's manifest does not list."""

        @cache
        def read_manifest(directory: AnyPath) -> set[AnyPath] | None:
            with suppress(PermissionError):
                names = [name for name in tables.MARKERS if (directory / name).exists()]
                if (table_files := tables.list_current_files(directory, names)) is not None:
                    return set(table_files)
            return None

        for path in self._unverified_paths:
            if isinstance(path, Url) and path.is_http:
                continue
            path = path if isinstance(path, Url) else path.parent.resolve() / path.name
            for directory in path.parents:
                if (manifest := read_manifest(directory)) is not None and path not in manifest:
                    raise InputError(
                        f"{path} is in the table {directory}, which does not list it as current: "
                        "pass the table's directory, or copy the files to read out of it"
                    )


def _expand_input(name: str) -> list[AnyPath]:
    if not name:
        raise InputError("an input name is empty: expected a file, directory, glob or URL")
    path = parse_path(name)
    if path.exists():
        return [path]
    matches = path.glob() if isinstance(path, Url) else map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
    paths: list[AnyPath] = sorted(matches, key=_get_natural_sort_key)
    if not paths:
        if isinstance(path, Url) and path.is_http and _has_zarr_metadata(path):
            raise InputError(
                f"{path} is a Zarr store on a server without index pages: copy it, or read it through s3://"
            )
        raise InputError(f"{path}: no such file or directory")
    # "**" matches both a directory and its descendants.
    matched_paths = set(paths)
    return [path for path in paths if matched_paths.isdisjoint(path.parents)]


def _has_zarr_metadata(url: Url) -> bool:
    with suppress(PermissionError):  # A signed query is valid for one path only.
        return any((url / name).exists() for name in _ZARR_MARKERS)
    return False


def _suggest_selection(directory: AnyPath) -> str:
    """Return the end of an error message: a glob for the most frequent data suffix in `directory`."""
    paths: list[AnyPath] = list(directory.iterdir())
    suffix_counts = Counter(
        path.suffix
        for path in sorted(paths, key=str)
        if Source(path).format and path.is_file() and not _NON_DATA_NAME.fullmatch(path.name)
    )
    if not suffix_counts:
        return " and pass --format"
    return f", as in '{directory}/*{suffix_counts.most_common(1)[0][0]}'"


def _is_link_to_ancestor(path: AnyPath) -> bool:
    return (
        isinstance(path, Path) and path.is_symlink() and path.parent.resolve().is_relative_to(path.resolve())
    )


def _is_json_config(source: Source) -> bool:
    """Return whether `source` is one small JSON object. Records are an array, or one object per line."""
    with source.open() as file:
        text = file.read(_MAX_CONFIG_BYTES)
    with suppress(ValueError, RecursionError):
        return isinstance(json.loads(text), dict)
    return False


def _get_natural_sort_key(path: AnyPath) -> tuple[list[Any], str]:
    """Return a key that sorts part-2 before part-10."""
    tokens = re.split(r"([0-9]+)", str(path))
    return [int(token) if index % 2 else token for index, token in enumerate(tokens)], str(path)
