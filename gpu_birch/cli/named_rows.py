"""Reads the inputs that supply examples and keywords to `report`, `diff` and `export`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from gpu_birch.cli import display
from gpu_birch.cli.saved_model import SavedModel
from gpu_birch.io.chunks.chunk import Chunk
from gpu_birch.io.chunks.dataset import Dataset
from gpu_birch.io.errors import InputError
from gpu_birch.io.options import ReadOptions
from gpu_birch.io.sources.discovery import find_sources
from gpu_birch.io.sources.paths import AnyPath

if TYPE_CHECKING:  # `open_model` must import scikit-learn first.
    from gpu_birch.estimators.named_rows import NamedRows


@dataclass
class NamedInputs:
    inputs: Sequence[str]
    read_options: ReadOptions
    text_column: str | None
    id_columns: Sequence[str] = ()

    def __post_init__(self) -> None:
        self._sources, self._notices = find_sources(self.inputs) if self.inputs else ([], [])

    @property
    def paths(self) -> list[AnyPath | None]:
        return [source.path for source in self._sources]

    @contextmanager
    def open_rows(self, saved: SavedModel, quiet: bool) -> Iterator[Iterator["NamedRows"] | None]:
        """Yield the valid rows in chunks, or None if there are no inputs."""
        if not self.inputs:
            yield None
            return
        with self._open_dataset(saved) as dataset:
            selection = dataset.first_selection
            if (
                self.text_column
                and len(selection.schema.resolve_columns([self.text_column], "--text-column")) > 1
            ):
                raise InputError(f"--text-column must name exactly one column, got {self.text_column!r}")
            name_columns = selection.schema.resolve_columns(self.id_columns, "--id-column") or selection.ids
            name_indices = list(map(selection.ids.index, name_columns))
            display.print_notices(*self._notices, *dataset.notices)
            with display.read_with_progress("Reading examples", dataset, quiet) as chunks:
                yield (self._to_named_rows(chunk, saved.model.metric, name_indices) for chunk in chunks)

    def _open_dataset(self, saved: SavedModel) -> Dataset:
        """Open the inputs. The text column, if any, is the first passthrough column."""
        columns = [*filter(None, [self.text_column]), *self.id_columns]
        try:
            return Dataset(
                self._sources, saved.extend_read_options(self.read_options), columns, saved.features
            )
        except InputError as error:
            if self.text_column and (not self.id_columns or repr(self.text_column) in str(error)):
                raise InputError(str(error).replace("--id-column", "--text-column")) from None
            raise

    def _to_named_rows(self, chunk: Chunk, metric: str, name_indices: list[int]) -> "NamedRows":
        from gpu_birch.estimators.named_rows import NamedRows

        rows, valid_mask = chunk.filter_valid_rows(metric, self.read_options.skip_invalid)
        valid_indices = np.flatnonzero(valid_mask)
        get_name = partial(_format_row_name, chunk, valid_indices, name_indices)
        get_text = partial(_get_row_text, chunk, valid_indices) if self.text_column else None
        return NamedRows(rows.X, get_name, bool(name_indices), get_text)


def _format_row_name(chunk: Chunk, valid_indices: np.ndarray, name_indices: list[int], valid_row: int) -> str:
    index = int(valid_indices[valid_row])
    if not name_indices:
        return chunk.format_location(index)
    values = (chunk.block.passthrough_table.column(column)[index].as_py() for column in name_indices)
    return " · ".join(str(value) for value in values if value is not None)


def _get_row_text(chunk: Chunk, valid_indices: np.ndarray, valid_row: int) -> str:
    from gpu_birch.estimators.named_rows import convert_to_text

    return convert_to_text(chunk.block.passthrough_table.column(0)[int(valid_indices[valid_row])])
