"""Converts arrays and tensors of other libraries to the formats that back ends read."""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from gpu_birch.host.backends.current_gpu import INSTALL_ADVICE, SIMULATED, use_gpu
from gpu_birch.host.backends.validation import get_working_dtype

_DLPACK_CUDA = (2, 13)  # device and managed memory
_GPU_LIBRARY = "gpu_birch.host.backends.cuda.simulator.arrays" if SIMULATED else "cupy"


def get_gpu_name(X: Any) -> str | None:
    """Return 'cuda:N' if `X` is a CuPy array, else None."""
    library = sys.modules.get(_GPU_LIBRARY)
    return f"cuda:{X.device.id}" if library and isinstance(X, library.ndarray) else None


def is_torch(X: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(X, torch.Tensor)


def unwrap_tensor(X: Any) -> Any:
    """Return a NumPy or CuPy view of a tensor, and any other `X` unchanged."""
    if is_torch(X):
        return _unwrap_torch(sys.modules["torch"], X.detach() if X.requires_grad else X)
    if isinstance(X, np.ndarray) or get_gpu_name(X):
        return X
    in_dlpack = hasattr(X, "__dlpack_device__") and X.__dlpack_device__()[0] in _DLPACK_CUDA
    if in_dlpack or hasattr(X, "__cuda_array_interface__"):
        return _view_on_gpu(X)
    return np.from_dlpack(X) if hasattr(X, "__dlpack__") and not hasattr(X, "__array__") else X


def _unwrap_torch(torch: Any, X: Any) -> Any:
    if X.dtype == torch.bfloat16:  # NumPy cannot import bfloat16 through DLPack.
        from ml_dtypes import bfloat16

        return _unwrap_torch(torch, X.view(torch.int16)).view(bfloat16)
    if not X.is_cuda:
        return X.cpu().numpy()
    cupy, device_index = _import_cupy(), X.get_device()
    if torch.cuda.current_stream(device_index).cuda_stream == cupy.cuda.get_current_stream(device_index).ptr:
        return cupy.from_dlpack(torch.to_dlpack(X))  # One stream needs no synchronization.
    with torch.cuda.device(device_index):  # PyTorch exports only from its current device.
        return _view_on_gpu(X)


def _import_cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise ImportError(f"X is on a GPU. Move it to the host, or {INSTALL_ADVICE} ({error}).") from None
    return cupy


def _view_on_gpu(X: Any) -> Any:
    """Return a CuPy view of a GPU array. Both protocols order later work after the producer's stream."""
    cupy = _import_cupy()
    if not hasattr(X, "__dlpack_device__"):
        return cupy.asarray(X)
    with use_gpu(X.__dlpack_device__()[1]):
        return cupy.from_dlpack(X)


def use_gpu_of(X: Any) -> AbstractContextManager[None]:
    """Make the GPU of `X` current, which CuPy requires for operations on `X`."""
    return use_gpu(X.device.id) if get_gpu_name(X) else nullcontext()


def to_host_array(X: Any) -> Any:
    if not get_gpu_name(X):
        return X
    with use_gpu_of(X):
        return X.get()


def is_kernel_readable(X: Any, dtype: np.dtype) -> bool:
    """Return whether `X` is an aligned, C-contiguous NumPy array of `dtype`."""
    return type(X) is np.ndarray and X.dtype == dtype and X.flags.c_contiguous and X.flags.aligned


def to_contiguous_rows(X: Any) -> np.ndarray:
    """Return `X` as a C-contiguous host array of a dtype that kernels read, copying only if necessary."""
    if not isinstance(X, np.ndarray):
        X = to_host_array(X) if get_gpu_name(X) else X.toarray()
    dtype = X.dtype
    is_readable = dtype.isnative and dtype.itemsize <= 8 and (dtype.kind in "iuf" or dtype.itemsize == 2)
    if is_readable and is_kernel_readable(X, dtype):
        return X
    return np.array(X, dtype if is_readable else get_working_dtype(dtype), order="C")


def move_to_device_of(result: Any, rows: Any) -> Any:
    """Return `result` on the device of `rows`."""
    if not get_gpu_name(rows) or get_gpu_name(result):
        return result
    with use_gpu_of(rows):
        return sys.modules[_GPU_LIBRARY].asarray(result)


def convert_to_input_type(result: Any, X: Any) -> Any:
    """Return a GPU `result` as a PyTorch tensor if `X` is one, else unchanged."""
    if not (is_torch(X) and get_gpu_name(result)):
        return result
    torch, device_index = sys.modules["torch"], X.get_device()
    with torch.cuda.device(device_index):  # In DLPack, the default stream is 1.
        return torch.from_dlpack(
            result.__dlpack__(stream=torch.cuda.current_stream(device_index).cuda_stream or 1)
        )
