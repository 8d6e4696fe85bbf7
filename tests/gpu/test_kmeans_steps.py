"""Compare each k-means step of the CUDA back end with a naive NumPy implementation."""

from contextlib import contextmanager

import numpy as np
import pytest
from scipy.cluster.hierarchy import fcluster, ward
from sklearn.metrics import adjusted_rand_score

from gpu_birch.host import devices
from gpu_birch.host.backends.arrays import to_host_array
from tests.gpu.support import get_gpu, select_size
from tests.oracles import compute_squared_distances, make_blobs

pytestmark = pytest.mark.gpu

N_ROWS = select_size(23, 20_011)
# Shapes without and with the tensor cores. Each case includes empty clusters and a large common offset.
SHAPES = {"tile": select_size((4, 3), (20, 7)), "products": select_size((10, 17), (301, 67))}
both_searches = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)


@contextmanager
def open_steps(points, weights=None, is_spherical=False):
    """Yield the GPU's steps, and a function that uploads a matrix."""
    backend = devices.create_backend("cuda:0")
    weights = np.ones(len(points)) if weights is None else weights
    with backend.activate_device():
        steps = backend.create_kmeans_steps(backend.to_device(points, points.dtype), weights, is_spherical)
        yield steps, lambda array: backend.to_device(array, points.dtype)


def make_case(k, n_features, dtype=np.float32):
    points = (make_blobs(N_ROWS, n_features) + 100).astype(dtype)
    centers = points[:k] + dtype(0.25)
    centers[1] += 1000
    return points, np.random.default_rng(0).uniform(0.1, 1, N_ROWS), centers


def compute_table(points, centers):
    return compute_squared_distances(points.astype(float), centers.astype(float))


def assert_nearest_labels(labels, table):
    np.testing.assert_allclose(table[np.arange(len(table)), labels], table.min(axis=1), rtol=1e-5)


@both_searches
@pytest.mark.parametrize(("dtype", "is_spherical"), [(np.float32, False), (np.float64, True)])
def test_lloyd_iteration_matches_numpy(shape, dtype, is_spherical):
    points, weights, centers = make_case(*shape, dtype)
    table, (k, n_features) = compute_table(points, centers), shape
    with open_steps(points, weights, is_spherical) as (steps, upload):
        start = steps.assign_points(upload(centers))
        labels, state = to_host_array(start.labels), steps.start_lloyd(start)
        mean_cost, saving = state.update_centers(), state.compute_first_saving()
        n_changed, moved = state.reassign_points(0.5), state.get_partition(needs_cost=True)
        cluster_weights = steps.compute_cluster_weights(start)
    assert_nearest_labels(labels, table)
    np.testing.assert_allclose(cluster_weights, np.bincount(labels, weights, k))
    assert cluster_weights[1] == 0
    means = centers.astype(float)
    for label in set(labels):
        means[label] = np.average(points[labels == label].astype(float), 0, weights[labels == label])

    def project_rows(rows):
        return rows / np.linalg.norm(rows, axis=1, keepdims=True) if is_spherical else rows

    means = project_rows(means)
    assert steps.compute_cost(start) == pytest.approx(weights @ table.min(axis=1), rel=1e-6)
    assert mean_cost == pytest.approx(weights @ np.square(points - means[labels]).sum(axis=1))
    assert saving == pytest.approx(steps.compute_cost(start) - mean_cost)
    moved_centers = to_host_array(moved.centers)[:, :n_features]
    np.testing.assert_allclose(moved_centers, project_rows(1.5 * means - 0.5 * centers), rtol=1e-6)
    assert_nearest_labels(to_host_array(moved.labels), compute_table(points, moved_centers))
    assert n_changed == np.count_nonzero(to_host_array(moved.labels) != labels)


@both_searches
def test_removal_costs_and_nearest_other_centers_are_exact(shape):
    points, weights, centers = make_case(*shape)
    centers[3] = centers[2]
    with open_steps(points, weights) as (steps, upload):
        partition = steps.assign_points(upload(centers))
        costs, others = steps.compute_removal_costs(partition), steps.find_nearest_other_centers(partition)
    increases = np.diff(np.sort(compute_table(points, centers))[:, :2])[:, 0]
    expected = np.bincount(to_host_array(partition.labels), weights * increases, len(centers))
    np.testing.assert_allclose(costs, expected, rtol=1e-4, atol=1e-6 * steps.compute_cost(partition))
    assert_nearest_labels(others, compute_table(centers, centers) + np.diag(np.full(len(centers), np.inf)))


@both_searches
def test_neighbor_lists_contain_the_nearest_center_of_each_bucket(shape, monkeypatch):
    from gpu_birch.kernels.cuda.rows import SUM_THREADS

    k = max(shape[0], get_gpu().n_neighbors + 1)
    monkeypatch.setattr(get_gpu(), "min_k_for_neighbors", k)
    points, weights, centers = make_case(k, shape[1])
    nearby_labels = np.arange(N_ROWS, dtype=np.uint32) % k
    with open_steps(points, weights) as (steps, upload):
        partition = steps.assign_points(upload(centers), nearby_labels)
        removal_costs = steps.compute_removal_costs(partition)
    entries, between = partition.neighbors.entries, compute_table(centers, centers)
    for own, distances in enumerate(between):
        others = np.where(np.arange(k) == own, np.inf, distances)
        minima = sorted([0, *(others[bucket::SUM_THREADS].min() for bucket in range(min(SUM_THREADS, k)))])
        np.testing.assert_allclose(distances[entries[own]], minima[: entries.shape[1]], rtol=1e-5)
    listed = np.sort(np.take_along_axis(table := compute_table(points, centers), entries[nearby_labels], 1))
    labels = to_host_array(partition.labels)
    np.testing.assert_allclose(table[np.arange(N_ROWS), labels], listed[:, 0], rtol=1e-5)
    expected = np.bincount(labels, weights * (listed[:, 1] - listed[:, 0]), k)
    np.testing.assert_allclose(removal_costs, expected, rtol=1e-4, atol=1e-6 * steps.compute_cost(partition))


