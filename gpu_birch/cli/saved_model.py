"""A model together with the command line's notes about it."""

import sys
from dataclasses import dataclass, replace
from typing import Any, Self

import gpu_birch
from gpu_birch.cli.lazy_imports import import_scikit_learn
from gpu_birch.cli.notes import FitRun, InputRecord, decode_notes, encode_notes
from gpu_birch.estimators.progress import show_solve_progress
from gpu_birch.io.errors import format_count
from gpu_birch.io.model_file import ModelFileError
from gpu_birch.io.options import ReadOptions
from gpu_birch.io.sources.paths import AnyPath
from gpu_birch.io.tables.columns import Template


@dataclass
class SavedModel:
    path: AnyPath
    model: Any
    features: Template
    record: InputRecord
    run: FitRun | None = None

    def save_model(self) -> None:
        self.model.save(self.path, notes=encode_notes(self.features, self.record, self.run))

    def save_centers(self, path: AnyPath) -> None:
        """Write a centers-only model, with only the notes that `predict` needs."""
        self.model.notes_ = encode_notes(self.features, InputRecord(na_values=self.record.na_values), None)
        self.model.save(path, centers_only=True)

    def extend_read_options(self, options: ReadOptions) -> ReadOptions:
        """Add the model's missing-value markers to `options`."""
        return replace(options, na_values=list(dict.fromkeys([*self.record.na_values, *options.na_values])))

    def require_coreset(self, operation: str) -> Self:
        if not self.model.has_summary_:
            raise ValueError(f"{self.path} is a centers-only model, but {operation} requires a full model")
        return self

    def ensure_centers(self, n_clusters: int | None, quiet: bool = False, balanced: bool = False) -> Self:
        """Run k-means if the centers are stale, or if `n_clusters` or `balanced` differs from the model's."""
        if n_clusters and n_clusters != self.model.n_clusters:
            self.require_coreset(f"-k {n_clusters}").model.set_params(n_clusters=n_clusters)
        if balanced and not self.model.balanced:
            if self.model.algorithm != "BICO":
                raise ValueError(f"--balanced requires a BICO model, got {self.model.algorithm}")
            self.require_coreset("--balanced").model.set_params(balanced=True)
        if self.model.has_summary_:
            solve_centers(self.model, quiet)
        return self

    @property
    def is_updated(self) -> bool:
        """Whether the model contains more rows than its last `fit` command added."""
        has_run = self.run is not None and self.model.has_summary_
        return has_run and self.model.n_samples_seen_ > self.run.row_count  # type: ignore[union-attr]

    @property
    def is_merged(self) -> bool:
        return self.run is None and self.model.has_summary_ and bool(self.record.file_fingerprints)


def check_row_count(model: Any, n_clusters: object) -> None:
    if isinstance(n_clusters, int) and model.n_samples_seen_ < n_clusters:
        raise ValueError(
            f"-k {n_clusters} exceeds the model's {format_count(model.n_samples_seen_, 'row')}: expected at "
            f"most {model.n_samples_seen_}"
        )


def solve_centers(model: Any, quiet: bool = False) -> None:
    """Run k-means now instead of lazily, so that a saved file includes the centers."""
    check_row_count(model, model.n_clusters)
    with show_solve_progress(not quiet and sys.stderr.isatty()) as report_progress:
        model._get_solution(report_progress)


def open_model(path: AnyPath, device: str | None) -> SavedModel:
    """Load a model and validate its notes."""
    import_scikit_learn()
    model = gpu_birch.load(path, device=device)
    try:
        features, record, run = decode_notes(model.notes_)
        features = features or Template(model.n_features_in_, list(getattr(model, "feature_names_in_", [])))
        _check_features(features, model.n_features_in_)
    except (KeyError, TypeError, ValueError) as error:
        raise ModelFileError(f"{path} is corrupt: its notes are malformed ({error})") from None
    return SavedModel(path, model, features, record, run)


def _check_features(features: Template, feature_count: int) -> None:
    for count in (features.width, len(features.feature_names) or feature_count):
        if count != feature_count:
            raise ValueError(f"'features' describes {count:,} features, expected {feature_count:,}")
    for position in features.positions:
        if not 0 <= position < features.n_columns:
            raise ValueError(f"'positions' must be in [0, {features.n_columns}), got {position}")
