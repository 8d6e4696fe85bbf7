"""Rejects jobs that exceed the memory limit before they start, rather than through the OOM killer."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

_MAX_UNCHECKED_BYTES = 256 << 20
_CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


@cache
def get_memory_limit() -> int:
    """Return the bytes that this process may use: physical memory, or a lower cgroup limit."""
    limits = [psutil.virtual_memory().total]
    for path in _list_cgroup_limit_files():
        with suppress(OSError, ValueError):  # The file is absent, or contains "max".
            limits.append(int(path.read_text()))
    return min(limits)


def _list_cgroup_limit_files() -> Iterator[Path]:
    """Yield the limit files of this process's cgroup and its ancestors, for cgroup v1 and v2.

    Containers mount their own cgroup as the root; Slurm and systemd set limits on nested cgroups.
    """
    if not _CGROUP_MEMBERSHIP_FILE.exists():
        return
    for line in _CGROUP_MEMBERSHIP_FILE.read_text().splitlines():
        _, controllers, cgroup_name = line.split(":", 2)
        cgroup = Path(cgroup_name.lstrip("/"))
        for directory in [cgroup, *cgroup.parents]:
            if not controllers:
                yield from (_CGROUP_ROOT / directory / name for name in ("memory.max", "memory.high"))
            elif "memory" in controllers.split(","):
                yield _CGROUP_ROOT / "memory" / directory / "memory.limit_in_bytes"


def check_memory(n_bytes: float, purpose: str, advice: str) -> None:
    """Raise MemoryError, with `purpose` and `advice` in its message, if `n_bytes` exceeds the limit."""
    if n_bytes > _MAX_UNCHECKED_BYTES and n_bytes > get_memory_limit():
        raise MemoryError(
            f"{purpose} would require {n_bytes / 1e9:,.1f} GB, but the memory limit of this machine or "
            f"container is {get_memory_limit() / 1e9:,.1f} GB. {advice}"
        )
