"""The only import of `numba.cuda`, and the decorators for CUDA code."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np
from numba import cuda
from numba.cuda.core import config

from gpu_birch.kernels.compile import compile_with_cache

__all__ = ["SIMULATED", "cuda", "device", "inline_device", "kernel"]

SIMULATED = bool(config.ENABLE_CUDASIM)

if not SIMULATED and "row_stack" not in vars(np):
    # numba-cuda 0.30 registers an overload of this name, which NumPy 2.5 has removed. Nothing calls it.
    vars(np)["row_stack"] = lambda arrays: np.vstack(arrays)
    try:
        import_module("numba.cuda.np.arrayobj")
    finally:
        del vars(np)["row_stack"]

device: Callable[[Callable[..., Any]], Any] = cuda.jit(device=True)
# A function with shared memory fails to link if a kernel reaches it through two callers. Inline the callers.
inline_device: Callable[[Callable[..., Any]], Any] = cuda.jit(device=True, inline="always")


def kernel(n_threads: int) -> Callable[[Callable[..., None]], Any]:
    """Decorate a kernel that must be launched with `n_threads` threads per block."""

    def compile_kernel(function: Callable[..., None]) -> Any:
        dispatcher = cuda.jit(function) if SIMULATED else compile_with_cache(cuda.jit, function)
        dispatcher.n_threads = n_threads
        return dispatcher

    return compile_kernel
