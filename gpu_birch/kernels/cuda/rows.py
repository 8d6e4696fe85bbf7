"""Kernels that read each row once: conversion, sums and copies."""

import math
from typing import Any

import numpy as np

from gpu_birch.kernels.arrays import Bytes, Flags, Indices, Matrix, RawRows, Reals, Sums, Table
from gpu_birch.kernels.cuda.compiler import SIMULATED, cuda, device, inline_device, kernel
from gpu_birch.kernels.cuda.halves import from_bfloat, from_half
from gpu_birch.kernels.lanes import add_product
from gpu_birch.kernels.rules import compute_centroid_sse, compute_offset

ROW_THREADS, SUM_THREADS, SUM_ROWS = (3, 3, 2) if SIMULATED else (32, 128, 8)
_PARTIAL_SUMS = SUM_ROWS, SUM_THREADS + 1
_LOADS = 2 if SIMULATED else 8  # Loads that each thread has in flight.

NATIVE_VALUES, FLOAT16_BITS, BFLOAT16_BITS = range(3)  # Numba cannot read 16-bit floats.


@device
def get_entry(vector: Reals, row: int) -> float:
    """Return `vector[row]`. A `vector` of length 1 is broadcast to every row."""
    return vector[row if len(vector) > 1 else 0]


@device
def sum_over_block(value: float) -> float:
    """Sum `value` over the threads of a block, in a fixed order so that the result is deterministic."""
    values = cuda.shared.array(ROW_THREADS, np.float64)
    values[cuda.threadIdx.x] = value
    cuda.syncthreads()
    total = 0.0
    for thread in range(ROW_THREADS):
        total += values[thread]
    cuda.syncthreads()
    return total


@inline_device
def normalize_row(rows: Matrix, i: int) -> float:
    """Scale row `i` to length 1 unless it is zero, and return its previous length. All threads call it."""
    squared_length = 0.0
    for feature in range(cuda.threadIdx.x, rows.shape[1], ROW_THREADS):
        squared_length += compute_offset(rows[i, feature], 0.0) ** 2
    length = math.sqrt(sum_over_block(squared_length))
    if length > 0:
        scale = np.float64(1 / length)
        for feature in range(cuda.threadIdx.x, rows.shape[1], ROW_THREADS):
            rows[i, feature] *= scale
    return length


@device
def _decode_value(value: Any, encoding: int) -> Any:
    if encoding == NATIVE_VALUES:
        return value
    return from_half(value) if encoding == FLOAT16_BITS else from_bfloat(value)


@kernel(ROW_THREADS)
def stage_rows(
    source: RawRows, encoding: int, limit: float, normalize: int, rows: Matrix, invalid_flag: Flags
) -> None:
    """Write `source` to `rows`, converted and padded. Set `invalid_flag[0]` if a row is invalid."""
    values = cuda.local.array(_LOADS, source.dtype)
    width, last = rows.shape[1], source.shape[1] - 1
    for i in range(cuda.blockIdx.x, len(rows), cuda.gridDim.x):
        valid = True
        for first in range(cuda.threadIdx.x, width, _LOADS * ROW_THREADS):
            for j in range(_LOADS):
                values[j] = source[i, min(first + j * ROW_THREADS, last)]
            for j in range(_LOADS):
                feature = first + j * ROW_THREADS
                if feature < width:
                    rows[i, feature] = _decode_value(values[j], encoding) if feature <= last else 0
                    valid &= abs(rows[i, feature]) <= limit
        if normalize:
            valid &= normalize_row(rows, i) > 0
        if not valid:
            invalid_flag[0] = 1


@kernel(ROW_THREADS)
def compute_assigned_distances(points: Matrix, centers: Matrix, labels: Indices, distances: Reals) -> None:
    """Write each row's squared distance to `centers[labels[row]]` to `distances`."""
    for i in range(cuda.blockIdx.x, len(labels), cuda.gridDim.x):
        distance = 0.0
        for feature in range(cuda.threadIdx.x, points.shape[1], ROW_THREADS):
            distance += compute_offset(points[i, feature], centers[labels[i], feature]) ** 2
        distances[i] = sum_over_block(distance)


