"""The `gpu-birch export` command."""

from typing import TYPE_CHECKING, Any

import click

from gpu_birch.cli import display, options
from gpu_birch.cli.outputs import (
    TABLE_SUFFIXES,
    check_model_output,
    check_model_replaceable,
    check_output,
    lock_model,
    resolve_table_output,
)
from gpu_birch.io.errors import format_count
from gpu_birch.io.options import ReadOptions
from gpu_birch.io.sources.paths import AnyPath

if TYPE_CHECKING:
    import numpy as np

    from gpu_birch.cli.named_rows import NamedInputs
    from gpu_birch.cli.saved_model import SavedModel
    from gpu_birch.io.output.permissions import Permissions

_BATCH_BYTES = 32 << 20


@click.command()
@options.model
@click.argument("inputs", metavar="[INPUT]...", nargs=-1)
@click.option(
    "--what",
    type=click.Choice(["centers", "clusters", "coreset", "model"]),
    default="centers",
    show_default=True,
)
@click.option(
    "-o",
    "--output",
    type=options.OUTPUT_FILE,
    help=".csv, .parquet, .jsonl, or .npy for centers and .npz for a coreset. Default: standard output.",
)
@options.text_column
@options.other_k
@click.option(
    "--balanced", is_flag=True, help="Balance the centers from the coreset, as fit --balanced does."
)
@options.seed
@options.device
@options.as_json
@options.quiet
@options.add_read_options
def export(
    model_path: AnyPath,
    inputs: tuple[str, ...],
    what: str,
    output: AnyPath | None,
    text_column: str | None,
    clusters: int | None,
    balanced: bool,
    seed: int | None,
    device: str | None,
    as_json: bool,
    quiet: bool,
    read_options: ReadOptions,
) -> None:
    """Write the centers, the cluster table, the weighted coreset, or a centers-only model.

    Row i of the centers, counted from 0, is the center of label i. --seed runs k-means from a cold start, so
    its centers do not match the model's labels. A centers-only model works only with predict. It reveals
    each row that is alone in its cluster, and a notice gives their number.

    \b
    Examples:
      gpu-birch export topics.model -o centers.csv
      gpu-birch export topics.model -k 25 -o coarse.npy
      gpu-birch export topics.model shards/ --what clusters --text-column text -o clusters.csv
      gpu-birch export topics.model --what coreset -o coreset.parquet
      gpu-birch export topics.model --what model -o small.model
    """
    from gpu_birch.cli.saved_model import check_row_count, open_model

    if what != "clusters" and (inputs or text_column):
        raise click.UsageError(f"INPUT and --text-column require --what clusters, got --what {what}")
    if what == "clusters":
        from gpu_birch.cli.named_rows import NamedInputs

        options.check_keyword_inputs(inputs, text_column)
        if seed is not None:
            raise click.UsageError(f"--seed {seed} applies to the centers, not to --what clusters")
        output, suffix = resolve_table_output(output, as_json, None)
        named_inputs = NamedInputs(inputs, read_options, text_column)
        if output:
            check_output(output, [model_path, *named_inputs.paths])
        saved = open_model(model_path, device).require_coreset("--what clusters")
        saved.ensure_centers(clusters, quiet, balanced=balanced)
        row_count = _write_cluster_table(saved, named_inputs, output, suffix, quiet)
        if output:
            fields = {"output": str(output), "what": what, "rows": row_count}
            display.print_result(fields, {"Clusters": f"{output}: {format_count(row_count, 'row')}"}, as_json)
        return
    if clusters and what == "coreset":
        raise click.UsageError(f"-k {clusters} applies to the centers, not to --what coreset")
    if balanced and (what == "coreset" or seed is not None):
        raise click.UsageError(
            "--balanced cannot be used with --what coreset or --seed, got --what "
            f"{what}{'' if seed is None else f' and --seed {seed}'}"
        )
    if what == "model":
        if output is None or seed is not None:
            raise click.UsageError(
                "--what model requires -o, and does not accept --seed: "
                f"{'-o is missing' if output is None else f'got --seed {seed}'}"
            )
        _export_model(model_path, output, clusters, balanced, device, as_json)
        return
    output, suffix = resolve_table_output(output, as_json, ".npy" if what == "centers" else ".npz")
    if output:
        check_output(output, [model_path])
    saved, extra_columns = open_model(model_path, device), {}
    if what == "coreset":
        coreset = saved.require_coreset("--what coreset").model.coreset_
        points, extra_columns = coreset.points, {"weight": coreset.weights, "sse": coreset.sse}
    elif seed is None:
        points = saved.ensure_centers(clusters, quiet, balanced=balanced).model.cluster_centers_
    else:
        model = saved.require_coreset("--seed").model
        check_row_count(model, clusters)
        points = model.coreset_.cluster(clusters or len(model.cluster_centers_), random_state=seed)

    names = list(saved.features.feature_names) or [f"x{feature}" for feature in range(points.shape[1])]
    _write_points(output, suffix, points, names, extra_columns, saved.model.provenance_.permissions)
    if output:
        fields = {"output": str(output), "what": what, "rows": len(points), "features": len(names)}
        text = f"{output}: {format_count(len(points), 'row')} of {format_count(len(names), 'feature')}"
        display.print_result(fields, {what.capitalize(): text}, as_json)


