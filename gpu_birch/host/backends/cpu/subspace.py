"""Chooses the principal subspace of the centers in which a pruned search is fastest."""

import numpy as np

from gpu_birch.host.backends.cpu import search_costs
from gpu_birch.host.backends.cpu.center_codes import EXACT, Relaxation

_AXIS_COUNTS = 16, 32, 48, 64, 80, 96, 128, 160, 192, 256, 320, 384, 512, 768
_COVARIANCE_SAMPLE_SIZE = 2048
_CENTER_SAMPLE_SIZE = 512
_TYPICAL_CODE_ERROR = 0.015  # The quantization error relative to the norm of a row.
_CANDIDATE_FACTOR = 2.5  # Corrects the estimate, which uses the final radius, for the larger initial radius.
_MAX_COST_RATIO = 0.9  # Cost with / without a subspace. A smaller gain is within the estimation error.
# On embeddings and image patches, these two parameters give a recall of about 99%.
_APPROXIMATE_RESIDUAL_COSINE = 0.95
_APPROXIMATE_RADIUS_REDUCTION = 0.55  # Multiplied by the fraction of the variance outside the subspace.


def list_axis_counts(center_count: int, width: int, count: int) -> list[int]:
    """Return the subspace dimensions that would be faster than all features if they excluded every center."""
    max_cost = _MAX_COST_RATIO * search_costs.estimate_scan_cost(center_count, width, width, count)
    return [
        axis_count
        for axis_count in _AXIS_COUNTS
        if search_costs.estimate_scan_cost(center_count, width, axis_count, count) < max_cost
    ]


def choose_subspace(
    centers: np.ndarray,
    frame: tuple[np.ndarray, float],
    queries: np.ndarray,
    distances: np.ndarray,
    is_exact: bool,
) -> tuple[np.ndarray, Relaxation] | None:
    """Return the basis [axis, feature] and the relaxation that are fastest, or None to use all features.

    `queries` is a sample of rows, and `distances` [row, count] are squared, to their nearest centers.
    """
    (center_count, width), count, (origin, scale) = centers.shape, distances.shape[1], frame
    rng, axis_counts = np.random.default_rng(0), list_axis_counts(center_count, width, count)
    if not (axis_counts and len(queries)):
        return None
    sample = centers[rng.permutation(center_count)[:_COVARIANCE_SAMPLE_SIZE]]
    sample -= origin
    sample *= scale
    sample, queries = sample.astype(np.float32, copy=False), ((queries - origin) * scale).astype(np.float32)
    references, radii = sample[:_CENTER_SAMPLE_SIZE].copy(), np.sqrt(distances[:, -1:]) * scale
    # Normalize the rows, so that no outlier dominates a principal axis.
    sample /= np.maximum(np.sqrt(_compute_squared_norms(sample)), 1e-18)[:, None]
    covariance = sample.T @ sample
    del sample  # Lowers the peak memory of the eigendecomposition.
    variances, axes = np.linalg.eigh(covariance)
    unexplained = np.cumsum(variances)[::-1] / max(variances.sum(), 1e-30)
    axes = axes[:, : -axis_counts[-1] - 1 : -1].copy()

    query_norms, reference_norms = (
        _compute_squared_norms(queries)[:, None],
        _compute_squared_norms(references),
    )
    errors = _TYPICAL_CODE_ERROR * (np.sqrt(query_norms) + np.sqrt(np.median(reference_norms)))
    contrasts = 1 - (np.minimum(np.square(radii), query_norms) / np.maximum(query_norms, 1e-30)) ** 4
    queries, references = queries @ axes, references @ axes
    full_cost = search_costs.estimate_scan_cost(center_count, width, width, count)
    best_cost, best = _MAX_COST_RATIO * full_cost, None
    for axis_count in axis_counts:
        scan_cost = search_costs.estimate_scan_cost(center_count, width, axis_count, count)
        if scan_cost >= best_cost:
            break
        reduction = _APPROXIMATE_RADIUS_REDUCTION * float(unexplained[axis_count])
        relaxation = EXACT if is_exact else Relaxation(_APPROXIMATE_RESIDUAL_COSINE, reduction)
        products = _append_residuals(
            queries[:, :axis_count], query_norms[:, 0], relaxation.residual_cosine
        ) @ (_append_residuals(references[:, :axis_count], reference_norms, 1).T)
        thresholds = np.square(radii * (1 - relaxation.radius_reduction * contrasts) + errors) - query_norms
        candidate_counts = (
            _CANDIDATE_FACTOR * center_count * (reference_norms - 2 * products < thresholds).mean(axis=1)
        )
        # A row with too many candidates is searched again with all features.
        extra_costs = np.minimum(candidate_counts * search_costs.estimate_candidate_cost(width), full_cost)
        if (cost := scan_cost + extra_costs.mean()) < best_cost:
            best_cost, best = cost, (axis_count, relaxation)
    if best is None:
        return None
    axis_count, relaxation = best
    # A random rotation equalizes the ranges of the coordinates, which share one quantization step.
    basis = np.linalg.qr(axes[:, :axis_count] @ rng.standard_normal((axis_count, axis_count)))[0]
    return basis.T, relaxation


def _compute_squared_norms(rows: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", rows, rows)


def _append_residuals(projected: np.ndarray, squared_norms: np.ndarray, factor: float) -> np.ndarray:
    residuals = np.sqrt(np.maximum(squared_norms - _compute_squared_norms(projected), 0))
    return np.column_stack([projected, factor * residuals])
