import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from gpu_birch import BICO, Birch, StreamKMPlusPlus, load
from gpu_birch.estimators import bico
from gpu_birch.host.bico.sizes import compute_default_sizes
from tests.oracles import assert_conserves_moments, compute_true_cost, make_blobs

X = make_blobs(30_000, 8, k=60, dtype=np.float32)


def test_budget_per_center_decreases_with_k():
    budgets = [BICO(k)._check_params() / k for k in (8, 1024, 16_384, 2**20)]
    assert budgets == pytest.approx([50, 14.6, 6.4, 4.2], abs=0.05)
    with pytest.raises(ValueError, match="n_clusters"):
        BICO(2**20 + 1)._check_params()


def test_default_sizes_grow_smoothly_with_k():
    ks = np.geomspace(1, 2**20, 200).round().astype(int)
    sizes = np.array([compute_default_sizes(int(k)) for k in ks])
    growth = sizes[1:] / sizes[:-1]
    assert (growth >= 1).all() and (growth <= (ks[1:] / ks[:-1])[:, None] ** 1.2).all()
    assert (sizes.min(axis=1) > 0.5 * ks).all()
    assert compute_default_sizes(10**6).estimate_peak_bytes(32, np.dtype(np.float32), 10**6) < 6.73e9


@pytest.mark.parametrize("k", [100, 4096])
def test_larger_max_memory_gives_more_cfs_and_a_larger_sample(k):
    models = [BICO(k, max_memory=size).partial_fit(X[:1]) for size in ("200MB", "400MB", "4GB")]
    sizes = [(model._stream.settings.budget, model._stream.settings.sample_size) for model in models]
    assert (np.diff(sizes, axis=0) > 0).all()


def test_default_budget_respects_the_memory_limit(monkeypatch):
    monkeypatch.setattr(bico, "get_memory_limit", lambda: 4e9)
    budget = BICO(16_384).partial_fit(np.ones((1, 768), np.float32)).summary()["budget"]
    assert 2 * 16_384 <= budget < 2e9 / (16 * 768)


@pytest.mark.parametrize(("k", "n_features"), [(10, 256), (1000, 24)])
def test_max_memory_covers_rebuilding_and_solving(k, n_features):
    rows = make_blobs(100_000, n_features, k=50, dtype=np.float32)
    BICO(k).partial_fit(rows[:2000])._get_solution()  # Loads the kernels.
    tracemalloc.start()
    model = BICO(k, max_memory="150MB", random_state=0)
    for chunk in np.array_split(rows, 50):
        model.partial_fit(chunk)
    model._get_solution()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert model.summary()["n_rebuilds"] and 40e6 < peak < 150e6


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"max_memory": "lots"}, "such as '4GB'"),
        ({"max_memory": "1MB"}, "is insufficient.*require 10. MB"),
        ({"max_memory": "1GB", "coreset_size": 99}, "not both"),
        ({"scale": [1, 2]}, "each of the 8 features"),
        ({"scale": [-1] * 8}, "positive"),
        ({"scale": [1] * 8, "metric": "cosine"}, "cosine"),
    ],
)
def test_invalid_parameters_are_rejected(params, message):
    with pytest.raises(ValueError, match=message):
        BICO(**params).fit(X)


@pytest.mark.parametrize("estimator_type", [BICO, StreamKMPlusPlus])
def test_default_budget_increases_with_k(estimator_type):
    model = estimator_type(2, random_state=0).partial_fit(X[:3000])
    model.set_params(n_clusters=60).partial_fit(X[3000:])
    refitted_model = estimator_type(60, random_state=0).fit(X)
    assert model.summary()["budget"] == refitted_model.summary()["budget"]
    assert -model.score(X) < 1.02 * refitted_model.inertia_
    assert_conserves_moments(model.coreset_, X, rtol=1e-6)


@pytest.mark.parametrize("estimator_type", [BICO, StreamKMPlusPlus])
def test_k_above_the_coreset_limit_is_rejected(estimator_type):
    model = pickle.loads(pickle.dumps(estimator_type(2, random_state=0).partial_fit(X)))
    assert len(model.set_params(n_clusters=25).cluster_centers_) == 25
    model.set_params(n_clusters=1000)
    for _ in range(2):  # A few more rows increase the budget, but not the coreset's resolution.
        with pytest.raises(ValueError, match="k=1,000 is too large"):
            model.predict(X[:5])
        model.partial_fit(X[:5])
    lossless = estimator_type(2).partial_fit(X[:300]).set_params(n_clusters=200)
    assert len(lossless.cluster_centers_) == len(lossless.partial_fit(X[300:310]).cluster_centers_) == 200
    assert len(estimator_type(50, coreset_size=60).fit(X).cluster_centers_) == 50


