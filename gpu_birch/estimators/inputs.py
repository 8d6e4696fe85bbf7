"""Convert `X` and `sample_weight` to the array types that the back ends accept."""

import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np
from scipy import sparse
from sklearn.utils import check_array

from gpu_birch.errors import InvalidRowError
from gpu_birch.host.backends.arrays import get_gpu_name, is_torch, to_host_array, unwrap_tensor
from gpu_birch.host.backends.validation import validate_weights
from gpu_birch.io.chunks.chunk_array import ChunkArray
from gpu_birch.io.in_memory.masks import reject_masked_values

Method = TypeVar("Method", bound=Callable[..., Any])

_DATASET_BATCH_ROWS = 4000  # Amortizes the inference of the list column in each batch.


def is_stream(X: Any) -> bool:
    """Return whether `X` is an iterable of chunks rather than one chunk."""
    if isinstance(X, np.ndarray) or is_torch(X) or get_gpu_name(X):
        return False
    if isinstance(X, str | os.PathLike):
        raise ValueError(
            f"X is a path, expected data. To read files, pass gpu_birch.read_chunks({os.fspath(X)!r})."
        )
    if hasattr(type(X), "collect_batches"):
        raise ValueError(f"X is a {type(X).__name__}. Pass X.collect(), or X.collect_batches() to stream it.")
    if isinstance(X, Iterator) or _is_hugging_face_dataset(X):
        return True
    if isinstance(X, Sequence):  # The items are either rows or chunks.
        first: Any = X[0] if len(X) else None
        if isinstance(first, os.PathLike) or (isinstance(first, str) and os.path.exists(first)):  # noqa: PTH110
            raise ValueError(
                f"X lists paths such as {first!r}. To read files, pass gpu_birch.read_chunks(X)."
            )
        if _is_record(first):
            return False
        first = first[0] if isinstance(first, tuple | list) and first else first
        return len(first.shape) > 1 if hasattr(first, "shape") else _is_table(first)
    is_array = hasattr(X, "shape") or hasattr(X, "__array__") or hasattr(X, "__dlpack__")
    return isinstance(X, Iterable) and not is_array and not _is_table(X)


def extract_features(X: Any, width_if_empty: int) -> Any:
    """Return the rows of a table's vector column or its numeric columns. Other inputs pass through."""
    if hasattr(type(X), "__dask_graph__"):  # A Dask collection's `__array__` would drop a mask.
        X = X.compute()
    if not _is_table(X):
        return X
    from gpu_birch.io.in_memory.tables import (
        extract_table_features,  # Imported lazily, to defer importing pyarrow.
    )

    return extract_table_features(X, width_if_empty)


def get_feature_names(X: Any) -> list[str] | None:
    """Return the feature names of `X`, or None if its columns are unnamed."""
    if isinstance(X, np.ndarray):
        return X.feature_names if isinstance(X, ChunkArray) else None
    names = list(getattr(X, "column_names", None) or getattr(X, "columns", ()))
    if not any(is_text := [isinstance(name, str) for name in names]):
        return None
    if not all(is_text):
        raise TypeError(
            f"X.columns must not mix types, got {names[is_text.index(False)]!r} among strings. "
            "Use X.columns = X.columns.astype(str)."
        )
    return names


def check_feature_names(names: list[str], fitted_names: list[str]) -> None:
    """Raise if `names` differ from `fitted_names`, with the message that scikit-learn's checks match."""
    if names == fitted_names:
        return
    message = "The feature names should match those that were passed during fit.\n"
    for title, mismatched in [
        ("Feature names unseen at fit time:", sorted(set(names) - set(fitted_names))),
        ("Feature names seen at fit time, yet now missing:", sorted(set(fitted_names) - set(names))),
    ]:
        if mismatched:
            message += "\n- ".join([title, *mismatched[:5], *["..."] * (len(mismatched) > 5)]) + "\n"
    if set(names) == set(fitted_names):
        message += "Feature names must be in the same order as they were in fit.\n"
    raise ValueError(message + "Select the model's `feature_names_in_`; read_chunks takes them as `columns`.")


def get_valid_mask(X: Any) -> np.ndarray | None:
    """Return the chunk's boolean mask over its input rows, or None if `read_chunks` skipped none."""
    return X.kept if isinstance(X, ChunkArray) else None


