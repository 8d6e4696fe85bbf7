"""Each thread's current GPU. Importing this module does not initialize CUDA."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from typing import Any

INSTALL_ADVICE = (
    'use Python 3.14 and install the "cuda12" or "cuda13" extra of gpu_birch, to match the driver'
)
SIMULATED = os.environ.get("NUMBA_ENABLE_CUDASIM", "0") != "0"
PEAK_MEMORY_RATIO = 3  # Peak GPU memory / model size, during tree growth or solving.

_simulated_device: ContextVar[int] = ContextVar("gpu_birch_simulated_device", default=0)


def get_current_gpu() -> int:
    """Return the device index that this thread has selected in PyTorch or CuPy."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if SIMULATED:
        return _simulated_device.get()
    if torch and torch.cuda.is_initialized():
        return int(torch.cuda.current_device())
    if cupy:
        with suppress(cupy.cuda.runtime.CUDARuntimeError):  # There is no GPU, or this is a forked child.
            return int(cupy.cuda.runtime.getDevice())
    return 0


@contextmanager
def use_gpu(index: int) -> Iterator[None]:
    """Make a GPU current for CuPy and Numba, and restore the previous context, or none, on exit.

    `with cupy.cuda.Device(index)` would end by selecting GPU 0, which since CUDA 12 allocates memory on it.
    """
    if SIMULATED:
        token = _simulated_device.set(index)
        try:
            yield
        finally:
            _simulated_device.reset(token)
        return
    driver, context = _get_primary_context(index)
    _check_status(driver.cuCtxPushCurrent(context))
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()


@cache
def _get_primary_context(index: int) -> tuple[Any, Any]:
    from cuda.bindings import driver

    _check_status(driver.cuInit(0))
    if index >= (count := _check_status(driver.cuDeviceGetCount())):
        raise ValueError(f"the device index must be below the {count} visible GPUs, got cuda:{index}")
    return driver, _check_status(driver.cuDevicePrimaryCtxRetain(_check_status(driver.cuDeviceGet(index))))


def _check_status(result: tuple[Any, ...]) -> Any:
    status = result[0]
    if int(status):
        raise (MemoryError if status.name == "CUDA_ERROR_OUT_OF_MEMORY" else RuntimeError)(
            f"a CUDA driver call returned {status.name}, expected CUDA_SUCCESS"
        )
    return result[-1]
