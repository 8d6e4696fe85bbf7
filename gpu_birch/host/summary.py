"""The interface between the estimators and the three summary algorithms."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np

from gpu_birch.host.backends.base import Backend
from gpu_birch.host.backends.matrices import get_padded_width
from gpu_birch.host.backends.records import Batch, Matrix
from gpu_birch.host.backends.validation import compute_value_limit
from gpu_birch.host.runtime.memory import check_memory

State = tuple[dict[str, Any], dict[str, np.ndarray]]


class Features(NamedTuple):
    """Clustering features in float64 on the host: centroids [CF, feature], weights [CF] and SSE [CF]."""

    points: np.ndarray
    weights: np.ndarray
    sse: np.ndarray


class SampledRows(NamedTuple):
    rows: np.ndarray  # [row, feature], on the host, in stream order
    cfs: np.ndarray  # [row]: the index of the row's CF
    weights: np.ndarray  # [row]: the row's decayed weight
    probabilities: np.ndarray  # [row]: the probability with which the row was sampled
    ids: np.ndarray  # [row]: a number in (0, 1] that identifies the row in later snapshots, up to rounding


class PointSets(NamedTuple):
    """The solver's input, on the device and in the working precision."""

    cfs: Batch
    finer: Batch | None = None  # the CFs expanded with their sampled rows
    origins: np.ndarray | None = None  # for each expanded point, the index of its CF in `cfs`
    cf_indices: np.ndarray | None = None  # for each of `cfs`, its index in `get_features`; set with `finer`


class Levels(NamedTuple):
    """A tree's nodes as centers and radii, for plotting."""

    centers: np.ndarray
    radii: np.ndarray
    levels: np.ndarray  # the tree level of each node; 1 is the top


class Summary(ABC):
    """A bounded-size summary of a stream. Its content must be independent of chunk boundaries."""

    # A NamedTuple with `to_json`, `from_json` and the field `budget`: the maximum number of CFs, or None.
    settings_type: ClassVar[Any]
    runs_on_gpu: ClassVar[bool] = True  # If false, the backend is always the CPU.
    inserts_in_batches: ClassVar[bool] = False  # If true, large chunks are also buffered.
    has_cost_bounds: bool = True  # True if the CFs partition the stream.

    def __init__(self, backend: Backend, n_features: int, dtype: np.dtype, settings: Any) -> None:
        self.backend, self.n_features, self.dtype, self.settings = backend, n_features, dtype, settings
        self.n_columns = get_padded_width(n_features)
        self.n_rows = 0
        self.on_progress: Callable[[], None] | None = None  # called inside `defer_interrupts()`

    def check_memory(self, n_rows: int) -> None:
        """Raise MemoryError if the summary could exceed the available memory after `n_rows` more rows."""
        if self.settings.budget is not None:
            n_bytes = self.estimate_bytes(n_rows)
            purpose = f"{self._get_max_cf_count(n_rows):,} CFs of {self.n_features:,} features"
            self.backend.check_device_memory(n_bytes, purpose)
            check_memory(
                n_bytes, purpose, "Centroids are dense: use fewer CFs, or project to fewer features first."
            )

    def _get_max_cf_count(self, n_more_rows: int) -> int:
        return min(self.size + n_more_rows, self.settings.budget or sys.maxsize)

    def get_point_sets(self) -> PointSets:
        points, weights, sse = self.get_features()
        return PointSets(Batch(self.backend.to_device(points, self.dtype), weights, sse))

    def get_sampled_rows(self) -> SampledRows:
        """Return a copy of the sampled rows, which only BICO stores."""
        rows = np.empty((0, self.n_features), self.dtype)
        return SampledRows(rows, np.empty(0, np.uint32), *np.empty((3, 0)))

    def use_larger_budget(self) -> None:  # noqa: B027
        """Adapt to `settings.budget` after restoring a state that had a smaller budget."""

    def _record_rows(self, n_rows: int) -> None:
        self.n_rows += n_rows
        if self.on_progress:
            self.on_progress()

    def create_checkpoint(self) -> Callable[[], None]:
        """Return a function that rolls the summary back to its current state."""
        state = self.export_state()
        return lambda: self.import_state(*state)

    @abstractmethod
    def insert_rows(self, rows: Matrix, weights: np.ndarray) -> None:
        """Insert validated `rows` and call `_record_rows`. `weights` is read-only float64 [row], >= 0."""

    @abstractmethod
    def get_features(self) -> Features:
        """Return a copy of the CFs. This has no effect on later results."""

    @abstractmethod
    def merge(self, other: Any) -> None:
        """Merge `other`, a disposable copy with the same class, backend, feature count and dtype."""

    @abstractmethod
    def export_state(self) -> State:
        """Return device-independent JSON values and copies of the arrays."""

    @abstractmethod
    def import_state(self, values: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        """Load a state, which may have a lower precision. Raise ValueError if it is invalid."""

    @property
    @abstractmethod
    def size(self) -> int:
        """The number of CFs."""

    @property
    def threshold(self) -> float | None:
        return None

    def get_levels(self) -> Levels:
        raise ValueError("Tree levels require a BICO or Birch model; this model has no CF tree.")

    @abstractmethod
    def estimate_bytes(self, n_more_rows: int = 0) -> int:
        """Estimate the memory use, including workspace, after `n_more_rows` more rows."""

    @abstractmethod
    def get_statistics(self) -> dict[str, Any]:
        """Return algorithm-specific JSON values for display, such as `depth` and `n_rebuilds`."""


def get_validated_array(arrays: dict[str, np.ndarray], name: str, kind: str, *shape: int) -> np.ndarray:
    """Return `arrays[name]` after checking its dtype kind, shape and finiteness. Kernels check no bounds."""
    array = arrays[name]
    if array.dtype.kind != kind or array.shape != shape:
        raise ValueError(
            f"array {name!r} must have dtype kind {kind!r} and shape {shape}, "
            f"got {array.dtype} and {array.shape}"
        )
    if not np.isfinite(array).all():
        raise ValueError(f"array {name!r} must be finite, got {array[~np.isfinite(array)][0]}")
    return array


def check_cfs(points: np.ndarray, weights: np.ndarray, sse: np.ndarray, dtype: np.dtype) -> None:
    """Raise ValueError if loaded CFs are outside the range that valid input can produce."""
    if (weights <= 0).any():
        raise ValueError(f"CF weights must be > 0, got {weights.min()}")
    if (sse < 0).any():
        raise ValueError(f"CF sse must be >= 0, got {sse.min()}")
    magnitude, limit = (
        max(points.max(initial=0), -points.min(initial=0)),
        compute_value_limit(dtype, points.shape[1]),
    )
    if magnitude > 1.01 * limit:
        raise ValueError(f"CF centroids must be at most {limit:.3g} in magnitude, got {magnitude:.3g}")
