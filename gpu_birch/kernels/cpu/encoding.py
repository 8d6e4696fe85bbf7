"""Encodes rows and centers as int8 codes, 16 at a time, with a bound on the error of each.

Let y be a row minus the origin, times a common scale, and Q an orthonormal basis of a subspace. The map
a(y) = (Qy, |y - QᵀQy|) increases no distance. An encoded row is â = (scale·codes, residual), with
|â - a(y)| ≤ error. For a row y and a center z, the triangle and Cauchy-Schwarz inequalities give

    |y - z| + error(z)      ≥  |â(y) - â(z)| - error(y),
    (|y - z| + error(z))²   ≥  |y|² + |â(z)|² - 2·â(y)·â(z) - 2·error(y)·|â(z)|.

The first is tighter if the row is near the center, the second if the center is near the origin.
"""

from typing import NamedTuple

from gpu_birch.kernels.arrays import Counters, Indices, Matrix, Reals, Table
from gpu_birch.kernels.compile import cpu_kernel
from gpu_birch.kernels.cpu.code_products import (
    CODES_PER_WORD,
    LANE_COUNT,
    MAX_CODE,
    MAX_HALF_NORM,
    compute_initial_sums,
    pack_codes,
)
from gpu_birch.kernels.cpu.simd import (
    broadcast_vector,
    load_vector,
    multiply_add,
    store_vector,
    transpose_rows,
)
from gpu_birch.kernels.cpu.thread_pool import claim_tasks, claim_thread_index, dispatch_to_workers
from gpu_birch.kernels.cpu.vector_math import maximum, rint, sqrt
from gpu_birch.kernels.lanes import ROWS_PER_BLOCK

AXES_PER_PANEL = 6  # With AVX2, a panel's accumulators occupy 12 of the 16 registers.
# Rows of a block of terms. CODE_NORM is a lower bound on |â|², and ROW_NORM one on |y|².
# The search uses RADIUS.
SCALE, RESIDUAL, ERROR, CODE_NORM, ROW_NORM, RADIUS, TERM_COUNT = range(7)
# A score has fewer than 16 roundings of relative size 2**-24, on terms of at most |â(y)|² + |â(z)|².
SCORE_ERROR = 2.0**-19
_MIN_ERROR = 1e-15  # Exceeds the square root of all float32 underflow in a sum of squares.
_MAX_UNROUNDED_NORM = MAX_HALF_NORM - 4.1  # Rounding 64 codes adds at most √64 / 2 to their norm.


class Encoder(NamedTuple):
    origin: Reals  # [feature], in the working precision
    scale: float  # a power of two
    basis: Table  # float32 [panel, feature, axis]; without panels, Q is the identity
    chunk_count: int
    words_per_chunk: int
    projection_error: float  # bounds the rounding error of Qy, relative to |y|
    residual_error: float  # bounds the rounding error of the squared residual, relative to |y|²
    sum_error: float  # bounds the relative error of a float32 sum of squares


