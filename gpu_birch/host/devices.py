"""Select the CPU or a GPU for a job, and diagnose unusable GPUs."""

import math
import os
import re
import sys
import time
import warnings
from ctypes import CDLL
from functools import cache

from gpu_birch.host import tuning
from gpu_birch.host.backends.base import Backend
from gpu_birch.host.backends.cpu import CpuBackend
from gpu_birch.host.backends.current_gpu import INSTALL_ADVICE, PEAK_MEMORY_RATIO, SIMULATED, get_current_gpu
from gpu_birch.host.runtime.threads import get_thread_count
from gpu_birch.host.self_test import check_against_cpu

_MIN_WORKSPACE_BYTES = 1 << 30  # Free GPU memory that "auto" requires in addition to the model's size.
_OUT_OF_MEMORY_RETRY_SECONDS = 10  # CUDA initialization fails slowly on a full GPU, so retries are delayed.

_IS_PYTHON_SUPPORTED = sys.version_info < (3, 15)  # numba-cuda has no build for later versions.

_OUT_OF_MEMORY_MESSAGE = "the GPU's memory is full"

_retry_time_by_gpu: dict[int, float] = {}
_cuda_process_id: int | None = None  # The id of the process that initialized CUDA.


def check_device(device: object) -> None:
    if device not in ("auto", "cpu") and not re.fullmatch(r"cuda(:\d+)?", str(device)):
        raise ValueError(f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N', got {device!r}.")


def estimate_job_work(
    n_features: float, *, ingested: float = 0, labeled: float = 0, solved: float = 0, k: int = 0
) -> float:
    """Estimate the multiply-adds of a job from the row counts `ingested`, `labeled` and `solved`."""
    min_distances, max_distances = tuning.SOLVE_DISTANCES
    return n_features * (
        ingested * tuning.INGEST_DISTANCES + labeled * k + solved * min(min_distances + k, max_distances)
    )


def should_use_gpu(work: float) -> bool:
    """Return whether "auto" should try a GPU for a job of `work` multiply-adds."""
    min_work = tuning.WORK_TO_USE_GPU if _cuda_process_id else tuning.WORK_TO_START_GPU
    return work >= min_work * get_thread_count() and _may_use_gpu()


def choose_device(device: str, work: float = 0, n_bytes: float = 0) -> str:
    """Return 'cpu' or 'cuda:N' for a job of `work` multiply-adds that needs `n_bytes` of GPU memory.

    `device` is a user-facing device name, or 'auto:N', which selects between the CPU and GPU N.
    """
    if device == "cpu":
        return device
    kind, _, index_text = device.partition(":")
    if kind == "auto":
        return (
            _choose_gpu_or_cpu(int(index_text or get_current_gpu()), n_bytes)
            if should_use_gpu(work)
            else "cpu"
        )
    check_device(device)
    index = int(index_text or get_current_gpu())
    if failure_reason := diagnose_gpu(index):
        raise RuntimeError(f"device={device!r} cannot be used: {failure_reason}.")
    return f"cuda:{index}"


def restrict_to_current_gpu(device: str, current_device: str) -> str:
    """Restrict a `device` of 'auto' or 'cuda' to `current_device`, if that is a GPU."""
    return (
        f"{device}:{current_device.partition(':')[2]}"
        if current_device != "cpu" and device in ("auto", "cuda")
        else device
    )


def count_gpus() -> int:
    """Return the number of visible GPUs, or 0 if CUDA cannot be initialized."""
    try:
        from gpu_birch.host.backends.cuda.gpus import list_gpus

        return len(list_gpus())
    except Exception:
        return 0


def create_backend(name: str) -> Backend:
    """Create the back end for `name`, which is 'cpu' or 'cuda:N'."""
    if name == "cpu":
        return CpuBackend()
    from gpu_birch.host.backends.cuda.backend import CudaBackend

    return CudaBackend(int(name.partition(":")[2]))


def diagnose_gpu(index: int) -> str | None:
    """Return the reason why GPU `index` is unusable, or None if it passes the self-test."""
    global _cuda_process_id
    if not _IS_PYTHON_SUPPORTED:
        return "GPU support requires Python 3.14, because numba-cuda has no build for Python 3.15 or later"
    if _is_forked_child():
        return "CUDA cannot be used in a forked child process; start processes with the 'spawn' method"
    if not SIMULATED and not _has_driver():
        return f"no NVIDIA driver was found; besides installing one, {INSTALL_ADVICE}"
    try:
        failure_reason = _run_self_test(index)
    except MemoryError as error:  # Transient, so the result is not cached.
        return f"{_OUT_OF_MEMORY_MESSAGE} ({error})"
    _cuda_process_id = _cuda_process_id if failure_reason else os.getpid()
    return failure_reason


def describe_devices() -> list[str]:
    """Return lines that list the devices, the choice of "auto", and why a GPU is unusable."""
    lines = [f"cpu: {get_thread_count()} threads"]
    if failure_reason := diagnose_gpu(get_current_gpu()):
        return [*lines, f"cuda: not usable: {failure_reason}", "device 'auto' uses the cpu"]
    from gpu_birch.host.backends.cuda.gpus import list_gpus

    for index, name in enumerate(list_gpus()):
        lines.append(f"cuda:{index}: {name}: {diagnose_gpu(index) or 'passed the self-test'}")
    if SIMULATED:
        return [*lines, "device 'auto' uses the cpu, never the simulator"]
    n_values = tuning.WORK_TO_START_GPU / estimate_job_work(1, ingested=1) * get_thread_count()
    return [
        *lines,
        f"device 'auto' moves to cuda:{get_current_gpu()} from {n_values:.1e} values (rows x columns), "
        "from fewer at large k, and always for GPU arrays",
    ]


def _is_forked_child() -> bool:
    return _cuda_process_id not in (None, os.getpid()) and not SIMULATED


def _may_use_gpu() -> bool:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not (hidden or SIMULATED or _is_forked_child()) and _has_driver()


@cache
def _has_driver() -> bool:
    try:
        CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return False
    return True


def _choose_gpu_or_cpu(index: int, n_bytes: float) -> str:
    if time.monotonic() < _retry_time_by_gpu.get(index, -math.inf):
        return "cpu"
    failure_reason = diagnose_gpu(index)
    if not failure_reason and _get_free_bytes(index) >= PEAK_MEMORY_RATIO * n_bytes + _MIN_WORKSPACE_BYTES:
        return f"cuda:{index}"
    if failure_reason and failure_reason.startswith(_OUT_OF_MEMORY_MESSAGE):
        _retry_time_by_gpu[index] = time.monotonic() + _OUT_OF_MEMORY_RETRY_SECONDS
    elif failure_reason:
        _warn_cpu_fallback(failure_reason)
    return "cpu"


def _get_free_bytes(index: int) -> int:
    from gpu_birch.host.backends.cuda.gpus import open_gpu

    return open_gpu(index).get_free_bytes()


@cache
def _warn_cpu_fallback(failure_reason: str) -> None:
    warnings.warn(f"A GPU is present, but gpu_birch will use the CPU: {failure_reason}.", stacklevel=2)


@cache
def _run_self_test(index: int) -> str | None:
    try:
        check_against_cpu(create_backend(f"cuda:{index}"))
    except MemoryError:
        raise
    except ImportError as error:
        return f"{error}; {INSTALL_ADVICE}"
    except Exception as error:  # The driver, the compiler and CuPy share no exception class.
        if re.search("out.of.memory", str(error), re.IGNORECASE):  # Loading a kernel allocates too.
            raise MemoryError(error) from None
        return f"{type(error).__name__}: {error}"
    return None
