"""Estimated times of the CPU's nearest-center searches, fitted to timings with AVX2.

The unit is the time of one float32 multiply-add in a GEMM. The estimates are the same on every CPU, so that
every CPU takes the same path.
"""

from typing import Any

CALL_COST = 4_000_000  # The Python overhead of one pruned search.
MIN_SAVING = 200_000_000  # The saving that amortizes compiling or loading the pruned search kernel.


def estimate_gemm_cost(center_count: int, width: int) -> int:
    """Return the per-row cost of a GEMM search over `center_count` centers of `width` columns."""
    return center_count * (width + 8) + 25 * width + 500


def estimate_table_cost(center_count: int, width: int) -> int:
    """Return the per-row cost of computing `center_count` distances by tile and selecting among them."""
    return center_count * (2 * width + 200)


def estimate_scan_cost(center_count: int, width: int, axis_count: int, count: int) -> int:
    """Return the per-row cost of encoding, scoring `center_count` codes, and `count` exact distances."""
    projection_cost = width * axis_count if axis_count < width else 0
    return center_count * (axis_count + 24) // 3 + projection_cost + (3 + count) * (14 * width + 1400)


def estimate_candidate_cost(width: int) -> int:
    """Return the cost of one center of `width` columns that the bounds do not exclude."""
    return 5 * (width + 60)


def estimate_tree_cost(center_count: int, width: int) -> Any:
    """Return the per-row cost of searching a `CenterTree` of `center_count` centers."""
    return 80 * (width + 64) * center_count**0.4


def estimate_encoding_cost(center_count: int, width: int) -> int:
    return 100 * center_count * width


def estimate_subspace_cost(center_count: int, width: int) -> int:
    """Return the cost of the eigendecomposition, dimension selection and encoding of the centers."""
    return 10 * width**3 + (2048 + center_count // 3) * width**2 + MIN_SAVING
