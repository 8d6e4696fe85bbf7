"""Nearest-center search for many centers on a GPU, using float16 products on the tensor cores.

Relative to an origin among the centers, a row y and a center z are each a length and a float16 direction.
Their product gives the cosine c, and |y - z|² is |y|² plus the score |z|·(|z| - 2|y|c). A center is excluded
only if its score exceeds the best by more than the error bound. The tile measures the remaining centers, so
labels and minimum distances equal the tile's, bit for bit.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from gpu_birch.kernels.arrays import Distances, Indices, Matrix, Table
from gpu_birch.kernels.cuda.compiler import cuda, device, kernel
from gpu_birch.kernels.cuda.halves import from_half, to_half
from gpu_birch.kernels.cuda.rows import ROW_THREADS, SUM_THREADS, sum_over_block
from gpu_birch.kernels.cuda.tiles import NearestArrays
from gpu_birch.kernels.lanes import broadcast_lanes, get_lane
from gpu_birch.kernels.tile import compute_distances_to_reference

DIRECTION_LENGTH = 128  # Small features stay above float16's subnormals, and products stay finite.
HALVES_PER_WORD = 4
_ORIGIN_SAMPLE = 15
_MERGE_SHAPE = 3, ROW_THREADS
_N_CANDIDATES = SUM_THREADS + 1
_NEGATIVE_INFINITY_BITS = 0xFC00  # As a float16 product, it gives an infinite score.


class NormalizedHalfRows(NamedTuple):
    """Rows relative to the origin. Padding rows have infinite length."""

    directions: Table  # [row, feature]: the bits of float16
    lengths: Distances  # [row], not squared


class Rounding(NamedTuple):
    """Bounds on rounding errors, in the working precision."""

    cosine: Any
    squares: Any  # the error of a distance or a score, as a fraction of |y|² + |z|²
    underflow: Any  # the absolute underflow error of a sum of squares


@device
def _cast_scalar(matrix: Matrix, value: Any) -> Any:
    """Convert `value` to the dtype of `matrix`. A literal would promote float32 arithmetic to float64."""
    return get_lane(broadcast_lanes(matrix, value), 0)


@kernel(ROW_THREADS)
def find_origin(centers: Matrix, origin: Distances) -> None:
    """Write each feature's median over a sample of `centers` to `origin`. It is robust to outliers."""
    stride = len(centers) // _ORIGIN_SAMPLE + 1
    for feature in range(cuda.grid(1), len(origin), cuda.gridsize(1)):
        for center in range(0, len(centers), stride):
            balance = ties = 0
            for other in range(0, len(centers), stride):
                balance += int(centers[other, feature] < centers[center, feature])
                balance -= int(centers[other, feature] > centers[center, feature])
                ties += int(centers[other, feature] == centers[center, feature])
            if center == 0 or abs(balance) <= ties:
                origin[feature] = centers[center, feature]


@kernel(ROW_THREADS)
def normalize_to_half(
    points: Matrix, index: Indices, origin: Distances, rounding: Rounding, out: NormalizedHalfRows
) -> None:
    """Write the directions and lengths of `points[index]` to `out`, which may have more rows."""
    for i in range(cuda.blockIdx.x, len(out.lengths), cuda.gridDim.x):
        row, norm2 = index[min(i, len(index) - 1)], 0.0
        for feature in range(cuda.threadIdx.x, len(origin), ROW_THREADS):
            norm2 += np.float64(points[row, feature] - origin[feature]) ** 2
        length = _cast_scalar(points, math.sqrt(sum_over_block(norm2) + rounding.underflow))
        scale = _cast_scalar(points, DIRECTION_LENGTH) / length
        for feature in range(cuda.threadIdx.x, len(origin), ROW_THREADS):
            out.directions[i, feature] = to_half((points[row, feature] - origin[feature]) * scale)
        if cuda.threadIdx.x == 0:
            out.lengths[i] = length if i < len(index) else math.inf


