"""Selects a device for weighted points, transfers them, and runs k-means there."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from gpu_birch.host import devices
from gpu_birch.host.backends.base import Backend
from gpu_birch.host.backends.grouping.means import WeightedPoints
from gpu_birch.host.backends.records import Batch
from gpu_birch.host.kmeans import solver
from gpu_birch.host.summary import PointSets


@contextmanager
def open_problems(
    source_backend: Backend, point_sets: PointSets, k: int, cosine: bool, device: str
) -> Iterator[tuple[WeightedPoints, WeightedPoints]]:
    """Yield the coarse and the fine problem. Points on a GPU stay there unless `device` is "cpu"."""
    cfs, finer, origins, _ = point_sets
    if not len(cfs.weights):
        raise ValueError("The total weight must be > 0: all sample weights are zero or have decayed to zero.")
    n_points, n_columns = (finer or cfs).points.shape
    work = devices.estimate_job_work(n_columns, solved=n_points, k=k)
    n_bytes = (finer or cfs).points.nbytes + 16 * k * n_columns  # The solver keeps float64 sums per center.
    stays_on_gpu = source_backend.name != "cpu" and device != "cpu"
    name = source_backend.name if stays_on_gpu else devices.choose_device(device, work, n_bytes)
    backend = source_backend if name == source_backend.name else devices.create_backend(name)

    def create_problem(batch: Batch) -> WeightedPoints:
        if backend is not source_backend:
            batch = batch._replace(
                points=backend.to_device(source_backend.to_host(batch.points), batch.points.dtype)
            )
        return WeightedPoints.from_batch(backend, batch, cosine)

    with backend.activate_device():
        coarse = create_problem(cfs)
        yield coarse, create_problem(finer)._replace(origins=origins) if finer else coarse


def solve_kmeans(
    problems: tuple[WeightedPoints, WeightedPoints], k: int, n_features: int, seed: int, **options: Any
) -> tuple[np.ndarray, float | None]:
    """Return the centers [k, n_features] on the host, and their cost, or None if it was not computed."""
    coarse, fine = problems
    centers, cost = solver.solve_kmeans(coarse, fine, k, np.random.default_rng(seed), **options)
    host_centers = np.array(fine.backend.to_host(centers)[:, :n_features])
    return host_centers, cost / 2 if cost and fine.is_spherical else cost
