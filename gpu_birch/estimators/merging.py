"""The preconditions of `merge`, and the merging of `notes_`."""

import copy
from typing import Any

import numpy as np

from gpu_birch.estimators.stream import Stream
from gpu_birch.io.model_file.provenance import Provenance, RepeatedRowsError


def check_compatibility(
    stream: Stream, feature_names: np.ndarray | None, other: Stream, other_feature_names: np.ndarray | None
) -> None:
    """Raise ValueError unless both streams have the same features, metric, half-life and scale."""
    if other.n_features != stream.n_features:
        raise ValueError(
            f"Cannot merge a model of {other.n_features} features into one of {stream.n_features}. Expected "
            "equal feature counts."
        )
    values_by_name: dict[str, tuple[Any, Any]] = {
        "metric": (stream.metric, other.metric),
        "their column names or the order of them": (feature_names, other_feature_names),
        "half_life": (stream.half_life, other.half_life),
        "scale": (stream.scale, other.scale),
    }
    for name, (expected, actual) in values_by_name.items():
        if not np.array_equal(expected, actual):
            with np.printoptions(threshold=12):
                raise ValueError(
                    f"Cannot merge models that differ in {name}: expected {expected}, got {actual}."
                )


def check_overlap(provenance: Provenance, other: Provenance, max_overlap: int, allow_repeats: bool) -> int:
    """Return the estimated number of shared rows. Unless `allow_repeats`, raise if the models may overlap."""
    overlap = provenance.estimate_model_overlap(other)
    is_copy = not set(provenance.stream_ids).isdisjoint(other.stream_ids)
    if (overlap or is_copy) and not allow_repeats:
        raise RepeatedRowsError(f"about {overlap:,}" if overlap else f"up to {max_overlap:,}")
    return overlap


def merge_notes(notes: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
    """Concatenate the lists under shared keys. For other shared keys, `notes` takes precedence."""
    list_keys = [key for key in notes.keys() & other.keys() if type(notes[key]) is type(other[key]) is list]
    return copy.deepcopy(other | notes | {key: notes[key] + other[key] for key in list_keys})
