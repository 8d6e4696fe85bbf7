"""The `gpu-birch merge` command."""

from typing import TYPE_CHECKING

import click

from gpu_birch.cli import display, options
from gpu_birch.cli.outputs import check_model_output, check_model_replaceable, lock_model
from gpu_birch.io.sources.paths import AnyPath

if TYPE_CHECKING:
    from gpu_birch.cli.saved_model import SavedModel


@click.command()
@click.argument("model_paths", metavar="MODEL MODEL...", nargs=-1, required=True, type=options.EXISTING_FILE)
@click.option("-o", "--output", type=options.OUTPUT_FILE, required=True, help="The merged model.")
@options.allow_repeats
@options.overwrite
@options.device
@options.as_json
def merge(
    model_paths: tuple[AnyPath, ...],
    output: AnyPath,
    allow_repeats: bool,
    overwrite: bool,
    device: str | None,
    as_json: bool,
) -> None:
    """Merge models of disjoint data into one model.

    The result has the first model's k and settings.

    \b
    Example:
      gpu-birch merge monday.model tuesday.model -o week.model
    """
    from gpu_birch.cli.description import describe_model
    from gpu_birch.cli.saved_model import open_model, solve_centers

    if len(model_paths) < 2:
        raise click.UsageError(f"merge requires at least 2 models, got {len(model_paths)}")
    check_model_output(output, model_paths)
    with lock_model(output) as check_file_unchanged:
        if not overwrite:
            check_model_replaceable(output, "add --overwrite to replace it", protect_merged=False)
        merged = open_model(model_paths[0], device).require_coreset("merge")
        for path in model_paths[1:]:
            _merge_model(merged, open_model(path, device).require_coreset("merge"), allow_repeats)
        solve_centers(merged.model)
        merged.path, merged.run = output, None
        check_file_unchanged()
        merged.save_model()
        display.print_result(*describe_model(merged), as_json)


def _merge_model(merged: "SavedModel", other: "SavedModel", allow_repeats: bool) -> None:
    from gpu_birch.io.model_file.provenance import RepeatedRowsError

    record, other_record = merged.record, other.record
    try:
        merged.model.merge(other.model, allow_repeats=allow_repeats)
        # Format 1 recorded files, but no row hashes.
        has_format_1 = record.format_1_files or other_record.format_1_files
        shared_files = set(record.file_fingerprints) & set(other_record.file_fingerprints)
        if has_format_1 and shared_files and not allow_repeats:
            raise RepeatedRowsError("some")
    except (ValueError, TypeError) as error:
        cause = error.format_message("--allow-repeats") if isinstance(error, RepeatedRowsError) else error
        raise click.ClickException(f"cannot merge {other.path} with {merged.path}: {cause}") from error
    for name, entries in vars(other_record).items():
        getattr(record, name).extend(entries)
