"""A profile by phase, from the ranges that the back ends mark for profilers."""

import threading
import time
from collections import Counter
from contextlib import contextmanager
from unittest import mock

from gpu_birch.host.backends.base import Backend
from gpu_birch.host.backends.cuda.backend import CudaBackend


@contextmanager
def print_phases(title):
    """Print the calling thread's time in each phase, excluding nested phases.

    GPU work is attributed to the phase that synchronizes with it. Staging is most of "other".
    """
    seconds, nested_seconds, caller = Counter(), [], threading.current_thread()

    @contextmanager
    def time_phase(backend, name):
        if threading.current_thread() is not caller:
            yield
            return
        nested_seconds.append(0.0)
        start = time.perf_counter()
        try:
            yield
        finally:
            elapsed = time.perf_counter() - start
            seconds[name] += elapsed - nested_seconds.pop()
            if nested_seconds:
                nested_seconds[-1] += elapsed

    with (
        mock.patch.object(Backend, "trace_phase", time_phase),
        mock.patch.object(CudaBackend, "trace_phase", time_phase),
        time_phase(None, "other"),
    ):
        yield
    print(
        f"    {title}:",
        ", ".join(f"{name} {1e3 * total:,.0f}" for name, total in seconds.most_common()),
        "ms",
    )
