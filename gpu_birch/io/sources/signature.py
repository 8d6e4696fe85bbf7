"""Detect a model file by its magic number."""

from gpu_birch.io.sources.downloads import open_binary
from gpu_birch.io.sources.paths import AnyPath

MAGIC = b"\x89GBIRCH\n"


def is_model_file(path: AnyPath) -> bool:
    """Return whether `path` is a regular file that begins with `MAGIC`."""
    if not path.is_file():
        return False
    with open_binary(path) as file:
        return file.read(len(MAGIC)) == MAGIC
