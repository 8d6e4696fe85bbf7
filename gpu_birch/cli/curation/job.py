"""The steps that `deduplicate` and `sample` share: validate outputs, read all columns, write a subset."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import click
import numpy as np
import pyarrow as pa

from gpu_birch.cli import display
from gpu_birch.cli.curation.command import CurationCommand
from gpu_birch.cli.outputs import TABLE_SUFFIXES, check_output
from gpu_birch.cli.saved_model import open_model
from gpu_birch.io.chunks.chunk import Chunk
from gpu_birch.io.chunks.dataset import Dataset
from gpu_birch.io.chunks.passthrough import PassthroughCaster
from gpu_birch.io.errors import InputError
from gpu_birch.io.model_file.exclusions import format_skipped_rows
from gpu_birch.io.output.permissions import read_permissions
from gpu_birch.io.output.writers import WriteTable, open_table_writer
from gpu_birch.io.sources.discovery import find_sources
from gpu_birch.io.sources.paths import AnyPath


class ValidRows(NamedTuple):
    """The valid rows of one chunk."""

    table: pa.Table  # Includes the non-feature columns.
    row_indices: np.ndarray  # int64 input row indices, which also count skipped rows.
    result: Any  # The return value of the function that was applied to the features.


class CurationJob:
    """Validates the output paths and loads the model. `extra_outputs` maps option names to paths."""

    def __init__(self, command: CurationCommand, extra_outputs: dict[str, AnyPath]) -> None:
        self.command = command
        self.output = None if str(command.output) == "-" else command.output
        self._sources, self._notices = find_sources(command.inputs)
        input_paths = [source.path for source in self._sources]
        outputs = ({"-o": self.output} if self.output else {}) | extra_outputs
        for option, path in outputs.items():
            if path.suffix.lower() not in TABLE_SUFFIXES:
                raise click.UsageError(
                    f"{option} must end in one of {', '.join(TABLE_SUFFIXES)}, got '{path}'"
                )
            check_output(path, [command.model_path, *input_paths])
        if len({str(path.resolve()) for path in outputs.values()}) < len(outputs):
            raise click.UsageError(
                f"{' and '.join(outputs)} must be different files, got '{self.output}' twice"
            )
        self._saved = open_model(command.model_path, command.device).ensure_centers(None, command.quiet)
        self.model, self._permissions = self._saved.model, read_permissions(input_paths)
        self.row_count = self._blank_line_count = 0
        self._skipped_counts: Counter[str] = Counter()

    @contextmanager
    def open_dataset(self) -> Iterator[Dataset]:
        read_options = self._saved.extend_read_options(self.command.read_options)
        with Dataset(self._sources, read_options, model=self._saved.features, all_columns=True) as dataset:
            display.print_notices(*self._notices, *dataset.notices)
            yield dataset

    def open_writer(self, path: AnyPath | None) -> AbstractContextManager[WriteTable]:
        suffix = path.suffix.lower() if path else ".jsonl" if self.command.as_json else ".csv"
        return open_table_writer(path, suffix, display.print_notices, self._permissions)

    def map_valid_rows(
        self, function: Callable[[np.ndarray], Any], chunks: Iterator[Chunk], metric: str
    ) -> Iterator[ValidRows]:
        """Apply `function`, which raises InvalidRowError, to the features of each chunk with valid rows."""
        caster, skip_invalid = PassthroughCaster(), self.command.read_options.skip_invalid
        for chunk in chunks:
            result, valid_mask = chunk.apply_to_valid_rows(
                lambda rows: function(rows.X), metric, skip_invalid
            )
            row_indices = self.row_count + np.flatnonzero(valid_mask)
            self.row_count += len(chunk)
            self._skipped_counts += chunk.count_skipped_rows(valid_mask)
            self._blank_line_count += chunk.block.ignored_line_count
            if len(row_indices):
                yield ValidRows(filter_table(caster.cast_columns(chunk), valid_mask), row_indices, result)
        if self.row_count == self._skipped_counts.total():
            raise InputError(
                f"the inputs have no valid rows: expected at least 1, got 0 of {self.row_count:,} rows"
            )

    def print_result(self, fields: dict[str, Any], lines: dict[str, str]) -> None:
        skipped = format_skipped_rows(self._skipped_counts, self._blank_line_count)
        if self.output:
            common_fields = {
                "output": str(self.output),
                "rows": self.row_count,
                "skipped_rows": self._skipped_counts.total(),
                "skipped_by_column": self._skipped_counts,
                "empty_rows": self._blank_line_count,
            }
            display.print_result(common_fields | fields, lines | {"Skipped": skipped}, self.command.as_json)
        elif skipped:
            display.print_notices(f"skipped {skipped}")


def filter_table(table: pa.Table, mask: np.ndarray) -> pa.Table:
    return table if mask.all() else table.filter(mask)
