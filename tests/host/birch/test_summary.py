import math

import numpy as np
import pytest

from gpu_birch import Birch
from gpu_birch.host.backends.cpu import CpuBackend
from gpu_birch.host.birch.summary import BirchSummary, Settings
from gpu_birch.host.input_buffer import InputBuffer
from gpu_birch.host.runtime import memory
from tests.oracles import (
    assert_conserves_moments,
    assert_same_coreset,
    compute_moments,
    compute_true_cost,
    make_blobs,
)


def fit_tree(X, sample_weight=None, **params):
    return Birch(**{"n_clusters": None, "compute_labels": False} | params).partial_fit(X, None, sample_weight)


def compute_naive_cfs(X, weights, threshold, criterion):
    """Run BIRCH with a single leaf, recomputing every CF from its rows."""
    groups = [[0]]
    for row in range(1, len(X)):
        before = [compute_moments(X[group], weights[group]) for group in groups]
        after = [compute_moments(X[[*group, row]], weights[[*group, row]]) for group in groups]
        if criterion == "variance":
            closest = np.argmin([new[2] - old[2] for old, new in zip(before, after, strict=True)])
        else:
            closest = np.argmin([np.linalg.norm(mean - X[row]) for _, mean, _ in before])
        if after[closest][2] / after[closest][0] <= threshold**2:
            groups[closest].append(row)
        else:
            groups.append([row])
    return zip(*(compute_moments(X[group], weights[group]) for group in groups), strict=True)


@pytest.mark.parametrize("criterion", ["distance", "variance"])
@pytest.mark.parametrize("seed", range(2))
def test_weighted_insertion_follows_the_naive_rule(criterion, seed):
    X, weights = make_blobs(120, 3, seed=seed), np.random.default_rng(seed).lognormal(size=120)
    coreset = fit_tree(X, weights, threshold=1.2, criterion=criterion).coreset_
    for actual, expected in zip(
        (coreset.weights, coreset.points, coreset.sse),
        compute_naive_cfs(X, weights, 1.2, criterion),
        strict=True,
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-12)


def test_criteria_differ_for_cfs_of_unequal_weight():
    X, weights = [[0.0], [10.0], [4.5]], [100, 1, 1]
    assert fit_tree(X[:2], weights[:2], threshold=0.9).partial_fit(X[2:]).coreset_.weights.tolist() == [
        101,
        1,
    ]
    model = fit_tree(X[:2], weights[:2], threshold=0.9, criterion="variance")
    assert model.partial_fit(X[2:]).coreset_.weights.tolist() == [100, 1, 1]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("params", [{"threshold": 0.7}, {"threshold": 0, "max_subclusters": 150}])
def test_node_sizes_radii_and_moments_are_valid(params, dtype):
    X = make_blobs(5000, 3, dtype=dtype)
    model = fit_tree(X, branching_factor=9, **params)
    coreset, sizes = model.coreset_, model._stream.to_state()[1]["node_sizes"]
    assert 1 <= sizes.min() <= sizes.max() <= 9
    assert np.sqrt(coreset.sse / coreset.weights).max() <= model.summary()["threshold"]
    assert_conserves_moments(coreset, X)


def test_small_updates_accumulate_far_from_the_origin():
    X = np.full((20_001, 1), 1e8 + 1)
    X[0] = 1e8
    coreset = fit_tree(X, [1e9] + [1] * 20_000).coreset_
    assert coreset.points[0, 0] - 1e8 == pytest.approx(2e-5, rel=1e-3)


@pytest.mark.parametrize("branching_factor", [2, 3, 50])
@pytest.mark.parametrize(
    "X",
    [
        np.arange(20_000.0)[:, None],
        make_blobs(20_000, 2),
        np.eye(300),
        0.7 ** np.arange(600.0)[:, None] * 1e90,
    ],
    ids=["sorted", "random", "equidistant", "geometric"],
)
def test_tree_height_and_size_are_bounded_at_a_small_threshold(X, branching_factor):
    model = fit_tree(X, threshold=1e-9, branching_factor=branching_factor)
    assert len(model.coreset_) == len(X)
    assert model.summary()["depth"] <= 2 * math.log2(len(X)) + 10
    assert len(model._stream.to_state()[1]["weights"]) <= 2.1 * len(X) + 100