def test_a_split_separates_two_distant_groups():
    """Cluster 0 has two groups, cluster 1 has one distinct point, and cluster 2 is empty."""
    locations, group_ids = np.float32([[0, 0], [8, 0], [0, 100]]), np.arange(N_ROWS) % 3
    weights = np.float64([1, 0.5, 1])[group_ids]
    with open_steps(locations[group_ids], weights) as (steps, upload):
        partition = steps.assign_points(upload(np.float32([[1, 0], [0, 100], [-500, 0]])))
        splits = steps.split_clusters(partition, np.random.default_rng(0))
    np.testing.assert_allclose(to_host_array(splits.halves)[[0, 3], :2], locations[:2], atol=1e-6)
    np.testing.assert_allclose(splits.gains, [steps.compute_cost(partition), 0, 0], atol=1e-6)


def test_trials_are_drawn_in_proportion_to_cost():
    from gpu_birch.host.backends.cuda.transfers import download_arrays, upload_vectors
    from gpu_birch.kernels.cuda.kmeans import N_TRIALS, draw_trials

    gpu, k = get_gpu(), 300
    weights, distances = np.tile([1e-200, 3e-200, 1.0], k), np.tile([2.0, 2.0, 0.0], k)
    with gpu.activate_device():
        trials = gpu.allocate_zeros((k, N_TRIALS), np.int64)
        vectors = upload_vectors(gpu, np.arange(3 * k, dtype=np.uint32) // 3, weights, distances)
        gpu.launch_per_item(draw_trials, 3 * k * N_TRIALS, *vectors, 7, trials)
        rows = download_arrays(gpu, trials)[0] % 2**32
    assert (rows // 3 == np.arange(k)[:, None]).all()
    np.testing.assert_allclose(np.bincount(rows.ravel() % 3) / rows.size, [0.25, 0.75], atol=0.04)


@pytest.mark.parametrize("is_spherical", [False, True])
def test_highest_cost_points_exclude_points_without_gain(is_spherical):
    points, weights = np.float32([[1, 0], [0, 1], [0.5, 0], [-1, 0]]), np.array([1, 1, 0.1, 0.4])
    with open_steps(points, weights, is_spherical) as (steps, upload):
        partition = steps.assign_points(upload(points[:1]))
        assert steps.find_highest_cost_points(partition, 1).tolist() == [1]
        assert steps.find_highest_cost_points(partition, 4).tolist() == [1, 3, 2][: 3 - is_spherical]
        assert to_host_array(
            steps.replace_labels(partition.labels, np.uint32([2]), np.uint32([5]))
        ).tolist() == [
            0,
            0,
            5,
            0,
        ]
        np.testing.assert_array_equal(steps.sample_distances(partition, np.uint32([3])), [[4], [0.4]])


@pytest.mark.parametrize("k", [1, 5])
def test_single_cell_merges_match_scipy(k):
    rng = np.random.default_rng(k)
    points, weights = rng.normal(size=(select_size(14, 512), 3)), rng.integers(1, 4, select_size(14, 512))
    with open_steps(points, weights.astype(float)) as (steps, _):
        merged, groups = steps.merge_points(k, True, rng)
    expected = fcluster(ward(points.repeat(weights, axis=0)), k, "maxclust")
    groups = to_host_array(groups)
    assert adjusted_rand_score(groups.repeat(weights), expected) == 1
    means = [np.average(points[groups == group], 0, weights[groups == group]) for group in range(k)]
    np.testing.assert_allclose(to_host_array(merged.points)[:, :3], means, atol=1e-12)


@pytest.mark.parametrize("n_distinct", [1, 5])
def test_cells_merge_duplicates_first(n_distinct):
    """Identical points are assigned to one segment, which is then split into cells."""
    points = make_blobs(n_distinct, 3, dtype=np.float32)[np.arange(2 * N_ROWS) % n_distinct]
    with open_steps(points) as (steps, _):
        merged, groups = steps.merge_points(N_ROWS, False, np.random.default_rng(0))
    assert len(set(to_host_array(groups))) == N_ROWS
    np.testing.assert_array_equal(to_host_array(merged.points)[to_host_array(groups), :3], points)


def test_offsets_are_added_to_the_distances():
    points, weights, centers = make_case(3, 5)
    offsets, table = np.array([300.0, 0, -300]), compute_table(points, centers)
    with open_steps(points, weights) as (steps, upload):
        partition = steps.assign_with_offsets(upload(centers), np.zeros(N_ROWS, np.uint32), offsets)
        _, cluster_weights, _ = steps.compute_means(partition)
    labels = to_host_array(partition.labels)
    assert (labels != table.argmin(axis=1)).any()
    assert_nearest_labels(labels, table + offsets + 300)
    np.testing.assert_allclose(cluster_weights, np.bincount(labels, weights, 3))
    assert steps.compute_cost(partition) == pytest.approx(weights @ table[np.arange(N_ROWS), labels])
