import numpy as np
import pytest
from scipy.spatial import KDTree
from sklearn.cluster import KMeans

from gpu_birch import BICO
from gpu_birch.estimators.snapshots import copy_sampled_rows
from gpu_birch.host import tuning
from gpu_birch.host.bico import training
from tests.oracles import (
    assert_conserves_moments,
    assert_same_coreset,
    compute_squared_distances,
    compute_true_cost,
    make_blobs,
)


def get_state_arrays(model):
    return model._stream.to_state()[1]


def get_sampled_rows(model):
    return copy_sampled_rows(model._stream).rows


def find_sampled_indices(model, X):
    return KDTree(X).query(get_sampled_rows(model))[1]


@pytest.fixture(params=["reinserted", "trained"])
def rebuild_mode(request, monkeypatch):
    monkeypatch.setattr(
        tuning, "MAX_BATCH_ROWS", 70
    )  # Forces a rebuild to relocate centroids in the sums matrix.
    if request.param == "trained":
        monkeypatch.setattr(training, "MIN_TRAINING_BUDGET", 0)
    return request.param


def test_complete_sample_maps_rows_to_cfs_across_rebuilds_and_merges(rebuild_mode):
    X, weights = make_blobs(2900, 5), np.random.default_rng(0).choice([0, 0.5, 1, 9], 2900)
    model, other = (BICO(3, coreset_size=300, random_state=0) for _ in range(2))
    model.partial_fit(X[:1500], sample_weight=weights[:1500])
    model.merge(other.partial_fit(X[1500:2500], sample_weight=weights[1500:2500]))
    arrays = get_state_arrays(model.partial_fit(X[2500:], sample_weight=weights[2500:]))
    np.testing.assert_allclose(get_sampled_rows(model), X[weights > 0], atol=1e-3)
    n_routers, coreset = np.count_nonzero(arrays["weights"] == 0), model.coreset_
    assert model.summary()["n_rebuilds"] > 2 and (n_routers > 0) == (rebuild_mode == "trained")
    for i in range(len(coreset)):
        members = arrays["sample_nodes"] == n_routers + i + 1
        rows, row_weights = X[weights > 0][members], arrays["sample_weights"][members]
        np.testing.assert_allclose(coreset.points[i], np.average(rows, 0, row_weights), atol=1e-12)
        assert coreset.sse[i] == pytest.approx(
            compute_true_cost(rows, [coreset.points[i]], row_weights), abs=1e-9
        )
    centers = X[:7]
    assert coreset.finest.cost(centers) == pytest.approx(compute_true_cost(X, centers, weights))


@pytest.mark.parametrize("half_life", [None, 3000])
def test_sample_is_invariant_to_chunking_and_serialization(rebuild_mode, half_life, tmp_path):
    from gpu_birch import load

    X, weights = make_blobs(12_000, 4, dtype=np.float32), np.random.default_rng(0).lognormal(size=12_000)
    single_chunk, chunked = (BICO(4, half_life=half_life, random_state=1) for _ in range(2))
    single_chunk.partial_fit(X, sample_weight=weights)
    for indices in np.array_split(np.arange(len(X)), 7):
        chunked.partial_fit(X[indices], sample_weight=weights[indices]).save(tmp_path / "model")
        chunked = load(tmp_path / "model")
    assert_same_coreset(single_chunk.coreset_, chunked.coreset_)
    assert_same_coreset(single_chunk.coreset_.finer, chunked.coreset_.finer)
    decayed_weights = weights * np.exp2(-np.arange(len(X))[::-1] / (half_life or np.inf))
    assert_conserves_moments(single_chunk.coreset_, X, decayed_weights)
    assert_conserves_moments(single_chunk.coreset_.finer, X, decayed_weights, rtol=1e-5)
    assert (
        single_chunk.summary()["n_sampled_rows"] == 1800
        and len(single_chunk.coreset_) == single_chunk.summary()["n_cfs"] <= 200
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("case", ["offset", "outliers", "distant clusters", "tiny", "huge"])
def test_encoding_error_is_small_relative_to_the_noise(rebuild_mode, case, dtype):
    X = np.random.default_rng(0).normal(size=(2500, 11))
    scale = {"tiny": 1e-12, "huge": 1e12}.get(case, 1)
    if case == "offset":
        X += 1e5
    elif case == "outliers":
        X[::500] = 1e9 * X[::500]  # The scaled rows include row 0.
    elif case == "distant clusters":
        X[::2] += 1e5
    X = (X * scale).astype(dtype)
    model = BICO(3, coreset_size=300, random_state=0).partial_fit(X)
    assert model.summary()["n_rebuilds"] > 1
    np.testing.assert_allclose(get_sampled_rows(model), X, rtol=np.finfo(dtype).eps, atol=5e-4 * scale)


def test_sparsely_sampled_cfs_are_not_expanded():
    model = BICO(4, random_state=0).partial_fit(make_blobs(30_000, 4))
    coreset = model.coreset_
    n_sampled = np.bincount(copy_sampled_rows(model._stream).cfs, minlength=len(coreset))
    is_expanded = (n_sampled >= 4) | ((n_sampled > 1) & (n_sampled > coreset.weights / 2))
    assert is_expanded.any() and (n_sampled[~is_expanded] > 1).any()
    np.testing.assert_array_equal(np.bincount(coreset.finer.origins), np.where(is_expanded, n_sampled, 1))
    np.testing.assert_allclose(np.bincount(coreset.finer.origins, coreset.finer.weights), coreset.weights)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("sample_exponents", lambda array: array + 2000),
        ("sample_exponents", lambda array: array - 2000),
        ("sample_codes", lambda array: array.astype(np.int32)),
        ("sample_codes", lambda array: array[1:]),
    ],
)
def test_invalid_codes_are_rejected(name, change):
    with BICO(2).partial_fit(make_blobs(500, 4))._stream.open_summary() as summary:
        values, arrays = summary.export_state()
        with pytest.raises(ValueError, match=name):
            summary.import_state(values, arrays | {name: change(arrays[name])})


