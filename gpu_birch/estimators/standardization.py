"""Converts the `scale` parameter to one divisor per column, with a preliminary pass if it is True."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from scipy import sparse

from gpu_birch.estimators.chunking import InputChecker, iterate_checked_chunks
from gpu_birch.host.backends.arrays import to_host_array
from gpu_birch.host.backends.validation import find_invalid_rows

_BATCH_VALUE_COUNT = 1 << 20
_MIN_RELATIVE_SCALE = 1e-13  # A smaller standard deviation is the rounding error of a constant column.


def compute_column_stds(chunks: Iterable[tuple[Any, np.ndarray | None]]) -> np.ndarray | None:
    """Return each column's weighted standard deviation (1 if constant), or None if the total weight is 0.

    `chunks` yields rows and weights. Invalid rows are ignored here, so that the ingest reports them.
    """
    from sklearn.preprocessing import StandardScaler  # Deferred, since the import is slow.

    scaler = StandardScaler()
    for rows, weights in chunks:
        batch_size = _BATCH_VALUE_COUNT // rows.shape[1] + 1
        for span in (slice(start, start + batch_size) for start in range(0, rows.shape[0], batch_size)):
            batch = _to_dense(rows[span])
            mask = ~find_invalid_rows(batch) & (weights is None or weights[span] > 0)
            if mask.any():
                scaler.partial_fit(
                    batch[mask], sample_weight=None if weights is None else weights[span][mask]
                )
    return getattr(scaler, "scale_", None)


def compute_input_scale(X: Any, sample_weight: Any, check_input: InputChecker) -> np.ndarray | None:
    """Implement `scale=True` for the argument of `fit`, without consuming it."""
    if isinstance(X, Iterator) and (not hasattr(X, "reopen_inputs") or (X := X.reopen_inputs()) is None):
        raise ValueError(
            "scale=True reads X twice, so X must be an array, a list of chunks, or an unused read_chunks of "
            "files, got an iterator that can be read only once. Pass the divisor of each column as scale."
        )
    chunks = iterate_checked_chunks(X, sample_weight, check_input)
    return compute_column_stds((chunk.rows, chunk.weights) for chunk in chunks)


def convert_scale(scale: Any, rows: Any, feature_names: np.ndarray | None) -> np.ndarray | None:
    """Return the divisors for a stream that starts with `rows`. A constant column's divisor is 1."""
    if scale is None or scale is False:
        return None
    if scale is True:
        raise ValueError(
            "scale=True requires fit, which reads the data twice. To start with partial_fit or on Dask, pass "
            "the divisor of each column as scale."
        )
    # `std()` returns a Series in pandas, and a table with one row in Polars.
    names = getattr(scale, "columns", scale.index if hasattr(scale, "iloc") else None)
    if names is not None and feature_names is not None and list(names) != list(feature_names):
        raise ValueError(
            f"The index of scale must equal the columns of X in order, {feature_names}, "
            f"got {np.array(list(names), object)}."
        )
    divisors = np.array(scale, float)
    if divisors.shape not in ((rows.shape[1],), (1, rows.shape[1])):
        return divisors  # `Stream` rejects the invalid divisors.
    divisors = divisors.ravel()
    magnitudes = np.abs(_to_dense(rows[:1])).max(axis=0, initial=0)
    is_constant = (divisors >= 0) & (divisors <= _MIN_RELATIVE_SCALE * np.nan_to_num(magnitudes))
    return np.where(is_constant, 1, divisors)


def _to_dense(rows: Any) -> np.ndarray:
    return np.asarray(rows.toarray() if sparse.issparse(rows) else to_host_array(rows), np.float64)