# Written as one function, because Numba compiles each callee twice: separately, and where it is inlined.
@cpu_kernel
def encode_blocks(
    job: Counters,
    points: Matrix,
    index: Indices,
    encoder: Encoder,
    workspace: tuple[Matrix, Matrix, Matrix],
    out: tuple[Matrix, Matrix],
) -> None:
    """Write two blocks to `out` for each 16 rows in `index`: their codes, and their terms.

    The codes are, for each chunk, a row of initial sums and then the words. `workspace` is zero-initialized
    float32 for each thread: [row, feature], a block [feature] and a block [axis], with a row for every code.
    """
    if dispatch_to_workers(job):
        return
    thread = claim_thread_index(job)
    centered, values, projected = workspace[0][thread], workspace[1][thread], workspace[2][thread]
    while True:
        block = claim_tasks(job, 1)
        start = block * LANE_COUNT
        if start >= len(index):
            return
        codes, terms = out[0][block], out[1][block]
        for lane in range(min(LANE_COUNT, len(index) - start)):
            row, centered_row = points[index[start + lane]], centered[lane]
            for feature in range(len(row)):
                centered_row[feature] = (row[feature] - encoder.origin[feature]) * encoder.scale
        zero = row_norms = broadcast_vector(terms, 0)
        for feature in range(0, centered.shape[1], ROWS_PER_BLOCK):
            for lane in range(0, LANE_COUNT, ROWS_PER_BLOCK):
                transpose_rows(
                    centered, (lane, lane + 1, lane + 2, lane + 3), feature, values, (feature, lane)
                )
        for feature in range(0, centered.shape[1], 2):
            a, b = load_vector(values, feature), load_vector(values, feature + 1)
            row_norms = row_norms + multiply_add(a * a, b, b)

        for panel in range(len(encoder.basis)):
            a = b = c = d = e = f = zero
            axes = encoder.basis[panel]
            for feature in range(len(axes)):
                vector = load_vector(values, feature)
                a = multiply_add(a, vector, broadcast_vector(values, axes[feature, 0]))
                b = multiply_add(b, vector, broadcast_vector(values, axes[feature, 1]))
                c = multiply_add(c, vector, broadcast_vector(values, axes[feature, 2]))
                d = multiply_add(d, vector, broadcast_vector(values, axes[feature, 3]))
                e = multiply_add(e, vector, broadcast_vector(values, axes[feature, 4]))
                f = multiply_add(f, vector, broadcast_vector(values, axes[feature, 5]))
            for i, vector in enumerate((a, b, c, d, e, f)):
                store_vector(projected, AXES_PER_PANEL * panel + i, vector)
        source = projected if len(encoder.basis) else values

        projected_norms = max_squares = max_half_norms = zero
        for chunk in range(encoder.chunk_count):
            low_norms = high_norms = zero
            for word in range(encoder.words_per_chunk):
                first = CODES_PER_WORD * (chunk * encoder.words_per_chunk + word)
                a, b = load_vector(source, first), load_vector(source, first + 1)
                c, d = load_vector(source, first + 2), load_vector(source, first + 3)
                a, b, c, d = a * a, b * b, c * c, d * d
                low_norms, high_norms = low_norms + (a + b), high_norms + (c + d)
                max_squares = maximum(max_squares, maximum(maximum(a, b), maximum(c, d)))
            max_half_norms = maximum(max_half_norms, maximum(low_norms, high_norms))
            projected_norms = projected_norms + (low_norms + high_norms)
        scales = maximum(sqrt(max_squares) / MAX_CODE, sqrt(max_half_norms) / _MAX_UNROUNDED_NORM)
        scales = maximum(scales, _MIN_ERROR)

        inverse_scales, code_norms, errors = (zero + 1) / scales, zero, zero
        for chunk in range(encoder.chunk_count):
            low_sums = high_sums = zero
            initial_row = chunk * (1 + encoder.words_per_chunk)
            for word in range(encoder.words_per_chunk):
                first = CODES_PER_WORD * (chunk * encoder.words_per_chunk + word)
                a, b = load_vector(source, first), load_vector(source, first + 1)
                c, d = load_vector(source, first + 2), load_vector(source, first + 3)
                p, q = rint(a * inverse_scales), rint(b * inverse_scales)
                r, s = rint(c * inverse_scales), rint(d * inverse_scales)
                store_vector(codes, initial_row + 1 + word, pack_codes((p, q, r, s)))
                low_sums, high_sums = low_sums + (p + q), high_sums + (r + s)
                # This sum is an integer below 2**24, and therefore exact.
                code_norms = code_norms + (multiply_add(p * p, q, q) + multiply_add(r * r, s, s))
                a, b, c, d = a - p * scales, b - q * scales, c - r * scales, d - s * scales
                errors = errors + (multiply_add(a * a, b, b) + multiply_add(c * c, d, d))
            store_vector(codes, initial_row, compute_initial_sums(low_sums, high_sums))

        residuals = sqrt(maximum(row_norms - projected_norms, 0)) if len(encoder.basis) else zero
        # If two squares differ by at most u, their roots r and s differ by at most u / max(r, √u).
        uncertainties = row_norms * encoder.residual_error
        residual_errors = uncertainties / maximum(maximum(residuals, sqrt(uncertainties)), _MIN_ERROR)
        errors = sqrt(errors) + sqrt(row_norms) * encoder.projection_error
        errors = (
            sqrt(errors * errors + residual_errors * residual_errors) * (1 + encoder.sum_error) + _MIN_ERROR
        )
        store_vector(terms, SCALE, scales)
        store_vector(terms, RESIDUAL, residuals)
        store_vector(terms, ERROR, errors)
        store_vector(
            terms, CODE_NORM, (code_norms * scales * scales + residuals * residuals) * (1 - SCORE_ERROR)
        )
        store_vector(terms, ROW_NORM, row_norms * (1 - encoder.sum_error))
