"""Runs a kernel's Python source, with a greenlet for each thread of a block.

Numba's own scheduler uses system threads, which are slow on a busy machine. Here each thread in turn runs to
the next barrier. The direction changes from block to block, which exposes a missing barrier.
"""

import itertools
import sys
import threading
from collections.abc import Callable
from contextvars import copy_context
from types import SimpleNamespace
from typing import Any

import numpy as np
from greenlet import getcurrent, greenlet
from numba.cuda.simulator.kernel import _push_kernel_context
from numba.cuda.simulator.kernelapi import swapped_cuda_module

_kernel_lock = threading.Lock()
_directions = itertools.cycle((1, -1))


def run_kernel(kernel: Any, n_blocks: int, args: tuple[Any, ...]) -> None:
    cuda = _Cuda(n_blocks, kernel.n_threads)
    with (
        _kernel_lock,
        _push_kernel_context(cuda),
        swapped_cuda_module(kernel.fn, cuda),
        np.errstate(all="ignore"),
    ):
        for block in range(n_blocks):
            cuda.run_block(block, lambda: kernel.fn(*args))


class _Cuda:
    """Replaces `numba.cuda` in kernels. A cooperative launch has one block."""

    def __init__(self, n_blocks: int, n_threads: int) -> None:
        self.gridDim, self.blockIdx, self.threadIdx = (SimpleNamespace(x=x) for x in (n_blocks, 0, 0))
        self.shared, self.local = (
            SimpleNamespace(array=self._get_shared_array),
            SimpleNamespace(array=np.empty),
        )
        self.atomic = SimpleNamespace(add=_add_value_atomically, max=_store_maximum)
        self.cg = SimpleNamespace(this_grid=lambda: SimpleNamespace(sync=self.syncthreads))
        self._n_threads = n_threads
        self._shared: dict[Any, np.ndarray] = {}

    def run_block(self, block: int, run_thread: Callable[[], None]) -> None:
        self.blockIdx.x = block
        self._shared.clear()
        threads = {i: greenlet(lambda _: run_thread()) for i in range(self._n_threads)[:: next(_directions)]}
        count = 0
        for thread in threads.values():
            thread.gr_context = copy_context()  # The context stores NumPy's error state.
        while threads:
            votes = []
            for i, thread in threads.items():
                self.threadIdx.x = i
                votes.append(thread.switch(count))
            threads = {i: thread for i, thread in threads.items() if not thread.dead}
            count = sum(map(bool, votes))

    def syncthreads_count(self, vote: Any) -> int:
        scheduler: Any = getcurrent().parent
        return int(scheduler.switch(vote))

    def syncthreads(self) -> None:
        self.syncthreads_count(0)

    def grid(self, n_dimensions: int) -> int:
        return int(self.blockIdx.x * self._n_threads + self.threadIdx.x)

    def gridsize(self, n_dimensions: int) -> int:
        return int(self.gridDim.x * self._n_threads)

    def _get_shared_array(self, shape: Any, dtype: Any, alignment: None = None) -> np.ndarray:
        """Return a shared array filled with a large value, to expose reads of uninitialized memory."""
        caller = sys._getframe(1)
        if (call_site := (caller.f_code, caller.f_lasti)) not in self._shared:
            self._shared[call_site] = np.full(shape, 10**9, dtype)
        return self._shared[call_site]


def _add_value_atomically(array: np.ndarray, index: int, value: int) -> Any:
    before = array[index]
    array[index] += value
    return before


def _store_maximum(array: np.ndarray, index: Any, value: int) -> None:
    array[index] = max(array[index], value)
