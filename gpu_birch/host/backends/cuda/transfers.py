"""Host-device transfers."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from queue import SimpleQueue
from typing import Any

import numpy as np

from gpu_birch.host.backends.arrays import is_kernel_readable, to_contiguous_rows
from gpu_birch.host.backends.cuda.runtime import Gpu
from gpu_birch.host.backends.matrices import get_padded_width, make_row_indices
from gpu_birch.host.backends.records import IndexedRows, Matrix
from gpu_birch.host.runtime import threads
from gpu_birch.host.runtime.background import start_task
from gpu_birch.kernels.cpu import rows as cpu
from gpu_birch.kernels.cuda.rows import copy_rows, copy_words

_BOUNCE_BUFFER_BYTES = 64 << 20
_MAX_COPY_THREADS = 12


def upload_vectors(gpu: Gpu, *vectors: np.ndarray) -> list[Any]:
    """Return device copies of host `vectors`. A kernel copies them, since the copy engine may be busy."""
    packed, split_buffer = _pack_vectors(gpu, vectors)
    uploaded = gpu.allocate_array(packed.shape, np.uint8)
    if len(packed):
        gpu.launch_kernel(
            copy_words, len(packed) // 4096 + 1, packed.view(np.uint64), uploaded.view(np.uint64)
        )
        gpu.retain_until_done(packed)
    return split_buffer(uploaded)


@contextmanager
def upload_or_map_vectors(gpu: Gpu, *vectors: np.ndarray) -> Iterator[list[Any]]:
    """Upload `vectors`, or return them in pinned memory if the GPU is out of memory.

    Used by launches that must not fail after the host has committed.
    """
    try:
        uploaded = upload_vectors(gpu, *vectors)
    except MemoryError:
        packed, split_buffer = _pack_vectors(gpu, vectors)
        yield split_buffer(packed)
        gpu.retain_until_done(packed)
    else:
        yield uploaded


def _pack_vectors(gpu: Gpu, vectors: tuple[np.ndarray, ...]) -> tuple[np.ndarray, Callable[[Any], list[Any]]]:
    """Return `vectors` packed in a pinned buffer, and a function that unpacks that buffer or a copy of it."""
    offsets = list(accumulate((-(-vector.nbytes // 16) * 16 for vector in vectors), initial=0))

    def split_buffer(buffer: Any) -> list[Any]:
        pairs = zip(vectors, offsets, strict=False)
        return [buffer[start : start + vector.nbytes].view(vector.dtype) for vector, start in pairs]

    packed = gpu.allocate_pinned((offsets[-1],), np.uint8)
    for view, vector in zip(split_buffer(packed), vectors, strict=True):
        view[:] = vector
    return packed, split_buffer


def start_download(gpu: Gpu, *arrays: Any) -> Callable[[], list[np.ndarray]]:
    """Queue copies of device `arrays` to the host, and return a function that waits for them."""
    copies = [gpu.allocate_pinned(array.shape, array.dtype) for array in arrays]
    for copy, array in zip(copies, arrays, strict=True):
        gpu.copy_array(copy, array)
    gpu.retain_until_done(*copies)
    event = gpu.record_event()

    def wait_for_copies() -> list[np.ndarray]:
        event.synchronize()
        return copies

    return wait_for_copies


def download_arrays(gpu: Gpu, *arrays: Any) -> list[np.ndarray]:
    return start_download(gpu, *arrays)()


def download_rows(gpu: Gpu, matrix: Matrix, rows: np.ndarray) -> np.ndarray:
    """Return `matrix[rows]` in pinned memory."""
    count = len(rows)
    result, indices = (
        gpu.allocate_pinned((count, matrix.shape[1]), matrix.dtype),
        gpu.allocate_pinned((2, count), np.uint32),
    )
    indices[0], indices[1] = rows, make_row_indices(count)
    gpu.launch_kernel(copy_rows, count, matrix, indices[0], result, indices[1])
    gpu.synchronize()
    return result


def copy_device_rows(gpu: Gpu, source: IndexedRows, target: IndexedRows) -> None:
    """Queue a copy between rows of two device matrices, whose indices are on the host."""
    if len(source.rows):
        with upload_or_map_vectors(gpu, source.rows, target.rows) as (source_rows, target_rows):
            gpu.launch_kernel(
                copy_rows, len(source_rows), source.matrix, source_rows, target.matrix, target_rows
            )


def to_device(gpu: Gpu, array: np.ndarray, dtype: Any) -> Matrix:
    source = array
    if not is_kernel_readable(array, dtype) or array.shape[1] != get_padded_width(array.shape[1]):
        source = np.zeros((len(array), get_padded_width(array.shape[1])), dtype)
        source[:, : array.shape[1]] = array
    matrix = gpu.allocate_array(source.shape, dtype)
    gpu.copy_array(matrix, source)
    gpu.synchronize()
    return matrix


def iterate_uploaded_batches(
    gpu: Gpu, X: Any, dtype: np.dtype, batch_size: int
) -> Iterator[tuple[Any, Callable[[], None]]]:
    """Yield batches of the host array `X` on the device, each with a function that releases its buffer.

    A background thread fills two buffers of `dtype` while the caller works.
    """
    n_rows, n_features = X.shape
    starts = range(0, n_rows, batch_size)
    buffer_bytes = min(batch_size, n_rows) * n_features * dtype.itemsize
    free_buffers: SimpleQueue[Any] = SimpleQueue()
    filled_buffers: SimpleQueue[Any] = SimpleQueue()
    for _ in starts[:2]:
        free_buffers.put(gpu.allocate_array((buffer_bytes,), np.uint8))
    gpu.synchronize()  # Queued work may still use the blocks that the pool has reused for these buffers.

    def upload_batches() -> None:
        try:
            with gpu.use_side_stream("upload"):
                uploader = _Uploader(gpu, min(buffer_bytes, _BOUNCE_BUFFER_BYTES))
                try:
                    for start in starts:
                        source = to_contiguous_rows(X[start : start + batch_size])
                        if (buffer := free_buffers.get()) is None:
                            return
                        uploader.upload_bytes(buffer, source.reshape(-1).view(np.uint8))
                        filled_buffers.put((buffer, source.shape, gpu.record_event()))
                finally:
                    gpu.synchronize()
        except Exception as error:
            filled_buffers.put(error)

    task = start_task(upload_batches) if len(starts) > 1 else None
    if task is None:
        upload_batches()
    try:
        for _ in starts:
            if isinstance(item := filled_buffers.get(), Exception):
                raise item
            buffer, shape, event = item
            event.synchronize()
            batch = buffer[: math.prod(shape) * dtype.itemsize].view(dtype).reshape(shape)
            yield batch, partial(free_buffers.put, buffer)
    finally:
        free_buffers.put(None)
        if task:
            task.join()


class _Uploader:
    """Pageable memory passes through two pinned buffers: threads fill one while the other is uploaded."""

    def __init__(self, gpu: Gpu, buffer_bytes: int) -> None:
        self._gpu, self._buffer_bytes = gpu, buffer_bytes
        self._buffers: list[tuple[np.ndarray, Any]] = []  # (buffer, event after its last upload)

    def upload_bytes(self, target: Any, source: np.ndarray) -> None:
        gpu = self._gpu
        if gpu.is_pinned(source[:1]) and gpu.is_pinned(source[-1:]):
            gpu.copy_array(target[: len(source)], source)
            return
        for start in range(0, len(source), self._buffer_bytes):
            part = source[start : start + self._buffer_bytes]
            if len(self._buffers) < 2:
                buffer = gpu.allocate_pinned((self._buffer_bytes,), np.uint8)
            else:
                buffer, event = self._buffers.pop(0)
                event.synchronize()
            part.flags.writeable = False  # The kernel then has one signature for all inputs.
            n_threads = min(threads.choose_thread_count(2 * len(part)), _MAX_COPY_THREADS)
            threads.run_kernel(cpu.copy_bytes, n_threads, part, buffer)
            gpu.copy_array(target[start : start + len(part)], buffer[: len(part)])
            self._buffers.append((buffer, gpu.record_event()))
