"""The parsed options that `deduplicate` and `sample` share."""

from dataclasses import dataclass

from gpu_birch.io.options import ReadOptions
from gpu_birch.io.sources.paths import AnyPath


@dataclass
class CurationCommand:
    model_path: AnyPath
    inputs: tuple[str, ...]
    output: AnyPath | None
    read_options: ReadOptions
    device: str | None
    as_json: bool
    quiet: bool
