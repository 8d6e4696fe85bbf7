"""Per-feature scaling: each column is divided by its `scale` before distances are computed."""

from typing import Any

import numpy as np

from gpu_birch.host.backends.arrays import get_gpu_name, move_to_device_of, to_contiguous_rows, use_gpu_of
from gpu_birch.host.backends.validation import FLOAT64


def validate_scale(scale: Any, n_features: int) -> np.ndarray | None:
    if scale is None:
        return None
    scale = np.array(scale, float)
    expected = f"scale must contain one positive, finite number for each of the {n_features:,} features"
    if scale.shape != (n_features,):
        raise ValueError(f"{expected}, got shape {scale.shape}.")
    if not (is_valid := (scale > 0) & (scale < np.inf)).all():
        raise ValueError(f"{expected}, got scale[{is_valid.argmin()}] = {scale[is_valid.argmin()]}.")
    return scale


def apply_scale(points: Any, scale: np.ndarray | None) -> Any:
    """Return `points / scale` in float64, or `points` itself if `scale` is None.

    float64 avoids a second rounding of columns with a large offset, such as timestamps.
    """
    if scale is None:
        return points
    with use_gpu_of(points), np.errstate(over="ignore"):  # Staging rejects rows that overflow.
        return points.astype(np.float64, copy=False) / move_to_device_of(scale, points)


class _ScaledRows:
    """A lazily scaled view with a sparse matrix's interface, so that backends copy one batch at a time."""

    dtype = FLOAT64

    def __init__(self, rows: Any, scale: np.ndarray) -> None:
        self._rows, self._scale, self.shape = rows, scale, rows.shape

    def __getitem__(self, span: slice) -> "_ScaledRows":
        return _ScaledRows(self._rows[span], self._scale)

    def toarray(self) -> np.ndarray:
        return apply_scale(to_contiguous_rows(self._rows), self._scale)


def scale_rows_lazily(X: Any, scale: np.ndarray | None) -> Any:
    """Scale an input chunk; host arrays are scaled lazily, to bound memory."""
    return apply_scale(X, scale) if scale is None or get_gpu_name(X) else _ScaledRows(X, scale)


def revert_scale(points: np.ndarray, scale: np.ndarray | None) -> np.ndarray:
    return points if scale is None else (points * scale).astype(points.dtype, copy=False)
