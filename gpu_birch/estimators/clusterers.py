"""JSON encoding of a scikit-learn clusterer that is passed as Birch's `n_clusters`."""

from functools import cache
from typing import Any

import numpy as np
from sklearn.base import ClusterMixin


@cache
def _get_clusterer_types() -> dict[str, Any]:
    import sklearn.cluster  # Deferred, since the import is slow and few models need it.

    return {
        name: value
        for name, value in vars(sklearn.cluster).items()
        if isinstance(value, type) and issubclass(value, ClusterMixin)
    }


def encode_clusterer(clusterer: Any) -> dict[str, Any]:
    name, advice = type(clusterer).__name__, "Pickle the model, or set another n_clusters before saving."
    if type(clusterer) not in _get_clusterer_types().values():
        raise ValueError(
            f"A model file stores no code, so n_clusters must be from sklearn.cluster, not {name}. {advice}"
        )
    params = clusterer.get_params(deep=False)
    if parameter := _find_unsupported_parameter(params):
        raise ValueError(
            f"A model file cannot store the parameter {parameter!r} of this {name}: parameters must be "
            "numbers, strings or None, and memory must be None. Got type "
            f"{type(params[parameter]).__name__}. {advice}"
        )
    return {"name": name, "params": params}


def decode_clusterer(name: str, params: dict[str, Any]) -> Any:
    if name not in _get_clusterer_types():
        raise ValueError(f"n_clusters must name a class of sklearn.cluster, got {name!r}")
    if parameter := _find_unsupported_parameter(dict(params)):
        raise ValueError(
            f"n_clusters has the unsupported parameter {parameter}={params[parameter]!r}: parameters must be "
            "numbers, strings or None, and memory must be None"
        )
    return _get_clusterer_types()[name](**params)


def _find_unsupported_parameter(params: dict[str, Any]) -> str | None:
    for name, value in params.items():
        # `memory` names a directory of pickles, which could execute code when loaded.
        if value is not None and (
            name == "memory" or not isinstance(value, str | int | float | np.number | np.bool_)
        ):
            return name
    return None
