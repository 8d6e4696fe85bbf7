"""The `gpu-birch info` command."""

import click

from gpu_birch.cli import display, options
from gpu_birch.io.sources.paths import AnyPath


@click.command()
@options.model
@options.as_json
def info(model_path: AnyPath, as_json: bool) -> None:
    """Verify a model or a checkpoint, and describe it.

    \b
    Example:
      gpu-birch info topics.model --json
    """
    from gpu_birch.cli.description import describe_model
    from gpu_birch.cli.saved_model import open_model

    display.print_result(*describe_model(open_model(model_path, "cpu")), as_json)
