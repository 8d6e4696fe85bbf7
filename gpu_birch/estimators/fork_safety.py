"""Locks that `os.fork` waits for, so that a child process never inherits a model during an update."""

import os
import threading
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

_locks: WeakValueDictionary[int, Any] = WeakValueDictionary()
_fork_lock = threading.Lock()  # Two forking threads could otherwise acquire the locks in different orders.
_acquired_locks: dict[int, Any] = {}


def create_fork_safe_lock() -> Any:
    """Return a reentrant lock that no other thread holds at the time of a fork."""
    lock = threading.RLock()
    _locks[id(lock)] = lock
    return lock


def _acquire_all_locks() -> None:
    _fork_lock.acquire()
    # Other threads may create further locks while this thread is blocked.
    while pending := [
        lock for ref in _locks.valuerefs() if (lock := ref()) and id(lock) not in _acquired_locks
    ]:
        for lock in pending:
            lock.acquire()
            _acquired_locks[id(lock)] = lock


def _release_all_locks() -> None:
    while _acquired_locks:
        _acquired_locks.popitem()[1].release()
    with suppress(RuntimeError):  # Ctrl-C interrupted the lock's acquisition.
        _fork_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_acquire_all_locks, after_in_parent=_release_all_locks, after_in_child=_release_all_locks
    )
