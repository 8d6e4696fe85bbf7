"""The preliminary pass over the inputs for `--scale`."""

import numpy as np

from gpu_birch.cli import display
from gpu_birch.io.chunks.dataset import Dataset


def compute_dataset_scale(dataset: Dataset, quiet: bool) -> np.ndarray | None:
    from gpu_birch.estimators.standardization import compute_column_stds  # Must follow `import_scikit_learn`.

    with display.read_with_progress("Computing the scale", dataset, quiet) as chunks:
        skip_invalid = dataset.options.skip_invalid
        return compute_column_stds(chunk.filter_valid_rows("euclidean", skip_invalid)[0] for chunk in chunks)