@device
def _compute_score_terms(points: Matrix, length: Any, rounding: Rounding, side: int) -> Any:
    """Return the coefficients of a score's lower bound (`side` -1) or upper bound (`side` 1)."""
    sign, twice = _cast_scalar(points, side), length + length
    per_product = twice * _cast_scalar(points, -1 / DIRECTION_LENGTH**2)
    return _cast_scalar(points, 1) + sign * rounding.squares, per_product, sign * twice * rounding.cosine


@device
def _compute_score(terms: Any, center_length: Any, product_bits: int) -> Any:
    per_length, per_product, shift = terms
    return center_length * (per_length * center_length + (per_product * from_half(product_bits) + shift))


@device
def _compute_margin(points: Matrix, length: Any, rounding: Rounding) -> Any:
    """Return the part of a squared distance's rounding error that does not depend on the center."""
    return rounding.squares * length * length + _cast_scalar(points, 4) * rounding.underflow


@device
def _scan_scores(points: Matrix, words: Any, lengths: Distances, low: Any) -> Any:
    """Return the lowest score among this thread's centers, its center, and the next lowest score."""
    lowest = next_lowest = _cast_scalar(points, math.inf)
    best = 0
    for word in range(cuda.threadIdx.x, len(words), ROW_THREADS):
        bits = words[word]
        for i in range(HALVES_PER_WORD):
            score = _compute_score(low, lengths[HALVES_PER_WORD * word + i], bits >> (16 * i))
            larger = lowest if score < lowest else score
            next_lowest = larger if larger < next_lowest else next_lowest
            best = HALVES_PER_WORD * word + i if score < lowest else best
            lowest = score if score < lowest else lowest
    return lowest, best, next_lowest


