"""Wraps a Summary with its lock, input buffer and history, and selects its device."""

import math
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy as np

from gpu_birch.estimators.fork_safety import create_fork_safe_lock
from gpu_birch.host import devices
from gpu_birch.host.backends.arrays import get_gpu_name
from gpu_birch.host.backends.cpu import CpuBackend
from gpu_birch.host.backends.validation import MAX_FEATURES, get_working_dtype
from gpu_birch.host.history import History
from gpu_birch.host.input_buffer import InputBuffer
from gpu_birch.host.scaling import scale_rows_lazily, validate_scale
from gpu_birch.host.summary import State, Summary, get_validated_array
from gpu_birch.io.model_file.migrations import migrate_stream

Progress = Callable[[int], Any]  # Receives the number of rows of a chunk that have been inserted.

# Fewer CFs per cluster increased the cost by over 7% on Gaussian mixtures. A row sample adds resolution.
_MIN_CFS_PER_CLUSTER_WITH_SAMPLE = 4
_MIN_CFS_PER_CLUSTER_WITHOUT_SAMPLE = 16
_MIN_CFS_PER_CLUSTER_AFTER_GROWTH = 3


def choose_dtype(X: Any, scale: Any) -> np.dtype:
    return get_working_dtype(X.dtype) if scale is None else np.dtype(float)


