"""Validates a user's centers, and converts them to the state of a centers-only model."""

from typing import Any

import numpy as np
from scipy import sparse

from gpu_birch.estimators import chunking, persistence, standardization
from gpu_birch.host.assignment import Assigner, Solution
from gpu_birch.host.backends.arrays import to_host_array
from gpu_birch.host.backends.validation import create_invalid_row_error, find_invalid_rows, get_working_dtype
from gpu_birch.host.scaling import apply_scale, validate_scale
from gpu_birch.host.summary import State


def convert_centers(centers: Any, is_cosine: bool, scale: Any) -> State:
    """Return the header and arrays for `centers`, which has shape (n_clusters, n_features)."""
    rows, names = chunking.convert_chunk(centers, 1, None, None, "from_centers")
    if scale is True:
        raise ValueError("from_centers requires the divisor of each column as scale, got scale=True.")
    scale = standardization.convert_scale(scale, rows, None if names is None else np.array(names, object))
    scale = validate_scale(scale, rows.shape[1])
    rows = rows.toarray() if sparse.issparse(rows) else to_host_array(rows)
    rows = np.array(rows, get_working_dtype(rows.dtype) if scale is None else np.float64, order="C")
    if find_invalid_rows(scaled := apply_scale(rows, scale), "cosine" if is_cosine else "euclidean").any():
        error = create_invalid_row_error(scaled, is_cosine)
        raise ValueError(f"centers: row {error.row} {error.cause}.")
    if is_cosine:
        rows /= np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64))[:, None]
    header, arrays = persistence.encode_centers(Solution(Assigner(rows, is_cosine, scale)))
    return header | {"inertia": None} | persistence.encode_metadata(names, {}), arrays
