"""Write rows that are sorted by label as a directory of Parquet files that can be filtered by cluster.

Each file and each row group contains a range of labels. Parquet's statistics record it, so that a reader
with a filter on `label` skips all other files and row groups.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby, pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa

from gpu_birch.io.output.grouping import LABEL, compute_cluster_boundaries
from gpu_birch.io.output.permissions import UNRESTRICTED, Permissions
from gpu_birch.io.output.writers import create_parquet_writer
from gpu_birch.io.sources.paths import AnyPath, Url

MAX_FILES = 256
_MIN_FILE_BYTES = 128 << 20
_ROW_GROUP_BYTES = 4 << 20
_FILE_NAME = re.compile(r"clusters-[0-9]{3}\.parquet")


def has_other_files(directory: AnyPath) -> bool:
    """Return whether `directory` contains entries other than an earlier partition and hidden files."""
    names = [path.name for path in directory.iterdir()] if directory.exists() else []
    return not all(name.startswith(".") or _FILE_NAME.fullmatch(name) for name in names)


def write_partition(
    tables: Iterable[pa.Table],
    byte_count: int,
    directory: AnyPath,
    scratch_directory: Path,
    permissions: Permissions = UNRESTRICTED,
) -> int:
    """Replace an earlier partition in `directory`, and return the number of files.

    Parameters
    ----------
    tables : iterable of Table
        Their total size is at most `byte_count`.
    scratch_directory : Path
        A private directory for incomplete files. If `directory` is local, it is on the same file system.
    """
    file_bytes = max(byte_count // MAX_FILES + 1, _MIN_FILE_BYTES)
    for file_index, groups in groupby(_assign_row_groups_to_files(tables, file_bytes), lambda item: item[0]):
        _, first = next(groups)
        with create_parquet_writer(
            scratch_directory / f"clusters-{file_index:03}.parquet", first.schema
        ) as writer:
            writer.write_table(first)
            for _, group in groups:  # noqa: B031
                writer.write_table(group)
    files = sorted(scratch_directory.glob("clusters-*"))
    if isinstance(directory, Path):
        directory.mkdir(exist_ok=True)
    for old_path in directory.iterdir() if directory.exists() else []:
        if _FILE_NAME.fullmatch(old_path.name):
            old_path.unlink()
    for file in files:
        if isinstance(target := directory / file.name, Url):
            target.upload_file(file)
        else:
            status = file.stat()
            file.chmod(status.st_mode & permissions.get_mode_for_group(status.st_gid))
            file.replace(target)
    return len(files)


def _assign_row_groups_to_files(
    tables: Iterable[pa.Table], file_bytes: int
) -> Iterator[tuple[int, pa.Table]]:
    """Yield row groups of complete clusters, each with the index of its file. No cluster spans two files."""
    file_index, written_bytes, last_label = 0, 0.0, None
    for table in tables:
        labels, row_bytes = table[LABEL].to_numpy(), table.nbytes / len(table)
        _, counts = np.unique(labels, return_counts=True)
        boundaries = compute_cluster_boundaries(counts, int(_ROW_GROUP_BYTES / row_bytes))
        for start, stop in pairwise(np.append(0, np.cumsum(counts))[boundaries]):
            if written_bytes >= file_bytes and labels[start] != last_label and file_index < MAX_FILES - 1:
                file_index, written_bytes = file_index + 1, 0.0
            written_bytes, last_label = written_bytes + (stop - start) * row_bytes, labels[stop - 1]
            yield file_index, table[start:stop]
