"""The state from which `fit` starts: no model, the model to update, or a checkpoint."""

from contextlib import suppress
from dataclasses import asdict
from typing import Any

import click

from gpu_birch.cli import display
from gpu_birch.cli.fitting.command import FitCommand, format_option
from gpu_birch.cli.fitting.estimator import apply_update_options
from gpu_birch.cli.fitting.updates import compute_fingerprints, count_ingested_rows
from gpu_birch.cli.notes import FitRun
from gpu_birch.cli.outputs import check_model_replaceable
from gpu_birch.cli.saved_model import SavedModel, open_model
from gpu_birch.io.errors import format_count
from gpu_birch.io.model_file import ModelFileError
from gpu_birch.io.model_file.container import read_index_checksum
from gpu_birch.io.output.atomic import remove_file
from gpu_birch.io.sources.fingerprints import PIPE_FINGERPRINT
from gpu_birch.io.sources.signature import is_model_file
from gpu_birch.io.sources.source import Source

# Without --resume, a checkpoint of files whose ingest took at most this many seconds is discarded.
_MAX_DISCARDED_SECONDS = 30


def load_initial_state(command: FitCommand, sources: list[Source]) -> tuple[SavedModel | None, FitRun]:
    """Return the model to continue, if any, and the run, which specifies the rows that remain to be read."""
    run = _create_run(command, compute_fingerprints(sources, command.read_options.dataset))
    saved = _find_resumable_model(command, run, sources) if command.resume else None
    if not (command.update or command.overwrite or (saved and saved.path == command.output)):
        remedy = "add --update to add rows to it, or --overwrite to replace it"
        check_model_replaceable(command.output, remedy, protect_merged=True)
    if not command.resume and command.checkpoint_path.exists():
        _discard_checkpoint(command)
    if saved and saved.run:
        saved.run.settings = run.settings  # --skip-invalid may have been added.
        display.print_notices(
            f"continuing after {format_count(saved.run.row_count, 'row')}, from {saved.path}"
        )
        return saved, saved.run
    if command.update:
        if not command.output.is_file():
            raise click.ClickException(
                f"--update requires an existing model, but {command.output} is not a file"
            )
        saved = open_model(command.output, command.device).require_coreset("--update")
        apply_update_options(saved.model, command.estimator_options)
        options = saved.extend_read_options(command.read_options)
        run.ingested_row_counts = count_ingested_rows(
            sources, run.input_fingerprints, saved, options, command.allow_repeats
        )
    return saved, run


def _create_run(command: FitCommand, fingerprints: list[str]) -> FitRun:
    settings = {
        **command.estimator_options,
        **asdict(command.read_options),  # The field names are the keywords of `read_chunks`.
        "refine": command.refine,
        "approximate": command.approximate or None,
        "update": command.update,
    }
    output_checksum = read_index_checksum(command.output) if command.output.is_file() else ""
    return FitRun(settings, fingerprints, [0] * len(fingerprints), output_checksum)


def _find_resumable_model(command: FitCommand, run: FitRun, sources: list[Source]) -> SavedModel | None:
    """Return the checkpoint of the same command, or its output if it has already finished."""
    path = command.checkpoint_path
    if not path.exists():
        if (finished := _open_finished_model(command, run, sources)) is None:
            display.print_notices(f"{path} does not exist, so starting from the beginning")
        return finished
    checkpoint = open_model(path, command.device)
    if checkpoint.run is None:
        raise click.ClickException(
            f"cannot resume from {path}: it was not written by fit. Delete or rename it"
        )
    if difference := _describe_difference(checkpoint.run, run, sources):
        raise click.ClickException(
            f"cannot resume from {path}: {difference}. Revert that change, or delete the checkpoint"
        )
    if not run.output_checksum or run.output_checksum == checkpoint.run.output_checksum:
        return checkpoint
    # The process may have been killed between writing the output and deleting the checkpoint.
    finished = _open_finished_model(command, run, sources)
    if (
        finished
        and finished.run
        and finished.run.output_checksum == checkpoint.run.output_checksum
        and finished.model.n_samples_seen_ >= checkpoint.model.n_samples_seen_
    ):
        remove_file(path)
        return finished
    if checkpoint.run.output_checksum is None:  # Formats 1 and 2 allow only a comparison of row counts.
        base_row_count = checkpoint.model.n_samples_seen_ - checkpoint.run.row_count
        if not command.update or open_model(command.output, "cpu").model.n_samples_seen_ == base_row_count:
            return checkpoint
    raise click.ClickException(
        f"cannot resume from {path}: {command.output} was saved after this run began, and its new rows "
        "would be lost. Delete or rename the checkpoint, and run the command again"
    )


def _open_finished_model(command: FitCommand, run: FitRun, sources: list[Source]) -> SavedModel | None:
    """Return the output if the same command wrote it, so that a completed --update is not repeated."""
    if is_model_file(command.output):
        with suppress(ModelFileError):
            saved = open_model(command.output, command.device)
            if saved.run and not _describe_difference(saved.run, run, sources):
                return saved
    return None


def _discard_checkpoint(command: FitCommand) -> None:
    """Delete the checkpoint if recreating it takes at most `_MAX_DISCARDED_SECONDS`; otherwise raise."""
    path = command.checkpoint_path
    checkpoint = open_model(path, "cpu")
    run = checkpoint.run
    if (
        run is None
        or run.total_seconds > _MAX_DISCARDED_SECONDS
        or PIPE_FINGERPRINT in run.input_fingerprints
        or (checkpoint.is_updated and not command.output.exists())
    ):
        raise click.ClickException(
            f"{path} contains an incomplete run: add --resume, or delete it to restart"
        )
    display.print_notices(f"starting from the beginning; --resume would have continued from {path}")
    remove_file(path)


def _describe_difference(stored: FitRun, current: FitRun, sources: list[Source]) -> str | None:
    """Describe the first option or input in which two runs differ, or return None."""
    # All rows so far were valid or skipped, so adding --skip-invalid does not affect them.
    expected = stored.settings | ({"skip_invalid": True} if current.settings["skip_invalid"] else {})
    for name in sorted({*expected, *current.settings}):
        old_value, new_value = _format_value(expected.get(name)), _format_value(current.settings.get(name))
        if old_value != new_value:
            return f"{format_option(name)} was {old_value} and is now {new_value}"
    old_inputs, new_inputs = stored.input_fingerprints, current.input_fingerprints
    for source, old_fingerprint, new_fingerprint in zip(sources, old_inputs, new_inputs, strict=False):
        if old_fingerprint != new_fingerprint:
            return f"{source.name} has changed, was moved, or replaces another input"
    if len(old_inputs) != len(new_inputs):
        return f"expected {format_count(len(old_inputs), 'input')}, got {len(new_inputs):,}"
    return None


def _format_value(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if value in (None, []):
        return "not given"
    return ",".join(value) if isinstance(value, list) else repr(value)
