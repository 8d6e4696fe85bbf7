"""The options of `gpu-birch fit`, which the `fitting` package implements."""

from typing import Any

import click

from gpu_birch.cli import options
from gpu_birch.cli.fitting.command import ALGORITHMS, CHECKPOINT_SECONDS, FitCommand

_POSITIVE = click.FloatRange(min=0, min_open=True)


@click.command()
@options.inputs
@click.option("-k", "--clusters", type=click.IntRange(min=1), metavar="K", help="The number of centers.")
@click.option(
    "-o", "--output", type=options.OUTPUT_FILE, metavar="MODEL", required=True, help="The model file."
)
@click.option(
    "--algorithm", type=click.Choice(list(ALGORITHMS)), help="The coreset algorithm. Default: bico."
)
@click.option("--metric", type=click.Choice(["euclidean", "cosine"]), help="Default: euclidean.")
@click.option("--scale", is_flag=True, default=None, help="Standardize columns that differ in their units.")
@click.option(
    "--coreset-size",
    type=click.IntRange(min=1),
    metavar="M",
    help="The maximum number of CFs. Default: derived from K.",
)
@click.option("--max-memory", metavar="SIZE", help="Size the coreset by a memory limit instead, such as 4GB.")
@click.option(
    "--branching-factor",
    type=click.IntRange(min=0),
    metavar="N",
    help="The maximum children of a node; 0 for no limit.",
)
@click.option("--threshold", type=_POSITIVE, metavar="T", help="The initial threshold. Default: automatic.")
@click.option(
    "--criterion", type=click.Choice(["distance", "variance"]), help="For birch. Default: variance."
)
@click.option("--reducer", type=click.Choice(["tree", "sensitivity"]), help="For streamkm. Default: tree.")
@click.option("--half-life", type=_POSITIVE, metavar="ROWS", help="Halve a row's weight every ROWS rows.")
@click.option("--balanced/--no-balanced", default=None, help="Give the clusters similar sizes, for bico.")
@options.seed
@click.option(
    "--device", metavar="NAME", help="auto (the default), cpu, cuda, cuda:N, or several: cuda:0,cuda:1."
)
@click.option(
    "--refine", type=click.IntRange(min=0), default=0, metavar="N", help="Add N Lloyd passes over the files."
)
@options.approximate
@click.option(
    "--checkpoint-every",
    type=click.FloatRange(min=0),
    metavar="SECONDS",
    help=f"How often to write MODEL.checkpoint; 0 for on a signal only. Default: {CHECKPOINT_SECONDS:g}.",
)
@click.option("--resume", is_flag=True, help="Continue the same command from its checkpoint.")
@click.option("--update", is_flag=True, help="Add the inputs to the existing MODEL.")
@options.allow_repeats
@options.overwrite
@click.option("--scheduler", metavar="ADDRESS", help="Distribute the files over this Dask cluster.")
@options.as_json
@options.quiet
@click.option("--weight-column", metavar="NAME", help="The column of row weights.")
@options.add_read_options
def fit(**params: Any) -> None:
    """Cluster files or a pipe in one pass.

    An INPUT is a file, a directory, a glob, a URL or - for standard input: .npy, .npz, Parquet, Arrow, CSV
    and other text, JSON Lines, safetensors, .fvecs, .bvecs, .fbin, raw binary, HDF5 or Zarr.

    \b
    Examples:
      gpu-birch fit table.csv -k 8 --scale --seed 0 -o table.model
      gpu-birch fit shards/ -k 100 --metric cosine -o topics.model
      gpu-birch fit shards/ -k 100 --metric cosine -o topics.model --resume
      gpu-birch fit new/*.parquet --update -o topics.model
      producer | gpu-birch fit - --dim 128 --dtype float32 -k 50 -o live.model
    """
    arguments = {name: params.pop(name) for name in FitCommand.__dataclass_fields__ if name in params}
    estimator_options = {name: value for name, value in params.items() if value is not None}
    command = FitCommand(**arguments, estimator_options=estimator_options)
    command.validate_options()

    from gpu_birch.cli.fitting.job import run_fit

    run_fit(command)
