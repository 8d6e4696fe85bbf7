"""Kernel compilation and the on-disk cache."""

import hashlib
import logging
import pickle
import re
import sys
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from llvmlite.binding import get_host_cpu_name
from numba.core import event, serialize
from numba.core.codegen import get_host_cpu_features
from numba.extending import register_jitable

# The only decorator whose functions are callable from CPU kernels, CUDA kernels and the CUDA simulator.
jitable: Callable[[Callable[..., Any]], Any] = register_jitable

WORK_PER_CALL = 200_000_000  # Multiply-adds after which a kernel returns, so that Python handles Ctrl-C.

# The cache key includes the CPU name and features.
CPU_FEATURES = (
    get_host_cpu_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES
).split(",")
WIDE_REGISTERS = "+avx512f" in CPU_FEATURES  # AVX-512 has four times AVX2's register capacity.
# Zen 4 executes a 512-bit instruction as two 256-bit halves, so two rows per register are slower there.
ROWS_PER_REGISTER = 2 if WIDE_REGISTERS and (numba.config.CPU_NAME or get_host_cpu_name()) != "znver4" else 1

_DIGEST_BYTES = 32  # The size of the SHA-256 checksum at the start of a cache file.
_PACKAGE_PARENT = Path(__file__).parents[2]


def cpu_kernel(function: Callable[..., Any]) -> Any:
    """Decorator: compile on first use. The kernel releases the GIL, cannot allocate, and inlines callees."""
    return _compile_for_cpu(function)


def cpu_reduction(function: Callable[..., Any]) -> Any:
    """Decorator: like `cpu_kernel`, but floating-point sums may be reassociated for vectorization."""
    return _compile_for_cpu(function, fastmath={"reassoc", "contract", "nsz"})


def _compile_for_cpu(function: Callable[..., Any], **options: Any) -> Any:
    # Without Numba's runtime, passing arrays to callees needs no reference counting.
    options |= {"nogil": True, "error_model": "numpy", "forceinline": True, "_nrt": False}
    return compile_with_cache(numba.njit(no_cfunc_wrapper=True, **options), function, self_contained=True)


def compile_with_cache(
    jit: Callable[..., Any], function: Callable[..., Any], self_contained: bool = False
) -> Any:
    """Apply `jit` with a disk cache, which a change to the module or its gpu_birch imports invalidates."""
    if numba.config.DISABLE_JIT:
        return _raise_jit_disabled
    dispatcher = jit(function)
    with suppress(RuntimeError):  # No writable cache directory: compile in every process.
        dispatcher.enable_caching()
        dispatcher._cache._cache_file = _KernelCache(Path(dispatcher._cache.cache_path), function)
        if self_contained:  # Skip the initialization of Numba's runtime and compiler, which takes 0.1 s.
            dispatcher._cache.load_overload = dispatcher._cache._load_overload
    return dispatcher


def _raise_jit_disabled(*args: Any) -> None:
    raise RuntimeError(
        "gpu_birch cannot run under NUMBA_DISABLE_JIT=1: its kernels use vector instructions that exist "
        "only in compiled code. Unset that variable."
    )


class _KernelCache:
    """One file per signature, named by a hash of all its dependencies.

    Numba's own index ignores changes to callees in other files, and can map a signature to the wrong code
    when two processes compile concurrently.
    """

    def __init__(self, directory: Path, function: Callable[..., Any]) -> None:
        self._directory, self._function = directory, function

    def _get_path(self, key: Any) -> Path:
        module, name = self._function.__module__, self._function.__name__
        target = getattr(sys.modules.get("numba_cuda"), "__version__", "") if "cuda" in module else ""
        inputs = _hash_source(module), numba.__version__, target, sys.version, key
        return self._directory / f"{name}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:24]}.nbc"

    def load(self, key: Any) -> Any:
        """Return the cached code, or None to make Numba compile. The checksum rejects corrupt files."""
        # A key names argument types without their module, so an entry may refer to a class that has moved.
        with suppress(OSError, ImportError, AttributeError):
            content = self._get_path(key).read_bytes()
            if content[:_DIGEST_BYTES] == hashlib.sha256(content[_DIGEST_BYTES:]).digest():
                return pickle.loads(content[_DIGEST_BYTES:])
        return None

    def save(self, key: Any, compiled: Any) -> None:
        temporary_path = self._directory / f"{uuid.uuid4().hex}.tmp"
        with suppress(OSError):  # A failed write, as on a full disk, only causes recompilation.
            try:
                content = serialize.dumps(compiled)
                temporary_path.write_bytes(hashlib.sha256(content).digest() + content)
                temporary_path.replace(self._get_path(key))
            finally:
                temporary_path.unlink(missing_ok=True)


@cache
def _hash_source(module: str) -> str:
    path = _PACKAGE_PARENT.joinpath(*module.split("."))
    source = (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text("utf-8")
    imports = re.findall(r"^from (gpu_birch\.[\w.]+) import", source, re.MULTILINE)
    return hashlib.sha256((source + "".join(map(_hash_source, imports))).encode()).hexdigest()


class _CompilationNotice(event.Listener):
    """Logs one warning per process, at the first cache miss, to explain the compilation delay."""

    is_logged = False

    def on_start(self, start_event: Any) -> None:
        module = start_event.data["dispatcher"].py_func.__module__ or ""
        if not self.is_logged and module.startswith("gpu_birch."):
            self.is_logged = True
            logging.getLogger("gpu_birch").warning("gpu_birch: compiling kernels; later runs reuse them.")

    def on_end(self, end_event: Any) -> None:
        pass


event.register("numba:compile", _CompilationNotice())
