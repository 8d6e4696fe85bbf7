from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.cluster.hierarchy import fcluster, ward
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import adjusted_rand_score

from gpu_birch import BICO, Coreset, limit_threads
from gpu_birch.host import tuning
from gpu_birch.host.backends.cpu import CpuBackend
from gpu_birch.host.backends.cpu import kmeans as cpu_kmeans
from gpu_birch.host.backends.grouping import center_tree
from gpu_birch.host.backends.grouping.center_tree import CenterTree
from gpu_birch.host.backends.grouping.division import divide_points
from gpu_birch.host.backends.grouping.lists import find_nearest_in_lists, list_members
from gpu_birch.host.backends.grouping.means import WeightedPoints
from gpu_birch.host.backends.grouping.ward import find_ward_groups
from gpu_birch.host.backends.matrices import select_all_rows
from gpu_birch.host.kmeans.moves import fill_empty_clusters
from gpu_birch.host.kmeans.problem import KMeansProblem
from tests.oracles import compute_squared_distances, compute_true_cost, make_blobs

BACKEND = CpuBackend()


@pytest.fixture(autouse=True, scope="module")
def lower_min_k_for_neighbors():
    with mock.patch.object(cpu_kmeans, "MIN_K_FOR_NEIGHBORS", 400):
        yield


def make_problem(points, weights=None):
    weights = np.ones(len(points)) if weights is None else weights
    return WeightedPoints(BACKEND, BACKEND.to_device(points, points.dtype), weights)


def solve_centers(points, k, **fields):
    return Coreset(points, np.ones(len(points)), np.zeros(len(points)), **fields).cluster(k, 0)


@given(st.integers(0, 10**6), st.integers(1, 70), st.integers(1, 20))
def test_list_search_returns_the_nearest_entry(seed, n_centers, n_features):
    rng = np.random.default_rng(seed)
    points, centers = rng.normal(size=(50, n_features)), rng.normal(size=(n_centers, n_features))
    center_lists = np.unique(rng.integers(4, size=n_centers), return_inverse=True)[1]
    list_ids = rng.choice(center_lists, len(points)).astype(np.uint32)
    matrices = select_all_rows(make_problem(points).points), list_ids, make_problem(centers).points
    labels, min_distances, second_distances = find_nearest_in_lists(
        BACKEND, *matrices, list_members(center_lists, center_lists.max() + 1)
    )
    table = np.where(list_ids[:, None] == center_lists, compute_squared_distances(points, centers), np.inf)
    np.testing.assert_array_equal(labels, table.argmin(axis=1))
    np.testing.assert_allclose(
        [min_distances, second_distances], np.sort(np.c_[table, table + np.inf])[:, :2].T
    )


@pytest.mark.parametrize("k", [1, 2, 7, 39, 40])
def test_single_cell_merges_match_ward_linkage(k):
    rng = np.random.default_rng(k)
    points, weights = rng.normal(size=(40, 3)), rng.integers(1, 4, 40)
    labels, roots = find_ward_groups(make_problem(points, weights.astype(float)), np.zeros(40, np.uint32), k)
    expected = fcluster(ward(points.repeat(weights, axis=0)), k, "maxclust")
    assert adjusted_rand_score(labels.repeat(weights), expected) == 1
    assert labels[roots].tolist() == list(range(k))


def test_merges_are_ordered_by_cost_across_cells(monkeypatch):
    monkeypatch.setattr(tuning, "TABLE_ENTRIES", 1)
    points, cells = np.c_[[0, 100, 1, 103, 50, 110, 1.5]], np.uint32([0, 1, 0, 1, 0, 1, 2])
    assert find_ward_groups(make_problem(points), cells, 5)[0].tolist() == [0, 1, 0, 1, 2, 3, 4]
    assert find_ward_groups(make_problem(points), cells, 1)[0].tolist() == cells.tolist()


def test_point_is_assigned_to_the_nearest_sibling_at_every_level():
    points = make_blobs(3000, 8, k=30)
    centers, parents, extents, cells = divide_points(make_problem(points), 20, np.random.default_rng(0))
    assert np.bincount(cells).max() <= 20 and not set(cells) & set(parents)
    for point, node in zip(points[::20], cells[::20], strict=True):
        while node:
            siblings = np.flatnonzero(parents[1:] == parents[node]) + 1
            distances = compute_squared_distances(centers[siblings], [point])[:, 0]
            assert siblings[distances.argmin()] == node and distances.min() <= extents[node] * (1 + 1e-9)
            node = parents[node]