@device
def _get_product(words: Any, center: int) -> int:
    return words[center // HALVES_PER_WORD] >> (16 * (center % HALVES_PER_WORD))


@device
def _measure_distance(points: Matrix, row: int, centers: Matrix, center: int) -> Any:
    return get_lane(compute_distances_to_reference(points, (row, row, row, row), centers, center), 0)


@device
def _update_nearest_pair(nearest: Any, distance: Any, center: int) -> Any:
    """Update `nearest`: (smallest distance, its label, second smallest). Ties select the lower label."""
    min_distance, label, second = nearest
    if distance < min_distance or (distance == min_distance and center < label):
        return distance, center, min_distance
    return min_distance, label, min(distance, second)


@kernel(ROW_THREADS)
def select_nearest_centers(
    points: Matrix,
    index: Indices,
    centers: Matrix,
    lengths: tuple[Distances, Distances],
    products: Table,
    rounding: Rounding,
    out: NearestArrays,
) -> None:
    """Write the labels of `points[index]` to `out` and, unless those are empty, the distances.

    The second distance is a lower bound. `lengths` are the rows' and the centers'. `products` is float16
    [row, center], viewed as int64. An invalid row gets an arbitrary label within range.
    """
    values = cuda.shared.array(_MERGE_SHAPE, points.dtype)
    best_centers = cuda.shared.array(ROW_THREADS, np.int64)
    (row_lengths, center_lengths), (labels, min_distances, second) = lengths, out
    thread, infinity = cuda.threadIdx.x, _cast_scalar(points, math.inf)
    for i in range(cuda.blockIdx.x, len(index), cuda.gridDim.x):
        words, length = products[i], row_lengths[i]
        low, high = (
            _compute_score_terms(points, length, rounding, -1),
            _compute_score_terms(points, length, rounding, 1),
        )
        lowest, best, next_lowest = _scan_scores(points, words, center_lengths, low)
        values[0, thread] = _compute_score(high, center_lengths[best], _get_product(words, best))
        cuda.syncthreads()
        margin = _compute_margin(points, length, rounding)
        bound = infinity
        for other in range(ROW_THREADS):
            bound = min(bound, values[0, other] + margin + margin)
        n_left = cuda.syncthreads_count(np.int32(lowest <= bound))
        n_left += cuda.syncthreads_count(np.int32(next_lowest <= bound))
        if n_left == 1 and len(min_distances) == 0:
            if lowest <= bound:
                labels[i] = best
            continue

        nearest, unmeasured = (infinity, best, infinity), lowest
        if lowest <= bound:
            nearest = _measure_distance(points, index[i], centers, best), best, infinity
            unmeasured = max(next_lowest, bound)
        for word in range(thread, len(words) if next_lowest <= bound else 0, ROW_THREADS):
            for center in range(HALVES_PER_WORD * word, min(HALVES_PER_WORD * (word + 1), len(centers))):
                if (
                    center != best
                    and _compute_score(low, center_lengths[center], _get_product(words, center)) <= bound
                ):
                    nearest = _update_nearest_pair(
                        nearest, _measure_distance(points, index[i], centers, center), center
                    )
        values[1, thread], best_centers[thread] = nearest[0], nearest[1]
        values[2, thread] = min(nearest[2], length * length - margin + unmeasured)
        cuda.syncthreads()
        if thread == 0:
            nearest, others = (infinity, best_centers[0], infinity), infinity
            for other in range(ROW_THREADS):
                nearest = _update_nearest_pair(nearest, values[1, other], best_centers[other])
                others = min(others, values[2, other])
            labels[i] = nearest[1]
            if len(min_distances):
                min_distances[i], second[i] = nearest[0], max(nearest[0], min(nearest[2], others))


@kernel(SUM_THREADS)
def exclude_centers(labels: Indices, products: Table) -> None:
    """Overwrite the float16 `products[i, labels[i]]`, so that `select_nearest_centers` skips that center."""
    for i in range(cuda.grid(1), len(labels), cuda.gridsize(1)):
        products[i, labels[i]] = _NEGATIVE_INFINITY_BITS


@device
def _search_bucket(centers: Matrix, own: int, lengths: Distances, products: Any, rounding: Rounding) -> Any:
    """Return the distance and label of the center nearest to `own`, other than `own`, in this bucket."""
    infinity, k = _cast_scalar(centers, math.inf), len(centers)
    bound, best = infinity, k + cuda.threadIdx.x
    length = lengths[own] if len(products) else infinity
    low, high = (
        _compute_score_terms(centers, length, rounding, -1),
        _compute_score_terms(centers, length, rounding, 1),
    )
    for center in range(cuda.threadIdx.x, k if len(products) else 0, SUM_THREADS):
        score = _compute_score(high, lengths[center], products[center])
        if center != own and score < bound:
            bound, best = score, center
    # All threads compute their best candidate's distance together, and any further ones sequentially.
    nearest = _measure_distance(centers, own, centers, best) if best < k else infinity, best, infinity
    bound += _cast_scalar(centers, 2) * _compute_margin(centers, length, rounding)
    for center in range(cuda.threadIdx.x, k, SUM_THREADS):
        is_candidate = len(products) == 0 or _compute_score(low, lengths[center], products[center]) <= bound
        if is_candidate and center != own and center != best:
            nearest = _update_nearest_pair(nearest, _measure_distance(centers, own, centers, center), center)
    return nearest[0], nearest[1]


@kernel(SUM_THREADS)
def find_neighbors(
    centers: Matrix, first: int, lengths: Distances, products: Table, rounding: Rounding, out: Table
) -> None:
    """Write nearby centers of center `first + i` to `out[i]`, ordered by distance and then by label.

    The candidates are the center itself and the nearest other one in each bucket of labels modulo the block
    size. So the nearest other center is exact, and a farther one may be missed. `products` is float16
    [i, center]; if it has no columns, all pairs are measured.
    """
    distances = cuda.shared.array(_N_CANDIDATES, centers.dtype)
    labels = cuda.shared.array(_N_CANDIDATES, np.int64)
    thread = cuda.threadIdx.x
    for i in range(cuda.blockIdx.x, len(out), cuda.gridDim.x):
        distances[thread], labels[thread] = _search_bucket(centers, first + i, lengths, products[i], rounding)
        distances[SUM_THREADS], labels[SUM_THREADS] = 0, first + i
        cuda.syncthreads()
        for candidate in range(thread, _N_CANDIDATES, SUM_THREADS):
            distance, label, rank = distances[candidate], labels[candidate], 0
            for other in range(_N_CANDIDATES):
                rank += int(
                    distances[other] < distance or (distances[other] == distance and labels[other] < label)
                )
            if rank < out.shape[1]:
                out[i, rank] = label
        cuda.syncthreads()
