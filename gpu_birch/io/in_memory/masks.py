"""Reject masked values, whose mask NumPy drops on conversion to an array."""

from typing import Any

import numpy as np

from gpu_birch.errors import InvalidRowError


def reject_masked_values(rows: Any, first_row: int = 0, name: str = "value") -> None:
    """Raise if `rows`, an array or a sequence of arrays indexed from `first_row`, has a masked value."""
    if np.ma.is_masked(rows):
        row = int(np.atleast_1d(np.ma.getmaskarray(rows)).nonzero()[0][0])
        raise InvalidRowError(first_row + row, f"has a masked {name}")
    is_object_array = isinstance(rows, np.ndarray) and rows.dtype == object and rows.ndim == 1
    is_sequence = isinstance(rows, list | tuple) or is_object_array
    if is_sequence and any(issubclass(row_type, np.ma.MaskedArray) for row_type in set(map(type, rows))):
        for row in np.flatnonzero(list(map(np.ma.is_masked, rows)))[:1].tolist():
            raise InvalidRowError(first_row + row, f"has a masked {name}")
