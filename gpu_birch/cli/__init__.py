"""The `gpu-birch` command. Its modules import NumPy and the estimators only once a command runs."""

import atexit
import errno
import gc
import signal
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from gpu_birch.cli.deduplicate import deduplicate
from gpu_birch.cli.devices import devices
from gpu_birch.cli.diff import diff
from gpu_birch.cli.export import export
from gpu_birch.cli.fit import fit
from gpu_birch.cli.info import info
from gpu_birch.cli.merge import merge
from gpu_birch.cli.predict import predict
from gpu_birch.cli.report import report
from gpu_birch.cli.sample import sample
from gpu_birch.cli.signals import StopRequested, raise_on_signals
from gpu_birch.io.sources.credentials import hide_credentials

_SIGNAL_EXIT_BASE = 128
_ALLOCATIONS_PER_COLLECTION = 200_000


class _CommandGroup(click.Group):
    """Converts expected errors to a one-line message on standard error and an exit code."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with raise_on_signals(), _reduce_garbage_collection(), warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: click.echo(f"Warning: {message}", err=True)
                return super().invoke(ctx)
        except (click.exceptions.Exit, click.Abort):
            raise
        except click.UsageError as error:  # click echoes unrecognized arguments, which may be URLs.
            if (message := hide_credentials(error.message)) == error.message:
                raise
            raise click.UsageError(message, error.ctx) from None
        except KeyboardInterrupt as interrupt:
            ctx.exit(
                _SIGNAL_EXIT_BASE
                + (interrupt.signal_number if isinstance(interrupt, StopRequested) else signal.SIGINT)
            )
        except (ValueError, MemoryError, OSError, ImportError, RuntimeError) as error:
            # click itself exits quietly on a closed pipe.
            if ctx.params["traceback"] or getattr(error, "errno", None) == errno.EPIPE:
                raise
            raise click.ClickException(hide_credentials(_format_error(error))) from error


@contextmanager
def _reduce_garbage_collection() -> Iterator[None]:
    """Raise the garbage collection threshold: scanning library objects dominates a short command's time."""
    thresholds = gc.get_threshold()
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    atexit.unregister(gc.freeze)
    atexit.register(gc.freeze)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def _format_error(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error) or ("out of memory" if isinstance(error, MemoryError) else type(error).__name__)


@click.group(
    cls=_CommandGroup,
    commands=[fit, predict, deduplicate, sample, export, info, diff, merge, report, devices],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="gpu_birch")
@click.option("--traceback", is_flag=True, help="Print the traceback of an error.")
def main(traceback: bool) -> None:
    """One-pass k-means on files and pipes, in bounded memory, on CPU or GPU.

    \b
    Examples:
      gpu-birch fit shards/ -k 100 -o topics.model
      gpu-birch predict topics.model shards/ --id-column id -o labels.parquet
      gpu-birch export topics.model --what centers -o centers.csv
    """