@pytest.mark.parametrize("branching_factor", [2, 5])
def test_splits_with_many_duplicates_conserve_moments(branching_factor):
    rng = np.random.default_rng(0)
    X = rng.random((40, 2), np.float32)[rng.integers(40, size=4000)]
    coreset = fit_tree(X, threshold=0, branching_factor=branching_factor).coreset_
    assert 40 <= len(coreset) < 120
    assert not coreset.sse.any()
    assert_conserves_moments(coreset, X)


def test_node_with_zero_pairwise_distances_splits():
    X = np.arange(30, dtype=np.float32)[:, None] * np.float32(1e-30)  # The squared distances underflow to 0.
    np.testing.assert_array_equal(np.sort(fit_tree(X, threshold=0, branching_factor=3).coreset_.points, 0), X)


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_max_subclusters_adapts_the_threshold_to_the_data_scale(scale):
    X = make_blobs(8000, 4) * scale
    model = fit_tree(X, threshold=0, max_subclusters=300, n_clusters=5, global_step="kmeans", random_state=0)
    assert 150 <= len(model.coreset_) <= 300
    assert model.history_[:, 1].max() <= 300
    assert compute_true_cost(X, model.cluster_centers_) < 1.02 * X.size * scale**2


@pytest.mark.parametrize("criterion", ["distance", "variance"])
def test_rebuild_retains_half_the_budget_in_high_dimensions(criterion):
    X = np.random.default_rng(0).normal(size=(3000, 200))
    model = fit_tree(X, threshold=0, max_subclusters=200, criterion=criterion)
    assert 100 <= len(model.coreset_) <= 200
    assert_conserves_moments(model.coreset_, X)


@pytest.mark.parametrize("budget", [1, 2, 3])
def test_minimal_budgets_are_enforced(budget):
    X = make_blobs(300, 2)
    coreset = fit_tree(X, threshold=0, max_subclusters=budget).coreset_
    assert len(coreset) <= budget
    assert_conserves_moments(coreset, X)


def test_merge_takes_the_larger_threshold():
    X = make_blobs(2000, 2)
    model = fit_tree(X[:1000], threshold=0.3).merge(fit_tree(X[1000:], threshold=0.6))
    assert model.summary()["threshold"] == pytest.approx(0.6)
    assert_conserves_moments(model.coreset_, X)


def test_exceeding_the_memory_limit_raises_and_leaves_the_tree_unchanged(monkeypatch):
    X = np.random.default_rng(0).random((3000, 4000))
    model = fit_tree(X[:10])
    before = model.coreset_
    monkeypatch.setattr(memory, "_MAX_UNCHECKED_BYTES", 0)
    monkeypatch.setattr(memory, "get_memory_limit", lambda: 1 << 26)
    with pytest.raises(MemoryError, match="GB.*max_subclusters, or project"):
        model.partial_fit(X)
    assert_same_coreset(model.coreset_, before)


def make_setter(index, value):
    def set_value(array):
        array[index] = value
        return array

    return set_value


@pytest.mark.parametrize(
    ("name", "corrupt"),
    [
        ("node_sizes", make_setter(0, 0)),
        ("node_sizes", make_setter(-1, 1000)),
        ("node_sizes", lambda sizes: sizes[:-1]),
        ("node_sizes", lambda sizes: np.ones(sizes.sum(), sizes.dtype)),
        ("node_sizes", lambda sizes: sizes[:0]),
        ("leaf_order", make_setter(slice(2), 0)),
        ("leaf_order", make_setter(0, 10**6)),
        ("leaf_order", lambda order: order[:0]),
        ("weights", make_setter(3, 0)),
        ("sse", make_setter(-1, -1)),
        ("centroids", make_setter(0, np.nan)),
        ("centroids", make_setter(0, 1e300)),
        ("residuals", lambda residuals: residuals[:, :1]),
    ],
)
def test_invalid_state_is_rejected(name, corrupt):
    def create_summary():
        return BirchSummary(CpuBackend(), 2, np.dtype(float), Settings(None, 0.3, 4, "distance"))

    summary = create_summary()
    InputBuffer(summary, normalize=False).add_chunk(make_blobs(300, 2), None, may_buffer=False)
    values, arrays = summary.export_state()
    create_summary().import_state(values, arrays)
    with pytest.raises(ValueError, match=r"CF|node|array"):
        create_summary().import_state(values, arrays | {name: corrupt(arrays[name])})
