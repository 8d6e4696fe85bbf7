"""A device memory pool with a small cache, so that other libraries can share the GPU.

CuPy's own pool never shrinks by itself, and cannot free a block while any part of it is in use.
"""

import os
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import lru_cache

_MAX_CACHED_BYTES_IN_CALL = 1 << 30
_MAX_CACHED_BYTES_BETWEEN_CALLS = 64 << 20  # Lets small calls allocate without calling the driver.
_MIN_SIZE_STEP, _MAX_SIZE_STEP = 512, 32 << 20


@lru_cache(maxsize=256)
def _round_size(size: int) -> int:
    """Round `size` up by at most 25%, so that arrays of similar sizes can reuse blocks."""
    step = min(max(1 << int(size).bit_length() >> 3, _MIN_SIZE_STEP), _MAX_SIZE_STEP)
    return max(-(-int(size) // step), 1) * step


class Allocation:
    """Owns a block, and returns it to the pool when it is garbage collected."""

    def __init__(self, pool: "Pool", address: int, size: int, usage: Hashable) -> None:
        self._pool, self.address, self.size, self.usage = pool, address, size, usage

    def __del__(self) -> None:
        self._pool.release_block(self)


class Pool:
    """A block cache. Blocks are never split, and are reused only for the same `usage`, such as a stream."""

    def __init__(self, allocate: Callable[[int], int], free: Callable[[int], None]) -> None:
        self._allocate, self._free = allocate, free
        self._cached_blocks: dict[tuple[int, Hashable], list[int]] = {}
        self._lock = threading.RLock()  # The garbage collector may release a block inside any method.
        self._process_id, self._n_active_calls = os.getpid(), 0
        self._is_finalizing = sys.is_finalizing  # Module globals may be None by the time of the last release.
        self.allocated_bytes = self.cached_bytes = 0

    @contextmanager
    def track_call(self) -> Iterator[None]:
        with self._lock:
            self._n_active_calls += 1
        try:
            yield
        finally:
            with self._lock:
                self._n_active_calls -= 1
                self._trim_cache_if_idle()

    def allocate_block(self, size: int, usage: Hashable) -> Allocation:
        """Allocate `size` bytes. Raise MemoryError if that fails even after the cache is emptied."""
        size = _round_size(size)
        with self._lock:
            if blocks := self._cached_blocks.get((size, usage)):
                address = blocks.pop()
                self.cached_bytes -= size
            else:
                self._trim_cache(_MAX_CACHED_BYTES_IN_CALL)
                try:
                    address = self._allocate(size)
                except MemoryError:
                    self._trim_cache(0)
                    address = self._allocate(size)
            self.allocated_bytes += size
            return Allocation(self, address, size, usage)

    def release_block(self, allocation: Allocation) -> None:
        # Driver calls are invalid at shutdown and after a fork.
        if self._is_finalizing() or os.getpid() != self._process_id:
            return
        with self._lock:
            self._cached_blocks.setdefault((allocation.size, allocation.usage), []).append(allocation.address)
            self.allocated_bytes -= allocation.size
            self.cached_bytes += allocation.size
            self._trim_cache_if_idle()

    def _trim_cache_if_idle(self) -> None:
        if not self._n_active_calls:
            self._trim_cache(_MAX_CACHED_BYTES_BETWEEN_CALLS if self.allocated_bytes else 0)

    def _trim_cache(self, max_bytes: int) -> None:
        """Free cached blocks, the largest first, until at most `max_bytes` remain."""
        if self.cached_bytes > max_bytes:
            for (size, _), blocks in sorted(self._cached_blocks.copy().items(), key=lambda item: -item[0][0]):
                while blocks and self.cached_bytes > max_bytes:
                    self.cached_bytes -= size
                    self._free(blocks.pop())
