"""Launches Numba's kernels on CuPy arrays and pinned NumPy arrays.

`kernel[blocks, threads](...)` spends over 100 µs on the arguments of a typical kernel here, and a batch needs
seven launches. So this module flattens them into the layout that Numba's kernels expect. The self-test before
a GPU's first use would detect a change of that layout.
"""

import ctypes
from functools import cache, lru_cache
from typing import Any

import numba
import numpy as np
from cuda.core import LaunchConfig, Stream
from cuda.core import launch as launch_on_stream

_SCALARS = {
    int: ctypes.c_int64,
    float: ctypes.c_double,
    np.float64: ctypes.c_double,
    np.float32: ctypes.c_float,
}


def get_address(array: Any) -> int:
    return int(array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr)


def launch_kernel(
    kernel: Any, n_blocks: int | None, n_threads: int, args: Any, device: int, stream: int
) -> None:
    """Launch `kernel`. With `n_blocks=None`, launch only co-resident blocks, which can synchronize."""
    values: list[Any] = []
    function, max_blocks = _load_kernel(kernel, _flatten_arguments(args, values), n_threads, device)
    # A sixteenth of the blocks is reserved for small kernels on other streams.
    grid = max_blocks - max_blocks // 16 if n_blocks is None else min(max(n_blocks, 1), 16 * max_blocks)
    launch_on_stream(
        _wrap_stream(stream, device), _get_launch_config(grid, n_threads, n_blocks is None), function, *values
    )


def _flatten_arguments(items: tuple[Any, ...], values: list[Any]) -> Any:
    """Append the fields of `items` to `values`, and return a hashable key for the type of `items`."""
    keys: list[Any] = []
    for item in items:
        if (kind := type(item)) in _SCALARS:
            values.append(_SCALARS[kind](item))
            keys.append(kind)
        elif isinstance(item, tuple):
            keys.append(_flatten_arguments(item, values))
        else:
            shape, dtype = item.shape, item.dtype
            itemsize, start = dtype.itemsize, item.ctypes.data if kind is np.ndarray else item.data.ptr
            if len(shape) == 1:
                values += 0, 0, shape[0], itemsize, start, shape[0], itemsize
            else:
                n_rows, n_columns = shape
                values += (
                    0,
                    0,
                    n_rows * n_columns,
                    itemsize,
                    start,
                    n_rows,
                    n_columns,
                    n_columns * itemsize,
                    itemsize,
                )
            keys.append((dtype, len(shape)))
    return type(items), tuple(keys)


def _get_numba_type(key: Any) -> Any:
    if not isinstance(key, tuple):
        return numba.typeof(key())
    kind, detail = key
    if isinstance(kind, np.dtype):
        return numba.types.Array(numba.from_dtype(kind), detail, "C")
    return numba.types.BaseTuple.from_types([_get_numba_type(item) for item in detail], kind)


@cache
def _load_kernel(kernel: Any, key: Any, n_threads: int, device: int) -> tuple[Any, int]:
    compiled = kernel.compile(tuple(_get_numba_type(key)))
    return compiled.library.get_cufunc().kernel, compiled.max_cooperative_grid_blocks(n_threads)


@lru_cache(maxsize=64)
def _get_launch_config(grid: int, n_threads: int, is_cooperative: bool) -> Any:
    return LaunchConfig(grid=grid, block=n_threads, is_cooperative=is_cooperative)


@lru_cache(maxsize=64)
def _wrap_stream(pointer: int, device: int) -> Any:
    return Stream.from_handle(pointer)
