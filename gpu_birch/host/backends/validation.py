"""Input validation, selection of the working dtype, and errors for invalid rows."""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from gpu_birch.errors import InvalidRowError

# These two limits keep every weighted sum of squares within the float64 range.
MAX_VALUE = 1e100
MAX_WEIGHT = 1e90
_MIN_WEIGHT = 1e-200  # Smaller weights are treated as zero.

MAX_FEATURES = 1 << 20
MAX_CLUSTERS = 1 << 20
MAX_CFS = 1 << 24  # Kernels count siblings in float32.

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


def get_working_dtype(dtype: Any) -> np.dtype:
    """Return float32 if it represents `dtype` exactly, otherwise float64."""
    return FLOAT32 if dtype.itemsize <= 2 or (dtype.kind == "f" and dtype.itemsize == 4) else FLOAT64


def compute_value_limit(dtype: np.dtype, n_features: int) -> Any:
    """Return the largest magnitude at which no squared distance overflows."""
    return dtype.type(min(math.sqrt(float(np.finfo(dtype).max) / (8 * n_features)), MAX_VALUE))


@lru_cache(maxsize=32)
def get_input_decoding(
    dtype: np.dtype, working: np.dtype, n_features: int
) -> tuple[np.dtype, np.ndarray, Any]:
    """Return the dtype as which kernels view an input, a table of values, and the maximum magnitude.

    Numba cannot read 16-bit floats, so the table gives the value of every bit pattern. Otherwise it is empty.
    """
    limit = working.type(compute_value_limit(get_working_dtype(dtype), n_features))
    if dtype.itemsize != 2 or dtype.kind in "iu":
        return dtype, np.empty(0, working), limit
    with np.errstate(invalid="ignore"):
        return np.dtype(np.uint16), np.arange(2**16, dtype=np.uint16).view(dtype).astype(working), limit


def find_invalid_rows(X: np.ndarray, metric: str = "euclidean") -> np.ndarray:
    """Return a bool mask of the rows of `X` that a model would reject."""
    working = get_working_dtype(X.dtype)
    values = np.asarray(X, working)
    invalid = ~(np.abs(values) <= compute_value_limit(working, X.shape[1])).all(axis=1)
    if metric == "cosine":
        invalid |= np.einsum("ij,ij->i", values, values, dtype=np.float64) == 0
    return invalid


def create_invalid_row_error(X: np.ndarray, normalize: bool) -> InvalidRowError:
    """Return the error for the first invalid row of `X`, which the staging kernel has rejected."""
    row = int(find_invalid_rows(X, "cosine" if normalize else "euclidean").argmax())
    working = get_working_dtype(X.dtype)
    values, limit = X[row].astype(working), compute_value_limit(working, X.shape[1])
    column = int((np.abs(values) <= limit).argmin())
    value = values[column]
    if np.isnan(value):
        cause = f"contains NaN in column {column}"
    elif np.isinf(value):
        cause = f"contains infinity in column {column}"
    elif abs(value) > limit:
        cause = (
            f"contains {value:.3g} in column {column}, too large: above {limit:.3g}, "
            f"sums of squares overflow {working}"
        )
    else:
        return InvalidRowError(row, "is zero, so it has no direction for metric='cosine'")
    return InvalidRowError(row, cause, column)


def validate_weights(sample_weight: Any, n_rows: int) -> np.ndarray:
    weights = np.asarray(sample_weight)
    if weights.dtype.kind == "c":
        raise ValueError(f"sample_weight must be real, not complex; got dtype {weights.dtype}.")
    if weights.shape not in ((), (n_rows,)):
        raise ValueError(
            f"sample_weight has shape {weights.shape}, but X has {n_rows} rows. Expected shape ({n_rows},) "
            "or a scalar."
        )
    weights = np.broadcast_to(weights.astype(np.float64, copy=False), n_rows)
    if n_rows and not (weights.min() >= 0 and weights.max() <= MAX_WEIGHT):
        row = int(((weights >= 0) & (weights <= MAX_WEIGHT)).argmin())
        weight = weights[row]
        if weight < 0:
            raise InvalidRowError(row, f"has a negative sample_weight, {weight:g}")
        name = "NaN" if np.isnan(weight) else "infinity" if np.isinf(weight) else f"{weight:g}"
        raise InvalidRowError(row, f"has a sample_weight of {name}; the limit is {MAX_WEIGHT:g}")
    # Reciprocals and products of weights below `_MIN_WEIGHT` would exceed the float64 range.
    return np.where(weights < _MIN_WEIGHT, 0.0, weights)
