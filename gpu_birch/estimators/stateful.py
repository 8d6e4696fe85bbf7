"""The fitted state of an estimator, and every transition of it: reset, ingest, solve, export and import."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from inspect import signature
from numbers import Integral
from typing import Any, ClassVar

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.validation import check_is_fitted

from gpu_birch.coreset import Coreset, derive_seed
from gpu_birch.errors import offset_row_errors
from gpu_birch.estimators import chunking, persistence, snapshots, solving, standardization
from gpu_birch.estimators.inertia import estimate_inertia
from gpu_birch.estimators.inputs import add_column_names_to_errors, validate_sample_weight
from gpu_birch.estimators.progress import show_ingest_progress, show_solve_progress
from gpu_birch.estimators.stream import Stream, choose_dtype
from gpu_birch.host import devices
from gpu_birch.host.assignment import Assigner, Solution
from gpu_birch.host.backends.arrays import get_gpu_name, is_torch, unwrap_tensor
from gpu_birch.host.backends.validation import MAX_CLUSTERS
from gpu_birch.host.kmeans.solver import Progress
from gpu_birch.host.summary import State, Summary
from gpu_birch.io.chunks.chunk_array import get_hashed_rows
from gpu_birch.io.model_file import FORMAT_VERSION
from gpu_birch.io.model_file.migrations import migrate_pickle
from gpu_birch.io.model_file.provenance import Provenance


class StatefulEstimator(BaseEstimator):
    """Owns a Stream and its latest Solution, and derives the fitted attributes from them.

    An algorithm sets `_summary_type` and implements `_build_settings`.
    """

    _summary_type: ClassVar[type[Summary]]
    _private_fitted_attributes: ClassVar[tuple[str, ...]] = ("_stream", "_solution", "_last_chunk_end")
    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        "n_clusters": [Interval(Integral, 1, MAX_CLUSTERS, closed="both")],
        "metric": [StrOptions({"euclidean", "cosine"})],
        "device": [str],
        "random_state": ["random_state", np.random.Generator],
        "verbose": ["verbose"],
    }

    n_clusters: Any
    metric: str
    device: str
    random_state: Any
    verbose: bool
    scale: Any = None
    init: Any = None
    balanced: bool = False

    n_features_in_: int
    notes_: dict[str, Any]
    provenance_: Provenance
    _stream: Stream | None = None  # None in a centers-only model, which has only `_solution`.
    _solution: Solution | None = None  # The latest solution. It may be stale; see `_is_solved`.
    _last_chunk_end = 0  # `n_samples_seen_` after the last `partial_fit`.

    @property
    def cluster_centers_(self) -> np.ndarray:
        """The centers. After new data they are warm-started from the previous ones, so labels are stable."""
        return self._get_solution().centers

    @cached_property
    def labels_(self) -> np.ndarray:  # type: ignore[override]
        """The labels of the array passed to `fit`, or of the last `partial_fit` chunk. May run k-means."""
        stream = self._get_stream()
        with stream.lock:
            rows = stream.get_last_chunk() if self._last_chunk_end == stream.n_rows else None
            if rows is None:
                raise AttributeError(
                    "labels_ requires fit on an array, or partial_fit on a chunk of up to 64 MB. Use predict."
                )
            return solving.label_staged_rows(rows, self._get_solution(), self._compute_device)

    @property
    def inertia_(self) -> float:
        """The cost of the centers: exact after `fit` on an array, otherwise estimated from the coreset."""
        solution = self._get_solution()
        if solution.cost is None:
            solution.cost = estimate_inertia(self.coreset_, self.cluster_centers_)
        return solution.cost

    @property
    def coreset_(self) -> Coreset:
        """A snapshot of the coreset. Reading it does not change the model."""
        stream = self._get_stream()
        with stream.lock:
            description = snapshots.describe_stream(stream, type(self).__name__, self.n_clusters)
            return snapshots.build_coreset(stream, description, self._feature_names, self._compute_device)

    @property
    def n_samples_seen_(self) -> int:
        """The number of rows ingested, regardless of their weights."""
        return self._get_stream().n_rows

    @property
    def has_summary_(self) -> bool:
        """False for a model that was saved with `centers_only=True`, which can only label rows."""
        check_is_fitted(self)
        return self._stream is not None

    @property
    def device_(self) -> str:
        """The device that stores the coreset: "cpu" or "cuda:N"."""
        return self._get_stream().device

    @property
    def history_(self) -> np.ndarray:
        """At most 512 records of (rows seen, CF count, threshold, cumulative ingest seconds)."""
        stream = self._get_stream()
        with stream.open_summary():
            return stream.history.to_array()

    def _build_settings(self, seed: int) -> Any:
        """Return the settings of `_summary_type`. They are fixed when a stream is created."""
        raise NotImplementedError

    def _build_sized_settings(self, seed: int, n_features: int, dtype: np.dtype) -> Any:
        """Like `_build_settings`, with the budget adjusted to the row size."""
        return self._build_settings(seed)

    def _build_enlarged_settings(self, stream: Stream) -> Any:
        """Return new settings for `stream` if `n_clusters` has increased, or else None."""
        return None

    def _compute_solution(self, stream: Stream, progress: Progress) -> Solution:
        self._validate_params()
        k = int(self.n_clusters)
        start = solving.build_initialization(stream, k, self._solution, self.init, self._feature_names)
        return solving.solve_kmeans(stream, k, bool(self.balanced), start, self.device, progress)

    def _compute_labels(self, rows: Any, weights: np.ndarray | None) -> None:
        """Set `labels_` and the exact cost at the end of `fit`."""
        solution = self._get_solution()
        self.labels_, costs = solution.find_nearest_center(rows, self._compute_device)
        solution.cost = solving.sum_costs(costs, weights)

    def _get_center_assigner(self) -> Assigner:
        """Return the Assigner of `cluster_centers_`. Birch's `predict` may use its subclusters instead."""
        return self._get_solution().assigner

    @property
    def _is_solved(self) -> bool:
        """Whether `_solution` matches the current row count, `n_clusters` and `balanced`."""
        solution = self._solution
        if solution is None or solution.is_balanced != self.balanced:
            return False
        return solution.solved_for == (self.n_samples_seen_, self.n_clusters)

    def _check_params(self) -> int | None:
        """Validate the parameters, and return the CF budget that they imply, or None if it is unlimited."""
        self._validate_params()
        devices.check_device(self.device)
        return self._build_settings(0).budget

    def _check_memory(self, n_rows: int) -> None:
        """Raise MemoryError if `n_rows` more rows could make the model exceed the memory limit."""
        self._get_stream().check_memory(n_rows)

    def _check_input(self, X: Any, min_rows: int = 0) -> Any:
        """Convert one chunk to a 2-d array. The first chunk sets the features; later ones must match them.

        The values are validated later, by the kernels that read them.
        """
        n_features = self.n_features_in_ if self.__sklearn_is_fitted__() else None
        X = unwrap_tensor(X) if is_torch(X) else X
        if (
            (type(X) is np.ndarray or get_gpu_name(X))
            and X.shape[1:] == (n_features,)
            and X.dtype.kind == "f"
        ):
            return X
        rows, names = chunking.convert_chunk(
            X, min_rows, n_features, self._feature_names, type(self).__name__
        )
        if n_features is None:
            self._set_features(rows.shape[1], names)
        return rows

    def _set_features(self, n_features: int, names: Any) -> None:
        self.n_features_in_ = n_features
        if names is not None:
            self.feature_names_in_ = np.array(names, object)

    def _create_stream(self, rows: Any, scale: Any) -> Stream:
        self.notes_, self.provenance_ = {}, Provenance()
        seed, names = derive_seed(self.random_state), self._feature_names
        scale = standardization.convert_scale(scale, rows, names)
        settings = self._build_sized_settings(seed, rows.shape[1], choose_dtype(rows, scale))
        is_cosine = self.metric == "cosine"
        self._stream = stream = Stream.for_rows(rows, self._summary_type, settings, is_cosine, seed, scale)
        stream.initial_n_clusters = int(self.n_clusters) if isinstance(self.n_clusters, Integral) else 0
        if self.init is not None:  # Reject an invalid `init` before the input is read.
            solving.check_init(self.init, stream, int(self.n_clusters), names)
        return stream

    def _create_standardized_stream(self, X: Any, sample_weight: Any) -> None:
        scale = standardization.compute_input_scale(X, sample_weight, self._check_input)
        if n_features := getattr(self, "n_features_in_", 0):
            self._create_stream(np.empty((0, n_features)), np.ones(n_features) if scale is None else scale)

    @add_column_names_to_errors
    def _add_rows(self, rows: Any, weights: np.ndarray | None, report_progress: Any = None) -> None:
        stream = self._stream or self._create_stream(rows, self.scale)
        stream.add_rows(rows, weights, self.device, report_progress, self.n_clusters)

    @add_column_names_to_errors
    def _add_chunk(self, X: Any, sample_weight: Any) -> int:
        """Validate and add `X`. Return `n_samples_seen_`, or 0 if `X` is empty."""
        if not self.__sklearn_is_fitted__():
            with self._reset_fitted_state():
                rows = self._check_input(X, min_rows=1)
                self._add_rows(rows, validate_sample_weight(sample_weight, rows.shape[0]))
        else:
            stream, rows = self._get_stream(), self._check_input(X)
            weights = validate_sample_weight(sample_weight, rows.shape[0])
            if rows.shape[0] and (settings := self._build_enlarged_settings(stream)):
                stream.increase_budget(settings, rows, int(self.n_clusters))
            stream.add_rows(rows, weights, self.device, k=self.n_clusters)
        if not rows.shape[0]:
            return 0
        self._record_rows(X)
        return self.n_samples_seen_

    def _add_chunks(self, chunks: Any, sample_weight: Any) -> None:
        with show_ingest_progress(self.verbose, None) as report_progress:
            for chunk in chunking.iterate_checked_chunks(chunks, sample_weight, self._check_input):
                with offset_row_errors(chunk.offset):
                    self._add_rows(chunk.rows, chunk.weights)
                self._record_rows(chunk.original)
                report_progress(self.n_samples_seen_)
        if self._stream is None:
            raise ValueError("X yielded no chunks, expected at least one.")

    def _record_rows(self, X: Any) -> None:
        """Add a chunk from `read_chunks` to `provenance_`. Other arrays are not recorded."""
        if hashed_rows := get_hashed_rows(X):
            with self._get_stream().lock:
                self.provenance_.add_rows(hashed_rows, len(X))

    def _get_solution(self, progress: Progress | None = None) -> Solution:
        """Return the Solution, solving first if it is stale. `progress` receives the completed fraction."""
        solution = None if self._stream else self._solution  # A centers-only model has a fixed solution.
        if solution and (len(solution.centers), solution.is_balanced) == (self.n_clusters, self.balanced):
            return solution
        stream = self._get_stream()
        with stream.lock:
            if self._solution is None or not self._is_solved:
                with show_solve_progress(self.verbose and not progress) as report_progress:
                    self._solution = self._compute_solution(stream, progress or report_progress)
                self._invalidate_labels()
            return self._solution

    @property
    def _compute_device(self) -> str:
        """`device`, restricted to the GPU that stores the coreset, if any."""
        return (
            devices.restrict_to_current_gpu(self.device, self._stream.device) if self._stream else self.device
        )

    @property
    def _feature_names(self) -> np.ndarray | None:
        return getattr(self, "feature_names_in_", None)

    def _get_stream(self) -> Stream:
        if self._stream is None and self._solution:
            raise NotFittedError(
                "This is a centers-only model (centers_only=True or from_centers), which has no coreset. "
                "Use the full model, or create a new one with init=model.cluster_centers_."
            )
        if self._stream is None:
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit or partial_fit.")
        return self._stream

    def _list_fitted_attributes(self) -> list[str]:
        return [name for name in vars(self) if name.endswith("_") or name in self._private_fitted_attributes]

    def _delete_fitted_attributes(self) -> None:
        for name in self._list_fitted_attributes():
            delattr(self, name)

    def _invalidate_labels(self) -> None:
        self.__dict__.pop("labels_", None)

    @contextmanager
    def _reset_fitted_state(self) -> Iterator[None]:
        """Delete the fitted attributes. Restore them on an error, except on Ctrl-C after rows were added."""
        self._check_params()
        previous_attributes = vars(self).copy()
        self._delete_fitted_attributes()
        try:
            yield
        except BaseException as error:
            if not (isinstance(error, KeyboardInterrupt) and self._stream and self._stream.n_rows):
                self.__dict__.clear()
                self.__dict__.update(previous_attributes)
            raise

    def _export_state(self) -> State:
        """Return the fitted state as the header and the arrays of a model file."""
        if self._stream is None:
            return self._export_centers()
        with self._stream.lock:
            labels = vars(self).get("labels_")
            header, arrays = persistence.encode_state(
                self._stream, self._solution, self._is_solved, self.provenance_, labels
            )
            return persistence.encode_metadata(self._feature_names, self.notes_) | header, arrays

    def _export_centers(self) -> State:
        solution = self._solution if self._stream is None and self._solution else self._get_solution()
        header, arrays = persistence.encode_centers(solution)
        header["inertia"] = self.inertia_ if self._stream else solution.cost
        return persistence.encode_metadata(self._feature_names, self.notes_) | header, arrays

    def _import_state(self, header: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        """Replace the fitted state by a result of `_export_state`, on the CPU. Parameters are unchanged."""
        state = persistence.decode_state(header, arrays, self._summary_type, self.n_clusters)
        self._delete_fitted_attributes()
        self._set_features(state.n_features, state.feature_names)
        self._stream, self._solution = state.stream, state.solution
        self.notes_, self.provenance_ = state.notes, state.provenance
        if state.labels is not None:
            self.labels_ = state.labels

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        if self.__sklearn_is_fitted__():
            for name in self._list_fitted_attributes():
                del state[name]
            state["model_file"] = FORMAT_VERSION, *self._export_state()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        fitted_state = migrate_pickle(state)
        # An older pickle lacks the parameters that were added since.
        defaults = {name: parameter.default for name, parameter in signature(type(self)).parameters.items()}
        super().__setstate__(defaults | state)
        if fitted_state:
            self._import_state(*fitted_state)

    def __sklearn_is_fitted__(self) -> bool:
        return self._stream is not None or self._solution is not None
