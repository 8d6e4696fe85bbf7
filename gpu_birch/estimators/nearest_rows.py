"""Finds the rows nearest each center, in one pass and bounded memory."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from gpu_birch.errors import offset_row_errors
from gpu_birch.host.assignment.assigner import Assigner
from gpu_birch.host.backends.arrays import to_host_array

_MAX_DISTANCE_COUNT = 1 << 21  # Entries in the distance matrix of one batch.


class NearestRows(NamedTuple):
    """The nearest rows of each center, in ascending order of distance.

    Attributes
    ----------
    indices : ndarray of shape (n_clusters, n)
        Zero-based row indices in the input, across all chunks.
    distances : ndarray of shape (n_clusters, n)
    rows : ndarray of shape (n_clusters, n, n_features)
    """

    indices: np.ndarray
    distances: np.ndarray
    rows: np.ndarray


class NearestRowSearch:
    def __init__(self, assigner: Assigner, device: str, rows_per_center: int) -> None:
        k, n_features = assigner.centers.shape
        self._assigner, self._device, self._rows_per_center = assigner, device, rows_per_center
        self.result = NearestRows(
            np.empty((k, 0), np.int64), np.empty((k, 0)), np.empty((k, 0, n_features), bool)
        )
        self.row_count = 0

    def add_rows(self, rows: Any, valid_mask: np.ndarray | None = None) -> None:
        """Update `result`. If the reader skipped rows, `valid_mask` marks `rows` among the input rows."""
        chunk_indices = np.arange(rows.shape[0]) if valid_mask is None else np.flatnonzero(valid_mask)
        indices = self.row_count + chunk_indices
        batch_size = max(_MAX_DISTANCE_COUNT // len(self.result.indices), 16)
        for start in range(0, rows.shape[0], batch_size):
            batch = rows[start : start + batch_size]
            with offset_row_errors(self.row_count + start):
                distances = to_host_array(self._assigner.compute_distances(batch, self._device))
            self._add_batch(batch, distances, indices[start : start + batch_size])
        self.row_count += rows.shape[0] if valid_mask is None else len(valid_mask)

    def _add_batch(self, batch: Any, distances: np.ndarray, indices: np.ndarray) -> None:
        result, count = self.result, self._rows_per_center
        if result.indices.shape[1] < count:
            self.result = _select_nearest_rows(result, count, batch, distances.T, indices)
        # Later batches change the result for few centers, so only the rows of those centers are copied.
        elif len(improved := np.flatnonzero(distances.min(axis=0) < result.distances[:, -1])):
            current = NearestRows(*(array[improved] for array in result))
            updated = _select_nearest_rows(current, count, batch, distances.T[improved], indices)
            self.result = result._replace(rows=result.rows.astype(updated.rows.dtype, copy=False))
            for array, values in zip(self.result, updated, strict=True):
                array[improved] = values


def _select_nearest_rows(
    current: NearestRows, count: int, batch: Any, batch_distances: np.ndarray, batch_indices: np.ndarray
) -> NearestRows:
    """Return the `count` nearest rows of each center among `current` and `batch`.

    `batch` has shape (n_rows, n_features), `batch_distances` (k, n_rows) and `batch_indices` (n_rows,).
    """
    k, n_current = current.indices.shape
    n_selected, max_rank = min(count, n_current + len(batch_indices)), min(count, len(batch_indices)) - 1
    labels, offsets = np.nonzero(batch_distances <= np.partition(batch_distances, max_rank)[:, [max_rank]])
    indices = np.concatenate([current.indices.ravel(), batch_indices[offsets]])
    distances = np.concatenate([current.distances.ravel(), batch_distances[labels, offsets]])
    labels = np.concatenate([np.repeat(np.arange(k), n_current), labels])
    order = np.lexsort((indices, distances, labels))
    selected = order[labels[order].searchsorted(np.arange(k))[:, None] + np.arange(n_selected)]

    is_new = selected >= current.indices.size
    new_rows = to_host_array(batch[offsets[selected[is_new] - current.indices.size]])
    rows = np.empty((k, n_selected, batch.shape[1]), np.result_type(current.rows, new_rows.dtype))
    rows[is_new] = new_rows.toarray() if sparse.issparse(new_rows) else new_rows
    rows[~is_new] = current.rows.reshape(-1, batch.shape[1])[selected[~is_new]]
    return NearestRows(indices[selected], distances[selected], rows)
