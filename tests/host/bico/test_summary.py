import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_birch import BICO, limit_threads
from gpu_birch.host import tuning
from gpu_birch.host.backends.cpu import CpuBackend
from gpu_birch.host.bico.tree import Tree
from gpu_birch.kernels.rules import UNLIMITED
from tests.oracles import NaiveBico, assert_conserves_moments, compute_squared_distances, make_blobs


@pytest.fixture(params=["one thread", "threads", "rounds"])
def execution_mode(request, monkeypatch):
    """Force even small batches through the parallel path, and optionally through the GPU's rebuild."""
    for name in ("WORK_PER_THREAD", "WORK_PER_BATCH", "MIN_PARALLEL_BATCH_WORK"):
        monkeypatch.setattr(tuning, name, 1)
    if request.param == "rounds":
        monkeypatch.setattr(CpuBackend.tree, "min_rebuild_values", 1)
    with limit_threads(1 if request.param == "one thread" else 3):
        yield


def assert_equals_oracle(X, weights, budget, max_children, threshold=0.0):
    model = BICO(
        1, coreset_size=budget, branching_factor=max_children, initial_threshold=threshold, random_state=3
    )
    model.partial_fit(X, sample_weight=weights)
    oracle = NaiveBico(budget, max_children, seed=3, threshold=threshold)
    for point, weight in zip(X, weights, strict=True):
        oracle.add_point(point, weight)
    header, arrays = model._stream.to_state()
    stored_ids = {id(node): index + 1 for index, node in enumerate(oracle.nodes)}
    assert arrays["parents"].tolist() == [stored_ids.get(id(node.parent), 0) for node in oracle.nodes]
    assert header["summary"]["threshold"] == pytest.approx(oracle.threshold)
    assert header["summary"]["n_rebuilds"] == oracle.n_rebuilds
    coreset = model.coreset_
    for i, node in enumerate(oracle.nodes):
        mean, weight, sse = node.compute_cf()
        np.testing.assert_allclose(arrays["references"][i], node.reference, atol=1e-9)
        np.testing.assert_allclose(
            [*coreset.points[i], coreset.weights[i], coreset.sse[i]], [*mean, weight, sse], atol=1e-7
        )
    return oracle


@pytest.mark.parametrize(("max_children", "n_features"), [(32, 2), (32, 19), (3, 9), (None, 2), (None, 9)])
def test_batch_insertion_equals_sequential_insertion(execution_mode, max_children, n_features):
    X = make_blobs(2500, n_features)
    weights = np.random.default_rng(1).choice([0, 0.5, 1, 1, 7], len(X))
    assert assert_equals_oracle(X, weights, 120, max_children).n_rebuilds >= 2


def test_drift_rebuilds_without_raising_the_threshold(execution_mode):
    X = np.random.default_rng(0).normal(size=(4000, 3))
    X[:, 0] += np.arange(len(X)) / 5
    assert assert_equals_oracle(X, np.ones(len(X)), 150, 2).n_depth_rebuilds


def test_path_above_the_candidate_limit_equals_the_oracle(execution_mode):
    """High-weight rows build a long path below the threshold, so every node is a candidate for later rows."""
    X = np.random.default_rng(0).normal(size=(1500, 2))
    weights = np.where(np.arange(len(X)) < 300, 1e7, 1e5)
    oracle = assert_equals_oracle(X, weights, 2000, None, threshold=3e7)
    assert max(node.depth for node in oracle.nodes) > 16


@given(st.integers(0, 10**6), st.integers(1, 40), st.sampled_from([2, 5, 32, None]), st.integers(1, 10))
def test_small_trees_equal_the_oracle(seed, budget, max_children, n_features):
    X = make_blobs(150, n_features, seed=seed)
    assert_equals_oracle(X, np.ones(len(X)), budget + 2, max_children)


@pytest.mark.parametrize("max_children", [32, 4, None])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_invariants_hold_after_every_chunk(max_children, dtype):
    model = BICO(3, coreset_size=150, branching_factor=max_children, random_state=0)
    for chunk in np.array_split(make_blobs(20_000, 4, dtype=dtype), 20):
        header, arrays = model.partial_fit(chunk)._stream.to_state()
        threshold, parents = header["summary"]["threshold"], arrays["parents"]
        assert len(parents) <= 150
        assert (arrays["spreads"] + arrays["inherited_sse"]).max() <= threshold * (1 + 1e-5)
        assert np.bincount(parents).max() <= (max_children or np.inf)
    depths = [0]
    for parent in parents:
        depths.append(depths[parent] + 1)
    for parent in set(parents.tolist()) if max_children is None else ():
        siblings = arrays["references"][parents == parent]
        distances = compute_squared_distances(siblings, siblings)[np.triu_indices(len(siblings), 1)]
        assert (distances > threshold / 2 ** (depths[parent] + 4) * (1 - 1e-5)).all()


