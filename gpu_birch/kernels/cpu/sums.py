"""CPU kernels for CF arithmetic, in float64."""

from typing import Any

import numpy as np

from gpu_birch.kernels.arrays import Counters, Indices, Matrix, Reals, Sums
from gpu_birch.kernels.compile import cpu_kernel, jitable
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
from gpu_birch.kernels.cpu.thread_pool import dispatch_to_workers
from gpu_birch.kernels.lanes import ROW_MULTIPLE
from gpu_birch.kernels.rules import compute_centroid_sse


@jitable
def _load_offsets(points: Matrix, row: int, references: Matrix, reference: int, feature: int) -> Any:
    return subtract_vectors(load_doubles(points, row, feature), load_doubles(references, reference, feature))


@cpu_kernel
def transform_groups(
    job: Counters,
    points: Matrix,
    index: Indices,
    group_ids: Indices,
    transforms: tuple[Matrix, Matrix, Reals],
    out: Matrix,
) -> None:
    """For p = `points[index[i]]` in group g, write `out[i]` = target_g + scale_g·(p - source_g)."""
    if dispatch_to_workers(job):
        return
    source_centers, target_centers, scales = transforms
    while True:
        first, stop = claim_rows(job, len(index), out.shape[1])
        if first >= stop:
            return
        for i in range(first, stop):
            row, group_id, scale = index[i], group_ids[i], broadcast_doubles(scales[group_ids[i]])
            prefetch_row(points, index[min(i + 2, len(index) - 1)])
            for feature in range(0, out.shape[1], ROW_MULTIPLE):
                offsets = _load_offsets(points, row, source_centers, group_id, feature)
                store_doubles(
                    out,
                    i,
                    feature,
                    multiply_add(load_doubles(target_centers, group_id, feature), scale, offsets),
                )


@cpu_kernel
def compute_assigned_distances(
    job: Counters, points: Matrix, centers: Matrix, labels: Indices, distances: Reals
) -> None:
    """Write `distances[i]`: the squared distance from row i to center `labels[i]`."""
    if dispatch_to_workers(job):
        return
    while True:
        start, stop = claim_rows(job, len(labels), points.shape[1])
        if start >= stop:
            return
        for i in range(start, stop):
            label, squares = labels[i], broadcast_doubles(0)
            for feature in range(0, points.shape[1], ROW_MULTIPLE):
                offsets = _load_offsets(points, i, centers, label, feature)
                squares = multiply_add(squares, offsets, offsets)
            distances[i] = sum_lanes(squares)


@jitable
def _accumulate_pair(
    points: Matrix,
    rows: tuple[int, int],
    weights: tuple[float, float],
    references: Matrix,
    sums: Sums,
    target: int,
) -> None:
    """Add two rows to `sums[target]`. Pairing the rows halves the loads and stores of `sums`."""
    first, second = broadcast_doubles(weights[0]), broadcast_doubles(weights[1])
    squares, n_columns = (broadcast_doubles(0), broadcast_doubles(0)), references.shape[1]
    for feature in range(0, n_columns, ROW_MULTIPLE):
        a = _load_offsets(points, rows[0], references, target, feature)
        b = _load_offsets(points, rows[1], references, target, feature)
        total = multiply_add(load_doubles(sums, target, feature), first, a)
        store_doubles(sums, target, feature, multiply_add(total, second, b))
        squares = multiply_add(squares[0], a, a), multiply_add(squares[1], b, b)
    total = sums[target, n_columns] + weights[0] * sum_lanes(squares[0])
    sums[target, n_columns] = total + weights[1] * sum_lanes(squares[1])


@cpu_kernel
def accumulate_sums(
    job: Counters,
    points: Matrix,
    weights: Reals,
    groups: tuple[Indices, Indices, Indices, int],
    references: Matrix,
    sums: Sums,
) -> None:
    """Add w·(p - r) and w·|p - r|² to each group's `sums`, in row order, so that batch size has no effect."""
    if dispatch_to_workers(job):
        return
    targets, ends, members, first_new = groups
    n_values = points.shape[1] * (np.intp(ends[len(targets)] - ends[0]) // (len(targets) + 1) + 2)
    while True:
        start, stop = claim_rows(job, len(targets), n_values, 1)
        if start >= stop:
            return
        for group in range(start, stop):
            target, next_target = targets[group], targets[min(group + 1, len(targets) - 1)]
            prefetch_row(sums, next_target)
            prefetch_row(references, next_target)
            for feature in range(0, sums.shape[1] if target >= first_new else 0, ROW_MULTIPLE):
                store_doubles(sums, target, feature, broadcast_doubles(0))
            last: Any = np.intp(ends[group + 1]) - 1
            for member in range(np.intp(ends[group]), last + 1, 2):
                prefetch_row(points, members[np.uintp(min(member + 2, len(members) - 1))])
                prefetch_row(points, members[np.uintp(min(member + 3, len(members) - 1))])
                first, second = members[np.uintp(member)], members[np.uintp(min(member + 1, last))]
                pair_weights = weights[first], weights[second] if member < last else 0.0
                _accumulate_pair(points, (first, second), pair_weights, references, sums, target)


@cpu_kernel
def compute_centroids(
    job: Counters,
    references: Matrix,
    sums: Sums,
    nodes: Indices,
    weights: Reals,
    out: tuple[Matrix, Indices, Reals],
) -> None:
    """Write the centroid of `nodes[i]` to `matrix[out_rows[i]]`, and its SSE to `sse[i]`."""
    if dispatch_to_workers(job):
        return
    matrix, out_rows, sse = out
    n_columns = references.shape[1]
    while True:
        start, stop = claim_rows(job, len(nodes), n_columns)
        if start >= stop:
            return
        for i in range(start, stop):
            node, out_row, inverse_weight = nodes[i], out_rows[i], broadcast_doubles(1 / weights[i])
            zero = squares = broadcast_doubles(0)
            for feature in range(0, n_columns, ROW_MULTIPLE):
                total = load_doubles(sums, node, feature)
                shift = multiply_add(zero, total, inverse_weight)
                squares = multiply_add(squares, shift, shift)
                centroid = multiply_add(load_doubles(references, node, feature), total, inverse_weight)
                store_doubles(matrix, out_row, feature, centroid)
            sse[i] = compute_centroid_sse(sums[node, n_columns], weights[i], sum_lanes(squares))
