"""Opens the MODEL argument of `predict`, which is a model file or a file of centers."""

import numpy as np

import gpu_birch
from gpu_birch.cli import display
from gpu_birch.cli.labeling.command import PredictCommand
from gpu_birch.cli.lazy_imports import import_scikit_learn
from gpu_birch.cli.notes import InputRecord
from gpu_birch.cli.saved_model import SavedModel, open_model
from gpu_birch.host.backends.validation import MAX_CLUSTERS
from gpu_birch.io.chunks.dataset import Dataset
from gpu_birch.io.errors import InputError
from gpu_birch.io.options import ReadOptions
from gpu_birch.io.sources.paths import AnyPath
from gpu_birch.io.sources.signature import is_model_file
from gpu_birch.io.sources.source import Source
from gpu_birch.io.tables.columns import Template


def open_model_or_centers(command: PredictCommand) -> SavedModel:
    path, metric = command.model_path, command.metric or "euclidean"
    if is_model_file(path):
        saved = open_model(path, command.device)
        if command.metric not in (None, saved.model.metric):
            raise ValueError(
                f"--metric {command.metric} differs from the metric of {path}, {saved.model.metric}: omit "
                "--metric"
            )
        return saved.ensure_centers(command.clusters, command.quiet)
    try:
        centers, features = _read_centers(path, metric)
    except InputError as error:
        cause = str(error).removesuffix(". --skip-invalid skips such rows")  # That would shift the labels.
        raise InputError(f"{path} is not a gpu_birch model, nor a file of centers: {cause}") from None
    # This path also runs if MODEL was omitted by mistake, so always print how the file was read.
    display.print_notices(
        f"{path} is not a model file, so its {len(centers):,} rows are the centers, with the {metric} metric"
    )
    import_scikit_learn()
    model = gpu_birch.BICO.from_centers(centers, metric=metric, device=command.device or "auto")
    return SavedModel(path, model, features, InputRecord()).ensure_centers(command.clusters)


def _read_centers(path: AnyPath, metric: str) -> tuple[np.ndarray, Template]:
    """Return the rows of the file, and the features that the inputs must supply."""
    batches, row_count = [], 0
    with Dataset([Source(path)], ReadOptions()) as dataset, dataset.prefetch_chunks() as chunks:
        for chunk in chunks:
            row_count += len(chunk)
            if max(row_count, dataset.n_rows or 0) > MAX_CLUSTERS:
                raise InputError(
                    f"the row count exceeds the limit of {MAX_CLUSTERS:,} centers: got at least "
                    f"{max(row_count, dataset.n_rows or 0):,} rows"
                )
            batches.append(np.array(chunk.filter_valid_rows(metric, skip_invalid=False)[0].X))
        template = dataset.first_selection.template
        display.print_notices(*dataset.notices)
    if not row_count:
        raise InputError("the file has 0 rows, expected at least 1 center")
    names = list(template.feature_names)
    # `export` generates these names.
    has_generated_names = names == [f"x{feature}" for feature in range(template.width)]
    return np.concatenate(batches), Template(template.width, [] if has_generated_names else names)
