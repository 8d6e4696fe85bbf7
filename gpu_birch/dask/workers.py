"""Assigns CPU threads and a GPU to each task."""

import logging
import math
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import dask
from filelock import FileLock, Timeout

from gpu_birch.host import devices
from gpu_birch.host.runtime.threads import get_thread_count, limit_threads

_worker_slots: WeakKeyDictionary[Any, tuple[int, FileLock]] = WeakKeyDictionary()
_worker_slots_lock = threading.Lock()


@contextmanager
def start_gpu_client(device_names: Sequence[str]) -> Iterator[Any]:
    """Start a local cluster with one worker for each of `device_names`, which override a model's device."""
    from distributed import Client, LocalCluster

    for device_name in device_names:
        devices.check_device(device_name)
    config = {"devices": list(device_names), "threads": max(get_thread_count() // len(device_names), 1)}
    with (
        LocalCluster(
            n_workers=len(device_names),
            threads_per_worker=1,  # Two tasks on one GPU would be serialized.
            memory_limit=0,
            silence_logs=logging.CRITICAL,  # A task's error is re-raised in the client.
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            config={"gpu_birch": config},
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


def limit_task_threads(n_tasks: int) -> AbstractContextManager[None]:
    """Divide a worker's threads among its running tasks or, outside a worker, all threads among `n_tasks`."""
    if worker := _get_worker():
        n_threads = _get_config().get("threads", worker.state.nthreads)
        return limit_threads(max(n_threads // max(worker.state.executing_count, 1), 1))
    return limit_threads(max(get_thread_count() // n_tasks, 1))


def choose_task_device(device: str, n_values: float) -> str:
    """Resolve `device` by `n_values`, the size of the entire job, since one task is below the GPU threshold.

    An unknown size is NaN, as in Dask, and counts as large. Unless `device` has an index, the workers of
    one machine are distributed over its GPUs.
    """
    worker = _get_worker()
    if worker and (device_names := _get_config().get("devices")):
        device = device_names[worker.name]
    work = math.inf if math.isnan(n_values) else devices.estimate_job_work(1, ingested=n_values)
    if device == "auto" and not devices.should_use_gpu(work):
        return "cpu"
    if device not in ("auto", "cuda"):
        return device
    n_gpus = devices.count_gpus() if worker else 0
    return devices.choose_device(
        f"{device}:{_acquire_worker_slot(worker) % n_gpus}" if n_gpus > 1 else device, work
    )


def choose_client_device(device: str) -> str:
    """Return the device on which the client solves k-means. The client may have no GPU."""
    device_type, _, index = device.partition(":")
    return device if device_type == "cpu" or (index and not devices.diagnose_gpu(int(index))) else "auto"


def _get_config() -> dict[str, Any]:
    """Return the `gpu_birch` section of the Dask configuration, which sets a worker's device and threads."""
    return dask.config.get("gpu_birch", {})


def _acquire_worker_slot(worker: Any) -> int:
    """Return `worker`'s index on its machine. The OS releases the slot's file lock if the worker exits."""
    with _worker_slots_lock:
        slot = 0
        while worker not in _worker_slots:
            path = Path(worker.local_directory).with_name(f"gpu_birch-slot-{slot}.lock")
            with suppress(Timeout):
                lock = FileLock(path, mode=0o666, thread_local=False)
                lock.acquire(blocking=False)
                _worker_slots[worker] = slot, lock
            slot += 1
        return _worker_slots[worker][0]


def _get_worker() -> Any:
    if distributed := sys.modules.get("distributed"):
        with suppress(ValueError):
            return distributed.get_worker()
    return None
