"""Conversion between an estimator's state and the header and arrays of a model file or pickle."""

import copy
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import ClusterMixin

from gpu_birch.estimators.clusterers import encode_clusterer
from gpu_birch.estimators.stream import Stream
from gpu_birch.host.assignment import Assigner, Solution
from gpu_birch.host.backends.validation import get_working_dtype
from gpu_birch.host.scaling import validate_scale
from gpu_birch.host.summary import State, Summary, get_validated_array
from gpu_birch.io.model_file.provenance import Provenance


class FittedState(NamedTuple):
    stream: Stream | None  # None for a centers-only model.
    solution: Solution | None
    n_features: int
    feature_names: np.ndarray | None
    notes: dict[str, Any]
    provenance: Provenance
    labels: np.ndarray | None


def encode_params(params: dict[str, Any], stream: Stream | None) -> tuple[dict[str, Any], np.ndarray | None]:
    """Return `params` as JSON values without `device` and `init`, and `init` as a float64 array."""
    params = dict(params)
    del params["device"]
    if not isinstance(params["random_state"], int | np.integer | None):
        params["random_state"] = stream and stream.seed
    if isinstance(params["n_clusters"], ClusterMixin):
        params["n_clusters"] = encode_clusterer(params["n_clusters"])
    if not isinstance(params.get("scale"), bool | None):
        params["scale"] = np.asarray(params["scale"], float).ravel().tolist()
    init = params.pop("init", None)
    return params, None if init is None else np.asarray(init, float)


def encode_metadata(feature_names: Any, notes: dict[str, Any]) -> dict[str, Any]:
    names = None if feature_names is None else list(feature_names)
    return {"feature_names": names, "notes": copy.deepcopy(notes)}


def encode_state(
    stream: Stream,
    solution: Solution | None,
    is_solved: bool,
    provenance: Provenance,
    labels: np.ndarray | None,
) -> State:
    """Encode a full model. `is_solved` is whether `solution` is current. The caller holds `stream.lock`."""
    stream_header, arrays = stream.to_state()
    provenance_header, hash_arrays = provenance.to_state()
    arrays |= hash_arrays
    header = {
        "stream": stream_header,
        "provenance": provenance_header,
        "centers_are_current": is_solved,
        "centers_are_balanced": bool(solution and solution.is_balanced),
        "centers_rows": solution and solution.solved_for and solution.solved_for[0],
        "inertia": solution.cost if solution and is_solved else None,
    }
    if solution is not None:
        if solution.subcluster_labels is None:
            arrays["centers"] = solution.centers
        elif is_solved:
            arrays["subcluster_labels"] = solution.subcluster_labels
    if labels is not None:
        arrays["labels"] = labels
    return header, arrays


def encode_centers(solution: Solution) -> State:
    """Encode a centers-only model, except for its `inertia`."""
    if solution.subcluster_labels is not None:
        raise ValueError(
            "centers_only=True requires k-means centers, but this model labels rows by its subclusters. "
            "Use global_step='kmeans'."
        )
    scale = solution.assigner.scale
    header = {
        "stream": None,
        "provenance": None,
        "centers_are_balanced": solution.is_balanced,
        "cosine": solution.assigner.cosine,
        "scale": None if scale is None else scale.tolist(),
    }
    return header, {"centers": solution.centers}


def decode_state(
    header: dict[str, Any], arrays: dict[str, np.ndarray], summary_type: type[Summary], n_clusters: Any
) -> FittedState:
    """Decode a full or centers-only model. Invalid content raises KeyError, TypeError or ValueError."""
    stream = header["stream"] and Stream.from_state(summary_type, header["stream"], arrays)
    n_features = stream.n_features if stream else arrays["centers"].shape[-1]
    provenance = Provenance.from_state(header["provenance"], arrays) if stream else Provenance()
    if (names := header["feature_names"]) is not None:
        names = np.array(names, object).reshape(n_features)
    solution = None
    if "centers" in arrays:
        centers = get_validated_array(arrays, "centers", "f", max(len(arrays["centers"]), 1), n_features)
        solution = _decode_solution(header, centers, stream, n_clusters)
        solution.is_balanced = bool(header["centers_are_balanced"])
    notes, labels = dict(header["notes"]), arrays.get("labels")
    return FittedState(stream, solution, n_features, names, notes, provenance, labels)


def _decode_solution(
    header: dict[str, Any], centers: np.ndarray, stream: Stream | None, n_clusters: Any
) -> Solution:
    if not stream:
        scale = validate_scale(header["scale"], centers.shape[1])
        assigner = Assigner(centers.astype(get_working_dtype(centers.dtype)), bool(header["cosine"]), scale)
        return Solution(assigner, None, header["inertia"])
    assigner = Assigner(centers.astype(stream.dtype), stream.cosine, stream.scale)
    if header["centers_are_current"]:
        return Solution(assigner, (stream.n_rows, n_clusters), header["inertia"])
    return Solution(assigner, (int(header.get("centers_rows") or 0), None))
