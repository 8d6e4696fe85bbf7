"""The `Coreset` value type, with its cluster tables and HTML representation."""

from gpu_birch.coreset.value import Coreset, derive_seed

__all__ = ["Coreset", "derive_seed"]
