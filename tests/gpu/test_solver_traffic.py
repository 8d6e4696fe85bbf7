"""The solver's synchronizations and device-to-host transfers, counted in the simulator."""

from collections import Counter

import numpy as np
import pytest

from gpu_birch.host import devices
from gpu_birch.host.backends.cpu import CpuBackend
from gpu_birch.host.backends.grouping.means import WeightedPoints
from gpu_birch.host.kmeans import seeding, solver
from tests.gpu.support import get_gpu, requires_simulator
from tests.oracles import compute_squared_distances, compute_true_cost

pytestmark = [pytest.mark.gpu, requires_simulator]

N_FEATURES = 9  # The simulator uses tensor cores from 9 centers and 16 padded columns.
LARGE_K = 10


def make_points(k, points_per_cluster):
    rng = np.random.default_rng(k)
    centers = 20 * rng.standard_normal((k, N_FEATURES))
    return (
        centers.repeat(points_per_cluster, axis=0) + rng.standard_normal((k * points_per_cluster, N_FEATURES))
    ).astype(np.float32)


def solve_on_backend(backend, points, k, is_balanced=False):
    with backend.activate_device():
        problem = WeightedPoints(backend, backend.to_device(points, points.dtype), np.ones(len(points)))
        get_gpu().counts.clear()
        centers = solver.solve_kmeans(
            problem, problem, k, np.random.default_rng(0), is_balanced=is_balanced
        ).centers
        counts = +get_gpu().counts
        return backend.to_host(centers)[:, :N_FEATURES], counts


@pytest.fixture
def step_traffic(monkeypatch):
    """Lists each Lloyd iteration and Ward round with the counts that it added."""
    from gpu_birch.host.backends.cuda.kmeans import CudaKMeansSteps

    calls = []

    def record_calls(name, method):
        def run_step(steps, *args):
            before = Counter(get_gpu().counts)
            result = method(steps, *args)
            calls.append((name, get_gpu().counts - before))
            return result

        return run_step

    for name in ("reassign_points", "assign_with_offsets", "merge_points"):
        monkeypatch.setattr(CudaKMeansSteps, name, record_calls(name, getattr(CudaKMeansSteps, name)))
    return calls


# k covers both sides of the thresholds for tensor cores (9), the swap search (LARGE_K) and the neighbor lists
# (12). The two sizes are below and above the one-cell limit.
@pytest.mark.parametrize("k", [3, 9, 10, 12])
def test_transfer_size_is_independent_of_the_point_count(k, step_traffic, monkeypatch):
    monkeypatch.setattr(solver, "_LARGE_K", LARGE_K)
    monkeypatch.setattr(solver, "_MISSED_COST_SAMPLE_SIZE", 4)
    monkeypatch.setattr(seeding, "_MAX_ONE_CELL_SIZE", 24)
    backend, fetched_bytes = devices.create_backend("cuda:0"), []
    for points in (make_points(k, -(-17 // k)), make_points(k, -(-48 // k))):
        step_traffic.clear()
        centers, counts = solve_on_backend(backend, points, k)
        iterations = [traffic for name, traffic in step_traffic if name == "reassign_points"]
        assert {(traffic["waits"], traffic["bytes_fetched"]) for traffic in iterations} == {(1, 32)}
        assert counts["waits"] - len(iterations) <= 60
        assert {traffic["bytes_fetched"] for name, traffic in step_traffic if name == "merge_points"} == {0}
        fetched_bytes.append(counts["bytes_fetched"] - 32 * len(iterations))
        expected_centers = solve_on_backend(CpuBackend(), points, k)[0]
        assert compute_true_cost(points, centers) <= 1.003 * compute_true_cost(points, expected_centers)
    assert fetched_bytes[1] <= fetched_bytes[0] + 16  # The sample for missed cost may differ by one row.


def test_balancing_downloads_only_per_cluster_vectors(step_traffic):
    """Three quarters of the points are in one of four groups."""
    backend, k, fetched_bytes = devices.create_backend("cuda:0"), 8, []
    for points_per_group in (4, 8):
        points = make_points(4, 9 * points_per_group)
        points = np.vstack([points[: 9 * points_per_group], points[9 * points_per_group :: 9]])
        points[: 9 * points_per_group] *= 0.01
        step_traffic.clear()
        centers, counts = solve_on_backend(backend, points, k, is_balanced=True)
        n_iterations = sum(name != "merge_points" for name, _ in step_traffic)
        assert (
            np.bincount(compute_squared_distances(points, centers).argmin(axis=1)).max()
            <= 2 * len(points) / k
        )
        assert counts["waits"] - n_iterations <= 60
        fetched_bytes.append(counts["bytes_fetched"] / counts["waits"])
    assert fetched_bytes[1] <= 1.1 * fetched_bytes[0]
