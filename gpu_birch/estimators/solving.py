"""Computes a Solution from a stream, warm-started from the previous one, and evaluates it on rows."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from sklearn.exceptions import NotFittedError
from sklearn.utils import check_array

from gpu_birch.coreset.cluster_limit import check_cluster_limit
from gpu_birch.coreset.value import check_column_order
from gpu_birch.errors import offset_row_errors
from gpu_birch.estimators.chunking import CheckedChunk
from gpu_birch.estimators.inertia import needs_bias_correction
from gpu_birch.estimators.stream import Stream
from gpu_birch.host.assignment import Assigner, Solution, solving
from gpu_birch.host.backends.validation import compute_value_limit
from gpu_birch.host.kmeans.solver import Initialization, Progress
from gpu_birch.host.scaling import apply_scale, revert_scale

# After the row count or k changes by this factor, a warm start is compared with a cold start.
_COLD_START_RATIO = 1.25


class _TooFewRowsError(NotFittedError):
    """Also an AttributeError, so `hasattr(model, "cluster_centers_")` is False with fewer than k rows."""


def solve_kmeans(
    stream: Stream, k: int, is_balanced: bool, start: Initialization | None, device: str, progress: Progress
) -> Solution:
    if stream.n_rows < k:
        raise _TooFewRowsError(f"n_samples={stream.n_rows} should be >= n_clusters={k}.")
    check_cluster_limit(k, stream.get_max_clusters())
    with (
        stream.open_summary() as summary,
        solving.open_problems(
            summary.backend, summary.get_point_sets(), k, stream.cosine, device
        ) as problems,
    ):
        seed = stream.seed + (stream.n_rows if start else 0)  # Each warm start uses a different seed.
        centers, cost = solving.solve_kmeans(
            problems, k, stream.n_features, seed, start=start, progress=progress, is_balanced=is_balanced
        )
        _, fine = problems
        if fine.origins is not None and needs_bias_correction(len(fine.weights), k):
            cost = None  # `estimate_inertia` computes it on demand.
    assigner = Assigner(revert_scale(centers, stream.scale), stream.cosine, stream.scale)
    return Solution(assigner, (stream.n_rows, k), cost, is_balanced=is_balanced)


def build_initialization(
    stream: Stream, k: int, previous: Solution | None, init: Any, feature_names: np.ndarray | None
) -> Initialization | None:
    """Return the scaled initial centers: those of `previous`, or else `init`, or else None."""
    if previous and previous.subcluster_labels is None:
        previous_row_count = previous.solved_for[0] if previous.solved_for else 0
        previous_epoch = _compute_epoch(previous_row_count, stream.half_life)
        is_new_epoch = previous_epoch != _compute_epoch(stream.n_rows, stream.half_life)
        centers = apply_scale(previous.centers, stream.scale)
        return Initialization(
            centers, is_new_epoch or previous.is_balanced or _is_large_change(len(centers), k)
        )
    if init is None:
        return None
    centers = check_init(init, stream, k, feature_names)
    return Initialization(centers, _is_large_change(len(centers), k))


def check_init(init: Any, stream: Stream, k: int, feature_names: np.ndarray | None) -> np.ndarray:
    """Return `init` as scaled float64 centers. Their count may differ from `k` once `stream` has rows."""
    check_column_order(init, feature_names, "init")
    centers = check_array(init, dtype=np.float64, input_name="init")
    if centers.shape != (len(centers) if stream.n_rows else k, stream.n_features):
        expected_shape = k, stream.n_features
        raise ValueError(
            f"init must have the shape (n_clusters, n_features) = {expected_shape}, got {centers.shape}."
        )
    centers = apply_scale(centers, stream.scale)
    if (magnitude := np.abs(centers).max()) > (limit := compute_value_limit(stream.dtype, stream.n_features)):
        raise ValueError(
            f"init is too large for {stream.dtype} rows: expected magnitudes <= {limit:.3g}, "
            f"got {magnitude:.3g}."
        )
    return centers


def refine_solution(
    solution: Solution, chunks: Iterable[CheckedChunk], approximate: bool, device: str
) -> Solution:
    """Return the solution after one Lloyd iteration over `chunks`."""
    if solution.is_balanced:
        raise ValueError("refine requires balanced=False, got balanced=True: it unbalances cluster sizes.")
    assigner = solution.select_search_mode(approximate).assigner
    centers = assigner.refine_centers(((chunk.offset, chunk.rows, chunk.weights) for chunk in chunks), device)
    return Solution(Assigner(centers, assigner.cosine, assigner.scale), solution.solved_for)


def label_staged_rows(rows: np.ndarray, solution: Solution, device: str) -> np.ndarray:
    """Label `rows` of shape (n_rows, n_features) that are already scaled and normalized."""
    return Assigner(apply_scale(solution.centers, solution.assigner.scale), cosine=False).predict_labels(
        rows, device
    )


def compute_cost(assigner: Assigner, chunks: Iterable[CheckedChunk], device: str) -> float:
    cost = 0.0
    for chunk in chunks:
        with offset_row_errors(chunk.offset):
            cost += sum_costs(assigner.find_nearest_center(chunk.rows, device)[1], chunk.weights)
    return cost


def sum_costs(costs: np.ndarray, weights: np.ndarray | None) -> float:
    return float((costs if weights is None else costs * weights).sum())


def _compute_epoch(n_rows: int, half_life: float | None) -> tuple[int, float]:
    """Return a key that changes whenever about a fifth of the weight is new, regardless of chunk size."""
    decay_epoch = n_rows // (half_life * math.log2(_COLD_START_RATIO)) if half_life else 0
    return int(math.log(n_rows + 1, _COLD_START_RATIO)), decay_epoch


def _is_large_change(previous_k: int, k: int) -> bool:
    return max(previous_k, k) > _COLD_START_RATIO * min(previous_k, k)
