import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import numpy as np
import pytest

from gpu_birch.host import tuning
from gpu_birch.host.runtime import threads
from gpu_birch.kernels.cpu.memory import fetch_add
from gpu_birch.kernels.cpu.thread_pool import (
    YIELD_ADDRESS,
    call_address,
    claim_thread_index,
    dispatch_to_workers,
    load_acquire,
)


@numba.njit(nogil=True, _nrt=False)
def wait_at_barrier(job, n_arrived, n_threads, max_spin_count, completions):
    """Spin until `n_threads` have arrived. Threads with a higher index write `completions` later."""
    if dispatch_to_workers(job):
        return
    thread_index = claim_thread_index(job)
    fetch_add(n_arrived, 0, 1)
    for _ in range(max_spin_count):
        if load_acquire(n_arrived, 0) < n_threads:
            call_address(job[YIELD_ADDRESS], 0)
        else:
            break
    for _ in range(20 * thread_index):
        call_address(job[YIELD_ADDRESS], 0)
    completions[thread_index] += 1


def run_barrier(n_threads, max_spin_count=10**5, n_arrived=None):
    """Return the number of threads that joined, which can be lower than `n_threads` on a loaded machine."""
    completions, n_arrived = np.zeros(16, np.int64), np.zeros(1, np.int64) if n_arrived is None else n_arrived
    count = threads.run_kernel(wait_at_barrier, n_threads, n_arrived, n_threads, max_spin_count, completions)
    assert completions.tolist() == [1] * count + [0] * (16 - count)
    assert 1 <= count <= n_threads
    return count


@pytest.fixture(autouse=True)
def fresh_workers(monkeypatch):
    run_barrier(1)
    monkeypatch.setattr(threads, "_workers", threads._KernelWorkers())
    monkeypatch.setattr(tuning, "WORKER_SPIN_COUNT", 500)


def test_requested_workers_join_and_the_caller_waits_for_them():
    for n_threads in (2, 5, 3, 2, 5):
        assert any(run_barrier(n_threads) == n_threads for _ in range(50))


def test_idle_workers_block_and_resume():
    for _ in range(2):
        assert any(run_barrier(3) == 3 for _ in range(50))
        while threads._workers._active_workers:
            time.sleep(0.001)


def test_concurrent_callers_get_separate_results():
    with ThreadPoolExecutor(4) as pool:
        assert max(pool.map(run_barrier, [2, 3] * 20, [50] * 40)) > 1


def test_worker_that_is_about_to_block_joins_a_new_job():
    """The worker counts as active until it acquires the GIL, which the caller releases in the next kernel."""
    is_exiting, n_arrived = threading.Event(), np.zeros(1, np.int64)

    class BlockingList(list):
        def pop(self):
            is_exiting.set()
            while not n_arrived[0]:
                time.sleep(0.001)
            super().pop()

    threads._workers._active_workers = BlockingList()
    run_barrier(2, 0)
    is_exiting.wait()
    assert run_barrier(2, 10**7, n_arrived) == 2


def test_every_kernel_with_a_job_parameter_dispatches_to_workers():
    """A kernel without the dispatch would give correct results, but run single-threaded."""
    source = "\n\n".join(path.read_text("utf-8") for path in Path(threads.__file__).parents[2].rglob("*.py"))
    kernels = re.findall(r"@cpu_\w+\ndef (\w+)\(\s*job:(.*?)\n\n\n", source + "\n\n", re.DOTALL)
    assert kernels
    assert [name for name, body in kernels if "if dispatch_to_workers(job):" not in body] == []
