"""Converts, validates and buffers the chunks that go into a summary, on either device.

Large batches are inserted much faster, so small chunks are collected in a buffer on the summary's device. Its
rows from `_n_inserted` to `_n_buffered` are pending. Other chunks are inserted directly, batch by batch.
"""

from collections import deque
from typing import Any

import numpy as np

from gpu_birch.errors import InvalidRowError
from gpu_birch.host import tuning
from gpu_birch.host.backends.matrices import get_constant_vector
from gpu_birch.host.backends.records import Matrix
from gpu_birch.host.backends.validation import compute_value_limit
from gpu_birch.host.summary import Summary
from gpu_birch.kernels.cpu.rows import stage_small_chunk


class InputBuffer:
    """The input buffer of one summary. Call its methods inside the backend's `active()` context."""

    def __init__(self, summary: Summary, normalize: bool) -> None:
        self.summary, self._normalize = summary, normalize
        self._capacity = summary.backend.get_batch_size(summary.n_columns, summary.dtype)
        self._max_retained_rows = tuning.MAX_RETAINED_CHUNK_BYTES // (
            summary.n_columns * summary.dtype.itemsize
        )
        self._buffer: Matrix = ()
        self._alternate_buffer: Matrix = ()  # swapped in when a new chunk would overwrite `last_chunk`
        self._weights: np.ndarray | None = None  # None while all weights are 1
        self._n_buffered = self._n_inserted = 0
        self._last_chunk_location: tuple[Matrix, int, int] | None = None  # buffer, start, stop
        self._value_limit = float(compute_value_limit(summary.dtype, summary.n_features))
        self._max_direct_rows = 0  # the maximum row count for `stage_small_chunk`
        if summary.backend.name == "cpu" and not normalize:
            max_rows = tuning.SINGLE_THREAD_VALUES // summary.n_columns
            self._max_direct_rows = min(max_rows, tuning.SMALL_CHUNK_ROWS - 1)

    @property
    def n_pending_rows(self) -> int:
        return self._n_buffered - self._n_inserted

    @property
    def last_chunk(self) -> Matrix | None:
        """The staged rows of the last non-empty chunk, if retained. The next chunk may overwrite them."""
        if self._last_chunk_location is None:
            return None
        buffer, start, stop = self._last_chunk_location
        return buffer[start:stop]

    def can_buffer_chunk(self, n_rows: int) -> bool:
        """Return whether a chunk of `n_rows` would be buffered without inserting any rows."""
        return self._should_buffer(n_rows) and self._n_buffered + n_rows <= self._capacity

    def _should_buffer(self, n_rows: int) -> bool:
        is_faster_buffered = n_rows < tuning.SMALL_CHUNK_ROWS or self.summary.inserts_in_batches
        return is_faster_buffered and n_rows <= self._capacity

    def add_chunk(
        self, X: Any, weights: np.ndarray | None, may_buffer: bool = True, retain_chunk: bool = True
    ) -> None:
        """Add all rows of `X` [row, feature], or none if one is invalid. `weights` is float64 [row].

        After a MemoryError, a prefix of `X` may have been inserted. If `retain_chunk` is false, no rows
        are copied solely for `last_chunk`.
        """
        n_rows = X.shape[0]
        if not (may_buffer and self.can_buffer_chunk(n_rows)):
            self.summary.check_memory(self.n_pending_rows + n_rows)
            self.insert_pending_rows()
        if not n_rows:
            return
        if may_buffer and self._should_buffer(n_rows):
            self._append_chunk(X, n_rows, weights)
        elif retain_chunk and n_rows <= self._max_retained_rows:
            self._append_chunk(X, n_rows, weights)
            try:
                self.insert_pending_rows()
            except BaseException:
                self._n_buffered = self._n_inserted = 0
                self._weights = self._last_chunk_location = None
                raise
        else:
            self._insert_unbuffered(X, weights)
            self._last_chunk_location = None

    def try_add_small_chunk(self, X: Any) -> int:
        """Buffer `X` without the estimator's input checks, if it is a small host array that needs none.

        Return the total number of rows, or 0 if nothing has changed and the caller must use `add_chunk`.
        """
        summary = self.summary
        if type(X) is not np.ndarray or X.ndim != 2:
            return 0
        if (dtype := X.dtype) is not summary.dtype and dtype != summary.dtype:  # `is` is the fast path.
            return 0
        n_rows, n_features = X.shape
        is_small = 0 < n_rows <= self._max_direct_rows and 0 < self._n_buffered <= self._capacity - n_rows
        if not (is_small and n_features == summary.n_features and X.flags.carray):
            return 0
        try:
            self._append_chunk(X, n_rows, None, True)
        except InvalidRowError:  # The estimator raises it again, with the column name.
            return 0
        return summary.n_rows + self._n_buffered - self._n_inserted

    def release_buffers(self) -> None:
        """Free the large buffers. Requires that no rows are pending."""
        self.insert_pending_rows()  # Resets the counters, which stay nonzero after Ctrl-C in the last batch.
        self._alternate_buffer = ()
        if len(self._buffer) > self._max_retained_rows:
            if (rows := self.last_chunk) is not None:
                copy = self.summary.backend.allocate_matrix(len(rows), rows.shape[1], rows.dtype)
                copy[:] = rows
                self._last_chunk_location = copy, 0, len(copy)
            self._buffer = ()

    def insert_pending_rows(self) -> None:
        summary, max_rows = self.summary, max(self._capacity, tuning.MAX_BATCH_ROWS)
        while self.n_pending_rows:
            span = slice(self._n_inserted, min(self._n_inserted + max_rows, self._n_buffered))
            n_rows_before = summary.n_rows
            try:
                summary.insert_rows(self._buffer[span], _slice_weights(self._weights, span))
            finally:  # After Ctrl-C, the remaining rows stay pending.
                self._n_inserted += summary.n_rows - n_rows_before
        self._n_buffered, self._n_inserted, self._weights = 0, 0, None

    def _append_chunk(self, X: Any, n_rows: int, weights: np.ndarray | None, is_direct: bool = False) -> None:
        """Stage `X` after the buffered rows. An invalid row leaves them and `last_chunk` unchanged.

        `is_direct` states that `stage_small_chunk` can read `X`, which avoids the backend's call overhead.
        """
        start = self._n_buffered
        stop = start + n_rows
        buffer = self._buffer
        if not start:
            buffer, alternate_buffer = self._select_buffers(n_rows)
        if not (is_direct and stage_small_chunk(X, self._value_limit, buffer, start)):
            self.summary.backend.stage_rows(X, buffer[start:stop], self._normalize)
        if weights is not None:
            self._weights = np.ones(len(buffer)) if self._weights is None else self._weights
            self._weights[start:stop] = weights
        if not start:
            self._buffer, self._alternate_buffer = buffer, alternate_buffer
        self._n_buffered = stop
        self._last_chunk_location = (buffer, start, stop) if n_rows <= self._max_retained_rows else None

    def _select_buffers(self, n_rows: int) -> tuple[Matrix, Matrix]:
        """Return a buffer whose first `n_rows` rows do not overlap `last_chunk`, and the other buffer."""
        summary, buffer, alternate_buffer = self.summary, self._buffer, self._alternate_buffer
        if self._last_chunk_location:
            _, last_start, _ = self._last_chunk_location
            if last_start < n_rows:
                buffer, alternate_buffer = alternate_buffer, buffer
        if len(buffer) < n_rows:
            buffer = summary.backend.allocate_matrix(
                max(n_rows, self._capacity), summary.n_columns, summary.dtype
            )
        return buffer, alternate_buffer

    def _insert_unbuffered(self, X: Any, weights: np.ndarray | None) -> None:
        summary, roll_back = self.summary, None
        backend, staging_args = summary.backend, (X, summary.dtype, self._normalize)
        if not backend.is_one_batch(*staging_args):
            # An invalid row must leave the summary unchanged: either copy the summary or validate `X` first.
            chunk_bytes = X.shape[0] * summary.n_columns * summary.dtype.itemsize
            if summary.estimate_bytes() <= min(chunk_bytes, backend.get_max_rollback_bytes(X)):
                roll_back = summary.create_checkpoint()
            else:
                deque(backend.iterate_batches(*staging_args), maxlen=0)
        try:
            for start, rows in backend.iterate_batches(*staging_args):
                summary.insert_rows(rows, _slice_weights(weights, slice(start, start + len(rows))))
        except (ValueError, MemoryError):
            if roll_back:
                roll_back()
            raise


def _slice_weights(weights: np.ndarray | None, span: slice) -> np.ndarray:
    return get_constant_vector(1.0, span.stop - span.start) if weights is None else weights[span].copy()
