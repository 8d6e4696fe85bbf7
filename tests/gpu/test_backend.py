"""Compare each method of the CUDA back end with the CPU back end."""

import numpy as np
import pytest

from gpu_birch.host import devices
from gpu_birch.host.backends.grouping.lists import find_nearest_in_lists
from gpu_birch.host.backends.groups import group_rows
from gpu_birch.host.backends.matrices import get_sums_width, select_all_rows
from gpu_birch.host.backends.records import AffineMaps, IndexedRows, Lists
from tests.gpu.support import get_gpu, select_size
from tests.oracles import make_blobs

pytestmark = pytest.mark.gpu
both_precisions = pytest.mark.parametrize("dtype", [np.float32, np.float64])
N, K, D = select_size((11, 13, 21), (1001, 301, 203))


def run_on_both_devices(function, dtype, *arrays):
    """Return `function(backend, *matrices)` on the GPU, and on the CPU."""
    results = []
    for backend in map(devices.create_backend, ("cuda:0", "cpu")):
        with backend.activate_device():
            results.append(function(backend, *(backend.to_device(array, dtype) for array in arrays)))
    return results


def draw_indices(limit, *shape, seed=0):
    return np.random.default_rng(seed).integers(limit, size=shape, dtype=np.uint32)


def assert_same_bits(actual, expected):
    """Assert bitwise equality, except in the simulator, whose multiply-add may round twice."""
    np.testing.assert_allclose(
        actual, expected, rtol=select_size(4 * np.finfo(np.result_type(expected, np.float32)).eps, 0)
    )


@both_precisions
def test_distances_match_the_cpu(dtype):
    def run_operations(backend, points, centers):
        lists = Lists(draw_indices(K, 4, K - 2), np.uint32([1, K - 2, 5, K // 2]))
        list_ids = np.uint32([3] * (N - 4) + [1, 0, 0, 3])
        return (
            backend.to_host(backend.distances.compute_table(points, centers, draw_indices(N, 5))),
            backend.distances.compute_list_table(
                IndexedRows(points, draw_indices(N, N)), list_ids, centers, lists
            ),
            *find_nearest_in_lists(
                backend, IndexedRows(points, draw_indices(N, N)), list_ids, centers, lists
            ),
        )

    actual, expected = run_on_both_devices(run_operations, dtype, make_blobs(N, D), make_blobs(K, D, seed=1))
    assert np.isinf(expected[1]).any()
    for pair in zip(actual, expected, strict=True):
        assert_same_bits(*pair)


@both_precisions
def test_sums_copies_and_transforms_match_the_cpu(dtype):
    def run_operations(backend, points, centers):
        labels, weights, width = draw_indices(3, N), 1.0 + draw_indices(3, N, seed=1), points.shape[1]
        sums, nodes = backend.allocate_matrix(3, get_sums_width(width), np.float64), np.uint32([2, 0])
        backend.tree.accumulate_sums(points, weights, group_rows(labels, 3), centers, sums)
        sse = backend.tree.compute_centroids(
            centers, sums, nodes, np.bincount(labels, weights)[nodes], IndexedRows(sums, nodes)
        )
        copies, moved = backend.allocate_zeros(4, width, dtype), backend.allocate_matrix(N, width, dtype)
        backend.copy_rows(IndexedRows(sums, nodes), IndexedRows(copies, np.uint32([1, 3])))
        backend.transform_rows(
            select_all_rows(points), labels, AffineMaps(centers, copies, np.array([0.5, 1, 2])), moved
        )
        own = backend.distances.compute_assigned_distances(points, centers, labels)
        return sse, backend.to_host(copies), backend.to_host(moved, draw_indices(N, 6)), own

    for actual, expected in zip(
        *run_on_both_devices(run_operations, dtype, make_blobs(N, D), make_blobs(K, D, seed=1)), strict=True
    ):
        np.testing.assert_allclose(actual, expected, rtol=1e-12)


def make_edge_cases():
    rng = np.random.default_rng(0)
    points, centers = rng.standard_normal((N, D)), rng.standard_normal((K, D))
    near_duplicates = centers[draw_indices(2, K)] + 1e-5 * centers
    return {
        "plain": (points, centers),
        "few centers": (points, centers[:3]),
        "near-ties": (points, near_duplicates),
        "ties": (points.round(), centers.round()[draw_indices(3, K)]),
        "rows on centers": (near_duplicates[draw_indices(K, N)], near_duplicates),
        "far from the origin": (points + 1e4, centers + 1e4),
        "an outlier": (points, centers * np.where(np.arange(K) == 0, 1e9, 1)[:, None]),
        "far rows": (1e6 * points, centers),
        "huge": (1e16 * points, 1e16 * centers),
        "underflow": (1e-21 * points, 1e-21 * centers),
        "zero": (0 * points, 0 * centers),
    }


@pytest.mark.parametrize(
    ("case", "dtype"), [*((case, np.float32) for case in make_edge_cases()), ("near-ties", np.float64)]
)
def test_index_matches_the_tile_kernel(case, dtype):
    def run_operations(backend, points, centers):
        rows = draw_indices(N, N - 2)
        return backend.distances.create_index(centers).find_nearest_center(points, rows), backend.to_host(
            backend.distances.compute_table(points, centers, rows)
        )

    (found, table), (_, expected) = run_on_both_devices(run_operations, dtype, *make_edge_cases()[case])
    assert_same_bits(table, expected)
    expected_min, expected_second = np.sort(table)[:, :2].T
    np.testing.assert_array_equal(found.labels, table.argmin(axis=1))
    np.testing.assert_array_equal(found.min_distances, expected_min)
    assert (expected_min <= found.second_distances).all() and (
        found.second_distances <= expected_second
    ).all()
    assert case == "underflow" or (found.second_distances >= 0.98 * expected_second).all()


@pytest.mark.parametrize("fault", ["no libcublas", None])
def test_faulty_tensor_cores_fall_back_to_the_tile_kernel(fault, monkeypatch):
    from gpu_birch.host.backends.cuda.index import diagnose_tensor_cores

    def multiply_with_fault(left, right, out):
        if fault:
            raise ImportError(fault)
        out[:] = 0

    def find_labels(backend, points, centers):
        return backend.distances.create_index(centers).find_nearest_center(points).labels

    with get_gpu().activate_device():
        assert diagnose_tensor_cores(get_gpu()) is None
    diagnose_tensor_cores.cache_clear()
    monkeypatch.setattr(get_gpu(), "multiply_matrices", multiply_with_fault)
    with pytest.warns(UserWarning, match="libcublas" if fault else "self-test differ from"):
        actual, expected = run_on_both_devices(find_labels, np.float32, *make_edge_cases()["plain"])
    diagnose_tensor_cores.cache_clear()
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("count", [2, K])
def test_ranked_centers_match_the_cpu(count):
    def rank_centers(backend, points, centers):
        index = backend.distances.create_index(centers)
        return index.rank_centers(backend.distances, points, count, draw_indices(N, N - 2))

    actual, expected = run_on_both_devices(rank_centers, np.float32, *make_edge_cases()["ties"])
    np.testing.assert_array_equal(actual, expected)
