"""CPU kernels for sampled rows, which are stored in a code matrix (see `kernels/codes.py`)."""

from typing import Any

import numpy as np

from gpu_birch.kernels.arrays import Counters, Indices, Matrix, Reals
from gpu_birch.kernels.codes import (
    choose_exponent,
    compute_expansion,
    compute_power_of_two,
    get_exponent,
    get_step,
)
from gpu_birch.kernels.compile import cpu_kernel
from gpu_birch.kernels.cpu.code_vectors import (
    broadcast_value,
    find_max_lane,
    load_features,
    multiply_vectors,
    store_features,
    update_magnitudes,
)
from gpu_birch.kernels.cpu.memory import prefetch_row
from gpu_birch.kernels.cpu.rows import claim_rows
from gpu_birch.kernels.cpu.simd import (
    broadcast_doubles,
    load_doubles,
    multiply_add,
    store_doubles,
    subtract_vectors,
    sum_lanes,
)
from gpu_birch.kernels.cpu.thread_pool import claim_thread_index, dispatch_to_workers
from gpu_birch.kernels.hashing import hash_to_uniform
from gpu_birch.kernels.lanes import ROW_MULTIPLE

_PREFETCH_DISTANCE = 6  # The number of rows to prefetch ahead.


@cpu_kernel
def select_rows_by_key(
    hash_inputs: tuple[Any, Any], weights: Reals, key_bound: float, rows: Indices, keys: Reals
) -> int:
    """Write the indices and keys of the rows with keys below `key_bound`, and return their count.

    `hash_inputs` are the salt and the first row's index in the stream, both uint64.
    """
    salt, first_row = hash_inputs
    count = np.uintp(0)
    for row in range(len(weights)):
        uniform = hash_to_uniform(salt, first_row + np.uint64(row))
        rows[count], keys[count] = row, uniform / weights[row]
        count += np.uintp(uniform / weights[row] < key_bound)
    return np.intp(count)  # type: ignore[return-value]


@cpu_kernel
def encode_rows(
    job: Counters,
    source: tuple[Matrix, Indices],
    references: tuple[Matrix, Indices],
    target: tuple[Matrix, Indices],
    adds_codes: bool,
    workspace: Matrix,
) -> None:
    """Write `source - references` to the code matrix `target`, as in `TreeOperations.encode_rows`.

    `workspace` has one row per thread.
    """
    if dispatch_to_workers(job):
        return
    (points, rows), (reference_matrix, nodes), (codes, slots) = source, references, target
    thread, n_columns, zero = claim_thread_index(job), points.shape[1], points.dtype.type(0)
    while True:
        start, stop = claim_rows(job, len(slots), n_columns)
        if start >= stop:
            return
        for i in range(start, stop):
            row, node, slot, ahead = rows[i], nodes[i], slots[i], min(i + _PREFETCH_DISTANCE, len(slots) - 1)
            prefetch_row(codes, slots[ahead])
            step = broadcast_value(get_step(points, codes, slot) if adds_codes else zero)
            magnitudes = broadcast_value(zero)
            for feature in range(0, n_columns, ROW_MULTIPLE):
                shifts = subtract_vectors(
                    load_features(points, row, feature, zero),
                    load_features(reference_matrix, node, feature, zero),
                )
                offsets = multiply_add(shifts, load_features(codes, slot, feature, zero), step)
                store_features(workspace, thread, feature, offsets)
                magnitudes = update_magnitudes(magnitudes, offsets)
            codes[slot, n_columns] = exponent = choose_exponent(get_exponent(find_max_lane(magnitudes)), zero)
            inverse_step = broadcast_value(compute_power_of_two(points, -exponent))
            for feature in range(0, n_columns, ROW_MULTIPLE):
                offsets = load_features(workspace, thread, feature, zero)
                store_features(codes, slot, feature, multiply_vectors(offsets, inverse_step))


@cpu_kernel
def expand_groups(
    job: Counters,
    codes: Matrix,
    groups: tuple[Indices, Indices, Reals],
    cfs: tuple[Matrix, Reals],
    out: tuple[Matrix, Reals],
    workspace: Matrix,
) -> None:
    """Decode `groups` of `codes` into `out`, as in `TreeOperations.expand_groups`.

    `workspace` is float64, with one row per thread.
    """
    if dispatch_to_workers(job):
        return
    (ends, slots, fractions), (centroids, variances), (points, scaled_variances) = groups, cfs, out
    thread, n_columns, zero = claim_thread_index(job), points.shape[1], broadcast_doubles(0)
    features = range(0, n_columns, ROW_MULTIPLE)
    while True:
        start, stop = claim_rows(job, len(variances), n_columns * (len(slots) // len(variances)), 1)
        if start >= stop:
            return
        for group in range(start, stop):
            members, moments, mean_squares = range(np.intp(ends[group]), np.intp(ends[group + 1])), zero, zero
            for feature in features:
                store_doubles(workspace, thread, feature, zero)
            for i in members:
                prefetch_row(codes, slots[min(i + _PREFETCH_DISTANCE, len(slots) - 1)])
                step, fraction = (
                    broadcast_doubles(get_step(points, codes, slots[i])),
                    broadcast_doubles(fractions[i]),
                )
                squares = zero
                for feature in features:
                    offsets = multiply_vectors(load_features(codes, slots[i], feature, 0.0), step)
                    mean = multiply_add(load_doubles(workspace, thread, feature), fraction, offsets)
                    store_doubles(workspace, thread, feature, mean)
                    squares = multiply_add(squares, offsets, offsets)
                moments = multiply_add(moments, fraction, squares)
            for feature in features:
                mean = load_doubles(workspace, thread, feature)
                mean_squares = multiply_add(mean_squares, mean, mean)
            variance = sum_lanes(subtract_vectors(moments, mean_squares))
            factor, scaled_variances[group] = compute_expansion(variances[group], variance)
            for i in members:
                step = broadcast_doubles(get_step(points, codes, slots[i]))
                for feature in features:
                    offsets = multiply_vectors(load_features(codes, slots[i], feature, 0.0), step)
                    offsets = subtract_vectors(offsets, load_doubles(workspace, thread, feature))
                    centroid = load_doubles(centroids, group, feature)
                    store_doubles(
                        points, i, feature, multiply_add(centroid, broadcast_doubles(factor), offsets)
                    )
