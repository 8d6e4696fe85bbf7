"""Console output: results go to standard output, and notices and progress bars to standard error."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from gpu_birch.io.chunks.chunk import Chunk
    from gpu_birch.io.chunks.dataset import Dataset

_MAX_NOTICES = 10


def print_notices(*notices: str) -> None:
    for notice in notices[:_MAX_NOTICES]:
        click.echo(f"Note: {notice}", err=True)
    if len(notices) > _MAX_NOTICES:
        click.echo(f"Note: {len(notices) - _MAX_NOTICES:,} similar notices were omitted", err=True)


def print_result(fields: Mapping[str, Any], lines: Mapping[str, str], as_json: bool) -> None:
    """Print `fields` as JSON if `as_json`, and otherwise the nonempty `lines` with their labels."""
    if as_json:
        click.echo(json.dumps(fields, indent=2))
        return
    nonempty_lines = {label: text for label, text in lines.items() if text}
    label_width = max(map(len, nonempty_lines))
    for label, text in nonempty_lines.items():
        click.echo(f"{label:<{label_width}}  {text}")


def format_size(byte_count: float) -> str:
    for unit in ["bytes", "kB", "MB", "GB"]:
        if byte_count < 999.5 or unit == "GB":
            break
        byte_count /= 1000
    return f"{byte_count:.3g} {unit}"


@contextmanager
def show_progress_bar(
    title: str, total_row_count: int | None, quiet: bool, initial_row_count: int = 0
) -> Iterator[Callable[["Chunk"], None]]:
    """Yield a function that advances the bar by a chunk. An unknown total is estimated from bytes read."""
    from tqdm import tqdm

    with tqdm(
        desc=title,
        total=total_row_count,
        initial=initial_row_count,
        unit=" rows",
        unit_scale=True,
        leave=False,
        disable=True if quiet else None,
    ) as bar:

        def advance_bar(chunk: "Chunk") -> None:
            if total_row_count is None and chunk.progress and not bar.disable:
                bar.total = round((bar.n + len(chunk)) / min(chunk.progress, 1))
            bar.update(len(chunk))

        yield advance_bar


@contextmanager
def read_with_progress(title: str, dataset: "Dataset", quiet: bool) -> Iterator[Iterator["Chunk"]]:
    """Yield an iterator over the chunks of `dataset` that advances a progress bar."""
    with show_progress_bar(title, dataset.n_rows, quiet) as advance_bar, dataset.prefetch_chunks() as chunks:

        def iterate_chunks() -> Iterator["Chunk"]:
            for chunk in chunks:
                yield chunk
                advance_bar(chunk)

        yield iterate_chunks()
