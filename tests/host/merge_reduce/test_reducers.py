from collections import Counter

import numpy as np
import pytest

from gpu_birch import Coreset
from gpu_birch.host.backends.cpu import CpuBackend
from gpu_birch.host.backends.records import Batch
from gpu_birch.host.merge_reduce import reducers
from tests.oracles import assert_conserves_moments, compute_true_cost, make_blobs


def make_batch(X, weights=None):
    weights = np.ones(len(X)) if weights is None else np.asarray(weights, float)
    return Batch(CpuBackend().to_device(X, X.dtype), weights, np.zeros(len(X)))


def build_tree_coreset(X, size, weights=None, seed=0):
    cfs = make_batch(X, weights)
    points, weights, sse = reducers.reduce_by_tree(cfs, cfs.points, size, np.random.default_rng(seed))
    return Coreset(points[:, : X.shape[1]], weights, sse)


def compute_naive_leaves(X, weights, size, rng):
    """Build the coreset tree naively, from the same random numbers."""

    def select_index(masses, remaining):
        index = min(np.searchsorted(np.cumsum(masses), remaining, "right"), len(masses) - 1)
        return index, remaining - np.sum(masses[:index])

    def compute_distances(rows, point):
        return np.square(X[rows] - X[point]).sum(axis=1)

    leaves = [(list(range(len(X))), select_index(weights, rng.random() * weights.sum())[0])]
    for uniform in rng.random(size)[1:]:
        costs = [weights[rows] * compute_distances(rows, point) for rows, point in leaves]
        leaf, remaining = select_index([cost.sum() for cost in costs], uniform * sum(map(np.sum, costs)))
        rows, old = leaves[leaf]
        new, n_moved = rows[select_index(costs[leaf], remaining)[0]], 0
        for index in np.flatnonzero(compute_distances(rows, new) < compute_distances(rows, old)):
            rows[index], rows[n_moved] = rows[n_moved], rows[index]
            n_moved += 1
        leaves[leaf] = rows[n_moved:], old
        leaves.append((rows[:n_moved], new))
    return [rows for rows, _ in leaves]


@pytest.mark.parametrize("size", [1, 2, 7, 32])
def test_tree_equals_the_oracle(size):
    X, weights = make_blobs(203, 5), np.random.default_rng(1).lognormal(size=203)
    coreset = build_tree_coreset(X, size, weights)
    leaves = compute_naive_leaves(X, weights, size, np.random.default_rng(0))
    np.testing.assert_allclose(coreset.points, [np.average(X[rows], 0, weights[rows]) for rows in leaves])
    assert_conserves_moments(coreset, X, weights)


def test_tree_draws_by_weight_and_squared_distance():
    X, weights = np.array([[0.0], [1.0], [-2.0]]), [1e9, 12, 1]
    split_counts = Counter(build_tree_coreset(X, 2, weights, seed).points[1, 0] for seed in range(400))
    assert split_counts[1.0] / 400 == pytest.approx(12 / (12 + 4), abs=0.06)


def test_tree_keeps_few_distinct_rows_exactly():
    rng = np.random.default_rng(0)
    X = rng.random((9, 3), np.float32)[rng.integers(9, size=500)]
    coreset, (rows, counts) = build_tree_coreset(X, 50), np.unique(X, axis=0, return_counts=True)
    order = np.lexsort(coreset.points.T[::-1])
    np.testing.assert_array_equal(coreset.points[order], rows)
    np.testing.assert_array_equal(coreset.weights[order], counts)


def test_tree_splits_equidistant_rows_evenly():
    assert build_tree_coreset(np.eye(256), 32).weights.max() <= 64


def test_sensitivity_sampling_is_unbiased():
    X, weights = make_blobs(300, 3), np.random.default_rng(1).lognormal(size=300)
    cfs, centers = make_batch(X, weights), X[:2]
    samples = [reducers.reduce_by_sensitivity(cfs, 20, 3, np.random.default_rng(seed)) for seed in range(400)]
    for estimates, expected in [
        (
            [compute_true_cost(s.points[:, :3], centers, s.weights) for s in samples],
            compute_true_cost(X, centers, weights),
        ),
        ([s.weights.sum() for s in samples], weights.sum()),
    ]:
        assert abs(np.mean(estimates) - expected) < 4 * np.std(estimates) / 20 < 0.05 * expected
    assert {len(np.unique(sample.points, axis=0)) for sample in samples} == {20}


def test_sensitivity_sampling_retains_outliers_and_high_weight_rows_unscaled():
    X, weights = make_blobs(2000, 3), np.ones(2000)
    X[7], weights[9] = 1e4, 1e6
    sample = reducers.reduce_by_sensitivity(make_batch(X, weights), 50, 5, np.random.default_rng(0))
    for row in (7, 9):
        assert sample.weights[(sample.points[:, :3] == X[row]).all(axis=1)].tolist() == [weights[row]]


def test_sensitivity_sampling_weights_identical_rows_equally():
    sample = reducers.reduce_by_sensitivity(make_batch(np.ones((100, 2))), 10, 3, np.random.default_rng(0))
    np.testing.assert_allclose(sample.weights, [10] * 10)
