"""The top level of `fit`: validate the paths, open the inputs, run the passes and print the result."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from gpu_birch.cli import display
from gpu_birch.cli.changes import print_changed_clusters
from gpu_birch.cli.description import describe_model
from gpu_birch.cli.fitting.command import FitCommand
from gpu_birch.cli.fitting.estimator import create_estimator
from gpu_birch.cli.fitting.initial_state import load_initial_state
from gpu_birch.cli.fitting.runner import FitRunner
from gpu_birch.cli.fitting.scaling import compute_dataset_scale
from gpu_birch.cli.fitting.updates import check_weight_column
from gpu_birch.cli.notes import FitRun, InputRecord
from gpu_birch.cli.outputs import check_model_output, lock_model
from gpu_birch.cli.saved_model import SavedModel, open_model, solve_centers
from gpu_birch.io.chunks.dataset import Dataset
from gpu_birch.io.errors import format_count
from gpu_birch.io.model_file import read_header
from gpu_birch.io.model_file.exclusions import format_excluded_columns
from gpu_birch.io.model_file.provenance import Provenance
from gpu_birch.io.output.permissions import read_permissions
from gpu_birch.io.sources.discovery import find_sources
from gpu_birch.io.sources.fingerprints import ALL_ROWS
from gpu_birch.io.sources.source import Source

if TYPE_CHECKING:
    from gpu_birch.coreset.changes import ChangeTable

_MAX_PRINTED_CHANGES = 20
_MAX_VARIANCE_CHECK_BYTES = 64 << 20  # The check for a dominant column copies the coreset.


def run_fit(command: FitCommand) -> None:
    sources, notices = find_sources(command.inputs)
    for path in [command.output, command.checkpoint_path]:
        check_model_output(path, [source.path for source in sources])
    option = "--refine" if command.refine else "--scale" if command.computes_scale else command.dask_option
    if option and (pipes := [source.name for source in sources if source.is_pipe]):
        raise click.UsageError(f"{option} requires files, but {pipes[0]} is a pipe and can be read only once")
    display.print_notices(*notices)
    with lock_model(command.output) as check_output_unchanged:
        _fit_sources(command, sources, check_output_unchanged)


def _fit_sources(
    command: FitCommand, sources: list[Source], check_output_unchanged: Callable[[], None]
) -> None:
    saved, run = load_initial_state(command, sources)
    device = command.devices[0] if command.devices else command.device
    model = saved.model if saved else create_estimator(command.estimator_options, device)
    new_sources = [
        source for source, count in zip(sources, run.ingested_row_counts, strict=True) if count != ALL_ROWS
    ]
    _print_ingested_rows(sources, run)
    provenance = model.provenance_ if saved else Provenance()
    input_permissions = read_permissions(source.path for source in sources)
    provenance.permissions = provenance.permissions.intersect(input_permissions)
    if saved and not new_sources:
        n_clusters = command.estimator_options.get("clusters")
        if n_clusters and n_clusters != read_header(saved.path)["params"]["n_clusters"]:
            solve_centers(model, command.quiet)
            check_output_unchanged()
            saved.save_model()
        fields, lines = describe_model(saved)
        display.print_result(fields | ({"changes": None} if command.update else {}), lines, command.as_json)
        return

    start_time = time.monotonic()
    read_options = saved.extend_read_options(command.read_options) if saved else command.read_options
    with Dataset(
        new_sources, read_options, model=saved.features if saved else None, hash_rows=True
    ) as dataset:
        features = saved.features if saved else dataset.first_selection.template
        record = saved.record if saved else InputRecord()
        check_weight_column(record, dataset)
        display.print_notices(*dataset.notices)
        if command.computes_scale and not saved:
            model.set_params(scale=compute_dataset_scale(dataset, command.quiet))
        run.total_seconds += time.monotonic() - start_time
        result = SavedModel(command.output, model, features, record, run)
        runner = FitRunner(command, dataset, result, run, provenance, check_output_unchanged)
        if not command.update:
            runner.run_passes()
            _print_fit_result(command, dataset, result, run, None)
            return
        from gpu_birch.cli.fitting import changes  # Must follow `import_scikit_learn`.

        # A checkpoint already contains some of the new rows, whereas the output is the previous model.
        is_resumed = saved is not None and saved.path != command.output and command.output.is_file()
        snapshot = changes.take_initial_snapshot(
            open_model(command.output, "cpu").model if is_resumed else model
        )
        runner.run_passes()
        _print_fit_result(
            command, dataset, result, run, changes.compare_with_snapshot(snapshot, result.model)
        )


def _print_ingested_rows(sources: list[Source], run: FitRun) -> None:
    descriptions = [
        f"the first {format_count(count, 'row')} of {source.name}"
        for source, count in zip(sources, run.ingested_row_counts, strict=True)
        if count > 0
    ]
    if file_count := run.ingested_row_counts.count(ALL_ROWS):
        descriptions.insert(0, format_count(file_count, "file"))
    display.print_notices(*(f"skipped {description} already in the model" for description in descriptions))


def _print_fit_result(
    command: FitCommand, dataset: Dataset, saved: SavedModel, run: FitRun, changes: "ChangeTable | None"
) -> None:
    run_fields: dict[str, Any] = {
        "inputs": len(dataset.sources),
        "rows_read": run.row_count,
        "skipped_rows": run.skipped_row_count,
        "skipped_by_column": run.skipped_by_column,
        "empty_rows": run.blank_line_count,
        "left_out": dataset.excluded_column_kinds,
        "refine_passes": run.refine_pass_count,
        "reading_seconds": round(run.reading_seconds, 3),
        "seconds": round(run.total_seconds, 3),
    }
    fields, model_lines = describe_model(saved)
    input_name = dataset.sources[0].name if len(dataset.sources) == 1 else f"{len(dataset.sources):,} inputs"
    lines = {
        "Read": f"{format_count(run.row_count, 'row')} from {input_name} in {run.reading_seconds:.2f} s "
        f"on {fields['device']}",
        "Skipped": run.skipped_description,
        "Excluded": format_excluded_columns(dataset.excluded_column_kinds),
        **model_lines,
    }
    lines["Centers"] += f", found in {run.total_seconds - run.reading_seconds:.2f} s"
    if pass_count := run.refine_pass_count:
        lines["Centers"] += f" with {pass_count} Lloyd {'pass' if pass_count == 1 else 'passes'}"
    if command.update:
        run_fields["changes"] = changes and [
            record
            for record in changes.to_records()
            if record["status"] != "stable" or record["label"] != record["previous_label"]
        ]
        lines["Changes"] = changes.format_counts() if changes else ""
    display.print_result(fields | run_fields, lines, command.as_json)
    if changes and not command.as_json:
        print_changed_clusters(changes, _MAX_PRINTED_CHANGES)
    is_unscaled_table = fields["metric"] == "euclidean" and not (
        fields["scaled"] or saved.features.has_vector
    )
    if is_unscaled_table and fields["memory_bytes"] < _MAX_VARIANCE_CHECK_BYTES:
        from gpu_birch.coreset.profiles import format_dominant_column_warning

        # Columns without a header are named by the 1-based indices that --exclude accepts.
        names = saved.features.names or [f"column {position + 1}" for position in saved.features.positions]
        if warning := format_dominant_column_warning(saved.model.coreset_, names):
            display.print_notices(warning)
