"""The parsed options of `predict`, and their validation."""

from dataclasses import dataclass

import click

from gpu_birch.cli.outputs import TABLE_SUFFIXES
from gpu_birch.io.options import ReadOptions
from gpu_birch.io.sources.paths import AnyPath


@dataclass
class PredictCommand:
    model_path: AnyPath
    inputs: tuple[str, ...]
    output: AnyPath | None
    read_options: ReadOptions
    distance: bool
    outlier_score: bool
    center_count: int
    approximate: bool
    metric: str | None
    levels: list[int] | None
    id_columns: tuple[str, ...]
    all_columns: bool
    partition: bool
    per_cluster: int | None
    random: bool
    seed: int | None
    clusters: int | None
    device: str | None
    as_json: bool
    quiet: bool

    @property
    def groups_rows(self) -> bool:
        """Whether the output is sorted by label instead of following the input order."""
        return self.partition or self.per_cluster is not None

    @property
    def copies_all_columns(self) -> bool:
        return self.all_columns or (self.partition and not self.id_columns)

    def validate_options(self) -> None:
        suffix = self.output.suffix.lower() if self.output else ""
        if self.random and not self.per_cluster:
            raise click.UsageError("--random requires --per-cluster")
        if self.seed is not None and not self.random:
            raise click.UsageError(f"--seed {self.seed} requires --random")
        if self.partition and (str(self.output or "-") == "-" or suffix in (".csv", ".jsonl", ".npy")):
            raise click.UsageError(f"--partition requires -o to be a directory, got '{self.output or '-'}'")
        if not self.partition and self.output and self.output.is_dir():
            raise click.UsageError(f"-o {self.output} is a directory: pass a file name, or add --partition")
        if suffix == ".npy" and (self.id_columns or self.all_columns):
            option = "--id-column" if self.id_columns else "--all-columns"
            raise click.UsageError(
                f"{option} requires -o to end in one of {', '.join(TABLE_SUFFIXES)}, got .npy"
            )