def test_uint8_k_gives_the_default_budget():
    assert BICO(np.uint8(30)).partial_fit(X).summary()["budget"] == 1500


@pytest.mark.parametrize("branching_factor", [32, None])
def test_bounds_hold_for_distant_rows_with_small_weights(branching_factor):
    rows = np.r_[np.full((1, 2), 1e12), make_blobs(4000, 2, k=1)]
    model = BICO(2, half_life=100, branching_factor=branching_factor, random_state=0).partial_fit(rows)
    lower, upper = model.coreset_.cost_bounds(rows[1:3])
    assert lower <= compute_true_cost(rows, rows[1:3], np.exp2(-np.arange(len(rows))[::-1] / 100)) <= upper


@pytest.mark.parametrize("params", [{}, {"metric": "cosine"}, {"scale": np.arange(1, 9)}])
def test_centers_only_model_predicts_identically_without_a_coreset(params, tmp_path):
    full = BICO(5, init=X[:5], **params).fit(X)
    full.save(tmp_path / "small", centers_only=True)
    assert (tmp_path / "small").stat().st_size < 2000
    for small in (load(tmp_path / "small"), pickle.loads(pickle.dumps(load(tmp_path / "small")))):
        np.testing.assert_array_equal(small.transform(X), full.transform(X))
        assert full.has_summary_ and not small.has_summary_ and small.inertia_ == full.inertia_
        for method in (small.partial_fit, full.merge, small.merge):
            with pytest.raises(ValueError, match="centers_only=True"):
                method(X if method == small.partial_fit else small if method == full.merge else full)
        assert small.fit(X).has_summary_


def test_subclusters_are_not_saved_as_centers(tmp_path):
    with pytest.raises(ValueError, match="global_step='kmeans'"):
        Birch(threshold=9).fit(X[:300]).save(tmp_path / "small", centers_only=True)


def test_scale_is_equivalent_to_dividing_the_columns(tmp_path):
    scale = np.float32(2) ** np.arange(-4, 4, dtype=np.float32)
    X = make_blobs(9000, 8, k=60)
    raw, unscaled_model = X * scale, BICO(9, random_state=0).partial_fit(X)
    BICO(9, scale=scale, random_state=0).partial_fit(sparse.csr_array(raw)).save(tmp_path / "model")
    model = load(tmp_path / "model")
    np.testing.assert_array_equal(model.coreset_.cluster(4, 0), unscaled_model.coreset_.cluster(4, 0) * scale)
    assert model.coreset_.cost_bounds(raw[:3]) == pytest.approx(
        unscaled_model.coreset_.cost_bounds(X[:3]), 1e-4
    )
    for _ in range(2):
        np.testing.assert_array_equal(model.cluster_centers_, unscaled_model.cluster_centers_ * scale)
        np.testing.assert_array_equal(model.nearest(raw), unscaled_model.nearest(X))
        assert model.inertia_ == unscaled_model.inertia_
        model, unscaled_model = model.refine([raw]), unscaled_model.refine([X])
    with pytest.raises(ValueError, match="differ in scale"):
        model.merge(unscaled_model)


def test_scaling_neither_rounds_nor_copies_the_rows():
    rng = np.random.default_rng(0)
    rows = np.c_[1.7e9 + 256 * rng.integers(4, size=400_000), rng.normal(size=(400_000, 15))].astype(
        np.float32
    )
    scale = rows.std(axis=0, dtype=float)
    model = BICO(8, scale=scale).fit(rows[:3000])
    assert model.inertia_ == pytest.approx(
        compute_true_cost(rows[:3000] / scale, model.cluster_centers_ / scale)
    )
    tracemalloc.start()
    model.predict(rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * rows.nbytes  # A float64 copy would take `2 * rows.nbytes`.


def test_scale_series_index_must_match_the_columns():
    frame = pd.DataFrame(X[:500]).add_prefix("x")
    BICO(3, scale=frame.std()).fit(frame)
    with pytest.raises(ValueError, match="scale must equal the columns"):
        BICO(3, scale=frame.std()[::-1]).fit(frame)


def test_larger_k_keeps_the_budget_for_an_invalid_chunk_or_explicit_size():
    model = BICO(3).partial_fit(X[:999]).set_params(n_clusters=6)
    with pytest.raises(ValueError, match="NaN"):
        model.partial_fit(X[:9] * np.nan)
    assert model.summary()["budget"] == 150 and model.labels_.max() == 5
    assert model.set_params(n_clusters=2).labels_.max() == 1
    fixed_budget_model = (
        BICO(3, coreset_size=50).partial_fit(X[:999]).set_params(n_clusters=60).partial_fit(X[:9])
    )
    assert fixed_budget_model.summary()["budget"] == 50
