"""Runs one GIL-free kernel on several threads.

Depending on the threading layer, Numba's own pools abort when two Python threads enter them, fail after
`fork`, or compete with BLAS threads. These workers yield the CPU while they spin, and block when idle.
"""

import ctypes
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import joblib
import numba
import numpy as np

from gpu_birch.host import tuning
from gpu_birch.host.runtime.background import ThreadPool
from gpu_birch.host.runtime.interrupts import defer_interrupts
from gpu_birch.kernels.cpu.thread_pool import (
    JOB_DESCRIPTOR_SIZE,
    N_REQUESTED_WORKERS,
    NEXT_TASK,
    RESULT,
    YIELD_ADDRESS,
    run_worker_loop,
)

# joblib's count respects a container's CPU quota.
_CPU_COUNT = min(int(numba.config.NUMBA_NUM_THREADS), joblib.cpu_count())
# Read once, as OpenMP does. Dask and joblib set it for their workers.
_OMP_THREADS = os.environ.get("OMP_NUM_THREADS", "")
_DEFAULT_THREAD_COUNT = max(min(_CPU_COUNT, int(_OMP_THREADS)), 1) if _OMP_THREADS.isdecimal() else _CPU_COUNT

_MAX_CONCURRENT_JOBS = 16  # Further callers run their kernels single-threaded.
if sys.platform == "win32":
    _YIELD_FUNCTION = ctypes.windll.kernel32.SwitchToThread
else:
    _YIELD_FUNCTION = ctypes.CDLL(None).sched_yield

_thread_limit: ContextVar[int | None] = ContextVar("gpu_birch_threads", default=None)


def get_thread_count() -> int:
    """Return the maximum number of threads for a kernel in the current context."""
    return _thread_limit.get() or _DEFAULT_THREAD_COUNT


@contextmanager
def limit_threads(n_threads: int) -> Iterator[None]:
    """Use `n_threads` CPU threads for the calls that this thread makes inside the block.

    Parameters
    ----------
    n_threads : int
        At least 1. Results do not depend on it.
    """
    if n_threads < 1:
        raise ValueError(f"n_threads must be at least 1, got {n_threads}.")
    token = _thread_limit.set(n_threads)
    try:
        yield
    finally:
        _thread_limit.reset(token)


def choose_thread_count(work: float) -> int:
    """Return the number of threads to use for `work` multiply-adds."""
    n_threads = int(work // tuning.WORK_PER_THREAD)
    return min(get_thread_count(), n_threads) if n_threads > 1 else 1


def run_kernel(kernel: Callable[..., None], n_threads: int, *args: Any) -> int:
    """Call `kernel(job, *args)` on up to `n_threads` threads, including this one, and return `job[RESULT]`.

    The kernel must start with `dispatch_to_workers(job)`. `job[NEXT_TASK]` and `job[RESULT]` start at zero.
    """
    if n_threads > 1:
        return _workers.run_kernel(kernel, n_threads - 1, args)
    job = np.zeros(N_REQUESTED_WORKERS + 1, np.int64)
    kernel(job, *args)
    return job.item(RESULT)


class _KernelWorkers:
    """The worker threads that all callers share, and one job descriptor per concurrent caller."""

    def __init__(self) -> None:
        self._jobs = np.zeros((_MAX_CONCURRENT_JOBS, JOB_DESCRIPTOR_SIZE), np.int64)
        self._jobs[:, YIELD_ADDRESS] = ctypes.cast(_YIELD_FUNCTION, ctypes.c_void_p).value or 0
        self._free_jobs, self._pool = list(self._jobs), ThreadPool()
        self._active_workers: list[None] = []  # an atomic counter of the workers that are polling

    def run_kernel(self, kernel: Callable[..., None], n_workers: int, args: tuple[Any, ...]) -> int:
        try:
            job = self._free_jobs.pop()
        except IndexError:
            return run_kernel(kernel, 1, *args)
        try:
            job[NEXT_TASK], job[RESULT], job[N_REQUESTED_WORKERS] = 0, 0, n_workers
            # Compile on this thread, so that no worker holds the compiler lock during a fork.
            if not run_worker_loop.overloads:
                run_worker_loop(self._jobs, 0)
            for _ in range(n_workers - len(self._active_workers)):
                with defer_interrupts():
                    self._active_workers.append(None)
                    self._pool.submit(self._poll_jobs, max_threads=len(self._active_workers))
            kernel(job, *args)
            return job.item(RESULT)
        finally:
            self._free_jobs.append(job)

    def _poll_jobs(self) -> None:
        run_worker_loop(self._jobs, tuning.WORKER_SPIN_COUNT)
        self._active_workers.pop()
        # While this thread waited for the GIL, a caller may have counted it as active and published a job.
        run_worker_loop(self._jobs, tuning.WORKER_SPIN_COUNT // 10)


def _reset_after_fork() -> None:
    global _workers
    _workers = _KernelWorkers()


_workers = _KernelWorkers()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)
