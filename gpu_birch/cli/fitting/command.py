"""The parsed options of `fit`, and their validation."""

from dataclasses import dataclass
from typing import Any

import click

from gpu_birch.io.options import ReadOptions
from gpu_birch.io.sources.paths import AnyPath

ALGORITHMS = {"bico": "BICO", "birch": "Birch", "streamkm": "StreamKMPlusPlus"}
CHECKPOINT_SECONDS = 60.0


@dataclass
class FitCommand:
    inputs: tuple[str, ...]
    output: AnyPath
    read_options: ReadOptions
    device: str | None
    refine: int
    approximate: bool
    checkpoint_every: float | None
    resume: bool
    update: bool
    overwrite: bool
    allow_repeats: bool
    scheduler: str | None
    as_json: bool
    quiet: bool
    estimator_options: dict[str, Any]  # Only the options that the user passed.

    @property
    def checkpoint_path(self) -> AnyPath:
        return self.output.with_name(self.output.name + ".checkpoint")

    @property
    def devices(self) -> list[str]:
        """The entries of --device if it lists several, and otherwise an empty list."""
        names = [name.strip() for name in (self.device or "").split(",")]
        return names if len(names) > 1 else []

    @property
    def computes_scale(self) -> bool:
        """Whether --scale needs a pass over the inputs. An update reuses the model's scale."""
        return "scale" in self.estimator_options and not self.update

    @property
    def dask_option(self) -> str | None:
        """The option that distributes the inputs over Dask workers, if any."""
        return "--scheduler" if self.scheduler else "--device with several GPUs" if self.devices else None

    def validate_options(self) -> None:
        if self.scheduler and self.devices:
            raise click.UsageError(
                f"--scheduler cannot be used with --device {self.device}: pass --device cuda, which assigns "
                "each worker its own GPU"
            )
        values = vars(self) | self.estimator_options
        given_options = {format_option(option) for option, value in values.items() if value}
        if self.estimator_options.get("metric") == "cosine":
            given_options.add("--metric cosine")
        for option, other, reason in _CONFLICTS:
            if {option, other} <= given_options:
                raise click.UsageError(f"{option} cannot be used with {other}: {reason}")
        for option, reason in _DASK_CONFLICTS:
            if self.dask_option and option in given_options:
                raise click.UsageError(f"{self.dask_option} cannot be used with {option}: {reason}")
        if self.approximate and not self.refine:
            raise click.UsageError(
                "--approximate applies only to --refine: add --refine, or omit --approximate"
            )
        if "clusters" not in self.estimator_options and not self.update:
            raise click.UsageError("Missing option '-k' / '--clusters'.")


_CONFLICTS = [
    ("--overwrite", "--update", "--overwrite replaces the model, whereas --update extends it"),
    ("--refine", "--update", "--refine would fit the centers to the new inputs only"),
    ("--refine", "--balanced", "--refine would unbalance the cluster sizes"),
    ("--refine", "--half-life", "--refine would ignore the weight decay"),
    ("--scale", "--metric cosine", "--scale would change the rows' directions"),
    ("--max-memory", "--coreset-size", "each sets the size of the coreset"),
]
_DASK_CONFLICTS = [
    ("--resume", "Dask reruns the tasks of a lost worker"),
    ("--checkpoint-every", "Dask reruns the tasks of a lost worker"),
    ("--update", "fit the new files to a separate model, and merge the two models"),
    ("--half-life", "rows have no order across workers"),
]


def format_option(option: str) -> str:
    """Convert a parameter name to its command-line spelling."""
    return "-k" if option == "clusters" else "--" + option.replace("_", "-")
