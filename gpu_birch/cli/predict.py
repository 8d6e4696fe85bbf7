"""The options of `gpu-birch predict`, which the `labeling` package implements."""

from typing import Any

import click

from gpu_birch.cli import options
from gpu_birch.cli.labeling.command import PredictCommand


@click.command()
@options.model
@options.inputs
@click.option(
    "-o",
    "--output",
    type=options.OUTPUT_FILE_OR_DIRECTORY,
    help=".npy, .csv, .parquet or .jsonl, or a directory with --partition. Default: standard output.",
)
@click.option("--distance", is_flag=True, help="Add the distance to the center.")
@click.option(
    "--outlier-score", is_flag=True, help="Add the outlier score, which is about 1 for a typical row."
)
@click.option(
    "--top",
    "center_count",
    type=click.IntRange(min=1),
    default=1,
    metavar="N",
    help="Write the N nearest centers, as label, top2_label and so on.",
)
@options.create_levels_option("Add the labels of a hierarchy with these group counts, such as 64,8.")
@click.option(
    "--id-column", "id_columns", multiple=True, metavar="NAME", help="Copy this column. May be repeated."
)
@click.option("--all-columns", is_flag=True, help="Copy every column.")
@click.option("--partition", is_flag=True, help="Write a directory of Parquet files, grouped by cluster.")
@click.option(
    "--per-cluster", type=click.IntRange(min=1), metavar="N", help="Keep the N rows nearest to each center."
)
@click.option("--random", is_flag=True, help="With --per-cluster, keep a uniform sample instead.")
@options.seed
@options.other_k
@options.approximate
@click.option(
    "--metric", type=click.Choice(["euclidean", "cosine"]), help="For a file of centers. Default: euclidean."
)
@options.device
@options.as_json
@options.quiet
@options.add_read_options
def predict(**params: Any) -> None:
    """Label each row with its nearest center.

    MODEL is a model file, or a file of centers with one row for each label, in any input format.
    Columns are matched to the model's by name. A row that --skip-invalid skips is labeled -1.

    \b
    Examples:
      gpu-birch predict topics.model shards/ --id-column id --distance -o labels.parquet
      gpu-birch predict topics.model shards/ --id-column text --per-cluster 5
      gpu-birch predict topics.model shards/ --partition -o by_cluster/
      gpu-birch predict centers.npy shards/ --metric cosine --top 3 -o probes.parquet
      producer | gpu-birch predict topics.model - | sort -n | uniq -c
    """
    command = PredictCommand(**params)
    command.validate_options()

    from gpu_birch.cli.labeling.job import run_predict

    run_predict(command)