def to_row_matrix(X: Any, estimator: Any = None, min_rows: int = 0) -> Any:
    """Return `X` as a 2-D NumPy, CuPy or CSR array, or `ListRows`, copying only if necessary.

    The values are validated later, by the back end.
    """
    if (tables := sys.modules.get("gpu_birch.io.in_memory.tables")) and isinstance(X, tables.ListRows):
        return X
    X = unwrap_tensor(X)
    if not get_gpu_name(X) and hasattr(X, "__array__") and not _is_table(X):
        X = np.asanyarray(X)  # Preserves a NetCDF variable's mask and JAX's bfloat16.
    reject_masked_values(X)
    if isinstance(X, np.ndarray) or get_gpu_name(X):
        is_real = X.dtype.kind in "biuf" or X.dtype.name == "bfloat16"
        if is_real and X.ndim == 2 and X.shape[1] and X.shape[0] >= min_rows:
            return X if get_gpu_name(X) else np.asarray(X)
    if is_stream(X):
        raise ValueError(f"X is a {type(X).__name__} of chunks, expected one chunk. Pass each separately.")
    X = check_array(
        to_host_array(X),
        accept_sparse="csr",
        ensure_all_finite=False,
        ensure_min_samples=min_rows,
        estimator=estimator,
    )
    if X.dtype.kind in "mM":
        raise ValueError(f"X has dtype {X.dtype}, expected numbers. Convert them to a numeric unit.")
    return X.astype(np.float64) if X.dtype == object and not sparse.issparse(X) else X


def add_column_names_to_errors(method: Method) -> Method:
    """Decorate an estimator method so that its `InvalidRowError` names the column."""

    @wraps(method)
    def call_method(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(self, *args, **kwargs)
        except InvalidRowError as error:
            raise error.resolve_column_name(getattr(self, "feature_names_in_", None)) from None

    return cast(Method, call_method)


def validate_sample_weight(sample_weight: Any, n_rows: int) -> np.ndarray | None:
    reject_masked_values(sample_weight, name="sample_weight")
    return (
        None
        if sample_weight is None
        else validate_weights(to_host_array(unwrap_tensor(sample_weight)), n_rows)
    )


def iterate_weighted_chunks(chunks: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    """Yield `(X, sample_weight)` for each chunk, with None for a chunk without weights."""
    for chunk in _iterate_dataset_batches(chunks) if _is_hugging_face_dataset(chunks) else chunks:
        # A DataLoader collates the fields of its items into a list.
        has_fields = isinstance(chunk, list) and chunk and len(getattr(chunk[0], "shape", ())) > 1
        X, *extra_fields = chunk if has_fields or isinstance(chunk, tuple) else [chunk]
        if extra_fields and (has_fields or len(extra_fields) > 1 or _may_be_class_labels(extra_fields[0])):
            raise ValueError(
                f"A chunk is a {type(chunk).__name__} whose second item may be class labels. Pass X alone, "
                "as in (batch[0] for batch in loader), or tuples (X, sample_weight) with float weights."
            )
        if _is_record(X):
            raise ValueError(f"A chunk {sys.modules['gpu_birch.io.in_memory.tables'].AMBIGUOUS_DICTIONARY}")
        yield X, extra_fields[0] if extra_fields else None


def _may_be_class_labels(values: Any) -> bool:
    """Return whether `values` is an array, in any library, whose dtype is not floating-point."""
    if values is None or np.isscalar(values):
        return False
    dtype = values.dtype if hasattr(values, "dtype") else np.asarray(values).dtype
    return re.search("float|double", str(dtype), re.IGNORECASE) is None


def _is_record(X: Any) -> bool:
    if not isinstance(X, Mapping) or sparse.issparse(X):
        return False
    from gpu_birch.io.in_memory.tables import is_record

    return is_record(X)


def _is_hugging_face_dataset(X: Any) -> bool:
    """Return whether `X` is a Hugging Face dataset, or a column whose `source` is one."""
    datasets = sys.modules.get("datasets")
    dataset_types = getattr(datasets, "Dataset", ()), getattr(datasets, "IterableDataset", ())
    return isinstance(X, dataset_types) or isinstance(getattr(X, "source", None), dataset_types)


def _iterate_dataset_batches(dataset: Any) -> Iterator[Any]:
    """Iterate over a Hugging Face dataset as Arrow tables, or through its transform if it has one."""
    dataset, column = getattr(dataset, "source", dataset), getattr(dataset, "column_name", None)
    dataset_format = getattr(dataset, "format", {})
    if dataset_format.get("type") == "custom":
        return ({column: batch[column]} if column else batch for batch in dataset.iter(_DATASET_BATCH_ROWS))
    names = column or dataset_format.get("columns")
    dataset = dataset.select_columns(names) if names else dataset
    return dataset.with_format("arrow").iter(_DATASET_BATCH_ROWS)


def _is_table(X: Any) -> bool:
    """Return whether `X` is a table, one column of a table, or a sequence of records."""
    if isinstance(X, np.ndarray):
        return X.dtype == object and X.ndim == 1
    if isinstance(X, list | tuple):
        return bool(X) and _is_record(X[0])
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(X, pandas.DataFrame | pandas.Series):
        return True
    exports_arrow = hasattr(X, "__arrow_c_stream__") or hasattr(X, "__arrow_c_array__")
    is_dictionary = isinstance(X, Mapping) and not sparse.issparse(X)
    return is_dictionary or (exports_arrow and not isinstance(X, Iterator))