class Stream:
    """Buffers rows and moves the summary, whose content depends on neither chunking nor device."""

    def __init__(
        self, summary: Summary, cosine: bool, seed: int, scale: Any = None, history: History | None = None
    ) -> None:
        self.scale = validate_scale(scale, summary.n_features)
        self.cosine, self.seed, self.history = cosine, seed, history or History()
        self.lock = create_fork_safe_lock()
        self.initial_n_clusters, self.initial_budget = 0, summary.settings.budget
        self._set_input_buffer(InputBuffer(summary, cosine))

    @classmethod
    def for_rows(
        cls, X: Any, summary_type: type[Summary], settings: Any, cosine: bool, seed: int, scale: Any
    ) -> Self:
        """Create an empty stream on the CPU, with the feature count and working dtype of `X`."""
        n_features = X.shape[1]
        if n_features > MAX_FEATURES:
            raise ValueError(
                f"X has {n_features:,} features; the limit is {MAX_FEATURES:,}. Centroids are dense, so "
                "project to fewer features first, for example with TruncatedSVD or a random projection."
            )
        summary = summary_type(CpuBackend(), n_features, choose_dtype(X, scale), settings)
        return cls(summary, cosine, seed, scale)

    def _set_input_buffer(self, input_buffer: InputBuffer) -> None:
        self._input_buffer, self._summary = input_buffer, input_buffer.summary
        self.n_features, self.dtype = self._summary.n_features, self._summary.dtype
        self.device, self.settings = self._summary.backend.name, self._summary.settings

    @property
    def metric(self) -> str:
        return "cosine" if self.cosine else "euclidean"

    @property
    def half_life(self) -> float | None:
        return getattr(self.settings, "half_life", None)

    @property
    def n_rows(self) -> int:
        with self.lock:
            return self._summary.n_rows + self._input_buffer.n_pending_rows

    @property
    def n_cfs(self) -> int:
        """The number of CFs, excluding buffered rows."""
        return self._summary.size

    def get_max_clusters(self) -> int | None:
        """Return the largest k that the coreset supports, or None if it has no budget or is lossless."""
        with self.open_summary() as summary:
            budget, sample_size = self.settings.budget, getattr(self.settings, "sample_size", 0)
            if budget is None:
                return None
            ratio = _MIN_CFS_PER_CLUSTER_WITH_SAMPLE if sample_size else _MIN_CFS_PER_CLUSTER_WITHOUT_SAMPLE
            limit = max(self.initial_n_clusters, self.initial_budget // ratio)
            # An increased budget applies only after later rows have filled it.
            if budget > self.initial_budget:
                return max(limit, summary.size // _MIN_CFS_PER_CLUSTER_AFTER_GROWTH)
            retained_row_count = budget if summary.threshold is None else sample_size
            return None if summary.threshold == 0 or summary.n_rows <= retained_row_count else limit

    def add_rows(
        self, X: Any, weights: np.ndarray | None, device: str, progress: Progress | None = None, k: Any = 0
    ) -> None:
        """Add `X` of shape (n_rows, n_features). `k`, the cluster count, affects only the device choice."""
        with self.lock:
            X = scale_rows_lazily(X, self.scale)
            device = self._choose_device(X, device, k)
            dtype = self.dtype if X.dtype == self.dtype else max(get_working_dtype(X.dtype), self.dtype)
            if device == self.device and dtype == self.dtype:
                if progress or not self._input_buffer.can_buffer_chunk(X.shape[0]):
                    with self._record_history(self._summary, progress):
                        self._input_buffer.add_chunk(
                            X, weights, may_buffer=not progress, retain_chunk=not progress
                        )
                else:
                    with self._summary.backend.activate_device():
                        self._input_buffer.add_chunk(X, weights)
                return
            new_buffer, previous_row_count = (
                InputBuffer(self._copy_summary(device, dtype), self.cosine),
                self.n_rows,
            )
            try:
                with self._record_history(new_buffer.summary, progress):
                    new_buffer.add_chunk(X, weights, may_buffer=False, retain_chunk=not progress)
            finally:  # If the chunk is rejected, the summary stays on its device.
                if new_buffer.summary.n_rows > previous_row_count:
                    self._set_input_buffer(new_buffer)

    def try_add_small_chunk(self, X: Any, device: str) -> int:
        """Try the fast path for a small CPU array. Return the total row count, or 0 if it does not apply."""
        with self.lock:
            return (
                self._input_buffer.try_add_small_chunk(X)
                if self.scale is None and device in ("auto", "cpu")
                else 0
            )

    def get_last_chunk(self) -> np.ndarray | None:
        """Return the last chunk on the host, scaled and normalized, or None if it was not retained."""
        with self.lock, self._summary.backend.activate_device():
            rows = self._input_buffer.last_chunk
            return None if rows is None else self._summary.backend.to_host(rows)[:, : self.n_features]

    def check_memory(self, n_rows: int) -> None:
        self._summary.check_memory(self._input_buffer.n_pending_rows + n_rows)

    @contextmanager
    def open_summary(self) -> Iterator[Summary]:
        """Acquire the lock, insert the buffered rows and yield the summary."""
        with self.lock:
            if self._input_buffer.n_pending_rows:
                with self._record_history(self._summary):
                    self._input_buffer.insert_pending_rows()
            with self._summary.backend.activate_device():
                self._input_buffer.release_buffers()
                yield self._summary

    @contextmanager
    def _record_history(self, summary: Summary, progress: Progress | None = None) -> Iterator[None]:
        """Record history entries for the insertions in the context, and report them to `progress`."""
        entries, previous_row_count, start_time = {}, summary.n_rows, time.perf_counter()

        def record_entry() -> None:
            seconds = time.perf_counter() - start_time
            entries[summary.n_rows] = summary.n_rows, summary.size, summary.threshold or 0.0, seconds
            if progress:
                progress(summary.n_rows - previous_row_count)

        summary.on_progress = record_entry
        try:
            with summary.backend.activate_device():
                yield
            if entries:  # A rebuild after the last rows may have changed the CF count.
                record_entry()
        finally:
            summary.on_progress = None
        self.history.extend(entries.values())

    def _choose_device(self, X: Any, device: str, k: Any) -> str:
        """Return the device on which to insert `X`. A summary stays on its GPU unless `device` differs."""
        summary = self._summary
        if device == self.device or (self.device != "cpu" and device in ("auto", "cuda")):
            return self.device
        if not summary.runs_on_gpu:
            devices.choose_device(device)  # Validate an explicit GPU now, although only k-means will use it.
            return "cpu"
        if device == "auto" and get_gpu_name(X):
            device, work = devices.restrict_to_current_gpu(device, str(get_gpu_name(X))), math.inf
        elif device == "auto" and self._input_buffer.can_buffer_chunk(X.shape[0]):
            return self.device
        else:
            n_rows = self.n_rows + X.shape[0]
            n_points = min(n_rows, max(self.settings.budget, self.settings.sample_size))
            work = devices.estimate_job_work(self.n_features, ingested=n_rows, solved=n_points, k=k)
        return devices.choose_device(device, work, summary.estimate_bytes(sys.maxsize))

    def _copy_summary(self, device: str, dtype: np.dtype) -> Summary:
        with self.open_summary() as summary:
            return _restore_summary(
                type(summary), self.settings, self.n_features, dtype, device, summary.export_state()
            )

    def increase_budget(self, settings: Any, X: Any, n_clusters: int) -> None:
        """Switch to `settings`. The next chunk `X` is validated first, so an invalid one changes nothing."""
        with self.open_summary() as summary:
            dtype = max(get_working_dtype(X.dtype), self.dtype)
            deque(
                summary.backend.iterate_batches(scale_rows_lazily(X, self.scale), dtype, self.cosine),
                maxlen=0,
            )
            new_summary = _restore_summary(
                type(summary), settings, self.n_features, self.dtype, self.device, summary.export_state()
            )
            with new_summary.backend.activate_device():
                new_summary.use_larger_budget()
            if self.get_max_clusters() is None:  # No row has been summarized under the smaller budget.
                self.initial_n_clusters, self.initial_budget = n_clusters, settings.budget
            self._set_input_buffer(InputBuffer(new_summary, self.cosine))

    def move_to_device(self, device: str) -> None:
        device = devices.choose_device(device)
        with self.lock:
            if device != self.device and self._summary.runs_on_gpu:
                self._set_input_buffer(InputBuffer(self._copy_summary(device, self.dtype), self.cosine))

    def merge_stream(self, other: "Stream") -> None:
        """Merge a copy of `other`, which must have passed `merging.check_compatibility`."""
        dtype = max(self.dtype, other.dtype)
        other_summary = other._copy_summary(self.device, dtype)
        with self.open_summary() as summary:
            target = summary if dtype == self.dtype else self._copy_summary(self.device, dtype)
            target.merge(other_summary)
            self._set_input_buffer(InputBuffer(target, self.cosine))
            self.history.extend([(target.n_rows, target.size, target.threshold or 0.0, 0.0)])

    def to_state(self) -> State:
        with self.open_summary() as summary:
            values, arrays = summary.export_state()
            header = {
                "n_features": self.n_features,
                "dtype": self.dtype.name,
                "cosine": self.cosine,
                "seed": self.seed,
                "scale": None if self.scale is None else self.scale.tolist(),
                "settings": summary.settings.to_json(),
                "initial_n_clusters": self.initial_n_clusters,
                "initial_budget": self.initial_budget,
                "summary": values,
            }
            return header, arrays | {"history": self.history.to_array()}

    @classmethod
    def from_state(
        cls, summary_type: type[Summary], header: dict[str, Any], arrays: dict[str, np.ndarray]
    ) -> Self:
        """Restore a stream on the CPU. Format 1 pickles call this method by name."""
        header, arrays = migrate_stream(header, arrays)
        if header["dtype"] not in ("float32", "float64"):
            raise ValueError(f"dtype must be 'float32' or 'float64', got {header['dtype']!r}")
        if not 1 <= header["n_features"] <= MAX_FEATURES:
            raise ValueError(f"n_features must be in [1, {MAX_FEATURES}], got {header['n_features']}")
        settings, state = (
            summary_type.settings_type.from_json(header["settings"]),
            (header["summary"], arrays),
        )
        summary = _restore_summary(
            summary_type, settings, header["n_features"], np.dtype(header["dtype"]), "cpu", state
        )
        history = History(get_validated_array(arrays, "history", "f", len(arrays["history"]), 4))
        stream = cls(summary, bool(header["cosine"]), int(header["seed"]), header["scale"], history)
        stream.initial_n_clusters = int(header["initial_n_clusters"])
        stream.initial_budget = settings.budget and int(header["initial_budget"])
        return stream


def _restore_summary(
    summary_type: type[Summary], settings: Any, n_features: int, dtype: np.dtype, device: str, state: State
) -> Summary:
    backend = devices.create_backend(device)
    with backend.activate_device():
        summary = summary_type(backend, n_features, dtype, settings)
        summary.import_state(*state)
    return summary
