"""The ingest pass and the --refine passes of `fit`, with periodic checkpoints."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from gpu_birch.cli import display
from gpu_birch.cli.fitting.command import CHECKPOINT_SECONDS, FitCommand
from gpu_birch.cli.fitting.dask_fit import fit_with_dask
from gpu_birch.cli.fitting.updates import create_overlap_error
from gpu_birch.cli.notes import FitRun
from gpu_birch.cli.saved_model import SavedModel, solve_centers
from gpu_birch.cli.signals import defer_signals
from gpu_birch.io.chunks.chunk import Chunk, Position, Rows
from gpu_birch.io.chunks.dataset import Dataset
from gpu_birch.io.errors import InputError, format_count
from gpu_birch.io.model_file.exclusions import sum_counts_by_cause
from gpu_birch.io.model_file.provenance import Provenance
from gpu_birch.io.output.atomic import remove_file
from gpu_birch.io.sources.fingerprints import ALL_ROWS, PIPE_FINGERPRINT

_SIGNAL_POLL_SECONDS = 0.1


class FitRunner:
    """Adds the rows of `dataset` to `saved`, and writes it unless `check_output_unchanged` raises."""

    def __init__(
        self,
        command: FitCommand,
        dataset: Dataset,
        saved: SavedModel,
        run: FitRun,
        provenance: Provenance,
        check_output_unchanged: Callable[[], None],
    ) -> None:
        self.command, self.dataset, self.saved, self.run = command, dataset, saved, run
        self.provenance, self.check_output_unchanged = provenance, check_output_unchanged
        # Maps the index of a source of the dataset to its index among the run's inputs.
        self.input_indices = [
            index for index, count in enumerate(run.ingested_row_counts) if count != ALL_ROWS
        ]
        # A checkpoint's record already includes the rows that this run has skipped.
        self.skipped_before_run = sum_counts_by_cause(saved.record.skipped_counts) - Counter(
            run.skipped_by_column
        )

        interval = CHECKPOINT_SECONDS if command.checkpoint_every is None else command.checkpoint_every
        self.writes_checkpoints = not command.dask_option
        self.checkpoint_interval = interval if interval and self.writes_checkpoints else math.inf
        self.last_save_time = time.monotonic()
        self.start_time = self.last_save_time - run.total_seconds
        self.has_unsaved_changes = False

    def run_passes(self) -> None:
        command, run = self.command, self.run
        try:
            if command.dask_option:
                self._ingest_with_dask()
            else:
                with defer_signals() as check_signals:
                    self._ingest_inputs(check_signals)
            if not self._has_rows():
                skipped = run.skipped_description
                details = f", only {skipped}" if skipped else ""
                raise InputError(f"the inputs have no valid rows{details}: expected at least 1 valid row")
            if command.checkpoint_path.exists():  # Save before the solve, which may also be slow.
                self._save_checkpoint()
            solve_centers(self.saved.model, command.quiet)
            while run.refine_pass_count < command.refine:
                with defer_signals() as check_signals:
                    self._refine_centers(check_signals)
            self.check_output_unchanged()
            self._save_model(is_finished=True)
        except KeyboardInterrupt:
            with defer_signals():
                self._save_and_report_checkpoint()
            raise
        except (ValueError, MemoryError):
            # The failing chunk left the model unchanged, and rows from a pipe cannot be read again.
            is_long_pipe = self.dataset.has_pipe and self._get_elapsed_seconds() > self.checkpoint_interval
            with suppress(OSError, MemoryError):
                if command.checkpoint_path.exists() or is_long_pipe:
                    self._save_and_report_checkpoint()
            raise
        try:
            remove_file(command.checkpoint_path)
        except PermissionError:
            display.print_notices(f"the obsolete checkpoint {command.checkpoint_path} could not be deleted")

    def _ingest_with_dask(self) -> None:
        self.saved.model = fit_with_dask(self.command, self.dataset, self.saved.model, self.run)
        self.saved.model.provenance_.permissions = self.provenance.permissions
        self.provenance = self.saved.model.provenance_
        if self.provenance.repeated_row_count and not self.command.allow_repeats:
            raise create_overlap_error("the inputs", self.provenance.repeated_row_count)
        self.run.reading_seconds = self._get_elapsed_seconds()

    def _ingest_inputs(self, check_signals: Callable[[], None]) -> None:
        run, dataset = self.run, self.dataset
        if run.position.source == len(dataset.sources):
            return
        read_row_count = run.row_count + run.skipped_row_count
        with (
            display.show_progress_bar(
                "Reading", dataset.n_rows, self.command.quiet, read_row_count
            ) as advance,
            dataset.prefetch_chunks(run.position) as chunks,
        ):
            try:
                for chunk in chunks.iterate_with_timeout(_SIGNAL_POLL_SECONDS):
                    check_signals()
                    if chunk is not None:
                        self._ingest_chunk(chunk)
                        advance(chunk)
                    self._save_checkpoint_if_due()
            except InputError:
                check_signals()  # Ctrl-C also kills a pipe's producer, which may truncate a row.
                raise
        self._check_overlap()
        check_signals()
        if not dataset.has_pipe:
            run.position = Position(len(dataset.sources))

    def _ingest_chunk(self, chunk: Chunk) -> None:
        run, model = self.run, self.saved.model
        input_index = self.input_indices[chunk.end.source]
        if chunk.end.source != run.position.source:
            self._check_overlap()
            self.provenance.close_segment()
        if ingested_count := min(run.ingested_row_counts[input_index], len(chunk)):
            chunk = chunk[ingested_count:]

        def fit_rows(rows: Rows) -> None:
            model.partial_fit(rows.X, sample_weight=rows.weights)

        _, valid_mask = chunk.apply_to_valid_rows(
            fit_rows, model.metric, self.command.read_options.skip_invalid
        )
        valid_count = int(valid_mask.sum())
        self.provenance.add_rows(filter(None, [chunk.hashed_rows]), valid_count)
        run.ingested_row_counts[input_index] -= ingested_count
        run.position = chunk.end
        run.row_count += valid_count
        run.add_skipped_counts(chunk.count_skipped_rows(valid_mask))
        run.blank_line_count += chunk.block.ignored_line_count
        run.reading_seconds = self._get_elapsed_seconds()
        self.has_unsaved_changes = True
        if valid_count and run.row_count == valid_count and chunk.progress:
            model._check_memory(self.dataset.n_rows or round(len(chunk) / chunk.progress))

    def _check_overlap(self) -> None:
        """Raise if the model already contained rows of the current input. Call this before any save."""
        if not self.command.allow_repeats and (row_count := self.provenance.estimate_input_overlap()):
            raise create_overlap_error(self.dataset.sources[self.run.position.source].name, row_count)

    def _refine_centers(self, check_signals: Callable[[], None]) -> None:
        command, run, model = self.command, self.run, self.saved.model

        def iterate_valid_rows(chunks: Iterator[Chunk]) -> Iterator[Rows]:
            for chunk in chunks:
                check_signals()
                rows, valid_mask = chunk.filter_valid_rows(model.metric, command.read_options.skip_invalid)
                if valid_mask.any():
                    yield rows

        title = f"Refining {run.refine_pass_count + 1}/{command.refine}"
        with display.read_with_progress(title, self.dataset, command.quiet) as chunks:
            model.refine(iterate_valid_rows(chunks), approximate=command.approximate)
        run.refine_pass_count += 1
        self.has_unsaved_changes = True
        self._save_checkpoint_if_due()

    def _has_rows(self) -> bool:
        return hasattr(self.saved.model, "n_features_in_")

    def _get_elapsed_seconds(self) -> float:
        return time.monotonic() - self.start_time

    def _save_checkpoint(self) -> None:
        if self.has_unsaved_changes and self.writes_checkpoints and self._has_rows():
            self._check_overlap()
            try:
                self._save_model(is_finished=False)
            except PermissionError as error:
                if not self.command.checkpoint_path.exists():
                    raise
                # On Windows, a file cannot be replaced while another process has it open.
                display.print_notices(f"keeping the previous checkpoint: {error.filename}: {error.strerror}")
        self.last_save_time = time.monotonic()

    def _save_checkpoint_if_due(self) -> None:
        if time.monotonic() - self.last_save_time >= self.checkpoint_interval:
            self._save_checkpoint()

    def _save_and_report_checkpoint(self) -> None:
        self._save_checkpoint()
        if (path := self.command.checkpoint_path).exists() and not self.has_unsaved_changes:
            display.print_notices(
                f"{path} is a usable model of {format_count(self.saved.model.n_samples_seen_, 'row')}; "
                "the same command with --resume continues from it"
            )

    def _save_model(self, is_finished: bool) -> None:
        """Write the output if `is_finished`, and otherwise the checkpoint."""
        run, saved = self.run, self.saved
        saved.model.provenance_ = self.provenance
        if names := saved.features.feature_names:
            saved.model.feature_names_in_ = np.array(names, object)
        pending_indices = set() if is_finished else set(self.input_indices[run.position.source :])
        completed_files = [
            fingerprint
            for index, fingerprint in enumerate(run.input_fingerprints)
            if index not in pending_indices and fingerprint != PIPE_FINGERPRINT
        ]
        weight_columns = filter(None, [*saved.record.weight_columns, self.command.read_options.weight_column])
        record = replace(
            saved.record,
            file_fingerprints=list(dict.fromkeys(saved.record.file_fingerprints + completed_files)),
            weight_columns=list(dict.fromkeys(weight_columns)),
            na_values=list(self.dataset.options.na_values),
            skipped_counts=list((self.skipped_before_run + Counter(run.skipped_by_column)).items()),
            excluded_columns=list(
                (self.dataset.excluded_column_kinds | dict(saved.record.excluded_columns)).items()
            ),
        )
        run.is_finished, run.total_seconds = is_finished, self._get_elapsed_seconds()
        path = self.command.output if is_finished else self.command.checkpoint_path
        replace(saved, path=path, record=record).save_model()
        self.has_unsaved_changes = False
