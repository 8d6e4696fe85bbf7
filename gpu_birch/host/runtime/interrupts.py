"""Bounds the latency of Ctrl-C, and defers it while a summary is in an inconsistent state."""

# The public `signal` wrapper spends 50 µs per block on converting handlers to enums.
import _signal as signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gpu_birch.host import tuning


def split_row_range(n_rows: int, n_columns: int) -> list[slice]:
    """Split `n_rows` into slices of VALUES_PER_CALL values. Ctrl-C is handled only between kernel calls."""
    max_rows = max(tuning.VALUES_PER_CALL // n_columns, 1)
    if n_rows <= max_rows:  # Fast path, which matters for the latency of single rows.
        return [slice(0, n_rows)]
    return [slice(start, min(start + max_rows, n_rows)) for start in range(0, n_rows, max_rows)]


@contextmanager
def defer_interrupts() -> Iterator[None]:
    """Delay the SIGINT handler until the block exits. Has no effect outside the main thread."""
    handler = (
        signal.getsignal(signal.SIGINT) if threading.current_thread() is threading.main_thread() else None
    )
    if not callable(handler):
        yield
        return
    pending_signals: list[Any] = []
    signal.signal(signal.SIGINT, lambda *handler_args: pending_signals.append(handler_args))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if pending_signals:
            handler(*pending_signals[0])
