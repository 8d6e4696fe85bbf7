"""Handling of SIGINT and SIGTERM, either immediate or deferred to a safe point."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

# Launchers forward a signal that the process has already received from the terminal.
_DUPLICATE_SIGNAL_SECONDS = 1.0


class StopRequested(KeyboardInterrupt):
    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number


def raise_on_signals() -> AbstractContextManager[None]:
    """Make either signal raise `StopRequested`, so that incomplete outputs are removed."""

    def raise_stop(signal_number: int, frame: Any) -> None:
        raise StopRequested(signal_number)

    return _install_handler(raise_stop)


@contextmanager
def defer_signals() -> Iterator[Callable[[], None]]:
    """Yield a function that raises `StopRequested` if a signal is pending. It is also called on exit.

    A second signal terminates the process immediately.
    """
    received: list[tuple[int, float]] = []

    def record_signal(signal_number: int, frame: Any) -> None:
        if received and time.monotonic() - received[0][1] > _DUPLICATE_SIGNAL_SECONDS:
            signal.signal(signal_number, signal.SIG_DFL)
            signal.raise_signal(signal_number)
        received.append((signal_number, time.monotonic()))

    def check_signals() -> None:
        if received:
            raise StopRequested(received[0][0])

    with _install_handler(record_signal):
        yield check_signals
    check_signals()


@contextmanager
def _install_handler(handler: Callable[[int, Any], None]) -> Iterator[None]:
    is_main_thread = threading.current_thread() is threading.main_thread()
    signal_numbers = [signal.SIGINT, signal.SIGTERM] if is_main_thread else []
    previous_handlers = {number: signal.signal(number, handler) for number in signal_numbers}
    try:
        yield
    finally:
        for number, previous_handler in previous_handlers.items():
            signal.signal(number, previous_handler)
