"""The file permissions that an output inherits from its inputs."""

import os
from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

from gpu_birch.io.sources.paths import AnyPath, Url


class Permissions(NamedTuple):
    """An upper bound on a file's mode. Its group bits apply to `group_id`, or to any group if it is None."""

    mode: int = 0o777
    group_id: int | None = None

    def get_mode_for_group(self, group_id: int | None) -> int:
        """Return the most permissive mode for a file that belongs to `group_id`."""
        if self.group_id in (None, group_id):
            return self.mode
        common_bits = self.mode & (self.mode >> 3) & 0o7
        return self.mode & 0o700 | common_bits << 3 | common_bits

    def intersect(self, other: "Permissions") -> "Permissions":
        group_id = other.group_id if self.group_id is None else self.group_id
        return Permissions(self.mode & other.get_mode_for_group(group_id), group_id)


UNRESTRICTED = Permissions()


def read_permissions(paths: Iterable[AnyPath | None]) -> Permissions:
    """Intersect the permissions of `paths`, in which None is standard input. A URL counts as owner-only."""

    def read_path_permissions(path: AnyPath | None) -> Permissions:
        if isinstance(path, Url):
            return Permissions(0o700)
        status = os.fstat(0) if path is None else path.stat()
        return Permissions(status.st_mode & 0o777 | 0o700, status.st_gid)

    return reduce(Permissions.intersect, map(read_path_permissions, paths), UNRESTRICTED)
