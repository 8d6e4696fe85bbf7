"""The top level of `predict`: label the inputs, and write the rows in input order or sorted by label."""

import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import click
import pyarrow as pa

from gpu_birch.cli import display
from gpu_birch.cli.labeling.centers import open_model_or_centers
from gpu_birch.cli.labeling.command import PredictCommand
from gpu_birch.cli.labeling.labeler import Labeler
from gpu_birch.cli.outputs import check_output, resolve_table_output
from gpu_birch.io.chunks.dataset import Dataset
from gpu_birch.io.errors import format_count
from gpu_birch.io.model_file.exclusions import format_skipped_rows
from gpu_birch.io.output.grouping import ClusterSorter, select_rows
from gpu_birch.io.output.partitions import has_other_files, write_partition
from gpu_birch.io.output.permissions import Permissions, read_permissions
from gpu_birch.io.output.writers import open_table_writer
from gpu_birch.io.sources.discovery import find_sources
from gpu_birch.io.sources.paths import AnyPath


def run_predict(command: PredictCommand) -> None:
    if command.partition:
        output, suffix = command.output, ".parquet"
    else:
        output, suffix = resolve_table_output(command.output, command.as_json, ".npy")
    sources, notices = find_sources(command.inputs)
    if output:
        inputs = [command.model_path, *(source.path for source in sources)]
        check_destination = _check_partition_directory if command.partition else check_output
        check_destination(output, inputs)
    saved = open_model_or_centers(command)
    if command.outlier_score:
        saved.require_coreset("--outlier-score")
    labeler = Labeler(command, saved.model)
    permissions = read_permissions(source.path for source in sources)
    read_options = saved.extend_read_options(command.read_options)
    with Dataset(
        sources, read_options, command.id_columns, saved.features, all_columns=command.copies_all_columns
    ) as dataset:
        display.print_notices(*notices, *dataset.notices)
        # A progress bar would interleave with rows that are streamed to the terminal.
        quiet = command.quiet or not (output or command.groups_rows)
        with display.read_with_progress("Labeling", dataset, quiet) as chunks:
            tables = labeler.label_chunks(chunks)
            if command.groups_rows:
                output_counts = _write_grouped_tables(tables, labeler, output, suffix, permissions)
            else:
                output_counts = {"rows_written": _write_tables(tables, output, suffix, permissions)}
    _print_predict_result(labeler, output, output_counts)


def _check_partition_directory(directory: AnyPath, inputs: list[AnyPath | None]) -> None:
    if directory.is_file() or has_other_files(directory):
        raise click.ClickException(
            f"{directory} contains unrelated files: --partition requires a new or empty directory"
        )
    target = directory.resolve()
    for path in inputs:
        if path and path.resolve().parent == target:
            raise click.ClickException(
                f"the output directory {directory} contains an input, {path}: choose another path"
            )
    check_output(directory / "clusters" if directory.is_dir() else directory, inputs)


def _write_tables(
    tables: Iterator[pa.Table], output: AnyPath | None, suffix: str, permissions: Permissions
) -> int:
    row_count = 0
    with open_table_writer(output, suffix, display.print_notices, permissions) as append_table:
        for table in tables:
            append_table(table)
            row_count += len(table)
    return row_count


def _write_grouped_tables(
    tables: Iterator[pa.Table],
    labeler: Labeler,
    output: AnyPath | None,
    suffix: str,
    permissions: Permissions,
) -> dict[str, int]:
    with (
        tempfile.TemporaryDirectory(
            prefix=".gpu-birch-", dir=_get_scratch_parent(output)
        ) as scratch_directory,
        closing(ClusterSorter(labeler.n_clusters, Path(scratch_directory, "spill"))) as sorter,
    ):
        for table in tables:
            sorter.add_table(table)
        grouped, row_count = sorter.iterate_sorted_tables(), labeler.row_count
        if labeler.row_selector:
            selected_rows = labeler.row_selector.get_selected_rows()
            grouped, row_count = select_rows(grouped, selected_rows), len(selected_rows)
        if output and labeler.command.partition:
            file_count = write_partition(
                grouped, sorter.byte_count, output, Path(scratch_directory), permissions
            )
            return {"rows_written": row_count, "files": file_count}
        return {"rows_written": _write_tables(grouped, output, suffix, permissions)}


def _get_scratch_parent(output: AnyPath | None) -> Path | None:
    """Return a directory on the output's file system, since the default may be small or a tmpfs."""
    if not isinstance(output, Path):
        return None
    if output.is_dir():  # `output` may be a mount point.
        return output
    return output.resolve().parent if output.is_file() or not output.exists() else None


def _print_predict_result(labeler: Labeler, output: AnyPath | None, output_counts: dict[str, int]) -> None:
    skipped = format_skipped_rows(labeler.skipped_counts, labeler.blank_line_count)
    if not output:
        if skipped:
            display.print_notices(f"skipped {skipped}")
        return
    fields: dict[str, Any] = {
        "output": str(output),
        "rows": labeler.row_count,
        "skipped_rows": labeler.skipped_counts.total(),
        "skipped_by_column": labeler.skipped_counts,
        "empty_rows": labeler.blank_line_count,
    }
    rows = format_count(labeler.row_count, "row")
    rows = f"{output_counts['rows_written']:,} of {rows}" if labeler.row_selector else rows
    files = f" in {format_count(output_counts['files'], 'file')}" if "files" in output_counts else ""
    display.print_result(
        fields | output_counts,
        {"Labels": f"{output}: {rows}{files}", "Skipped": skipped},
        labeler.command.as_json,
    )
