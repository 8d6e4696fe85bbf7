"""One-pass k-means on streams, in bounded memory, on CPU or GPU."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gpu_birch.coreset import Coreset
    from gpu_birch.estimators.bico import BICO
    from gpu_birch.estimators.birch import Birch
    from gpu_birch.estimators.comparison import compare_models
    from gpu_birch.estimators.curation import find_duplicates, sample_rows
    from gpu_birch.estimators.loading import load
    from gpu_birch.estimators.streamkm import StreamKMPlusPlus
    from gpu_birch.host.runtime.threads import limit_threads
    from gpu_birch.io.chunks.reading import read_chunks

__all__ = [
    "BICO",
    "Birch",
    "Coreset",
    "StreamKMPlusPlus",
    "compare_models",
    "find_duplicates",
    "limit_threads",
    "load",
    "read_chunks",
    "sample_rows",
]

# Imported on first use, so that `gpu-birch --help` does not import Numba and scikit-learn.
_LAZY_IMPORTS = {
    "BICO": "estimators.bico",
    "Birch": "estimators.birch",
    "Coreset": "coreset",
    "StreamKMPlusPlus": "estimators.streamkm",
    "compare_models": "estimators.comparison",
    "find_duplicates": "estimators.curation",
    "limit_threads": "host.runtime.threads",
    "load": "estimators.loading",
    "read_chunks": "io.chunks.reading",
    "sample_rows": "estimators.curation",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_IMPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY_IMPORTS[name]}"), name)


def __dir__() -> list[str]:
    return __all__
