"""The `gpu-birch diff` command."""

import click

from gpu_birch.cli import display, options
from gpu_birch.cli.changes import print_changed_clusters
from gpu_birch.cli.outputs import check_output, resolve_table_output
from gpu_birch.io.options import ReadOptions
from gpu_birch.io.sources.paths import AnyPath

_COLUMN_TYPES = {"label": "int32", "previous_label": "int32", "status": "string", "keywords": "string"}


@click.command()
@click.argument("old_path", metavar="OLD", type=options.EXISTING_FILE)
@click.argument("new_path", metavar="NEW", type=options.EXISTING_FILE)
@click.argument("inputs", metavar="[INPUT]...", nargs=-1)
@click.option(
    "-o",
    "--output",
    type=options.OUTPUT_FILE,
    help="Write all clusters as .csv, .parquet or .jsonl, or with - to standard output.",
)
@options.text_column
@options.device
@options.as_json
@options.quiet
@options.add_read_options
def diff(
    old_path: AnyPath,
    new_path: AnyPath,
    inputs: tuple[str, ...],
    output: AnyPath | None,
    text_column: str | None,
    device: str | None,
    as_json: bool,
    quiet: bool,
    read_options: ReadOptions,
) -> None:
    """List the clusters that differ between two models.

    Clusters are matched by the data that they cover, and sampling noise is not reported. If NEW is a later
    snapshot of OLD, the rows added since are compared with the earlier ones.

    \b
    Examples:
      gpu-birch diff monday.model tuesday.model
      gpu-birch diff monday.model tuesday.model shards/ --text-column text -o changes.csv
    """
    options.check_keyword_inputs(inputs, text_column)

    import pyarrow as pa

    from gpu_birch.cli.named_rows import NamedInputs
    from gpu_birch.cli.saved_model import open_model
    from gpu_birch.estimators.comparison import check_comparable, compute_changes
    from gpu_birch.io.output.permissions import read_permissions
    from gpu_birch.io.output.writers import open_table_writer

    named_inputs = NamedInputs(inputs, read_options, text_column)
    input_paths = [old_path, new_path, *named_inputs.paths]
    destination, suffix = resolve_table_output(output, as_json, None)
    if destination:
        check_output(destination, input_paths)
    old, new = (open_model(path, device).require_coreset("diff") for path in (old_path, new_path))
    check_comparable(old.model, new.model)
    for saved in old, new:
        saved.ensure_centers(None, quiet)
    with named_inputs.open_rows(new, quiet) as chunks:
        changes = compute_changes(old.model, new.model, chunks)

    if output:
        columns = changes.to_columns()
        schema = pa.schema((name, _COLUMN_TYPES.get(name, "float64")) for name in columns)
        with open_table_writer(
            destination, suffix, display.print_notices, read_permissions(input_paths)
        ) as append:
            append(pa.table(columns, schema))
    if destination or not output:
        fields = {"clusters": changes.to_records(), "output": destination and str(destination)}
        display.print_result(
            fields, {"Table": str(destination or ""), "Changes": changes.format_counts()}, as_json
        )
        if not as_json:
            print_changed_clusters(changes)
