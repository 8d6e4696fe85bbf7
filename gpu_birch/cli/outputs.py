"""Validation of output paths before a command starts its work, and locking of a model while it runs."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import click

from gpu_birch.cli import display
from gpu_birch.io.errors import format_count
from gpu_birch.io.output.atomic import lock_path, remove_temporary_files
from gpu_birch.io.sources.paths import AnyPath, Url, get_file_size
from gpu_birch.io.sources.signature import is_model_file

TABLE_SUFFIXES = [".csv", ".parquet", ".jsonl"]


def check_output(output: AnyPath, inputs: Iterable[AnyPath | None]) -> None:
    """Validate the destination of a table or a report, which must not replace a model."""
    _check_destination(output, inputs)
    if output.is_file() and is_model_file(output):
        raise click.ClickException(f"the output {output} is a model: delete it or choose another path")


def check_model_output(output: AnyPath, inputs: Iterable[AnyPath | None]) -> None:
    """Validate a model's `output` path. It may replace only a model, since `-o *.csv` matches data files."""
    _check_destination(output, inputs)
    if str(output) == "-" or (output.exists() and not output.is_file()):
        raise click.UsageError(
            f"-o must be a regular file, not standard output, a directory or a device, got '{output}'"
        )
    if output.is_file() and get_file_size(output) and not is_model_file(output):
        raise click.ClickException(f"the output {output} is not a model: delete it or choose another path")


def _check_destination(output: AnyPath, inputs: Iterable[AnyPath | None]) -> None:
    """Raise if `output` is one of `inputs` or is not writable. An input of None is standard input."""
    target = output.resolve()
    ancestors = set(target.parents)
    for path in inputs:
        if _is_same_file(path, target) or (path and path.is_dir() and path.resolve() in ancestors):
            raise click.ClickException(
                f"the output {output} would overwrite an input, {path or 'standard input'}: choose another "
                "path"
            )
    if isinstance(target, Url):
        _check_url(target)
    elif target.exists() and not target.is_file():
        return
    elif not target.parent.is_dir():
        raise click.ClickException(
            f"cannot write {output}: the directory {output.parent} does not exist. Create it, or choose "
            "another path"
        )
    elif not os.access(target.parent, os.W_OK) or (target.exists() and not os.access(target, os.W_OK)):
        raise click.ClickException(
            f"cannot write {output}: permission denied. Choose a writable file in a writable directory"
        )


def _check_url(output: Url) -> None:
    if output.is_http or "::" in output.address:
        raise click.ClickException(
            f"cannot write {output}: HTTP URLs and archives can only be read. Choose a local path or an "
            "object store URL"
        )
    if output.protocol in ("s3", "gs", "gcs") and not (bucket := [output, *output.parents][-1]).exists():
        raise click.ClickException(
            f"cannot write {output}: the bucket {bucket} does not exist. Create it, or choose another URL"
        )


def check_model_replaceable(output: AnyPath, remedy: str, protect_merged: bool) -> None:
    """Raise if `output` contains a model that a single command cannot recreate from files."""
    from gpu_birch.cli.saved_model import open_model
    from gpu_birch.io.model_file import ModelFileError

    if not output.is_file() or not get_file_size(output):
        return
    try:
        saved = open_model(output, "cpu")
    except ModelFileError as error:
        raise click.ClickException(f"{error}. To replace the file, delete it first") from None
    if not saved.model.has_summary_:
        return
    if saved.is_updated:
        cause = "was extended by --update"
    elif saved.model.n_samples_seen_ > saved.model.provenance_.file_row_count:
        cause = "includes rows from a pipe or from Python arrays, which cannot be read again"
    elif protect_merged and saved.is_merged:
        cause = "was built by merging"
    else:
        return
    row_count = format_count(saved.model.n_samples_seen_, "row")
    raise click.ClickException(f"{output} contains {row_count} and {cause}: {remedy}")


@contextmanager
def lock_model(output: AnyPath) -> Iterator[Callable[[], None]]:
    """Hold the write lock of `output`, waiting for other commands if necessary.

    Yields a function to call just before writing. It raises if the file was modified by a writer that does
    not take the lock: a Python program or, for a URL, another machine.
    """

    def read_version() -> object:
        if isinstance(output, Url):
            return output.invalidate_metadata().exists() and (output.size, output.version)
        return output.exists() and ((status := output.stat()).st_size, status.st_mtime_ns)

    def check_file_unchanged() -> None:
        if read_version() != initial_version:
            raise click.ClickException(
                f"another program modified {output} during this command, so it was not overwritten: "
                "run the command again"
            )

    with lock_path(output, lambda: display.print_notices(f"waiting for another command's lock on {output}")):
        initial_version = read_version()
        yield check_file_unchanged
        remove_temporary_files(output)


def resolve_table_output(
    output: AnyPath | None, as_json: bool, array_suffix: str | None
) -> tuple[AnyPath | None, str]:
    """Return the output path, or None for standard output, and the suffix that selects its format."""
    if output is None or str(output) == "-":
        return None, ".jsonl" if as_json else ".csv"
    suffixes = [*TABLE_SUFFIXES, *filter(None, [array_suffix])]
    if output.suffix.lower() not in suffixes:
        raise click.UsageError(f"-o must end in one of {', '.join(suffixes)}, got '{output}'")
    return output, output.suffix.lower()


def _is_same_file(path: AnyPath | None, target: AnyPath) -> bool:
    if isinstance(path, Url) or not isinstance(target, Path):
        return path == target
    with suppress(OSError):
        return target.is_file() and os.path.samestat(path.stat() if path else os.fstat(0), target.stat())
    return False