@pytest.mark.parametrize("points", [np.eye(600), np.ones((600, 2)), np.c_[1.5 ** np.arange(600)]])
def test_tree_depth_is_bounded_for_unclustered_points(points):
    _, parents, _, cells = divide_points(make_problem(points), 8, np.random.default_rng(0))
    depths = [0]
    for parent in parents[1:]:
        depths.append(depths[parent] + 1)
    assert max(depths) <= 15 and np.bincount(cells).max() <= 8


@pytest.mark.parametrize("k", [1, 5, 700])
def test_full_width_beam_search_is_exact(k, monkeypatch):
    monkeypatch.setattr(center_tree, "_N_NEIGHBORS", 6)
    centers, points = make_problem(make_blobs(k, 8)).points, make_problem(make_blobs(300, 8, seed=1)).points
    tree = CenterTree(BACKEND, centers, beam_width=200)
    np.testing.assert_array_equal(
        tree.find_nearest_center(points).labels, compute_squared_distances(points, centers).argmin(1)
    )
    entries, lengths = tree.find_neighbors()
    assert (lengths == min(k, 6)).all()
    np.testing.assert_array_equal(
        entries[:, :k], compute_squared_distances(centers, centers).argsort()[:, :6]
    )


def test_large_k_matches_the_kmeans_cost_for_any_thread_count(monkeypatch):
    X = make_blobs(9000, 8, k=300, spread=2)
    centers = solve_centers(X, 600)
    assert compute_true_cost(X, centers) < KMeans(600, random_state=0).fit(X).inertia_
    assert len(set(compute_squared_distances(X, centers).argmin(axis=1))) == 600
    monkeypatch.setattr(tuning, "WORK_PER_THREAD", 1)
    monkeypatch.setattr(tuning, "TABLE_ENTRIES", 30_000)
    with limit_threads(3):
        np.testing.assert_array_equal(solve_centers(X, 600), centers)


@pytest.mark.parametrize("repeats", [1, 3])
def test_empty_clusters_are_filled_with_distinct_points(repeats):
    X = make_blobs(2000, 3).repeat(repeats, axis=0)
    problem = KMeansProblem.load(make_problem(X))
    centers = np.r_[X[::repeats][:440], 1000 + X[::repeats][:10]]
    partition = problem.steps.assign_points(BACKEND.to_device(centers, X.dtype))
    filled, n_empty = fill_empty_clusters(problem, partition, 0.0)
    assert partition.neighbors and len(set(partition.labels)) <= 440 and n_empty == 0
    assert len(set(compute_squared_distances(X, filled.centers[:, :3]).argmin(axis=1))) == 450


@pytest.mark.parametrize(("n_distinct", "repeats"), [(500, 1), (500, 9), (501, 3)])
def test_large_k_has_no_empty_cluster_with_k_distinct_points(n_distinct, repeats):
    X = make_blobs(n_distinct, 3).repeat(repeats, axis=0)
    assert len(set(compute_squared_distances(X, solve_centers(X, 500)).argmin(axis=1))) == 500


@pytest.mark.parametrize("repeats", [1, 20])
def test_too_few_distinct_points_for_many_centers_warn(repeats):
    X = make_blobs(90, 3).repeat(repeats, axis=0)
    with pytest.warns(ConvergenceWarning, match="Only 90 distinct"):
        assert compute_true_cost(X, solve_centers(X, 500)) < 1e-20


def test_many_centers_under_the_cosine_metric_are_unit_vectors():
    model = BICO(450, metric="cosine", random_state=0).fit(make_blobs(5000, 8))
    np.testing.assert_allclose(np.linalg.norm(model.cluster_centers_, axis=1), 1)
    assert len(set(model.labels_)) == 450


def test_a_solve_reports_its_progress():
    fractions = []
    BICO(450).partial_fit(make_blobs(6000, 3))._get_solution(progress=fractions.append)
    assert len(fractions) > 3 and fractions == sorted(fractions) and fractions[-1] == 1


def test_grouped_center_search_is_bit_identical(monkeypatch):
    centers = make_problem(make_blobs(1100, 9, dtype=np.float32).repeat(2, axis=0)[1:]).points
    points = make_problem(make_blobs(3000, 9, dtype=np.float32)).points
    expected = BACKEND.distances.create_index(centers).find_nearest_center(points)
    monkeypatch.setattr(tuning, "CENTER_GROUP_BYTES", 1)
    np.testing.assert_array_equal(
        BACKEND.distances.create_index(centers).find_nearest_center(points)[:2], expected[:2]
    )
