"""Queued work runs only at a synchronization, which is the latest that a GPU may run it.

So a missing synchronization gives wrong values, and releasing pinned memory too early raises an error.
"""

import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np


class Stream:
    def __init__(self) -> None:
        self._queued: deque[Callable[[], None]] = deque()
        self._lock = threading.RLock()

    def enqueue_work(self, work: Callable[[], None]) -> None:
        self._queued.append(work)

    def synchronize(self, until: Callable[[], bool] = lambda: False) -> None:
        with self._lock:
            while self._queued and not until():
                self._queued.popleft()()


class Event:
    def __init__(self, stream: Stream, on_wait: Callable[[], None]) -> None:
        self._stream, self._on_wait, self.done = stream, on_wait, False
        stream.enqueue_work(lambda: setattr(self, "done", True))

    def synchronize(self) -> None:
        if not self.done:
            self._on_wait()
        self._stream.synchronize(lambda: self.done)


class Pinned(bytearray):
    """Marks the host memory that kernels may use."""


def get_base_buffer(array: Any) -> Any:
    while isinstance(array, np.ndarray):
        array = array.base
    return array


def create_weak_view(array: np.ndarray) -> Callable[[], np.ndarray]:
    """Return a function that returns the pinned `array`, holding only a weak reference to its memory."""
    get_buffer, shape, dtype = weakref.ref(get_base_buffer(array)), array.shape, array.dtype
    start = array.ctypes.data - np.frombuffer(get_base_buffer(array), np.uint8).ctypes.data

    def get_array() -> np.ndarray:
        if (memory := get_buffer()) is None:
            raise RuntimeError(
                "Pinned memory was released before the queued work that uses it finished. Keep a reference "
                f"to the {dtype} array of shape {shape} until the stream is synchronized."
            )
        return np.ndarray(shape, dtype, memory, start)

    return get_array
