"""Run an iterator ahead of its consumer, on a background thread."""

import queue
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Self

from gpu_birch.host.runtime.background import start_task

_CLOSE_TIMEOUT_SECONDS = 0.5


class Prefetcher[T]:
    """An iterator that buffers up to `depth` items. An exception is raised after the items before it.

    Parameters
    ----------
    items : iterator
    depth : int
    may_block : bool
        Whether `items` can block indefinitely, as on a pipe. `close` then waits with a timeout.
    """

    def __init__(self, items: Iterator[T], depth: int, may_block: bool) -> None:
        self._queue: queue.Queue[T | BaseException] = queue.Queue(depth)
        self._closed = threading.Event()
        self._final_exception: BaseException | None = None
        self._may_block = may_block
        self._task = start_task(partial(self._enqueue_items, items))

    def _enqueue_items(self, items: Iterator[T]) -> None:
        final_exception: BaseException = StopIteration()
        try:
            for item in items:
                self._queue.put(item)
                if self._closed.is_set():
                    return
        except BaseException as error:
            final_exception = error
        self._queue.put(final_exception)

    def get_item(self, timeout: float | None = None) -> T | None:
        """Return the next item, or None if there is none within `timeout` seconds."""
        if self._final_exception is None:
            try:
                item = self._queue.get(timeout=timeout)
            except queue.Empty:
                return None
            if not isinstance(item, BaseException):
                return item
            self._final_exception = item
        raise self._final_exception

    def iterate_with_timeout(self, timeout: float) -> Iterator[T | None]:
        """Yield the items, and None whenever `timeout` seconds pass without one."""
        with suppress(StopIteration):
            while True:
                yield self.get_item(timeout)

    def __iter__(self) -> Iterator[T]:
        return (item for item in self.iterate_with_timeout(1.0) if item is not None)

    def close(self) -> None:
        self._closed.set()
        self._final_exception = StopIteration()
        with suppress(queue.Empty):  # Draining unblocks a pending `put`.
            while True:
                self._queue.get_nowait()
        self._task.join(_CLOSE_TIMEOUT_SECONDS if self._may_block else None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
