"""A queue of table rows in a temporary file, for rows whose destination is determined later."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from gpu_birch.io.sources.paths import AnyPath

_MIN_TABLE_BYTES = 4 << 20  # Smaller tables are concatenated, since each becomes a Parquet row group.


def get_scratch_parent(output: AnyPath | None) -> Path | None:
    """Return a directory on the output's file system, since the default may be small or a tmpfs."""
    if not isinstance(output, Path):
        return None
    if output.is_dir():  # `output` may be a mount point.
        return output
    return output.resolve().parent if output.is_file() or not output.exists() else None


class TableSpool:
    """A FIFO queue of rows with one schema. The OS deletes its temporary file even after a crash."""

    def __init__(self, directory: Path | None) -> None:
        self._file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
        self._table_sizes: list[int] = []  # The size in bytes of each table in the file.
        self._pending_tables: list[pa.Table] = []
        self._pending_bytes = self._row_count = 0

    def append_table(self, table: pa.Table) -> None:
        if self._pending_bytes >= _MIN_TABLE_BYTES:
            start = self._file.tell()
            with pa.ipc.new_stream(self._file, table.schema) as writer:
                writer.write_table(pa.concat_tables(self._pending_tables))
            self._table_sizes.append(self._file.tell() - start)
            self._pending_tables, self._pending_bytes = [], 0
        if len(table) or not self._pending_tables:
            self._pending_tables.append(table)
            self._pending_bytes += table.nbytes
            self._row_count += len(table)

    def pop_tables(self, retained_row_count: int = 0) -> Iterator[pa.Table]:
        """Remove and yield all rows except the last `retained_row_count`, which must fit in memory."""
        remaining_count, retained_tables = self._row_count - retained_row_count, []
        for table in self._read_tables():
            count = min(remaining_count, len(table))
            yield table[:count]
            remaining_count -= count
            if count < len(table):
                retained_tables.append(table[count:])
        for table in retained_tables:
            self.append_table(table)

    def close(self) -> None:
        self._file.close()

    def _read_tables(self) -> Iterator[pa.Table]:
        """Yield every table, and reset the file, whose space is reused."""
        self._file.seek(0)
        for size in self._table_sizes:
            buffer = pa.allocate_buffer(size)
            self._file.readinto(buffer)
            yield pa.ipc.open_stream(buffer).read_all()
        if self._pending_tables:
            yield pa.concat_tables(self._pending_tables)
        self._file.seek(0)
        self._table_sizes, self._pending_tables = [], []
        self._pending_bytes = self._row_count = 0
