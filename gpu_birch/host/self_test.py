"""A GPU self-test. Detecting a device does not prove that its kernels run.

The tensor cores are tested separately, in `backends/cuda/index.py`, since a GPU can work without them.
"""

from typing import Any

import numpy as np

from gpu_birch.host.backends.arrays import get_gpu_name, to_host_array
from gpu_birch.host.backends.base import Backend
from gpu_birch.host.backends.cpu import CpuBackend
from gpu_birch.host.backends.grouping.division import divide_points
from gpu_birch.host.backends.grouping.means import WeightedPoints
from gpu_birch.host.backends.records import Lists
from gpu_birch.host.bico.summary import BicoSummary, Settings
from gpu_birch.host.input_buffer import InputBuffer

_SETTINGS = Settings(
    budget=10, min_size=1, max_children=3, initial_threshold=0.0, half_life=None, seed=0, sample_size=12
)


def check_against_cpu(backend: Backend) -> None:
    """Raise ArithmeticError if a result on `backend` differs from the CPU's."""
    for run in (_ingest_and_predict, _run_kmeans_steps):
        with backend.activate_device():
            actual, expected = run(backend), run(CpuBackend())
        for name, values in expected.items():
            if np.shape(actual[name]) != np.shape(values) or not np.allclose(actual[name], values, atol=1e-5):
                expected_shape, actual_shape = np.shape(values), np.shape(actual[name])
                raise ArithmeticError(
                    f"the self-test on {backend.name} differs from the CPU in the {name}: "
                    + (
                        f"expected shape {expected_shape}, got {actual_shape}"
                        if actual_shape != expected_shape
                        else "expected equal values (atol=1e-5), got a maximum difference of "
                        f"{np.abs(np.subtract(actual[name], values, dtype=np.float64)).max():.3g}"
                    )
                )


def _ingest_and_predict(backend: Backend) -> dict[str, np.ndarray]:
    from ml_dtypes import bfloat16  # A slow import that only GPU users need.

    rows = np.random.default_rng(0).standard_normal((24, 11), np.float32)
    rows[::2] += 3
    summary = BicoSummary(backend, rows.shape[1], rows.dtype, _SETTINGS)
    for chunk, dtype in zip(np.split(rows, 2), (np.float16, bfloat16), strict=True):
        InputBuffer(summary, normalize=False).add_chunk(chunk.astype(dtype), None, may_buffer=False)
    point_sets = summary.get_point_sets()
    expanded = WeightedPoints.from_batch(backend, point_sets.finer or point_sets.cfs)
    index, points = (
        backend.distances.create_index(backend.to_device(rows[:2], rows.dtype)),
        backend.to_device(rows, rows.dtype),
    )
    if get_gpu_name(points):
        labels, distances = map(to_host_array, index.predict_on_gpu(points, False, lambda squares: squares))
    else:
        labels, distances, _ = index.find_nearest_center(points)
    cells = divide_points(expanded, 4, np.random.default_rng(0)).cells
    return summary.get_features()._asdict() | {
        "cells": cells,
        "labels": labels,
        "ranks": index.rank_centers(backend.distances, points, 2)[0],
        "distances": distances,
    }


def _run_kmeans_steps(backend: Backend) -> dict[str, Any]:
    """Run the k-means steps on two distant pairs of points, so that no result depends on random draws."""
    rows, rng = np.array([[0, 1], [0, 3], [9, 0], [9, 5]], np.float32), np.random.default_rng(0)
    steps = backend.create_kmeans_steps(
        backend.to_device(rows, rows.dtype), np.array([1, 0.5, 1, 0.25]), False
    )
    merged, groups = steps.merge_points(2, True, rng)
    start = steps.assign_points(backend.to_device(rows[::2], rows.dtype))
    neighbors = Lists(np.array([[0, 1], [1, 0]], np.uint32), np.array([2, 2], np.uint32))
    swapped_labels = steps.take_labels(np.array([1, 0], np.uint32), start.labels)
    lloyd = steps.start_lloyd(steps.assign_to_neighbors(start.centers, swapped_labels, neighbors))
    progress = lloyd.update_centers(), lloyd.reassign_points(momentum=0.5)
    return {
        "merged points": backend.to_host(merged.points)[to_host_array(groups)],
        "Lloyd iteration": [*progress, steps.compute_cost(lloyd.get_partition(needs_cost=True))],
        "offset labels": to_host_array(
            steps.assign_with_offsets(start.centers, start.labels, np.array([95.0, 0])).labels
        ),
        "split gains": steps.split_clusters(start, rng).gains,
        "removal costs": steps.compute_removal_costs(start),
        "nearest other centers": steps.find_nearest_other_centers(start),
        "costliest points": steps.find_highest_cost_points(start, 4),
    }
