from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.cluster import KMeans
from sklearn.datasets import load_wine
from sklearn.exceptions import ConvergenceWarning

from gpu_birch import Coreset
from gpu_birch.host import tuning
from gpu_birch.host.backends.cpu import CpuBackend
from gpu_birch.host.backends.grouping.means import WeightedPoints
from gpu_birch.host.kmeans.lloyd import run_lloyd
from gpu_birch.host.kmeans.problem import KMeansProblem
from tests.oracles import compute_squared_distances, compute_true_cost, make_blobs


def solve_centers(points, k, weights=None, seed=0):
    weights = np.ones(len(points)) if weights is None else weights
    return Coreset(points, weights, np.zeros(len(points))).cluster(k, seed)


def run_lloyd_on_blobs(seed, k):
    X, backend = make_blobs(600, 8, k=9, seed=seed, spread=2), CpuBackend()
    weights = np.random.default_rng(seed).uniform(0.1, 5, len(X))
    problem = KMeansProblem.load(WeightedPoints(backend, backend.to_device(X, X.dtype), weights))
    with mock.patch.object(tuning, "WORK_FOR_BOUNDS", 0 if seed % 4 else 10**9):
        partition = run_lloyd(problem, problem.steps.assign_points(problem.steps.points[:k]), tolerance=0)
    np.testing.assert_array_equal(
        partition.labels, compute_squared_distances(X, partition.centers).argmin(axis=1)
    )
    return X, weights, partition


@given(st.integers(0, 10**6), st.integers(2, 30))
def test_bounds_do_not_change_lloyd_iterations(seed, k):
    with mock.patch("gpu_birch.host.kmeans.lloyd._MOMENTUM", 0):
        X, weights, partition = run_lloyd_on_blobs(seed, k)
    expected = KMeans(k, init=X[:k], tol=0, algorithm="lloyd").fit(X, sample_weight=weights)
    # scikit-learn relocates an empty center immediately; this solver does it later.
    if len(set(partition.labels)) == k:
        np.testing.assert_allclose(partition.centers, expected.cluster_centers_, atol=1e-9)


@given(st.integers(0, 10**6), st.integers(2, 30))
def test_centers_with_momentum_converge_to_their_means(seed, k):
    X, weights, partition = run_lloyd_on_blobs(seed, k)
    for label in set(partition.labels):
        members = partition.labels == label
        np.testing.assert_allclose(partition.centers[label], np.average(X[members], 0, weights[members]))
    assert compute_true_cost(X, partition.centers, weights) < compute_true_cost(X, X[:k], weights)


def test_a_chain_of_clusters_converges_to_equal_spacing():
    X = np.linspace(0, 1000, 1000)[:, None]
    best = compute_true_cost(X, np.arange(25, 1000, 50)[:, None])
    assert (
        np.mean([compute_true_cost(X, solve_centers(X, 20, seed=seed)) for seed in range(5)]) < 1.005 * best
    )


def test_local_search_runs_on_small_problems():
    """Without the search, the cost from Ward's seeds is 3.7% higher."""
    X = load_wine().data
    assert (
        compute_true_cost(X, solve_centers(X, 3))
        < 1.001 * KMeans(3, n_init=20, random_state=0).fit(X).inertia_
    )


def test_the_local_search_finds_every_cell_of_a_grid():
    grid = 6.0 * np.stack(np.meshgrid(range(8), range(8)), axis=-1).reshape(-1, 2)
    X = np.repeat(grid, 40, axis=0) + np.random.default_rng(0).normal(size=(64 * 40, 2))
    for seed in range(3):
        assert compute_true_cost(X, solve_centers(X, 64, seed=seed)) <= compute_true_cost(X, grid)


@given(st.integers(0, 10**6), st.integers(1, 25), st.integers(0, 3))
def test_k_distinct_points_give_k_clusters(seed, k, n_extra):
    rng = np.random.default_rng(seed)
    distinct = rng.normal(size=(k + n_extra, 2)) * rng.lognormal(0, 4, (k + n_extra, 1))
    X = np.repeat(distinct, rng.integers(1, 30, k + n_extra), axis=0)
    centers = solve_centers(X, k, rng.lognormal(0, 12, len(X)), seed)
    assert len(set(compute_squared_distances(X, centers).argmin(axis=1))) == k


def test_too_few_distinct_points_warn():
    with pytest.warns(ConvergenceWarning, match="Only 2 distinct"):
        centers = solve_centers(np.array([[0.0], [1.0], [1.0], [0.0]]), 3)
    assert centers.shape == (3, 1) and set(centers.ravel()) == {0, 1}


def test_centers_are_weighted_means():
    X = make_blobs(900, 3, spread=20)
    weights = np.random.default_rng(0).uniform(0, 9, len(X))
    centers = solve_centers(X, 5, weights)
    labels = compute_squared_distances(X, centers).argmin(axis=1)
    means = [np.average(X[labels == i], axis=0, weights=weights[labels == i]) for i in range(5)]
    np.testing.assert_allclose(centers, means)


@pytest.mark.parametrize("k", [0, -1, 2.5, 10**9])
def test_invalid_k_is_rejected(k):
    with pytest.raises(ValueError, match="k must be"):
        solve_centers(np.eye(3), k)
