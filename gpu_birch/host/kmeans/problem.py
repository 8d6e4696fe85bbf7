"""The solver's input: a back end's k-means steps, and the associated scalars."""

import math
from typing import NamedTuple

import numpy as np

from gpu_birch.host.backends.base import Backend
from gpu_birch.host.backends.cpu import CpuBackend
from gpu_birch.host.backends.grouping.means import WeightedPoints, compute_squared_norms, normalize_rows
from gpu_birch.host.backends.kmeans import KMeansSteps
from gpu_birch.host.backends.records import Matrix

_SCALE_SAMPLE_ROWS = 16


class KMeansProblem(NamedTuple):
    backend: Backend
    steps: KMeansSteps
    total_weight: float
    fixed_cost: float  # The SSE within the points, independent of the centers.
    unit_weight: float  # The original weight that corresponds to 1 in `steps`.
    origins: np.ndarray | None  # For sample-expanded points, the CF of each.

    @classmethod
    def load(cls, source: WeightedPoints) -> "KMeansProblem":
        steps = source.backend.create_kmeans_steps(source.points, source.weights, source.is_spherical)
        return cls(
            source.backend, steps, float(source.weights.sum()), source.sse, source.unit, source.origins
        )

    @property
    def n_points(self) -> int:
        return len(self.steps.points)

    def with_exhaustive_search(self) -> "KMeansProblem":
        return self._replace(steps=self.steps.with_exhaustive_search())

    def project_centers(self, centers: Matrix) -> Matrix:
        """Return `centers`, projected onto the unit sphere if the problem is spherical."""
        return normalize_rows(self.backend, centers)[0] if self.steps.is_spherical else centers


def check_scale(backend: Backend, points: Matrix) -> None:
    """Raise ValueError if squared distances of `points` underflow. The first rows usually rule that out."""
    min_norm = 1e3 * math.sqrt(np.finfo(points.dtype).tiny)
    for rows in (points[:_SCALE_SAMPLE_ROWS], points):
        if compute_squared_norms(backend, rows).max() >= min_norm**2:
            return
    if backend.to_host(points).any():
        raise ValueError(
            f"All values are below {min_norm:.1g}, where squares underflow {points.dtype}. Rescale the input."
        )


def normalize_host_rows(rows: np.ndarray) -> np.ndarray:
    """Return a copy of a host array [row, feature] whose rows have length 1."""
    backend = CpuBackend()
    return normalize_rows(backend, backend.to_device(rows, rows.dtype))[0][:, : rows.shape[1]]
