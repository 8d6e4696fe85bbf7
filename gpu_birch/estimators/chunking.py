"""Validation of input chunks against a model's features, and iteration over one or many chunks."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from gpu_birch.errors import offset_row_errors
from gpu_birch.estimators.inputs import (
    check_feature_names,
    extract_features,
    get_feature_names,
    get_valid_mask,
    is_stream,
    iterate_weighted_chunks,
    to_row_matrix,
    validate_sample_weight,
)
from gpu_birch.host.backends.arrays import convert_to_input_type, move_to_device_of, to_host_array

InputChecker = Callable[[Any], Any]  # Validates one chunk and returns it as a 2-d array.


class CheckedChunk(NamedTuple):
    offset: int  # The index of the chunk's first row in the stream.
    rows: Any  # (n_rows, n_features)
    weights: np.ndarray | None  # (n_rows,)
    original: Any  # The chunk before conversion.


def convert_chunk(
    X: Any, min_rows: int, n_features: int | None, feature_names: np.ndarray | None, estimator_name: str
) -> tuple[Any, list[str] | None]:
    """Return `X` as a 2-d array, and its column names.

    Raise if they differ from `n_features` or `feature_names`. Both are None for the first chunk.
    """
    X = extract_features(X, n_features or 0)
    names = get_feature_names(X)
    if n_features and names is not None and feature_names is not None:
        check_feature_names(names, list(feature_names))
    rows = to_row_matrix(X, estimator_name, min_rows)
    if n_features is not None and rows.shape[1] != n_features:
        raise ValueError(
            f"X has {rows.shape[1]} features, but {estimator_name} is expecting {n_features} features "
            "as input."
        )
    return rows, names


def iterate_checked_chunks(X: Any, sample_weight: Any, check_input: InputChecker) -> Iterator[CheckedChunk]:
    """Yield each chunk of `X`, which is one chunk or an iterable of them."""
    is_iterable, offset = is_stream(X), 0
    if is_iterable and sample_weight is not None:
        raise ValueError(
            f"sample_weight must be None if X is an iterable of chunks, got {type(sample_weight).__name__}. "
            "Yield (X, sample_weight) chunks instead."
        )
    for chunk, chunk_weights in iterate_weighted_chunks(X) if is_iterable else [(X, sample_weight)]:
        with offset_row_errors(offset):
            rows = check_input(chunk)
            weights = validate_sample_weight(chunk_weights, rows.shape[0])
        yield CheckedChunk(offset, rows, weights, chunk)
        offset += rows.shape[0]


def iterate_masked_chunks(X: Any) -> Iterable[tuple[Any, np.ndarray | None]]:
    """Yield each chunk of `X` with its mask over the input rows, or None if `read_chunks` skipped none."""
    if not is_stream(X):
        return [(X, None)]
    return ((chunk, get_valid_mask(chunk)) for chunk, _ in iterate_weighted_chunks(X))


def map_chunks(
    compute_results: Callable[[Any], tuple[Any, ...]], X: Any, check_input: InputChecker, n_features: int
) -> tuple[Any, ...]:
    """Apply `compute_results`, which returns arrays of shape (n_rows, ...), to each chunk of `X`.

    The results of a single chunk stay on its device. Those of an iterable are concatenated on the host.
    """
    if not is_stream(X):
        rows = check_input(X)
        return tuple(
            [convert_to_input_type(move_to_device_of(result, rows), X) for result in compute_results(rows)]
        )
    results = [compute_results(np.empty((0, n_features), np.float32))]
    offset = 0
    for chunk, valid_mask in iterate_masked_chunks(X):
        with offset_row_errors(offset):
            chunk_results = compute_results(check_input(chunk))
        results.append(
            tuple(_fill_skipped_rows(to_host_array(result), valid_mask) for result in chunk_results)
        )
        offset += len(results[-1][0])
    return tuple(map(np.concatenate, zip(*results, strict=True)))


def _fill_skipped_rows(result: np.ndarray, valid_mask: np.ndarray | None) -> np.ndarray:
    """Insert -1 or NaN where `valid_mask` is False, so that `result` aligns with the rows of the file."""
    if valid_mask is None:
        return result
    fill_value = np.nan if result.dtype.kind == "f" else -1
    aligned = np.full((len(valid_mask), *result.shape[1:]), fill_value, result.dtype)
    aligned[valid_mask] = result
    return aligned
