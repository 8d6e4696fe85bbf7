"""The options of `gpu-birch deduplicate`, which the `curation` package implements."""

from typing import Any

import click

from gpu_birch.cli import options
from gpu_birch.cli.curation.command import CurationCommand
from gpu_birch.io.sources.paths import AnyPath


@click.command()
@options.model
@options.inputs
@click.option(
    "-o",
    "--output",
    type=options.OUTPUT_FILE,
    help="The kept rows: .parquet, .csv or .jsonl. Default: standard output.",
)
@click.option(
    "--duplicates",
    "duplicates_path",
    type=options.OUTPUT_FILE,
    help="Also write the removed rows, with row, duplicate_of and similarity.",
)
@click.option(
    "--similarity",
    type=click.FloatRange(0, 1, min_open=True),
    default=0.95,
    show_default=True,
    metavar="COSINE",
    help="The minimum cosine similarity of a duplicate.",
)
@options.device
@options.as_json
@options.quiet
@options.add_read_options
def deduplicate(duplicates_path: AnyPath | None, similarity: float, **params: Any) -> None:
    """Remove near-duplicate rows.

    A row is removed if it is similar to an earlier row that was kept. The output has the input's order and
    all its columns. Only rows in nearby clusters are compared, so a few duplicates are missed.

    \b
    Examples:
      gpu-birch deduplicate topics.model shards/ -o kept.parquet
      gpu-birch deduplicate topics.model shards/ --similarity 0.9 -o kept.parquet --duplicates removed.parquet
    """
    from gpu_birch.cli.curation.deduplication import run_deduplicate

    run_deduplicate(CurationCommand(**params), similarity, duplicates_path)
