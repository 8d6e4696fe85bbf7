"""Merging, the cosine metric, weight decay, label stability and sparse rows."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.metrics.pairwise import cosine_distances

from gpu_birch import BICO, Coreset, load, read_chunks
from tests.estimators.factories import ESTIMATOR_FACTORIES, HALF_LIFE_FACTORIES, PARTITIONING_FACTORIES
from tests.oracles import (
    assert_conserves_moments,
    assert_same_coreset,
    compute_squared_distances,
    compute_true_cost,
    make_blobs,
)

X = make_blobs(12_000, 7)


@pytest.mark.parametrize("create_model", PARTITIONING_FACTORIES)
@pytest.mark.parametrize("split_index", [20, 5000])
def test_merge_conserves_weight_mean_and_sse(create_model, split_index):
    first, second = X[:split_index].astype(np.float32), X[split_index:] + 3
    model, other = create_model().partial_fit(first), create_model(size=500).partial_fit(second)
    before, all_rows = other.coreset_, np.concatenate([first, second])
    coreset = model.merge(other).coreset_
    assert_same_coreset(other.coreset_, before)
    assert_conserves_moments(coreset, all_rows, rtol=1e-7)
    lower, upper = coreset.cost_bounds(X[:4])
    assert lower <= compute_true_cost(all_rows, X[:4]) <= upper
    assert model.n_samples_seen_ == len(X) and len(coreset) <= 200


@pytest.mark.parametrize("create_model", ESTIMATOR_FACTORIES)
def test_sorted_shards_merge_to_the_single_streams_cost(create_model):
    merged = create_model(5, 1000)
    for shard in np.array_split(X[np.argsort(X[:, 0])], 64):
        merged.merge(create_model(5, 1000).partial_fit(shard))
    assert compute_true_cost(X, merged.cluster_centers_) <= 1.01 * create_model(5, 1000).fit(X).inertia_


@pytest.mark.parametrize("create_model", ESTIMATOR_FACTORIES)
def test_merge_rejects_a_copy_of_the_same_model(create_model, tmp_path):
    model = create_model().partial_fit(X[:500])
    model.save(tmp_path / "model")
    continued = pickle.loads(pickle.dumps(model)).partial_fit(X[500:900])
    for other in [model, load(tmp_path / "model"), continued, create_model().merge(model)]:
        with pytest.raises(ValueError, match="share up to 500 rows.*allow_repeats=True"):
            model.merge(other)
    assert model.merge(create_model().partial_fit(X[:500])).n_samples_seen_ == 1000


def test_allow_repeats_merges_a_model_with_itself():
    model = BICO(random_state=0).partial_fit(X)
    assert_conserves_moments(model.merge(model, allow_repeats=True).coreset_, np.r_[X, X])


def test_merge_rejects_models_that_read_overlapping_files(tmp_path):
    np.save(tmp_path / "first.npy", X[:3000])
    np.save(tmp_path / "second.npy", X[2500:5000][::-1])
    first, second = BICO(3).fit(read_chunks(tmp_path / "first.npy")), BICO(3)
    for chunk in read_chunks(tmp_path / "second.npy", chunk_bytes=20_000):
        second.partial_fit(chunk)
    with pytest.raises(ValueError, match="share about 500 rows"):
        first.merge(second)
    assert first.n_samples_seen_ == 3000


def test_merge_rejects_incompatible_models():
    frame = pd.DataFrame(X[:50, :2], columns=["a", "b"])
    model = BICO().fit(frame)
    for other, message in [
        (BICO().fit(X[:50]), "7 features"),
        (BICO().fit(frame[["b", "a"]]), "column names"),
        (BICO(metric="cosine").fit(frame), "metric"),
        (BICO(half_life=9).fit(frame), "half_life"),
        (BICO(), "not fitted yet"),
        (frame, "Cannot merge a DataFrame"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.merge(other)
    assert model.n_samples_seen_ == 50


@pytest.mark.parametrize("create_model", ESTIMATOR_FACTORIES)
def test_cosine_results_match_pairwise_cosine_distances(create_model):
    rows = X * np.random.default_rng(0).lognormal(0, 3, (len(X), 1))
    model = create_model(metric="cosine").fit(rows)
    table = cosine_distances(rows, model.cluster_centers_)
    np.testing.assert_allclose(np.linalg.norm(model.cluster_centers_, axis=1), 1)
    np.testing.assert_allclose(model.nearest(rows)[1], table.min(axis=1), atol=1e-12)
    np.testing.assert_array_equal(model.predict(rows), table.argmin(axis=1))
    assert -model.score(rows) == pytest.approx(table.min(axis=1).sum())
    assert model.inertia_ == pytest.approx(create_model(metric="cosine").fit(X).inertia_, rel=0.02)
    if create_model in PARTITIONING_FACTORIES:
        lower, upper = model.coreset_.cost_bounds(9 * model.cluster_centers_)
        assert lower <= model.inertia_ <= upper <= 1.3 * model.inertia_
    for n_rows in (2, 5000):
        with pytest.raises(ValueError, match="row 1 is zero"):
            model.partial_fit(X[:n_rows] * (np.arange(n_rows) != 1)[:, None])


def test_transform_returns_cosine_distances():
    model = BICO(metric="cosine").fit(X)
    np.testing.assert_allclose(model.transform(X), cosine_distances(X, model.cluster_centers_), atol=1e-12)


@pytest.mark.parametrize("create_model", HALF_LIFE_FACTORIES)
@pytest.mark.parametrize("half_life", [7.5, 1000])
def test_half_life_equals_exponential_weights(create_model, half_life, tmp_path):
    rows = X[:9001]
    single_chunk_model, model = (
        create_model(half_life=half_life).partial_fit(rows),
        create_model(half_life=half_life),
    )
    assert_conserves_moments(
        single_chunk_model.coreset_, rows, 0.5 ** (np.arange(len(rows))[::-1] / half_life), rtol=1e-5
    )
    for chunk in np.array_split(rows, 9):
        model.partial_fit(chunk[:1]).partial_fit(chunk[1:]).save(tmp_path / "model")
        model = load(tmp_path / "model")
    assert_same_coreset(model.coreset_, single_chunk_model.coreset_)


@pytest.mark.parametrize("create_model", HALF_LIFE_FACTORIES)
@pytest.mark.parametrize("tightness", [1, 100])
def test_decayed_cfs_are_evicted(create_model, tightness):
    new = make_blobs(60_000, 7, seed=5) / tightness + 40
    model = create_model(5, 500, half_life=600).partial_fit(X).partial_fit(new)
    assert compute_true_cost(new, model.cluster_centers_) <= 1.05 * create_model(5, 500).fit(new).inertia_
    assert compute_squared_distances(model.coreset_.points, new[:50]).min(axis=1).max() < 100 / tightness**2
    assert len(model.coreset_) > 50


@pytest.mark.parametrize("create_model", HALF_LIFE_FACTORIES)
def test_weights_do_not_overflow_after_thousands_of_half_lives(create_model):
    model = create_model(1, half_life=1).partial_fit(X).partial_fit(np.ones((3000, 7)))
    assert model.coreset_.weights.sum() == pytest.approx(2)
    np.testing.assert_allclose(model.cluster_centers_, 1)


@pytest.mark.parametrize("create_model", HALF_LIFE_FACTORIES)
def test_merge_uses_the_current_decayed_weights(create_model):
    first, second = (
        create_model(half_life=900).partial_fit(X[:5000]),
        create_model(half_life=900).partial_fit(X[5000:]),
    )
    weights = 0.5 ** (np.r_[np.arange(5000)[::-1], np.arange(7000)[::-1]] / 900)
    assert_conserves_moments(first.merge(second).coreset_, X, weights, rtol=1e-6)


@pytest.mark.parametrize("create_model", ESTIMATOR_FACTORIES)
def test_labels_are_stable_across_updates(create_model):
    model = create_model().partial_fit(X[:500])
    labels = model.predict(X[:500])
    for chunk in np.array_split(X[500:], 8):
        assert (model.partial_fit(chunk).predict(X[:500]) == labels).mean() > 0.98


def test_sparse_input_is_densified_in_batches():
    rows = sparse.random_array((60_000, 1000), density=0.002, format="csr", dtype=np.float32, rng=0)
    assert measure_peak_bytes(BICO(2, coreset_size=20).fit, rows) < 60_000 * 1000 * 4 / 2


def measure_peak_bytes(function, *args):
    function(*args)  # Warm up, so that compilation is not measured.
    tracemalloc.start()
    function(*args)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def test_transform_peak_memory_is_close_to_the_result_size():
    rows = make_blobs(400_000, 8, dtype=np.float32)
    assert measure_peak_bytes(BICO(20).fit(rows[:999]).transform, rows) < 1.5 * len(rows) * 20 * 4


def test_solving_few_high_dimensional_rows_has_bounded_memory():
    rows = make_blobs(20, 20_000)
    assert measure_peak_bytes(BICO(3).partial_fit(rows).coreset_.cluster, 3) < 8 * rows.nbytes


def test_memory_does_not_grow_with_the_stream():
    model, rng, peaks = BICO(5, random_state=0), np.random.default_rng(0), []
    BICO(5).partial_fit(X)
    tracemalloc.start()
    for n_chunks in (30, 120):
        for _ in range(n_chunks):
            model.partial_fit(rng.normal(size=(10_000, 7)))
        peaks.append(tracemalloc.get_traced_memory()[1])
    tracemalloc.stop()
    assert peaks[1] < 1.05 * peaks[0]


@pytest.mark.parametrize("create_model", ESTIMATOR_FACTORIES)
@pytest.mark.parametrize("value", [0, np.nan, np.inf])
def test_cosine_model_continues_after_an_invalid_row(create_model, value):
    model, invalid_rows = create_model(metric="cosine").partial_fit(X[:3000]), X[:3000].copy()
    invalid_rows[5] = value
    with pytest.raises(ValueError, match="row 5"):
        model.partial_fit(invalid_rows)
    assert_same_coreset(
        model.partial_fit(X[3000:6000]).coreset_, create_model(metric="cosine").fit(X[:6000]).coreset_
    )


def test_cosine_centers_of_low_norm_centroids_are_distinct_unit_vectors():
    points = np.array([[0.5, 0], [0, 1], [0.1, 0.995]])
    for seed in range(5):
        centers = Coreset(points, np.ones(3), np.array([0.75, 0, 0]), metric="cosine").cluster(3, seed)
        assert len(np.unique(centers, axis=0)) == 3
    zero_mean_model = BICO(1, coreset_size=1, metric="cosine").partial_fit([[1.0, 0], [-1, 0]])
    assert np.linalg.norm(
        zero_mean_model.cluster_centers_
    ) == 1 and zero_mean_model.inertia_ == pytest.approx(2)