def test_sufficient_initial_threshold_is_unchanged_and_allocation_is_lazy():
    X = make_blobs(50_000, 2)
    model = BICO(5, coreset_size=2**24, branching_factor=None, initial_threshold=20.0).partial_fit(X)
    summary = model.summary()
    assert (summary["threshold"], summary["n_rebuilds"]) == (20.0, 0)
    assert model._stream._summary.rebuild_if_needed().capacity < 2**21
    assert_conserves_moments(model.coreset_, X)


@pytest.mark.parametrize("max_children", [32, None])
@pytest.mark.parametrize("distribution", ["outliers", "duplicates", "heavy tails"])
def test_rebuild_retains_a_quarter_of_the_budget(distribution, max_children):
    X, rng = make_blobs(6000, 6), np.random.default_rng(0)
    if distribution == "outliers":
        X[:30] *= 1e6
    elif distribution == "duplicates":
        X[:3000] = X[0]
    else:
        X *= rng.lognormal(0, 2, (len(X), 1))
    model = BICO(5, coreset_size=400, branching_factor=max_children, random_state=0).partial_fit(X)
    assert model.history_[-1, 1] >= 100


def test_array_reallocation_preserves_the_coreset(monkeypatch):
    X = make_blobs(30_000, 3)
    expected = BICO(50, random_state=0).partial_fit(X).coreset_
    monkeypatch.setattr(tuning, "INITIAL_TREE_BYTES", 1)
    model = BICO(50, random_state=0)
    for chunk in np.array_split(X, 40):
        model.partial_fit(chunk)
    np.testing.assert_array_equal(model.coreset_.points, expected.points)


@pytest.mark.parametrize("scale", [2.0**-200, 2.0**200])
def test_tree_is_invariant_to_weight_scale(scale):
    X = make_blobs(20_000, 6)
    unscaled, scaled = (BICO(3, random_state=0).partial_fit(X, sample_weight=s).coreset_ for s in (1, scale))
    np.testing.assert_array_equal(scaled.weights / scale, unscaled.weights)


@pytest.mark.parametrize("seed", range(5))
def test_small_budget_retains_at_least_k_cfs(seed):
    model = BICO(7, coreset_size=20, random_state=seed)
    for chunk in np.array_split(make_blobs(5000, 3, k=3, seed=seed, spread=50), 50):
        assert len(model.partial_fit(chunk).coreset_) >= 7


def test_subnormal_weights_are_treated_as_zero():
    weights = np.resize([1, 1e-320], 999)
    assert np.isfinite(BICO(3).fit(make_blobs(999, 2), sample_weight=weights).coreset_.points).all()


def test_degenerate_tree_bounds_the_searched_row_count(monkeypatch):
    row_counts, search = [], Tree._search_subtrees

    def count_searched_rows(tree, batch, segments, target_nodes, is_routed):
        row_counts.append(len(segments.members) * (tree.max_excess_depth < UNLIMITED))
        search(tree, batch, segments, target_nodes, is_routed)

    monkeypatch.setattr(Tree, "_search_subtrees", count_searched_rows)
    model = BICO(1, coreset_size=10**4, branching_factor=4, random_state=0).partial_fit(
        np.arange(10_000.0)[:, None]
    )
    assert model.summary()["n_rebuilds"] > 2
    assert sum(row_counts) < 2 * 10_000


@pytest.mark.parametrize("seed", range(6))
def test_rebuild_in_rounds_equals_rebuild_by_search(seed, monkeypatch):
    """Covers nodes with many children, ties from duplicate rows, and a merge that exceeds the budget."""
    rng = np.random.default_rng(seed)
    X = make_blobs(6000, int(rng.choice([1, 5, 70])), k=60, seed=seed, dtype=np.float32).round(seed % 2 * 3)
    params = {"coreset_size": 300, "half_life": 2000 if seed > 3 else None, "random_state": 0}

    def fit_merged_state():
        first, second = (BICO(2, **params).partial_fit(half) for half in np.split(X, 2))
        return first.merge(second).partial_fit(X[:500])._stream.to_state()[1]

    expected = fit_merged_state()
    monkeypatch.setattr(CpuBackend.tree, "min_rebuild_values", 1)
    monkeypatch.setattr(tuning, "MIN_PARALLEL_BATCH_WORK", 1)
    monkeypatch.setattr(tuning, "WORK_PER_THREAD", 1)
    for name, array in fit_merged_state().items():
        if name != "history":
            np.testing.assert_array_equal(array, expected[name], name)