@kernel(SUM_THREADS)
def accumulate_sums(
    points: Matrix,
    weights: Reals,
    groups: tuple[Indices, Indices, Indices, int],
    references: Matrix,
    sums: Sums,
) -> None:
    """Add the rows of `Groups` to `sums` in row order, with a block per group and a thread per feature."""
    partial = cuda.shared.array(_PARTIAL_SUMS, np.float64)
    rows = cuda.shared.array(SUM_ROWS, np.uint32)
    row_weights = cuda.shared.array(SUM_ROWS, np.float64)
    distances = cuda.local.array(SUM_ROWS, np.float64)
    targets, ends, members, first_new = groups
    thread, width = cuda.threadIdx.x, references.shape[1]
    for group in range(cuda.blockIdx.x, len(targets), cuda.gridDim.x):
        target = targets[group]
        for start in range(np.int64(ends[group]), np.int64(ends[group + 1]), SUM_ROWS):
            count: Any = min(SUM_ROWS, np.int64(ends[group + 1]) - start)
            is_new = target >= first_new and start == ends[group]
            # Pad to SUM_ROWS rows with zero weights, so that the loads are unrolled and overlap.
            if thread < SUM_ROWS:
                rows[thread] = members[start + min(thread, count - 1)]
                row_weights[thread] = get_entry(weights, rows[thread]) if thread < count else 0.0
            cuda.syncthreads()
            for i in range(SUM_ROWS):
                distances[i] = 0
            for feature in range(thread, width, SUM_THREADS):
                total, reference = 0.0 if is_new else sums[target, feature], references[target, feature]
                for i in range(SUM_ROWS):
                    difference = compute_offset(points[rows[i], feature], reference)
                    total = add_product(total, row_weights[i], difference)
                    distances[i] += difference * difference
                sums[target, feature] = total
            for i in range(SUM_ROWS):
                partial[i, thread] = distances[i]
            cuda.syncthreads()
            if thread < count:
                distance = 0.0
                for other in range(SUM_THREADS):
                    distance += partial[thread, other]
                partial[thread, SUM_THREADS] = row_weights[thread] * distance
            cuda.syncthreads()
            if thread == 0:
                cost = 0.0 if is_new else sums[target, width]
                for i in range(count):
                    cost += partial[i, SUM_THREADS]
                sums[target, width] = cost


@kernel(ROW_THREADS)
def compute_centroids(
    references: Matrix, sums: Sums, nodes: Indices, weights: Reals, out: tuple[Matrix, Indices, Reals]
) -> None:
    """Write the centroid of `nodes[i]` to `matrix[target_rows[i]]`, and its SSE to `sse[i]`."""
    matrix, target_rows, sse = out
    width = references.shape[1]
    for i in range(cuda.blockIdx.x, len(nodes), cuda.gridDim.x):
        node, scale, shift = nodes[i], 1 / weights[i], 0.0
        for feature in range(cuda.threadIdx.x, width, ROW_THREADS):
            total = sums[node, feature]
            shift += (total * scale) ** 2
            matrix[target_rows[i], feature] = add_product(references[node, feature], total, scale)
        sse[i] = compute_centroid_sse(sums[node, width], weights[i], sum_over_block(shift))


@kernel(ROW_THREADS)
def copy_rows(source: Matrix, source_index: Indices, target: Matrix, target_index: Indices) -> None:
    """Set `target[target_index] = source[source_index]`, for the columns common to both matrices."""
    for i in range(cuda.blockIdx.x, len(source_index), cuda.gridDim.x):
        row, slot = source_index[i], target_index[i]
        for feature in range(cuda.threadIdx.x, min(source.shape[1], target.shape[1]), ROW_THREADS):
            target[slot, feature] = source[row, feature]


@kernel(ROW_THREADS)
def transform_rows(
    points: Matrix, index: Indices, group_ids: Indices, moves: tuple[Matrix, Matrix, Reals], out: Matrix
) -> None:
    """Write `points[index[i]]` to `out[i]`, under the affine map of group `group_ids[i]`."""
    starts, ends, scales = moves
    for i in range(cuda.blockIdx.x, len(index), cuda.gridDim.x):
        row, group_id = index[i], group_ids[i]
        for feature in range(cuda.threadIdx.x, out.shape[1], ROW_THREADS):
            difference = compute_offset(points[row, feature], starts[group_id, feature])
            out[i, feature] = add_product(ends[group_id, feature], scales[group_id], difference)


@kernel(SUM_THREADS)
def copy_words(source: Bytes, target: Bytes) -> None:
    """Copy `source` to `target`, both viewed as uint64."""
    for i in range(cuda.grid(1), len(source), cuda.gridsize(1)):
        target[i] = source[i]


@kernel(ROW_THREADS)
def select_smallest_entries(table: Table, columns: Table, values: Table) -> None:
    """Move each row's smallest entries of `table` to `columns` and `values`, in stable order."""
    minima, positions = cuda.shared.array(ROW_THREADS, table.dtype), cuda.shared.array(ROW_THREADS, np.int64)
    thread, n_columns = cuda.threadIdx.x, table.shape[1]
    for row in range(cuda.blockIdx.x, len(table), cuda.gridDim.x):
        for rank in range(columns.shape[1]):
            best = n_columns  # No entry yet. Selected entries are overwritten with NaN.
            for column in range(thread, n_columns, ROW_THREADS):
                if not math.isnan(table[row, column]) and (
                    best == n_columns or table[row, column] < table[row, best]
                ):
                    best = column
            minima[thread], positions[thread] = table[row, best] if best < n_columns else math.inf, best
            cuda.syncthreads()
            if thread == 0:
                for other in range(1, ROW_THREADS):
                    if minima[other] < minima[0] or (
                        minima[other] == minima[0] and positions[other] < positions[0]
                    ):
                        minima[0], positions[0] = minima[other], positions[other]
                columns[row, rank], values[row, rank], table[row, positions[0]] = (
                    positions[0],
                    minima[0],
                    math.nan,
                )
            cuda.syncthreads()
