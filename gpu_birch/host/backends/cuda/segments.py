"""Queues the segmented reductions of `kernels/cuda/segments.py`. All functions are asynchronous."""

import math
from typing import Any

import numpy as np

from gpu_birch.host.backends.cuda.runtime import Gpu
from gpu_birch.host.backends.records import Matrix
from gpu_birch.kernels.cuda import segments as kernels
from gpu_birch.kernels.cuda.segments import N_STATISTICS, Segments


def sort_by_label(gpu: Gpu, labels: Any, n_labels: int) -> Segments:
    segments = Segments(
        labels, gpu.allocate_array(labels.shape, np.uint32), gpu.allocate_array((n_labels + 1,), np.uint32)
    )
    gpu.launch_per_item(kernels.find_segments, max(len(labels), n_labels), gpu.argsort(labels), segments)
    return segments


def sum_by_label(gpu: Gpu, values: Any, weights: Any, segments: Segments, origins: Any = None) -> Any:
    """Return float64 sums [label, 2 * columns + 1] of `values[row, column]`, as `sum_chunks` describes."""
    (n_rows, width), n_labels = values.shape, len(segments.bounds) - 1
    origins = gpu.allocate_zeros((n_labels, width), values.dtype) if origins is None else origins
    # Rows per chunk and chunks per label are both summed serially, so `chunk_size` balances the two.
    chunk_size = math.isqrt(n_rows) // 4 + 2
    n_chunks = -(-n_rows // chunk_size)
    partial_sums = gpu.allocate_array((2 * n_chunks, 2 * width + 1), np.float64)
    sums = gpu.allocate_array((n_labels, 2 * width + 1), np.float64)
    gpu.launch_per_item(
        kernels.sum_chunks,
        n_chunks * width,
        values,
        weights,
        origins,
        segments,
        chunk_size,
        (partial_sums, sums),
    )
    gpu.launch_per_item(kernels.sum_segments, sums.size, partial_sums, segments.bounds, chunk_size, sums)
    return sums


def compute_means(
    gpu: Gpu, points: Matrix, weights: Any, segments: Segments, centers: Matrix, is_spherical: bool
) -> tuple[Matrix, Any]:
    """Return the optimal center for each label's points, and float64 statistics [statistic, label]."""
    sums = sum_by_label(gpu, points, weights, segments, centers)
    means = gpu.allocate_array(centers.shape, centers.dtype)
    statistics = gpu.allocate_array((N_STATISTICS, len(centers)), np.float64)
    gpu.launch_kernel(
        kernels.compute_means, len(centers), centers, sums, int(is_spherical), means, statistics
    )
    return means, statistics
