"""The top level of `deduplicate`: spool each block of rows until it is classified, and then write it."""

from contextlib import ExitStack, closing

import numpy as np
import pyarrow as pa

from gpu_birch.cli import display
from gpu_birch.cli.curation.command import CurationCommand
from gpu_birch.cli.curation.job import CurationJob, filter_table
from gpu_birch.host.deduplication import DuplicateFinder, Duplicates
from gpu_birch.io.chunks.passthrough import append_result_columns
from gpu_birch.io.errors import format_count
from gpu_birch.io.output.spool import TableSpool, get_scratch_parent
from gpu_birch.io.output.writers import WriteTable, to_arrow_array
from gpu_birch.io.sources.paths import AnyPath


def run_deduplicate(command: CurationCommand, similarity: float, duplicates_path: AnyPath | None) -> None:
    job = CurationJob(command, {"--duplicates": duplicates_path} if duplicates_path else {})
    centers, scratch_directory = job.model._get_solution().centers, get_scratch_parent(job.output)
    # A progress bar would interleave with rows that are streamed to the terminal.
    quiet = command.quiet or not job.output
    with ExitStack() as resources:
        dataset = resources.enter_context(job.open_dataset())
        finder = DuplicateFinder(
            centers, similarity, job.model._compute_device, dataset.n_rows, scratch_directory
        )
        resources.callback(finder.close)
        splitter = _RowSplitter(
            resources.enter_context(closing(TableSpool(scratch_directory))),
            resources.enter_context(job.open_writer(job.output)),
            resources.enter_context(job.open_writer(duplicates_path)) if duplicates_path else None,
        )
        chunks = resources.enter_context(display.read_with_progress("Deduplicating", dataset, quiet))
        for table, row_indices, rows in job.map_valid_rows(finder.stage_rows, chunks, "cosine"):
            splitter.add_rows(table, row_indices)
            splitter.write_decided_rows(finder.add_rows(rows, row_indices), finder.pending_row_count)
        splitter.write_decided_rows(finder.decide_pending_rows(), 0)
    fields = {
        "rows_written": splitter.kept_count,
        "rows_removed": splitter.removed_count,
        "duplicates": duplicates_path and str(duplicates_path),
    }
    removed = f"{format_count(splitter.removed_count, 'row')} with a similarity of at least {similarity:g}"
    lines = {
        "Kept": f"{job.output}: {splitter.kept_count:,} of {format_count(job.row_count, 'row')}",
        "Removed": f"{duplicates_path}: {removed}" if duplicates_path else removed,
    }
    job.print_result(fields, lines)


class _RowSplitter:
    """Queues rows until they are classified, and then writes each as kept or as removed."""

    def __init__(self, spool: TableSpool, write_kept: WriteTable, write_removed: WriteTable | None) -> None:
        self._spool, self._write_kept, self._write_removed = spool, write_kept, write_removed
        self._row_indices: list[np.ndarray] = []  # Input indices of the queued rows.
        self._queued_count = self.kept_count = self.removed_count = 0

    def add_rows(self, table: pa.Table, row_indices: np.ndarray) -> None:
        self._spool.append_table(table)
        self._row_indices.append(row_indices)
        self._queued_count += len(table)

    def write_decided_rows(self, duplicates: Duplicates, pending_row_count: int) -> None:
        """Write all queued rows except the last `pending_row_count`. `duplicates` lists the removed rows."""
        if self._queued_count == pending_row_count:
            return
        row_indices, start, first_duplicate = np.concatenate(self._row_indices), 0, 0
        is_removed = np.isin(row_indices, duplicates.row)
        for table in self._spool.pop_tables(pending_row_count):
            mask = is_removed[start : start + len(table)]
            part = slice(first_duplicate, first_duplicate + int(mask.sum()))
            self._write_kept(filter_table(table, ~mask))
            if self._write_removed:
                columns = {
                    name: to_arrow_array(values[part]) for name, values in duplicates._asdict().items()
                }
                self._write_removed(append_result_columns(filter_table(table, mask), columns))
            start, first_duplicate = start + len(table), part.stop
        self._row_indices, self._queued_count = [row_indices[start:]], pending_row_count
        self.kept_count += start - first_duplicate
        self.removed_count += first_duplicate
