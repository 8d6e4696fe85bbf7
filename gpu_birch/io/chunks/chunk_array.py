"""The arrays that `read_chunks` yields."""

from collections.abc import Sequence
from typing import Any

import numpy as np


class ChunkArray(np.ndarray):
    """A NumPy array of rows with metadata about their origin.

    Arrays derived from it by slicing or arithmetic have None for each attribute.

    Attributes
    ----------
    feature_names : list of str, or None
        Set if each feature is a named column.
    ids : ndarray of shape (n_rows,), or None
        Set if `id_column` is given.
    kept : boolean ndarray, or None
        If rows were skipped: one entry for each input row since the last chunk, True for those in this one.
    """

    feature_names: list[str] | None = None
    ids: np.ndarray | None = None
    kept: np.ndarray | None = None
    _hashed_rows: Sequence[Any] = ()  # The `HashedRows` of the input rows, which a model records.

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        if array is self:  # The operation was in place.
            return self
        return array[()] if return_scalar else array.view(np.ndarray)

    def __reduce__(self) -> Any:
        return _restore_chunk_array, (self.view(np.ndarray), vars(self) | {"_hashed_rows": ()})


def get_hashed_rows(X: Any) -> Sequence[Any]:
    """Return the `HashedRows` of a chunk from `read_chunks`, or an empty sequence for any other `X`."""
    return X._hashed_rows if isinstance(X, ChunkArray) else ()


def _restore_chunk_array(rows: np.ndarray, attributes: dict[str, Any]) -> ChunkArray:
    chunk = rows.view(ChunkArray)
    vars(chunk).update(attributes)
    return chunk
