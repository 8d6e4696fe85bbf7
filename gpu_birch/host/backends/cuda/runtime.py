"""A GPU's memory, streams, launches and cuBLAS. CuPy is called only here, since the simulator lacks it."""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from gpu_birch.host.backends.cuda.memory import Pool
from gpu_birch.host.backends.current_gpu import SIMULATED, use_gpu

if not SIMULATED:
    import cupy

    from gpu_birch.host.backends.cuda.launch import get_address, launch_kernel

_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation
_NO_REDUCED_PRECISION_SUMS = 16  # CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION
_ONE_AND_ZERO = np.array([1, 0], np.float32)


class Gpu:
    """One GPU, for any number of threads.

    Work is queued on CuPy's current stream, so it is ordered after whatever produced a CuPy input.
    """

    max_batch_bytes = 512 << 20
    max_mapped_bytes = 4 << 20  # Up to this size, a kernel reads pinned memory faster than a copy starts.
    max_table_bytes = 128 << 20  # The maximum size of one table of float16 products.
    min_table_rows = 1024
    min_rebuild_values = 1 << 20  # A rebuild with fewer values is faster on the host.
    min_product_shape = 128, 32  # The minimum center and feature counts for a tensor-core search.
    min_k_for_neighbors, n_neighbors = 8192, 32  # From this k on, the solver searches neighbor lists.
    mean_cell_size, max_cell_size = 96, 256  # Points per cell in the solver's Ward seeding.

    def __init__(self, index: int) -> None:
        self.index, self.name = index, f"cuda:{index}"
        self.pool = Pool(self._allocate_memory, self._free_memory)
        self._retained: deque[tuple[Any, Any]] = (
            deque()
        )  # Each event, with the buffers that are in use until it completes.
        self._lock = threading.Lock()

    @contextmanager
    def make_current(self) -> Iterator[None]:
        """Select this GPU for the calling thread, and make CuPy allocate from its pool."""
        with use_gpu(self.index), cupy.cuda.using_allocator(self._allocate_pointer):
            yield

    @contextmanager
    def activate_device(self) -> Iterator[None]:
        """Activate this GPU. Exit synchronizes, so inputs can be reused and results read on any stream."""
        with self.pool.track_call(), self.make_current():
            try:
                yield
            finally:
                self.get_stream().synchronize()
                self.retain_until_done()

    @contextmanager
    def use_side_stream(self, name: str) -> Iterator[None]:
        """Queue work on the stream `name`, independently of the current stream. Thread-safe."""
        with self.make_current(), _get_side_stream(self.index, name):
            yield

    def bind_to_stream(self, function: Callable[[], None]) -> Callable[[], None]:
        """Bind `function` to the caller's GPU and stream, so that another thread can call it."""
        stream = self.get_stream()

        def call_on_stream() -> None:
            with self.make_current(), stream:
                function()

        return call_on_stream

    def get_free_bytes(self) -> int:
        with use_gpu(self.index):
            return self._get_unallocated_bytes() + self.pool.cached_bytes

    def _get_unallocated_bytes(self) -> int:
        return int(cupy.cuda.runtime.memGetInfo()[0])

    def _allocate_memory(self, size: int) -> int:
        try:
            return int(cupy.cuda.runtime.malloc(size))
        except cupy.cuda.runtime.CUDARuntimeError as error:
            raise (self._create_memory_error(size) if error.status == _OUT_OF_MEMORY else error) from None

    def _create_memory_error(self, size: int) -> MemoryError:
        return MemoryError(
            f"{self.name} is out of memory: {size:,} bytes are needed, and {self._get_unallocated_bytes():,} "
            "are free. The first n_samples_seen_ rows were ingested. Free GPU memory, or use device='cpu'."
        )

    def _free_memory(self, address: int) -> None:
        with use_gpu(self.index):
            cupy.cuda.runtime.free(address)  # Waits for work that may still use the block.

    def _allocate_pointer(self, size: int, is_result: bool = False) -> Any:
        block = self.pool.allocate_block(size, (self.get_stream().ptr, is_result))
        return cupy.cuda.MemoryPointer(
            cupy.cuda.UnownedMemory(block.address, block.size, block, self.index), 0
        )

    def allocate_array(self, shape: Any, dtype: Any, is_result: bool = False) -> Any:
        """Return an uninitialized device array.

        The caller's stream may still read a result after it is released. So only another result reuses its
        block, in a call whose input has ordered our work after that stream.
        """
        pointer = self._allocate_pointer(math.prod(shape) * np.dtype(dtype).itemsize, is_result)
        return cupy.ndarray(shape, dtype, pointer)

    def allocate_zeros(self, shape: Any, dtype: Any) -> Any:
        return cupy.zeros(shape, dtype)

    def allocate_pinned(self, shape: Any, dtype: Any) -> np.ndarray:
        """Return page-locked host memory from CuPy's pool, which kernels can read and write directly."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        return np.ndarray(shape, dtype, cupy.cuda.alloc_pinned_memory(max(size, 1)))

    def is_pinned(self, array: np.ndarray) -> bool:
        memory_type = cupy.cuda.runtime.pointerGetAttributes(array.ctypes.data).type
        return bool(memory_type == cupy.cuda.runtime.memoryTypeHost)

    def retain_until_done(self, *buffers: Any) -> None:
        """Retain the pinned `buffers` until the currently queued work has finished."""
        with self._lock:
            while self._retained and self._retained[0][0].done:
                self._retained.popleft()
            if buffers:
                self._retained.append((self.record_event(), buffers))

    def copy_array(self, target: Any, source: Any) -> None:
        """Queue a copy between contiguous arrays, on the host or any GPU."""
        addresses, stream = (get_address(target), get_address(source)), self.get_stream()
        cupy.cuda.runtime.memcpyAsync(*addresses, source.nbytes, cupy.cuda.runtime.memcpyDefault, stream.ptr)

    def make_contiguous(self, array: Any) -> Any:
        if array.flags.c_contiguous:
            return array
        return array.view(f"u{array.itemsize}").copy().view(array.dtype)  # CuPy may not support bfloat16.

    def get_stream(self) -> Any:
        return cupy.cuda.get_current_stream(self.index)

    def synchronize(self) -> None:
        """Wait for the work queued so far."""
        self.get_stream().synchronize()

    def record_event(self) -> Any:
        """Return an event whose `synchronize` waits for the work queued so far."""
        event = cupy.cuda.Event(disable_timing=True)
        event.record()
        return event

    def launch_kernel(self, kernel: Any, n_blocks: int | None, *args: Any) -> None:
        """Arrays must be C-ordered, and pinned if on the host. `n_blocks=None` is a cooperative launch."""
        launch_kernel(kernel, n_blocks, kernel.n_threads, args, self.index, self.get_stream().ptr)

    def launch_per_item(self, kernel: Any, n_items: int, *args: Any) -> None:
        """Launch with one thread for each of `n_items`."""
        self.launch_kernel(kernel, -(-n_items // kernel.n_threads), *args)

    def argsort(self, keys: Any) -> Any:
        """Return the int64 indices that sort the device vector `keys`. Equal keys keep their order."""
        return cupy.argsort(keys)

    @contextmanager
    def trace_phase(self, name: str) -> Iterator[None]:
        """Open an NVTX range, which profilers show."""
        cupy.cuda.nvtx.RangePush(f"gpu_birch {name}")
        try:
            yield
        finally:
            cupy.cuda.nvtx.RangePop()

    def multiply_matrices(self, left: Any, right: Any, out: Any) -> None:
        """Queue `out = left @ right.T` on float16 bits, summed in float32 and then rounded."""
        cublas, half = cupy.cuda.cublas, cupy.cuda.runtime.CUDA_R_16F
        handle, n_columns, one = cupy.cuda.get_cublas_handle(), left.shape[1], _ONE_AND_ZERO.ctypes.data
        mode = cublas.getMathMode(handle)
        cublas.setMathMode(handle, _NO_REDUCED_PRECISION_SUMS)
        try:
            # cuBLAS is column-major, so it computes out.T from right.T and left.T.
            cublas.gemmEx(
                *(handle, cublas.CUBLAS_OP_T, cublas.CUBLAS_OP_N, len(right), len(left), n_columns),
                *(one, get_address(right), half, n_columns, get_address(left), half, n_columns),
                *(one + _ONE_AND_ZERO.itemsize, get_address(out), half, len(right)),
                *(cublas.CUBLAS_COMPUTE_32F, cublas.CUBLAS_GEMM_DEFAULT),
            )
        finally:
            cublas.setMathMode(handle, mode)

    @staticmethod
    def describe_gpus() -> list[str]:
        gpus = map(cupy.cuda.runtime.getDeviceProperties, range(cupy.cuda.runtime.getDeviceCount()))
        return [f"{gpu['name'].decode()}, {gpu['totalGlobalMem'] / 1e9:.0f} GB" for gpu in gpus]


@cache
def _get_side_stream(device_index: int, name: str) -> Any:
    return cupy.cuda.Stream(non_blocking=True)
