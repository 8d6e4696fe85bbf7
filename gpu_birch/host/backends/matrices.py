"""Sizes of matrices, and the host arrays that kernels take."""

import ctypes
from typing import Any

import numpy as np

from gpu_birch.host.backends.records import IndexedRows, Matrix
from gpu_birch.kernels.lanes import ROW_MULTIPLE

_CONSTANT_VECTORS: dict[float, np.ndarray] = {}


def get_padded_width(n_features: int) -> int:
    return -(-n_features // ROW_MULTIPLE) * ROW_MULTIPLE


def estimate_work(n_rows: int, n_columns: int, cost_per_value: int) -> int:
    """Return the cost in multiply-adds. The overhead of a row equals about 32 features."""
    return n_rows * (n_columns + 32) * cost_per_value


def get_sums_width(n_columns: int) -> int:
    """Return the columns of a sums matrix: `n_columns` for Σ w·(p - r), one for Σ w·|p - r|², and padding."""
    return n_columns + ROW_MULTIPLE


def allocate_host_matrix(n_rows: int, n_columns: int, dtype: Any, allocate: Any = np.zeros) -> np.ndarray:
    """Return an array aligned to a cache line. The system commits the pages of a large one on first use."""
    buffer = allocate(n_rows * n_columns * np.dtype(dtype).itemsize + 64, np.uint8)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(buffer)) % 64  # `buffer.ctypes` is five times slower.
    return np.ndarray((n_rows, n_columns), dtype, buffer, start)


def as_read_only(array: np.ndarray) -> np.ndarray:
    """Return a read-only view. Numba compiles separately for writable and read-only arrays."""
    view = array.view()
    view.setflags(write=False)
    return view


def get_constant_vector(value: float, length: int) -> np.ndarray:
    """Return a cached float64 vector of `length` copies of `value`. Callers must not modify it.

    It is filled only once, and never uploaded.
    """
    vector = _CONSTANT_VECTORS.get(value)
    if vector is None or len(vector) < length:
        vector = _CONSTANT_VECTORS[value] = np.full(length, value)
    return vector[:length]


def is_constant(vector: np.ndarray) -> bool:
    return any(vector.base is cached_vector for cached_vector in list(_CONSTANT_VECTORS.values()))


def make_row_indices(count: int) -> np.ndarray:
    return np.arange(count, dtype=np.uint32)


def select_all_rows(matrix: Matrix) -> IndexedRows:
    return IndexedRows(matrix, make_row_indices(len(matrix)))
