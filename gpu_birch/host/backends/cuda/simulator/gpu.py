"""A simulated GPU: its memory is host memory, and its kernels run in Python."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np

from gpu_birch.host.backends.cuda.runtime import Gpu
from gpu_birch.host.backends.cuda.simulator import arrays
from gpu_birch.host.backends.cuda.simulator.blocks import run_kernel
from gpu_birch.host.backends.cuda.simulator.streams import (
    Event,
    Pinned,
    Stream,
    create_weak_view,
    get_base_buffer,
)
from gpu_birch.host.backends.current_gpu import get_current_gpu, use_gpu
from gpu_birch.host.backends.matrices import allocate_host_matrix

_stream_name: ContextVar[str] = ContextVar("gpu_birch_simulated_stream", default="")


class SimulatedGpu(Gpu):
    """A simulated GPU. `counts` records launches, synchronizations, and transferred or mapped bytes."""

    # Low limits, so that small inputs cover every code path.
    max_batch_bytes, max_mapped_bytes, max_table_bytes, min_product_shape = 2048, 256, 512, (9, 16)
    min_table_rows = 1
    min_rebuild_values, min_k_for_neighbors, n_neighbors, mean_cell_size, max_cell_size = 128, 12, 3, 6, 8

    def __init__(self, index: int) -> None:
        if index >= len(self.describe_gpus()):
            raise ValueError(f"the simulator has cuda:0 and cuda:1, got cuda:{index}")
        super().__init__(index)
        self.total_bytes = 4 << 30
        self.counts: Counter[str] = Counter()
        self._blocks: dict[int, np.ndarray] = {}
        self._streams: dict[str, Stream] = defaultdict(Stream)
        arrays.open_gpus.setdefault(index, self)

    @staticmethod
    def describe_gpus() -> list[str]:
        return ["the simulator"] * 2

    def make_current(self) -> Any:
        return use_gpu(self.index)

    def get_stream(self) -> Stream:
        if get_current_gpu() != self.index:
            raise RuntimeError(
                f"{self.name} was used while cuda:{get_current_gpu()} was current. Expected "
                f"cuda:{self.index} to be the current device."
            )
        return self._streams[_stream_name.get()]

    @contextmanager
    def use_side_stream(self, name: str) -> Iterator[None]:
        token = _stream_name.set(name)
        try:
            with self.make_current():
                yield
        finally:
            _stream_name.reset(token)

    def bind_to_stream(self, function: Callable[[], None]) -> Callable[[], None]:
        return self.use_side_stream(_stream_name.get())(function)

    def _get_unallocated_bytes(self) -> int:
        return self.total_bytes - self.pool.allocated_bytes - self.pool.cached_bytes

    def _allocate_memory(self, size: int) -> int:
        if size > self._get_unallocated_bytes():
            raise self._create_memory_error(size)
        block = allocate_host_matrix(1, size, np.uint8)[0]
        self._blocks[block.ctypes.data] = block
        return int(block.ctypes.data)

    def _free_memory(self, pointer: int) -> None:
        del self._blocks[pointer]

    def allocate_array(self, shape: Any, dtype: Any, is_result: bool = False) -> Any:
        """Return an array filled with 0xFF, to expose reads of uninitialized memory."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        allocation = self.pool.allocate_block(size, (self.get_stream(), is_result))
        block = self._blocks[allocation.address][:size]
        self.get_stream().enqueue_work(partial(block.fill, 0xFF))
        return arrays.ndarray(block.view(dtype).reshape(shape), self.index, allocation)

    def allocate_zeros(self, shape: Any, dtype: Any) -> Any:
        array = self.allocate_array(shape, dtype)
        array[:] = 0
        return array

    def allocate_pinned(self, shape: Any, dtype: Any) -> np.ndarray:
        block = Pinned(b"\xff" * (math.prod(shape) * np.dtype(dtype).itemsize + 64))
        return np.ndarray(shape, dtype, block, -np.frombuffer(block, np.uint8).ctypes.data % 64)

    def is_pinned(self, array: Any) -> bool:
        return isinstance(get_base_buffer(array), Pinned)

    def copy_array(self, target: Any, source: Any) -> None:
        if isinstance(target, np.ndarray) != isinstance(source, np.ndarray):
            self.counts["bytes_sent" if isinstance(source, np.ndarray) else "bytes_fetched"] += source.nbytes
        get_target, get_source = (
            self._defer_array(getattr(array, "values", array)) for array in (target, source)
        )
        self.get_stream().enqueue_work(
            lambda: np.copyto(_view_bytes(get_target()), _view_bytes(get_source()))
        )

    def synchronize(self) -> None:
        self.counts["waits"] += 1
        super().synchronize()

    def record_event(self) -> Any:
        return Event(self.get_stream(), partial(self.counts.update, waits=1))

    def launch_kernel(self, kernel: Any, n_blocks: int | None, *args: Any) -> None:
        self.counts["launches"] += 1
        get_arguments = self._convert_argument(args)
        self.get_stream().enqueue_work(
            lambda: run_kernel(kernel, min(max(n_blocks or 1, 1), 2), get_arguments())
        )

    def argsort(self, keys: Any) -> Any:
        self.counts["launches"] += 1
        order = self.allocate_array(keys.shape, np.int64)
        source, target = keys.get_values(), order.get_values()
        self.get_stream().enqueue_work(lambda: np.copyto(target, np.argsort(source, kind="stable")))
        return order

    def trace_phase(self, name: str) -> Any:
        return nullcontext()

    def multiply_matrices(self, left: Any, right: Any, out: Any) -> None:
        self.counts["launches"] += 1
        left, right, out = (array.get_values().view(np.float16) for array in (left, right, out))

        @np.errstate(all="ignore")
        def multiply_arrays() -> None:
            out[:] = left.astype(np.float32) @ right.astype(np.float32).T

        self.get_stream().enqueue_work(multiply_arrays)

    def _convert_argument(self, value: Any) -> Callable[[], Any]:
        """Return a function that supplies `value` to the kernel. Reject types unsupported by `launch.py`."""
        if isinstance(value, tuple):
            make, items = (
                getattr(type(value), "_make", tuple),
                [self._convert_argument(item) for item in value],
            )
            return lambda: make([item() for item in items])
        if isinstance(value, arrays.ndarray):
            return self._defer_array(value.get_values())
        if type(value) in (int, float, np.float32, np.float64):
            return lambda: value
        if not self.is_pinned(value):
            raise TypeError(f"Host arguments must be pinned arrays, got a {type(value).__name__}.")
        self.counts["bytes_mapped"] += value.nbytes
        return self._defer_array(value)

    def _defer_array(self, values: np.ndarray) -> Callable[[], np.ndarray]:
        if not values.flags.c_contiguous:
            raise ValueError(f"Expected a C-contiguous array, got strides {values.strides}.")
        return create_weak_view(values) if self.is_pinned(values) else lambda: values


def _view_bytes(values: np.ndarray) -> np.ndarray:
    return values.reshape(-1).view(np.uint8)
