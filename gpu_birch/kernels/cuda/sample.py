"""CUDA kernels for sampled rows, which are stored in a code matrix (see `kernels/codes.py`)."""

from typing import Any

import numpy as np

from gpu_birch.kernels.arrays import Indices, Matrix, Reals
from gpu_birch.kernels.codes import (
    choose_exponent,
    compute_expansion,
    compute_offset,
    compute_power_of_two,
    get_exponent,
    get_step,
    round_to_code,
)
from gpu_birch.kernels.cuda.compiler import cuda, device, kernel
from gpu_birch.kernels.cuda.rows import ROW_THREADS, sum_over_block


@kernel(ROW_THREADS)
def encode_rows(
    source: tuple[Matrix, Indices],
    references: tuple[Matrix, Indices],
    target: tuple[Matrix, Indices],
    adds_codes: int,
) -> None:
    """Implement `TreeOperations.encode_rows`. Each block encodes one row of `source` at a time."""
    exponents = cuda.shared.array(ROW_THREADS, np.int32)
    (points, rows), (reference_matrix, nodes), (codes, slots) = source, references, target
    n_columns, zero = points.shape[1], points.dtype.type(0)
    for i in range(cuda.blockIdx.x, len(slots), cuda.gridDim.x):
        point, reference, code = points[rows[i]], reference_matrix[nodes[i]], codes[slots[i]]
        step, max_exponent = get_step(points, codes, slots[i]) if adds_codes else zero, get_exponent(zero)
        for feature in range(cuda.threadIdx.x, n_columns, ROW_THREADS):
            offset = compute_offset(code[feature], step, point[feature], reference[feature])
            max_exponent = max(max_exponent, get_exponent(offset))
        exponents[cuda.threadIdx.x] = max_exponent
        cuda.syncthreads()
        for thread in range(ROW_THREADS):
            max_exponent = max(max_exponent, exponents[thread])
        cuda.syncthreads()
        code[n_columns] = exponent = choose_exponent(max_exponent, zero)
        inverse_step = compute_power_of_two(points, -exponent)
        for feature in range(cuda.threadIdx.x, n_columns, ROW_THREADS):
            offset = compute_offset(code[feature], step, point[feature], reference[feature])
            code[feature] = round_to_code(offset * inverse_step)


@device
def _decode_offset(points: Matrix, codes: Matrix, slot: int, feature: int) -> Any:
    return np.float64(get_step(points, codes, slot)) * codes[slot, feature]


@kernel(ROW_THREADS)
def expand_groups(
    codes: Matrix,
    groups: tuple[Indices, Indices, Reals],
    cfs: tuple[Matrix, Reals],
    out: tuple[Matrix, Reals],
) -> None:
    """Implement `TreeOperations.expand_groups`. Each block expands one of `groups` at a time."""
    (ends, slots, fractions), (centroids, variances), (points, scaled_variances) = groups, cfs, out
    for group in range(cuda.blockIdx.x, len(variances), cuda.gridDim.x):
        start, stop, variance = np.int64(ends[group]), np.int64(ends[group + 1]), 0.0
        for feature in range(cuda.threadIdx.x, points.shape[1], ROW_THREADS):
            mean = 0.0
            for i in range(start, stop):
                offset = _decode_offset(points, codes, slots[i], feature)
                mean += fractions[i] * offset
                variance += fractions[i] * offset * offset
            variance -= mean * mean
        factor, scaled_variances[group] = compute_expansion(variances[group], sum_over_block(variance))
        for feature in range(cuda.threadIdx.x, points.shape[1], ROW_THREADS):
            mean, centroid = 0.0, centroids[group, feature]
            for i in range(start, stop):
                mean += fractions[i] * _decode_offset(points, codes, slots[i], feature)
            for i in range(start, stop):
                offset = _decode_offset(points, codes, slots[i], feature)
                points[i, feature] = centroid + factor * (offset - mean)
