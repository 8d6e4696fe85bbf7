"""Converts and validates a user's rows into a matrix on a GPU."""

from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

import numpy as np

from gpu_birch.errors import offset_row_errors
from gpu_birch.host.backends.arrays import get_gpu_name, to_contiguous_rows
from gpu_birch.host.backends.cuda.gpus import open_gpu
from gpu_birch.host.backends.cuda.runtime import Gpu
from gpu_birch.host.backends.cuda.transfers import iterate_uploaded_batches
from gpu_birch.host.backends.records import Matrix
from gpu_birch.host.backends.validation import create_invalid_row_error, get_input_decoding
from gpu_birch.kernels.cuda.rows import BFLOAT16_BITS, FLOAT16_BITS, NATIVE_VALUES, stage_rows


def iterate_staged_batches(gpu: Gpu, X: Any, buffer: Matrix, normalize: bool) -> Iterator[tuple[int, Matrix]]:
    """Yield each batch of `X` in `buffer`. A small batch takes one launch and one synchronization."""
    size = len(buffer)
    with closing(_iterate_sources(gpu, X, size)) as sources:  # type: ignore[type-var]
        for batch_index, (source, release_source) in enumerate(sources):
            start, rows = batch_index * size, buffer if len(source) == size else buffer[: len(source)]
            invalid_flag = start_staging(gpu, source, rows, normalize)
            gpu.synchronize()
            release_source()
            if invalid_flag[0]:
                with offset_row_errors(start):
                    raise create_invalid_row_error(to_contiguous_rows(X[start : start + size]), normalize)
            yield start, rows


def start_staging(gpu: Gpu, source: Any, out: Matrix, normalize: bool) -> np.ndarray:
    """Queue the conversion of `source`, which is on the device or pinned, into `out`.

    Return a pinned flag that is set if a row is invalid. Synchronize before reading or releasing it.
    """
    dtype = source.dtype
    view_dtype, _, limit = get_input_decoding(dtype, out.dtype, source.shape[1])
    encoding = (
        NATIVE_VALUES if view_dtype == dtype else FLOAT16_BITS if dtype == np.float16 else BFLOAT16_BITS
    )
    invalid_flag = gpu.allocate_pinned((1,), np.uint8)
    invalid_flag[0] = 0
    gpu.launch_kernel(
        stage_rows, len(out), source.view(view_dtype), encoding, limit, int(normalize), out, invalid_flag
    )
    return invalid_flag


def iterate_slices(size: int, *arrays: Any) -> Iterator[tuple[Any, ...]]:
    """Yield `size` rows of each array at a time. Arrays that fit are not sliced, which saves time."""
    if 0 < len(arrays[0]) <= size:
        yield arrays
    else:
        for start in range(0, len(arrays[0]), size):
            yield tuple(array[start : start + size] for array in arrays)


def _iterate_sources(gpu: Gpu, X: Any, size: int) -> Iterator[tuple[Any, Callable[[], None]]]:
    """Yield batches of `X` that a kernel can read, each with a function that releases its buffer."""
    if get_gpu_name(X):
        for (batch,) in iterate_slices(size, X):
            yield _move_to_gpu(gpu, batch), lambda: None
        return
    (n_rows, n_features), dtype = X.shape, to_contiguous_rows(X[:0]).dtype
    if n_rows <= size and n_rows * n_features * dtype.itemsize <= gpu.max_mapped_bytes:
        source = gpu.allocate_pinned(X.shape, dtype)
        source[:] = to_contiguous_rows(X)
        yield source, lambda: None
    else:
        yield from iterate_uploaded_batches(gpu, X, dtype, size)


def _move_to_gpu(gpu: Gpu, array: Any) -> Any:
    """Return `array`, from any GPU, as a contiguous array on `gpu`."""
    if array.device.id == gpu.index:
        return gpu.make_contiguous(array)
    with (source_gpu := open_gpu(array.device.id)).activate_device():
        array = source_gpu.make_contiguous(array)
    result = gpu.allocate_array(array.shape, array.dtype)
    gpu.copy_array(result, array)
    gpu.synchronize()
    return result