def test_rows_are_drawn_in_proportion_to_their_weights():
    weights = np.repeat([1.0, 3.0, 0.0], 20_000)
    X = make_blobs(len(weights), 4)
    model = BICO(4, random_state=0).partial_fit(X, sample_weight=weights)
    np.testing.assert_allclose(
        np.bincount(find_sampled_indices(model, X) // 10_000) / 1800, [1 / 8, 1 / 8, 3 / 8, 3 / 8], 0.15
    )


def test_shards_with_equal_seeds_sample_different_indices():
    merged, X = BICO(1, random_state=0), make_blobs(10_000, 4)
    for shard in np.split(X, 20):
        merged.merge(BICO(1, random_state=0).partial_fit(shard))
    indices = find_sampled_indices(merged, X)
    assert len(indices) == 450 and len(set(indices % 500)) > 260 and np.bincount(indices // 500).min() > 5


def test_rejected_chunk_leaves_the_sample_unchanged(monkeypatch):
    monkeypatch.setattr(tuning, "MAX_BATCH_ROWS", 500)
    X = make_blobs(9000, 4)
    model = BICO(1, random_state=0).partial_fit(X[:1000])
    before, X[-1] = get_sampled_rows(model), np.nan
    with pytest.raises(ValueError, match="NaN"):
        model.partial_fit(X)
    np.testing.assert_array_equal(get_sampled_rows(model), before)


def test_overlapping_clusters_match_full_data_cost_and_sizes():
    X = make_blobs(60_000, 24, k=20, spread=0.5, dtype=np.float32)
    model = BICO(20, random_state=0).partial_fit(X)
    distances = compute_squared_distances(X, model.cluster_centers_)
    cost, sizes = distances.min(axis=1).sum(), np.bincount(distances.argmin(axis=1))
    assert cost < 1.007 * KMeans(20, random_state=0).fit(X).inertia_
    assert model.inertia_ == pytest.approx(cost, rel=0.01)
    finer = model.coreset_.finer
    estimates = np.bincount(finer.nearest(model.cluster_centers_)[0], finer.weights)
    assert np.median(np.abs(estimates / sizes - 1)) < 0.05


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_inertia_is_accurate_with_few_sampled_rows_per_center(metric):
    X = make_blobs(100_000, 64, k=30, spread=0.5, dtype=np.float32)
    model = BICO(250, coreset_size=1100, metric=metric, random_state=0).partial_fit(X)
    cost = -model.score(X)
    assert model.coreset_.finer.cost(model.cluster_centers_) < 0.955 * cost
    assert model.inertia_ == pytest.approx(cost, rel=0.04)


def test_small_distant_clusters_get_centers(rebuild_mode):
    X = make_blobs(40_000, 8, k=3, spread=3)
    X[5::4000] = np.eye(8)[[0, 1] * 5] * 1000
    centers = BICO(5, random_state=0).partial_fit(X).cluster_centers_
    assert compute_squared_distances(X[5::4000], centers).min(axis=1).max() < 1e-6


def test_sorted_stream_keeps_the_depth_bounded():
    X = np.c_[np.arange(30_000.0), make_blobs(30_000, 3, k=1)]
    summary = BICO(700, coreset_size=35_000, random_state=0).partial_fit(X).summary()
    assert summary["depth"] < 30 and summary["n_rebuilds"] == 0
