"""The `gpu-birch report` command."""

import click

from gpu_birch.cli import display, options
from gpu_birch.cli.outputs import check_output
from gpu_birch.io.options import ReadOptions
from gpu_birch.io.sources.paths import AnyPath


@click.command()
@options.model
@click.argument("inputs", metavar="[INPUT]...", nargs=-1)
@click.option("-o", "--output", type=options.OUTPUT_FILE, required=True, help="The page, ending in .html.")
@click.option(
    "--id-column",
    "id_columns",
    multiple=True,
    metavar="NAME",
    help="Show this column of each example, such as its title. May be repeated.",
)
@options.text_column
@click.option(
    "--previous", type=options.EXISTING_FILE, metavar="MODEL", help="Show the changes since this model."
)
@options.other_k
@options.device
@options.as_json
@options.quiet
@options.add_read_options
def report(
    model_path: AnyPath,
    inputs: tuple[str, ...],
    output: AnyPath,
    id_columns: tuple[str, ...],
    text_column: str | None,
    previous: AnyPath | None,
    clusters: int | None,
    device: str | None,
    as_json: bool,
    quiet: bool,
    read_options: ReadOptions,
) -> None:
    """Write a web page that maps and describes the clusters.

    The page is one self-contained file. Given inputs, it shows the rows nearest to each center.
    It requires the "plot" extra.

    \b
    Examples:
      gpu-birch report topics.model -o report.html
      gpu-birch report topics.model shards/ --text-column text -o report.html
      gpu-birch report tuesday.model --previous monday.model -o report.html
    """
    if output.suffix.lower() not in (".html", ".htm"):
        raise click.UsageError(f"-o must end in .html, got '{output}'")
    if id_columns and not inputs:
        raise click.UsageError(f"--id-column {id_columns[0]} requires INPUT arguments after MODEL")
    if text_column:
        options.check_keyword_inputs(inputs, text_column)

    from gpu_birch.cli.named_rows import NamedInputs
    from gpu_birch.cli.saved_model import open_model
    from gpu_birch.estimators.reporting import render_report
    from gpu_birch.io.output.atomic import open_atomic_writer
    from gpu_birch.io.output.permissions import read_permissions

    named_inputs = NamedInputs(inputs, read_options, text_column, id_columns)
    input_paths = [model_path, *filter(None, [previous]), *named_inputs.paths]
    check_output(output, input_paths)
    saved = open_model(model_path, device).require_coreset("report").ensure_centers(clusters, quiet)
    old = previous and open_model(previous, device).require_coreset("--previous").ensure_centers(None, quiet)
    with named_inputs.open_rows(saved, quiet) as chunks:
        page = render_report(saved.model, model_path.name, chunks, old and old.model)
    with open_atomic_writer(output, read_permissions(input_paths)) as file:
        byte_count = file.write(page.encode("utf-8", "replace"))
    fields = {"output": str(output), "file_bytes": byte_count}
    display.print_result(fields, {"Report": f"{output} ({display.format_size(byte_count)})"}, as_json)
