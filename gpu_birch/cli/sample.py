"""The options of `gpu-birch sample`, which the `curation` package implements."""

from typing import Any

import click

from gpu_birch.cli import options
from gpu_birch.cli.curation.command import CurationCommand


@click.command()
@options.model
@options.inputs
@click.option(
    "-n",
    "--rows",
    "row_count",
    type=click.IntRange(min=1),
    required=True,
    metavar="N",
    help="The sample size.",
)
@click.option(
    "-o", "--output", type=options.OUTPUT_FILE, help=".parquet, .csv or .jsonl. Default: standard output."
)
@options.create_levels_option(
    "The group counts of the hierarchy, such as 64,8, or 1 for none. Default: K/8, K/64... down to 8."
)
@options.seed
@options.device
@options.as_json
@options.quiet
@options.add_read_options
def sample(row_count: int, levels: list[int] | None, seed: int | None, **params: Any) -> None:
    """Draw N rows, balanced across the clusters.

    N is divided evenly among the top groups of a hierarchy, then among their children, and so on down to the
    clusters. The output has the input's order and all its columns.

    \b
    Examples:
      gpu-birch sample topics.model shards/ -n 100000 --seed 0 -o subset.parquet
      gpu-birch sample topics.model shards/ -n 100000 --levels 100,10 -o subset.parquet
    """
    from gpu_birch.cli.curation.sampling import run_sample

    run_sample(CurationCommand(**params), row_count, levels, seed)
