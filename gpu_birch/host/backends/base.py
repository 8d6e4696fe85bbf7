"""A back end: a device's memory interface, which also provides its distance, tree and k-means interfaces."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from gpu_birch.host import tuning
from gpu_birch.host.backends.distances import DistanceOperations
from gpu_birch.host.backends.kmeans import KMeansSteps
from gpu_birch.host.backends.matrices import get_padded_width, select_all_rows
from gpu_birch.host.backends.records import AffineMaps, IndexedRows, Matrix
from gpu_birch.host.backends.tree import TreeOperations


class Backend(ABC):
    """A device's operations. Buffers persist between calls, so an instance is not thread-safe."""

    name: str
    distances: DistanceOperations
    tree: TreeOperations

    @abstractmethod
    def create_kmeans_steps(self, points: Matrix, weights: np.ndarray, is_spherical: bool) -> KMeansSteps:
        """Create the k-means steps for `points`. `weights` is float64 [row], on the host."""

    def activate_device(self) -> AbstractContextManager[Any]:
        """Return the context in which every method of the four interfaces must be called."""
        return nullcontext()

    def trace_phase(self, name: str) -> AbstractContextManager[Any]:
        """Return a context that labels a phase as `name` for profilers."""
        return nullcontext()

    # Allocation

    def check_device_memory(self, n_bytes: int, purpose: str) -> None:  # noqa: B027
        """Raise MemoryError if a summary of `n_bytes` exceeds the device's dedicated memory, if any."""

    @abstractmethod
    def allocate_zeros(self, n_rows: int, n_columns: int, dtype: Any) -> Matrix: ...

    @abstractmethod
    def allocate_matrix(self, n_rows: int, n_columns: int, dtype: Any) -> Matrix:
        """Return an uninitialized matrix."""

    def allocate_result(self, n_rows: int, n_columns: int, dtype: Any) -> Matrix:
        """Return an uninitialized matrix for a result that is returned to the user."""
        return self.allocate_matrix(n_rows, n_columns, dtype)

    # Staging a user's rows

    @abstractmethod
    def get_batch_size(self, n_columns: int, dtype: np.dtype) -> int:
        """Return the number of rows that are converted at a time, which also limits a tree's batches."""

    def is_one_batch(self, X: Any, dtype: np.dtype, normalize: bool) -> bool:
        """Return whether `iterate_batches` validates all of `X` before it yields any rows."""
        return X.shape[0] <= self.get_batch_size(get_padded_width(X.shape[1]), dtype)

    def get_max_rollback_bytes(self, X: Any) -> int:
        """Return the maximum summary size to copy for rollback. For a larger summary, `X` is read twice."""
        return tuning.MAX_ROLLBACK_BYTES

    @abstractmethod
    def stage_rows(self, X: Any, out: Matrix, normalize: bool) -> None:
        """Convert a user's rows `X`, from any device, into `out`. Raises InvalidRowError."""

    @abstractmethod
    def iterate_batches(self, X: Any, dtype: np.dtype, normalize: bool) -> Iterator[tuple[int, Matrix]]:
        """Yield (first row index, staged rows) for each batch of `X`. All batches reuse one buffer."""

    # Copying

    @abstractmethod
    def to_device(self, array: np.ndarray, dtype: Any) -> Matrix:
        """Return a padded copy of `array` [row, feature]."""

    @abstractmethod
    def to_host(self, matrix: Matrix, rows: np.ndarray | None = None) -> np.ndarray:
        """Return `matrix[rows]`, or all rows. The result may share memory with `matrix`."""

    @abstractmethod
    def copy_rows(self, source: IndexedRows, target: IndexedRows) -> None:
        """Copy the columns common to `source` and `target`, in the dtype of `target`.

        No row may be both read and written.
        """

    @abstractmethod
    def transform_rows(
        self, source: IndexedRows, group_ids: np.ndarray, moves: AffineMaps, out: Matrix
    ) -> None:
        """Write row i of `source`, under the map of group `group_ids[i]`, to `out[i]`."""

    def take_rows(self, matrix: Matrix, rows: np.ndarray) -> Matrix:
        result = self.allocate_matrix(len(rows), matrix.shape[1], matrix.dtype)
        self.copy_rows(IndexedRows(matrix, rows), select_all_rows(result))
        return result
