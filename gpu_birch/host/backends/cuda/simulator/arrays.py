"""The subset of CuPy that the host uses. Like CuPy, it rejects NumPy operands and those on other GPUs."""

import operator
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from gpu_birch.host.backends.current_gpu import get_current_gpu, use_gpu

open_gpus: dict[int, Any] = {}  # Each open `SimulatedGpu`, by device index.


def _create_operator(function: Callable[..., Any], swapped: bool = False) -> Any:
    def apply_operator(self: "ndarray", other: Any) -> "ndarray":
        operands = (
            self.wait_for_values(),
            other.wait_for_values() if isinstance(other, ndarray) else _check_scalar(other),
        )
        return _store_result(function(*operands[:: -1 if swapped else 1]))

    return apply_operator


def _check_scalar(value: Any) -> Any:
    if not np.isscalar(value):
        raise TypeError(
            f"A {type(value).__name__} on the host cannot be combined with an array on a GPU. Expected a "
            "scalar or a GPU array."
        )
    return value


def _store_result(values: np.ndarray) -> "ndarray":
    result = open_gpus[get_current_gpu()].allocate_array(values.shape, values.dtype)
    result.wait_for_values()[...] = values
    return result


class ndarray:  # noqa: N801
    def __init__(self, values: np.ndarray, device_index: int, allocation: Any) -> None:
        self.values, self.device, self._allocation = values, SimpleNamespace(id=device_index), allocation
        for name in ("shape", "dtype", "ndim", "size", "nbytes", "itemsize", "flags"):
            setattr(self, name, getattr(values, name))

    def get_values(self) -> np.ndarray:
        """Return the values without waiting for queued work. The array's GPU must be current."""
        if self.device.id != get_current_gpu():
            raise ValueError(
                f"An array on cuda:{self.device.id} was used on cuda:{get_current_gpu()}. Expected "
                f"cuda:{self.device.id} to be the current device."
            )
        return self.values

    def wait_for_values(self) -> np.ndarray:
        """Return the values after the queued work has finished."""
        open_gpus[get_current_gpu()].get_stream().synchronize()
        return self.get_values()

    def _create_view(self, values: np.ndarray) -> "ndarray":
        return ndarray(values, self.device.id, self._allocation)

    def __len__(self) -> int:
        return len(self.values)

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        raise TypeError("An array on a GPU cannot be converted to NumPy implicitly; call get().")

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any) -> "ndarray":
        return _store_result(
            ufunc(
                *(
                    operand.wait_for_values() if isinstance(operand, ndarray) else _check_scalar(operand)
                    for operand in inputs
                )
            )
        )

    def __getitem__(self, key: Any) -> "ndarray":
        if isinstance(key, ndarray):
            return _store_result(self.wait_for_values()[key.wait_for_values()])
        values = self.values[(*key, ...) if isinstance(key, tuple) else (key, ...)]
        if values.size and not np.may_share_memory(values, self.values):
            raise TypeError(
                "CuPy would upload this host index implicitly; use the back end's copy_rows. Expected key to "
                f"be a GPU array, integers or slices, got {key!r}."
            )
        return self._create_view(values)

    def __setitem__(self, key: Any, value: Any) -> None:
        target, source = (
            self[key].get_values(),
            value.get_values() if isinstance(value, ndarray) else _check_scalar(value),
        )
        open_gpus[self.device.id].get_stream().enqueue_work(partial(target.__setitem__, ..., source))

    def view(self, dtype: Any) -> "ndarray":
        return self._create_view(self.values.view(dtype))

    def reshape(self, *shape: Any) -> "ndarray":
        return self._create_view(self.values.reshape(*shape))

    def copy(self) -> "ndarray":
        return _store_result(self.wait_for_values())

    def astype(self, dtype: Any, copy: bool = True) -> "ndarray":
        return _store_result(self.wait_for_values().astype(dtype))

    def get(self) -> np.ndarray:
        open_gpus[self.device.id].counts.update(waits=1, bytes_fetched=self.values.nbytes)
        with use_gpu(self.device.id):
            return self.wait_for_values().copy()

    __add__ = __radd__ = _create_operator(operator.add)
    __mul__ = __rmul__ = _create_operator(operator.mul)
    __sub__, __rsub__ = _create_operator(operator.sub), _create_operator(operator.sub, swapped=True)
    __truediv__ = _create_operator(operator.truediv)


def asarray(values: Any) -> ndarray:
    if isinstance(values, ndarray):
        return values
    open_gpus[get_current_gpu()].counts.update(bytes_sent=values.nbytes)
    return _store_result(values)
