"""Arguments and options that several commands share."""

from collections.abc import Callable
from dataclasses import fields
from functools import wraps
from typing import Any

import click

from gpu_birch.io.options import FORMATS, ReadOptions
from gpu_birch.io.sources.paths import AnyPath, Url, parse_path

Command = Callable[..., None]


class _PathOrUrl(click.Path):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> AnyPath:  # type: ignore[override]
        if not isinstance(path := parse_path(value), Url):
            super().convert(path, param, ctx)
        return path


def _parse_levels(ctx: click.Context, param: click.Parameter, text: str | None) -> list[int] | None:
    try:
        return None if text is None else [int(size) for size in text.split(",")]
    except ValueError:
        raise click.BadParameter(f"expected comma-separated integers, such as 64,8, got {text!r}") from None


def create_levels_option(help_text: str) -> Callable[[Command], Command]:
    return click.option("--levels", callback=_parse_levels, metavar="LIST", help=help_text)


EXISTING_FILE = _PathOrUrl(exists=True, dir_okay=False)
OUTPUT_FILE = _PathOrUrl(dir_okay=False, readable=False)
OUTPUT_FILE_OR_DIRECTORY = _PathOrUrl(readable=False)

model = click.argument("model_path", metavar="MODEL", type=EXISTING_FILE)
inputs = click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
approximate = click.option(
    "--approximate", is_flag=True, help="For large K: use a fast approximate nearest-center search."
)
device = click.option("--device", metavar="NAME", help="auto (the default), cpu, cuda or cuda:N.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON on standard output.")
overwrite = click.option(
    "--overwrite", is_flag=True, help="Replace a model even if one command cannot recreate it."
)
allow_repeats = click.option(
    "--allow-repeats", is_flag=True, help="Add rows even if the model already holds equal ones."
)
other_k = click.option(
    "-k", "--clusters", type=click.IntRange(min=1), metavar="K", help="Solve for another number of centers."
)
quiet = click.option("-q", "--quiet", is_flag=True, help="Show no progress bar.")
text_column = click.option(
    "--text-column",
    metavar="NAME",
    help="Name each cluster by the distinctive words in this column of INPUT.",
)
seed = click.option(
    "--seed",
    type=click.IntRange(0, 2**32 - 1),
    metavar="N",
    help="The random seed, for reproducible results.",
)

_READ_OPTIONS = [
    click.option(
        "--columns",
        multiple=True,
        metavar="LIST",
        help="The features: names, 1-based indices or ranges, as in age,5-9. "
        "Default: the only list column, else the numeric ones.",
    ),
    click.option("--exclude", multiple=True, metavar="LIST", help="Columns that are not features."),
    click.option("--skip-invalid", is_flag=True, help="Skip and count rows with a missing or invalid value."),
    click.option(
        "--na-values", multiple=True, metavar="LIST", help="Additional missing-value markers, such as -200."
    ),
    click.option(
        "--format",
        type=click.Choice(FORMATS),
        metavar="NAME",
        help=f"Overrides the file suffix: {', '.join(FORMATS)}.",
    ),
    click.option("--dataset", metavar="NAME", help="The array to read from .npz, safetensors, HDF5 or Zarr."),
    click.option(
        "--dim",
        type=int,
        metavar="N",
        help="The number of values in a row, for raw binary and for arrays that are not 2-d.",
    ),
    click.option(
        "--dtype",
        metavar="TYPE",
        help="Raw binary: the value type. Other inputs: float32 to halve the memory.",
    ),
    click.option("--delimiter", metavar="CHAR", help="Text: a character, 'tab' or 'space'."),
    click.option("--decimal", metavar="CHAR", help="Text: the decimal mark."),
    click.option("--thousands", metavar="CHAR", help="Text: the thousands separator."),
    click.option("--header/--no-header", default=None, help="Text: whether the first row holds names."),
    click.option("--quotes/--no-quotes", default=None, help='Text: whether " encloses fields.'),
    click.option(
        "--skip-rows", type=int, default=0, metavar="N", help="Text: the number of rows above the table."
    ),
    click.option("--encoding", metavar="NAME", help="Text: if not UTF-8, such as cp1252."),
]


def check_keyword_inputs(inputs: tuple[str, ...], text_column_name: str | None) -> None:
    """Validate the arguments of a command that reads its inputs only for keywords."""
    if text_column_name and not inputs:
        raise click.UsageError(f"--text-column {text_column_name} requires INPUT arguments")
    if inputs and not text_column_name:
        raise click.UsageError(f"INPUT is read only for keywords, so {inputs[0]} requires --text-column")


def add_read_options(command: Command) -> Command:
    """Add the readers' options, which `command` receives as one `read_options` argument."""

    @wraps(command)
    def call_with_read_options(**params: Any) -> None:
        values = {field.name: params.pop(field.name) for field in fields(ReadOptions) if field.name in params}
        command(read_options=ReadOptions(**values), **params)

    decorated: Command = call_with_read_options
    for option in reversed(_READ_OPTIONS):
        decorated = option(decorated)
    return decorated
