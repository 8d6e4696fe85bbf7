"""Loads an estimator from a model file."""

from typing import Any

from gpu_birch.estimators.bico import BICO
from gpu_birch.estimators.birch import Birch
from gpu_birch.estimators.clusterers import decode_clusterer
from gpu_birch.estimators.streamkm import StreamKMPlusPlus
from gpu_birch.io.model_file import FileName, ModelFileError, read_model
from gpu_birch.io.output.permissions import read_permissions
from gpu_birch.io.sources.paths import parse_path

_ESTIMATORS = {estimator_type.algorithm: estimator_type for estimator_type in (BICO, Birch, StreamKMPlusPlus)}


def load(path: FileName, device: str | None = None) -> Any:
    """Load a saved model. Further `partial_fit` calls give the same result as on the original.

    Parameters
    ----------
    path : path-like or URL
        A file written by a model's `save`, on any device. Loading executes no code from the file.
    device : {"auto", "cpu", "cuda", "cuda:N"}, optional
        "auto" by default.

    Returns
    -------
    BICO, Birch or StreamKMPlusPlus

    Raises
    ------
    ValueError
        If the file is not a model file, is truncated or corrupt, or is from a newer version.
    """
    header, arrays = read_model(path)
    try:
        if header["algorithm"] not in _ESTIMATORS:
            raise ValueError(f"algorithm must be one of {list(_ESTIMATORS)}, got {header['algorithm']!r}")
        model = _ESTIMATORS[header["algorithm"]](**header["params"])
        if isinstance(model.n_clusters, dict):
            model.n_clusters = decode_clusterer(**model.n_clusters)
        if "init" in arrays:
            model.init = arrays["init"]
        model._validate_params()
        model._import_state(header, arrays)
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise ModelFileError(f"{parse_path(path)} does not hold a sound model: {error}") from None
    model.provenance_.permissions = read_permissions([parse_path(path)])
    model.device = device or "auto"
    if model._stream:
        model._stream.move_to_device(model.device)
    return model