def _write_cluster_table(
    saved: "SavedModel", named_inputs: "NamedInputs", output: AnyPath | None, suffix: str, quiet: bool
) -> int:
    """Write the columns of `cluster_table()`, with its index as `label`. Return the row count."""
    import pyarrow as pa

    from gpu_birch.estimators.named_rows import find_keywords
    from gpu_birch.io.output.permissions import read_permissions
    from gpu_birch.io.output.writers import open_table_writer

    clustering = saved.model._build_clustering()
    columns = {"label": clustering.labels.astype("int32"), **clustering.to_table()._asdict()}
    with named_inputs.open_rows(saved, quiet) as chunks:
        if chunks is not None:
            columns["keywords"] = list(find_keywords([saved.model], chunks)[0].values())
    permissions = saved.model.provenance_.permissions.intersect(read_permissions(named_inputs.paths))
    with open_table_writer(output, suffix, display.print_notices, permissions) as append_table:
        append_table(pa.table({name: pa.array(values, from_pandas=True) for name, values in columns.items()}))
    return len(clustering.labels)


def _export_model(
    model_path: AnyPath,
    output: AnyPath,
    n_clusters: int | None,
    balanced: bool,
    device: str | None,
    as_json: bool,
) -> None:
    from gpu_birch.cli.description import describe_model
    from gpu_birch.cli.saved_model import open_model

    check_model_output(output, [model_path])
    with lock_model(output) as check_file_unchanged:
        check_model_replaceable(output, "delete it or choose another path", protect_merged=True)
        saved = open_model(model_path, device).ensure_centers(n_clusters, balanced=balanced)
        count = _count_single_row_clusters(saved.model) if saved.model.has_summary_ else None
        check_file_unchanged()
        saved.save_centers(output)
    fields, lines = describe_model(open_model(output, "cpu"))
    if count:
        display.print_notices(
            f"{count:,} of the {fields['n_clusters']:,} centers equal an input row (a single-row cluster)"
        )
    display.print_result(fields | {"single_row_clusters": count}, lines, as_json)


def _count_single_row_clusters(model: Any) -> int:
    """Count the clusters that consist of one CF with one distinct row."""
    import numpy as np

    coreset = model.coreset_
    labels = coreset.nearest(model.cluster_centers_)[0]
    is_single_row = (coreset.sse <= 0) | (coreset.weights == 1)
    return int(np.count_nonzero(is_single_row & (np.bincount(labels)[labels] == 1)))


def _write_points(
    output: AnyPath | None,
    suffix: str,
    points: "np.ndarray",
    feature_names: list[str],
    extra_columns: dict[str, "np.ndarray"],
    permissions: "Permissions",
) -> None:
    """Write `points` (n, d), followed by `extra_columns` (each (n,)), as a table or as NumPy arrays."""
    import numpy as np
    import pyarrow as pa

    from gpu_birch.io.output.atomic import open_atomic_writer
    from gpu_birch.io.output.writers import open_table_writer
    from gpu_birch.io.tables.columns import deduplicate_names

    if output is None or suffix in TABLE_SUFFIXES:
        with open_table_writer(output, suffix, display.print_notices, permissions) as append_table:
            names = deduplicate_names([*feature_names, *extra_columns])
            batch_size = _BATCH_BYTES // points[:1].nbytes + 1
            for rows in (slice(start, start + batch_size) for start in range(0, len(points), batch_size)):
                columns = [*points[rows].T, *(values[rows] for values in extra_columns.values())]
                append_table(pa.table(columns, names))
        return
    with open_atomic_writer(output, permissions) as file:
        if extra_columns:
            np.savez(file, points=points, weights=extra_columns["weight"], sse=extra_columns["sse"])
        else:
            np.save(file, points)
