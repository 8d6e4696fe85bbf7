"""Nearest-center search by GEMM on the CPU: one multiply-add per feature, with one row in each SIMD lane.

Dot products suffer from cancellation, so a label is accepted only if its margin over the second-best center
exceeds the worst-case rounding error. The tile kernel labels the other rows and computes all distances, so
the results are bit-identical to its own.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from gpu_birch.kernels.arrays import Counters, Distances, Indices, Matrix, RawRows, Reals, Table, Vector
from gpu_birch.kernels.compile import cpu_kernel, jitable
from gpu_birch.kernels.cpu.memory import fetch_add
from gpu_birch.kernels.cpu.rows import claim_rows, find_nearest_to_row, get_row_block
from gpu_birch.kernels.cpu.simd import (
    broadcast_vector,
    load_vector,
    multiply_add,
    store_vector,
    transpose_rows,
)
from gpu_birch.kernels.cpu.thread_pool import RESULT, claim_thread_index, dispatch_to_workers
from gpu_birch.kernels.lanes import ROWS_PER_BLOCK, get_lane, select_where_less
from gpu_birch.kernels.tile import compute_rowwise_distances, update_nearest_state

CENTERS_PER_PANEL = 6  # Centers per inner loop. With AVX2, their accumulators occupy 12 of the 16 registers.
FEATURES_PER_SPAN = 192  # Features per pass, so that their vectors stay in the L1 cache.
UNDECIDED = -1  # Sentinel label.
INVALID_ROW_INCREMENT = (
    1 << 32
)  # Added to `job[RESULT]` for each invalid row. The low 32 bits count the threads.
# Rows of a block: FEATURES_PER_SPAN features, the three rows below, then one row of scores per center.
_NORMS, _LABELS, _MARGINS, FIRST_SCORE_ROW = range(FEATURES_PER_SPAN, FEATURES_PER_SPAN + 4)


class PackedCenters(NamedTuple):
    """Centers z, relative to `origin` like the rows y. The score |z|² - 2y·z equals |y - z|² - |y|²."""

    origin: Reals
    factors: Table  # [span, panel, feature, center]: -2z
    norms: Reals  # [center]: |z|², infinite for padding
    max_center_norm: float
    max_row_norm: float  # a row with a smaller |y|² is guaranteed to be valid
    relative_error: float  # the error bound of a sum over the features, relative to its terms
    underflow: float


@jitable
def _load_span(block: Matrix, points: RawRows, index: Indices, origin: Reals, first: int, count: int) -> None:
    """Transpose `count` features of the rows into `block`, subtract `origin`, and update the norms."""
    n_transposed = count - count % ROWS_PER_BLOCK
    for lane_index in range(0, block.shape[1], ROWS_PER_BLOCK):
        rows = get_row_block(index, min(lane_index, len(index) - 1), len(index))
        for feature in range(0, n_transposed, ROWS_PER_BLOCK):
            transpose_rows(points, rows, first + feature, block, (feature, lane_index))
        for feature in range(n_transposed, count):
            for i in range(ROWS_PER_BLOCK):
                value = points[rows[i], np.uintp(first + feature)]
                block[np.uintp(feature), np.uintp(lane_index + i)] = value
    norms, minus_one = load_vector(block, _NORMS), broadcast_vector(block, -1)
    for feature in range(count):
        values = multiply_add(
            load_vector(block, feature), broadcast_vector(block, origin[np.uintp(first + feature)]), minus_one
        )
        store_vector(block, feature, values)
        norms = multiply_add(norms, values, values)
    store_vector(block, _NORMS, norms)


@jitable
def _load_partial_scores(block: Matrix, packed: PackedCenters, first: int, center: int) -> Any:
    return (
        load_vector(block, FIRST_SCORE_ROW + center)
        if first
        else broadcast_vector(block, packed.norms[np.uintp(center)])
    )


@jitable
def _compute_panel_scores(block: Matrix, packed: PackedCenters, first: int, count: int, panel: int) -> Any:
    """Return the scores of the six centers of `panel`, summed up to the end of the block's current span."""
    center, factors = CENTERS_PER_PANEL * panel, packed.factors[first // FEATURES_PER_SPAN, panel]
    a = _load_partial_scores(block, packed, first, center)
    b = _load_partial_scores(block, packed, first, center + 1)
    c = _load_partial_scores(block, packed, first, center + 2)
    d = _load_partial_scores(block, packed, first, center + 3)
    e = _load_partial_scores(block, packed, first, center + 4)
    f = _load_partial_scores(block, packed, first, center + 5)
    for feature in range(count):
        values = load_vector(block, feature)
        a = multiply_add(a, values, broadcast_vector(block, factors[feature, 0]))
        b = multiply_add(b, values, broadcast_vector(block, factors[feature, 1]))
        c = multiply_add(c, values, broadcast_vector(block, factors[feature, 2]))
        d = multiply_add(d, values, broadcast_vector(block, factors[feature, 3]))
        e = multiply_add(e, values, broadcast_vector(block, factors[feature, 4]))
        f = multiply_add(f, values, broadcast_vector(block, factors[feature, 5]))
    return a, b, c, d, e, f


@jitable
def _find_best_scores(block: Matrix, points: RawRows, index: Indices, packed: PackedCenters) -> Any:
    zero = broadcast_vector(block, 0)
    infinity = broadcast_vector(block, math.inf)
    n_features = len(packed.origin)
    nearest = infinity, zero, infinity, zero
    store_vector(block, _NORMS, zero)
    for first in range(0, n_features, FEATURES_PER_SPAN):
        count = min(FEATURES_PER_SPAN, n_features - first)
        _load_span(block, points, index, packed.origin, first, count)
        for panel in range(packed.factors.shape[1]):
            scores = _compute_panel_scores(block, packed, first, count, panel)
            if first + count < n_features:
                for i in range(CENTERS_PER_PANEL):
                    store_vector(block, FIRST_SCORE_ROW + CENTERS_PER_PANEL * panel + i, scores[i])
            else:
                for i in range(CENTERS_PER_PANEL):
                    nearest = update_nearest_state(
                        nearest, scores[i], broadcast_vector(block, CENTERS_PER_PANEL * panel + i)
                    )
    return nearest


@jitable
def _add_scaled_vector(block: Matrix, total: Vector, values: Vector, factor: float) -> Any:
    return multiply_add(total, values, broadcast_vector(block, factor))


@jitable
def _select_labels(block: Matrix, packed: PackedCenters, nearest: tuple[Vector, ...]) -> None:
    """Write each row's label to `block`, and its margin minus the worst-case rounding error.

    Let e be `relative_error` and d the minimum squared distance. The combined error of two scores is at most
    e·(|z|² + 2|y||z|) ≤ e·(3|z|² + |y|²/2), and that of the tile's two distances at most e·d/4. Any center
    that could be nearer has |z| ≤ |y| + √d.
    """
    zero = broadcast_vector(block, 0)
    infinity = broadcast_vector(block, math.inf)
    undecided = broadcast_vector(block, UNDECIDED)
    best_scores, labels, second_scores, _ = nearest
    norms, max_center_norm = load_vector(block, _NORMS), broadcast_vector(block, packed.max_center_norm)
    min_distances = _add_scaled_vector(block, norms, best_scores, 1)
    norm_bound = _add_scaled_vector(block, zero, _add_scaled_vector(block, norms, min_distances, 1), 2)
    terms = _add_scaled_vector(
        block, zero, select_where_less(norm_bound, max_center_norm, norm_bound, max_center_norm), 3
    )
    terms = _add_scaled_vector(block, _add_scaled_vector(block, terms, norms, 0.5), min_distances, 0.25)
    margins = _add_scaled_vector(
        block, _add_scaled_vector(block, second_scores, best_scores, -1), terms, -packed.relative_error
    )
    labels = select_where_less(broadcast_vector(block, packed.underflow), margins, labels, undecided)
    labels = select_where_less(margins, infinity, labels, undecided)
    store_vector(
        block,
        _LABELS,
        select_where_less(norms, broadcast_vector(block, packed.max_row_norm), labels, undecided),
    )
    store_vector(block, _MARGINS, margins)


@cpu_kernel
def propose_labels(
    job: Counters,
    points: RawRows,
    index: Indices,
    centers: Matrix,
    packed: PackedCenters,
    blocks: Matrix,
    out: tuple[Indices, Distances, Distances],
) -> None:
    """Write the int32 label of each row in `index`, or UNDECIDED, to `out`. Rows need no validation.

    If the distance arrays in `out` are not empty, `points` must be padded, and they receive the minimum
    squared distance and a lower bound on the second smallest. `blocks` is scratch space, [thread, row, lane].
    """
    if dispatch_to_workers(job):
        return
    labels, min_distances, second_distances = out
    block = blocks[claim_thread_index(job)]
    while True:
        start, stop = claim_rows(job, len(index), points.shape[1] + 8)
        if start >= stop:
            return
        for block_start in range(start, stop, block.shape[1]):
            end = min(block_start + block.shape[1], stop)
            _select_labels(block, packed, _find_best_scores(block, points, index[block_start:end], packed))
            for lane_index in range(end - block_start):
                labels[np.uintp(block_start + lane_index)] = np.int32(block[_LABELS, lane_index])
            for first in range(block_start, end if len(min_distances) else block_start, ROWS_PER_BLOCK):
                a, b, c, d = get_row_block(labels, first, end)
                nearest_centers = max(a, 0), max(b, 0), max(c, 0), max(d, 0)
                distances = compute_rowwise_distances(
                    points, get_row_block(index, first, end), centers, nearest_centers
                )
                for i in range(min(ROWS_PER_BLOCK, end - first)):
                    row, margin = np.uintp(first + i), block[_MARGINS, np.uintp(first - block_start + i)]
                    # Columns that the GEMM skipped still contribute to the tile's rounding error.
                    margin -= packed.relative_error * get_lane(distances, i) / 4
                    min_distances[row] = get_lane(distances, i)
                    second_distances[row] = get_lane(distances, i) + margin
                    labels[row] = labels[row] if margin > 0 else UNDECIDED


@cpu_kernel
def resolve_undecided_rows(
    job: Counters,
    points: RawRows,
    index: Indices,
    limit: float,
    centers: Matrix,
    candidates: Indices,
    padded: Matrix,
    out: tuple[Indices, Distances, Distances],
) -> None:
    """Complete `out` for the UNDECIDED rows with the tile kernel. `padded` has one zeroed row per thread."""
    if dispatch_to_workers(job):
        return
    labels, min_distances, second_distances = out
    thread_index = claim_thread_index(job) % INVALID_ROW_INCREMENT
    while True:
        start, stop = claim_rows(job, len(index), points.shape[1] // 8 + 1)
        if start >= stop:
            return
        for i in range(np.uintp(start), np.uintp(stop)):
            if labels[i] == UNDECIDED:
                values, row, is_valid = points[index[i]], padded[thread_index], True
                for feature in range(len(values)):
                    row[feature] = values[feature]
                    is_valid &= abs(values[feature]) <= limit
                min_distance, label, second_distance, _ = find_nearest_to_row(
                    padded, thread_index, centers, candidates
                )
                labels[i] = label
                if len(min_distances):
                    min_distances[i], second_distances[i] = min_distance, second_distance
                elif not is_valid:
                    fetch_add(job, RESULT, INVALID_ROW_INCREMENT)
