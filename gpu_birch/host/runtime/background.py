"""Background threads. Prefetching, GPU uploads and the CPU kernels' workers all use this pool."""

import os
import sys
import threading
from collections.abc import Callable
from queue import SimpleQueue


class Task:
    """A function that runs once. Faster than a Future, whose overhead equals that of a small kernel."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._unclaimed = [function]  # `list.pop` is atomic, so exactly one thread gets the function.
        self._error: BaseException | None = None
        self._is_done = False
        self._completion = threading.Lock()  # held until the function has returned
        self._completion.acquire()

    def run(self) -> None:
        """Call the function, unless another thread has claimed it."""
        try:
            function = self._unclaimed.pop()
        except IndexError:
            return
        try:
            function()
        except BaseException as error:
            self._error = error
        finally:
            del function  # Its arguments are released before `join` returns.
            self._is_done = True
            self._completion.release()

    def join(self, timeout: float | None = None) -> None:
        """Wait for completion, at most `timeout` seconds. Re-raise the function's exception."""
        if not self._is_done and self._completion.acquire(timeout=-1 if timeout is None else timeout):
            self._completion.release()
        if self._error:
            raise self._error

    def run_or_join(self) -> None:
        """Like `join`, but call the function on this thread if it has not started, to save the wake-up."""
        self.run()
        self.join()


class ThreadPool:
    """Reusable daemon threads. A thread is added whenever all are busy, so a task may block indefinitely.

    ThreadPoolExecutor rejects tasks once the main thread has ended, and joins blocked threads at exit.
    """

    def __init__(self) -> None:
        self._queue: SimpleQueue[Task] = SimpleQueue()
        self._unfinished: list[None] = []  # an atomic counter of queued and running tasks
        self._threads: list[threading.Thread] = []

    def submit(self, function: Callable[[], None], max_threads: int = sys.maxsize) -> Task:
        """Queue `function`. No thread is added for it if the pool already has `max_threads`."""
        task = Task(function)
        self._unfinished.append(None)
        while len(self._threads) < min(len(self._unfinished), max_threads):
            thread = threading.Thread(target=self._run_tasks, name="gpu_birch", daemon=True)
            thread.start()
            self._threads.append(thread)
        self._queue.put(task)
        return task

    def _run_tasks(self) -> None:
        while True:
            self._queue.get().run()
            self._unfinished.pop()


def start_task(function: Callable[[], None]) -> Task:
    """Run `function` on a background thread."""
    return _pool.submit(function)


def _reset_after_fork() -> None:
    global _pool
    _pool = ThreadPool()


_pool = ThreadPool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)
