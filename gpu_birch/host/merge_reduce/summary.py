"""The StreamKM++ summary: buckets that are merged and reduced like the carries of a binary counter."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpu_birch.host.backends.base import Backend
from gpu_birch.host.backends.matrices import allocate_host_matrix
from gpu_birch.host.backends.records import Batch, Matrix
from gpu_birch.host.backends.validation import FLOAT64, MAX_CFS
from gpu_birch.host.merge_reduce import reducers
from gpu_birch.host.runtime.interrupts import defer_interrupts
from gpu_birch.host.summary import Features, State, Summary, check_cfs, get_validated_array

REDUCERS = ("tree", "sensitivity")
_MIN_PENDING_ROWS = 2048  # Amortizes the fixed cost of a reduction.
_MAX_RANK = 64


class Settings(NamedTuple):
    budget: int
    reducer: str
    k: int  # the number of centers for estimating sensitivities
    seed: int

    def to_json(self) -> dict[str, Any]:
        return {"budget": self.budget, "reducer": self.reducer, "k": self.k, "seed": self.seed}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Settings":
        return cls(budget=stored["budget"], reducer=stored["reducer"], k=stored["k"], seed=stored["seed"])


class _Buckets(NamedTuple):
    """Immutable, so that an interrupted reduction leaves the summary unchanged."""

    pending: tuple[Batch, ...] = ()  # input rows that have not been reduced
    n_pending: int = 0
    ranked: tuple[tuple[int, Batch], ...] = ()  # (rank, bucket); rank r summarizes 2^r full pending buffers
    n_reductions: int = 0

    @property
    def batches(self) -> list[Batch]:
        """The buckets and the pending rows, oldest first."""
        return [*(bucket for _, bucket in self.ranked), *self.pending]


class MergeReduceSummary(Summary):
    settings_type = Settings
    settings: Settings
    runs_on_gpu = False

    def __init__(self, backend: Backend, n_features: int, dtype: np.dtype, settings: Settings) -> None:
        super().__init__(backend, n_features, dtype, settings)
        budget, reducer, k, seed = settings
        if not (type(k) is int and type(budget) is int and 1 <= k <= budget <= MAX_CFS):
            raise ValueError(
                f"expected integers 1 <= k <= budget <= {MAX_CFS:,}, got k={k!r}, budget={budget!r}"
            )
        if not (type(seed) is int and seed >= 0):
            raise ValueError(f"seed must be an integer >= 0, got {seed!r}")
        if reducer not in REDUCERS:
            raise ValueError(f"reducer must be one of {REDUCERS}, got {reducer!r}")
        self.has_cost_bounds = reducer == "tree"
        self._max_pending = max(2 * budget, _MIN_PENDING_ROWS)
        self._buckets = _Buckets()
        self._cached_coreset: tuple[_Buckets, Batch] | None = None

    def insert_rows(self, rows: Matrix, weights: np.ndarray) -> None:
        weighted_rows, n_recorded = np.flatnonzero(weights), 0
        self._cached_coreset = None
        while n_recorded < len(weights):
            buckets = self._buckets
            if len(weighted_rows):
                buckets = self._flush_if_full(buckets)
                index, weighted_rows = np.split(weighted_rows, [self._max_pending - buckets.n_pending])
                buckets = _append_pending_rows(
                    buckets, Batch(rows[index], weights[index], np.zeros(len(index)))
                )
            next_row = int(weighted_rows[0]) if len(weighted_rows) else len(weights)
            with defer_interrupts():
                self._buckets = buckets
                self._record_rows(next_row - n_recorded)
            n_recorded = next_row

    def _flush_if_full(self, buckets: _Buckets) -> _Buckets:
        if buckets.n_pending < self._max_pending:
            return buckets
        return self._insert_bucket(buckets._replace(pending=(), n_pending=0), 0, buckets.pending)

    def _insert_bucket(self, buckets: _Buckets, rank: int, batches: Sequence[Batch]) -> _Buckets:
        """Return `buckets` with `batches` added at `rank`. Two buckets of rank r reduce to one of r + 1."""
        ranked, count = dict(buckets.ranked), buckets.n_reductions + 1
        bucket = self._reduce_batches(batches, count)
        while rank in ranked:
            count += 1
            bucket = self._reduce_batches([ranked.pop(rank), bucket], count)
            rank += 1
        ranked[rank] = bucket
        return buckets._replace(ranked=tuple(sorted(ranked.items(), reverse=True)), n_reductions=count)

    def _reduce_batches(self, batches: Sequence[Batch], *seed_key: int) -> Batch:
        budget, reducer, k, seed = self.settings
        cfs = self._concatenate_batches(batches)
        if len(cfs.weights) <= budget:
            return cfs
        rng = np.random.default_rng([seed, *seed_key])
        if reducer == "sensitivity":
            return reducers.reduce_by_sensitivity(cfs, budget, k, rng)
        is_rounded = cfs.points.dtype == self.dtype
        rounded = cfs.points if is_rounded else self.backend.to_device(cfs.points, self.dtype)
        return reducers.reduce_by_tree(cfs, rounded, budget, rng)

    def _concatenate_batches(self, batches: Sequence[Batch]) -> Batch:
        """Concatenate in float64 if any batch holds centroids, otherwise in the working precision."""
        if not batches:
            return Batch(np.empty((0, self.n_columns), self.dtype), np.empty(0), np.empty(0))
        points, weights, sse = zip(*batches, strict=True)
        dtype = max(self.dtype, *(batch.dtype for batch in points))
        matrix = np.concatenate(
            points, out=allocate_host_matrix(sum(map(len, points)), self.n_columns, dtype)
        )
        return Batch(matrix, np.concatenate(weights), np.concatenate(sse))

    def _get_coreset(self) -> Batch:
        """Reduce all buckets and pending rows to one cached coreset, without modifying them."""
        buckets = self._buckets
        cached_buckets, coreset = self._cached_coreset or (None, None)
        if coreset is None or cached_buckets is not buckets:
            coreset = self._reduce_batches(buckets.batches, buckets.n_reductions, 1)
            self._cached_coreset = buckets, coreset
        return coreset

    def get_features(self) -> Features:
        points, weights, sse = self._get_coreset()
        return Features(points[:, : self.n_features].astype(np.float64), weights.copy(), sse.copy())

    @property
    def _n_stored(self) -> int:
        return self._buckets.n_pending + sum(len(bucket.weights) for _, bucket in self._buckets.ranked)

    @property
    def size(self) -> int:
        return min(self._n_stored, self.settings.budget)

    def merge(self, other: "MergeReduceSummary") -> None:
        if other.settings.reducer != self.settings.reducer:
            raise ValueError(
                f"Cannot merge models that differ in reducer: expected {self.settings.reducer!r}, "
                f"got {other.settings.reducer!r}."
            )
        buckets, rows = self._buckets, self._concatenate_batches(other._buckets.pending)
        for rank, bucket in other._buckets.ranked:
            buckets = self._insert_bucket(buckets, rank, [bucket])
        while len(rows.weights):
            buckets = self._flush_if_full(buckets)
            n_free = self._max_pending - buckets.n_pending
            buckets = _append_pending_rows(buckets, rows.slice_rows(0, n_free))
            rows = rows.slice_rows(n_free, len(rows.weights))
        with defer_interrupts():
            self._buckets = buckets
            self.n_rows += other.n_rows

    def create_checkpoint(self) -> Callable[[], None]:
        saved = vars(self).copy()
        return lambda: vars(self).update(saved)

    def export_state(self) -> State:
        buckets = self._buckets
        ranks = [rank for rank, _ in buckets.ranked]
        batches = [*(bucket for _, bucket in buckets.ranked), self._concatenate_batches(buckets.pending)]
        arrays = {}
        for name, (points, weights, sse) in zip(_get_bucket_keys(ranks), batches, strict=True):
            arrays[f"{name}_points"] = points[:, : self.n_features].copy()
            arrays[f"{name}_weights"], arrays[f"{name}_sse"] = weights.copy(), sse.copy()
        return {"n_rows": self.n_rows, "n_reductions": buckets.n_reductions, "ranks": ranks}, arrays

    def import_state(self, values: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        ranks, n_reductions = [int(rank) for rank in values["ranks"]], int(values["n_reductions"])
        if ranks != sorted(set(ranks) & set(range(_MAX_RANK)), reverse=True):
            raise ValueError(f"ranks must be strictly decreasing and in [0, {_MAX_RANK}), got {ranks}")
        if n_reductions < 0:
            raise ValueError(f"n_reductions must be >= 0, got {n_reductions}")
        *ranked, rows = (self._load_bucket(arrays, name) for name in _get_bucket_keys(ranks))
        sizes = [len(bucket.weights) for bucket in ranked]
        if not all(0 < size <= self.settings.budget for size in sizes):
            raise ValueError(f"bucket sizes must be in [1, {self.settings.budget}], got {sizes}")
        if (n_pending := len(rows.weights)) > self._max_pending:
            raise ValueError(f"waiting_points must have at most {self._max_pending} rows, got {n_pending}")
        if values["n_rows"] < (n_cfs := n_pending + sum(sizes)):
            raise ValueError(f"n_rows must be at least the {n_cfs:,} stored CFs, got {values['n_rows']}")
        buckets = _Buckets(ranked=tuple(zip(ranks, ranked, strict=True)), n_reductions=n_reductions)
        self._buckets, self.n_rows = _append_pending_rows(buckets, rows), int(values["n_rows"])

    def _load_bucket(self, arrays: dict[str, np.ndarray], name: str) -> Batch:
        size = len(arrays[f"{name}_weights"])
        points = get_validated_array(arrays, f"{name}_points", "f", size, self.n_features)
        weights, sse = (
            get_validated_array(arrays, f"{name}_{field}", "f", size) for field in ("weights", "sse")
        )
        check_cfs(points, weights, sse, self.dtype)
        dtype = FLOAT64 if self.has_cost_bounds and name != "waiting" else self.dtype
        return Batch(self.backend.to_device(points, dtype), weights.astype(float), sse.astype(float))

    def estimate_bytes(self, n_more_rows: int = 0) -> int:
        """Estimate the bytes per CF of the budget: two pending rows, one CF per bucket, and query copies."""
        n_copies = len(self._buckets.ranked) + 3
        return (
            n_copies
            * self._get_max_cf_count(n_more_rows)
            * (self.n_columns * (self.dtype.itemsize + 16) + 64)
        )

    def get_statistics(self) -> dict[str, Any]:
        return {
            "n_cfs": len(self._get_coreset().weights),  # Less than `size` if there are duplicate rows.
            "reducer": self.settings.reducer,
            "n_buckets": len(self._buckets.ranked),
            "n_cfs_in_buckets": self._n_stored,
        }


def _append_pending_rows(buckets: _Buckets, rows: Batch) -> _Buckets:
    return buckets._replace(pending=(*buckets.pending, rows), n_pending=buckets.n_pending + len(rows.weights))


def _get_bucket_keys(ranks: list[int]) -> list[str]:
    return [*(f"rank{rank}" for rank in ranks), "waiting"]
