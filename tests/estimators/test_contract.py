"""Invariants of every estimator."""

import pickle
import pickletools
import re

import numpy as np
import pytest
from ml_dtypes import bfloat16
from scipy import sparse
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning

from gpu_birch import BICO, StreamKMPlusPlus, limit_threads, load
from gpu_birch.host import tuning
from tests.estimators.factories import ESTIMATOR_FACTORIES, PARTITIONING_FACTORIES
from tests.oracles import (
    assert_conserves_moments,
    assert_same_coreset,
    compute_squared_distances,
    compute_true_cost,
    make_blobs,
)

X = make_blobs(6000, 11, dtype=np.float32)
WEIGHTS = np.random.default_rng(0).choice([0, 0.25, 1, 30], len(X))


@pytest.fixture(params=ESTIMATOR_FACTORIES)
def create_model(request):
    return request.param


@pytest.fixture(params=PARTITIONING_FACTORIES)
def create_partitioning_model(request):
    return request.param


@pytest.mark.parametrize("chunk_rows", [1, 7, 513, 2999])
def test_coreset_is_independent_of_chunking_and_reads(create_model, chunk_rows):
    model = create_model()
    for index, start in enumerate(range(0, len(X), chunk_rows)):
        model.partial_fit(X[start : start + chunk_rows], sample_weight=WEIGHTS[start : start + chunk_rows])
        if index % (700 // chunk_rows + 1) == 0:
            assert len(model.coreset_) <= model.n_samples_seen_
    assert_same_coreset(model.coreset_, create_model().partial_fit(X, sample_weight=WEIGHTS).coreset_)


@pytest.mark.parametrize("n_threads", [2, 5])
def test_result_is_independent_of_thread_count_and_batch_size(create_model, n_threads, monkeypatch):
    with limit_threads(1):
        expected = create_model().fit(X)
    for name in ("WORK_PER_THREAD", "WORK_PER_BATCH", "MIN_PARALLEL_BATCH_WORK"):
        monkeypatch.setattr(tuning, name, 1000)
    monkeypatch.setattr(tuning, "MAX_BATCH_ROWS", 1001)
    monkeypatch.setattr(tuning, "VALUES_PER_CALL", 500)
    with limit_threads(n_threads):
        model = create_model().fit(X)
    assert_same_coreset(model.coreset_, expected.coreset_)
    np.testing.assert_array_equal(model.cluster_centers_, expected.cluster_centers_)


@pytest.mark.parametrize("is_solved", [False, True])
@pytest.mark.parametrize("serialization", ["file", "pickle"])
def test_restored_model_continues_identically(create_model, serialization, is_solved, tmp_path):
    model = create_model(random_state=np.random.RandomState(0))
    model = model.fit(X[:2500]) if is_solved else model.partial_fit(X[:2500]).partial_fit(X[2500:2503])
    model.save(tmp_path / "model")
    restored = load(tmp_path / "model") if serialization == "file" else pickle.loads(pickle.dumps(model))
    if is_solved:
        np.testing.assert_array_equal(restored.labels_, model.labels_)
        assert restored.inertia_ == model.inertia_
    for estimator in (model, restored):
        estimator.partial_fit(X[2503:])
    assert_same_coreset(restored.coreset_, model.coreset_)
    np.testing.assert_array_equal(restored.cluster_centers_, model.cluster_centers_)
    assert restored.summary() == model.summary()


def test_coreset_conserves_weight_mean_and_sse(create_partitioning_model):
    assert_conserves_moments(
        create_partitioning_model().partial_fit(X, sample_weight=WEIGHTS).coreset_, X, WEIGHTS, rtol=1e-7
    )


def test_labels_distances_and_cost_match_the_centers(create_model):
    model = create_model().fit(X, sample_weight=WEIGHTS)
    table, cost = (
        compute_squared_distances(X, model.cluster_centers_),
        compute_true_cost(X, model.cluster_centers_, WEIGHTS),
    )
    labels, distances = model.nearest(X)
    for actual in (model.labels_, model.predict(X), labels):
        np.testing.assert_array_equal(actual, table.argmin(axis=1))
    np.testing.assert_allclose(distances**2, table.min(axis=1), rtol=1e-5)
    assert [model.inertia_, -model.score(X, sample_weight=WEIGHTS)] == pytest.approx([cost, cost])
    model.partial_fit(X[:1])
    assert model.inertia_ == pytest.approx(model.coreset_.finest.cost(model.cluster_centers_))
    np.testing.assert_array_equal(model.labels_, model.predict(X[:1]))


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_labels_use_a_copy_of_the_last_chunk(create_model, metric):
    model, chunk = create_model(metric=metric).partial_fit(X[:3000]), X[3000:3100].copy()
    model.partial_fit(chunk)
    chunk[:] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        model.partial_fit(chunk)
    assert not model._is_solved
    np.testing.assert_array_equal(model.labels_, model.predict(X[3000:3100]))
    assert not hasattr(model.merge(create_model(metric=metric).partial_fit(X)), "labels_")


@pytest.mark.parametrize(("shift", "scale"), [(0, 1), (1e9, 1), (0, 1e12), (0, 1e-12)])
def test_cost_matches_kmeans_at_any_offset_and_scale(create_model, shift, scale):
    rows = make_blobs(8000, 6, k=8, spread=3)
    centers = (create_model(8, 800).fit(rows * scale + shift).cluster_centers_ - shift) / scale
    assert compute_true_cost(rows, centers) <= 1.02 * KMeans(8, n_init=3, random_state=0).fit(rows).inertia_


@pytest.mark.parametrize("total", [2**24, 2**32])
def test_large_weights_are_summed_exactly(create_partitioning_model, total):
    model = (
        create_partitioning_model(1)
        .partial_fit(X[:1], sample_weight=[total])
        .partial_fit(np.repeat(X[:1], 1001, axis=0))
    )
    assert model.coreset_.weights.tolist() == [total + 1001]


def test_millions_of_duplicates_give_exact_centers(create_model):
    model, chunk = create_model(2), np.tile(np.float32([[0.1, 5], [0.1, 5], [7, 5]]), (100_000, 1))
    for _ in range(7):
        model.partial_fit(chunk)
    np.testing.assert_array_equal(np.sort(model.cluster_centers_, axis=0), chunk[1:3])
    assert model.coreset_.weights.sum() == pytest.approx(2_100_000) and model.inertia_ < 1e-6


def test_identical_rows_warn_and_have_zero_cost(create_model):
    with pytest.warns(ConvergenceWarning):
        model = create_model(2).fit(np.full((999, 3), 2.5))
    assert (model.cluster_centers_ == 2.5).all() and model.inertia_ == 0


@pytest.mark.parametrize("n_features", [1, 4096])
def test_fit_handles_extreme_feature_counts(create_model, n_features):
    rows = np.repeat([[-50.0], [0], [50]], 150, axis=0) + np.random.default_rng(0).normal(
        size=(450, n_features)
    )
    assert create_model(3, 60).fit(rows).inertia_ < 1.2 * rows.size


def test_rows_within_the_budget_are_stored_exactly(create_model):
    coreset = create_model().partial_fit(X[:150]).coreset_
    np.testing.assert_array_equal(np.unique(coreset.points, axis=0), np.unique(X[:150], axis=0))
    assert not coreset.sse.any()


def test_zero_weight_rows_create_no_cfs(create_model):
    model = create_model().partial_fit(X[:900] + 1e6, sample_weight=np.zeros(900))
    assert len(model.coreset_) == 0
    assert model.partial_fit(X).n_samples_seen_ == len(X) + 900
    assert np.abs(model.coreset_.points).max() < 100


def test_row_with_a_dominant_weight_becomes_a_center(create_model):
    weights = np.ones(len(X))
    weights[3000] = 1e30
    centers = create_model(6).fit(X, sample_weight=weights).cluster_centers_
    assert compute_squared_distances(X[3000:3001], centers).min() == 0
    assert compute_true_cost(X, centers) < 1.1 * X.size


def test_dtype_may_change_between_chunks(create_partitioning_model):
    chunks = [
        X[:999].astype(np.float16),
        X[999:2000].astype(np.int8),
        X[2000:4000] + np.float64(1e-9),
        X[4000:],
    ]
    model = create_partitioning_model()
    for chunk in chunks:
        model.partial_fit(chunk)
    assert model.cluster_centers_.dtype == np.float64
    assert_conserves_moments(model.coreset_, np.concatenate(chunks), rtol=1e-7)


@pytest.mark.parametrize(
    "dtype", [bool, np.uint8, np.int16, np.int64, np.float16, bfloat16, ">f8", np.longdouble]
)
def test_real_dtypes_convert_to_the_working_dtype(dtype):
    rows = np.abs(X[:999] // 3).astype(dtype)
    exact = rows.astype(np.float32 if rows.itemsize <= 2 else np.float64)
    assert_same_coreset(
        ESTIMATOR_FACTORIES[0]().partial_fit(rows).coreset_,
        ESTIMATOR_FACTORIES[0]().partial_fit(exact).coreset_,
    )


def test_result_is_independent_of_memory_layout(create_model, tmp_path):
    np.save(tmp_path / "rows.npy", X)
    mapped, unaligned = (
        np.load(tmp_path / "rows.npy", mmap_mode="r"),
        np.frombuffer(b"." + X.tobytes(), X.dtype, offset=1),
    )
    layouts = [mapped, np.asfortranarray(X), np.repeat(X, 2, axis=1)[:, ::2], X[::-1].copy()[::-1]]
    expected = create_model().fit(X)
    for rows in (*layouts, unaligned.reshape(X.shape), sparse.csr_array(X), sparse.coo_matrix(X)):
        assert_same_coreset(create_model().partial_fit(rows).coreset_, expected.coreset_)
        np.testing.assert_array_equal(expected.predict(rows), expected.labels_)


def test_empty_chunk_is_a_no_op(create_model):
    model = create_model().partial_fit(X[:3000]).partial_fit(X[:0]).partial_fit(X[3000:])
    assert_same_coreset(model.coreset_, create_model().partial_fit(X).coreset_)
    assert model.predict(X[:0]).shape == (0,)


def test_inputs_and_snapshots_are_not_shared(create_model):
    rows, weights = X.copy(), WEIGHTS.copy()
    model = (
        create_model(metric="cosine")
        .partial_fit(rows, sample_weight=weights)
        .partial_fit(rows[:9], sample_weight=weights[:9])
    )
    np.testing.assert_array_equal(np.c_[rows, weights], np.c_[X, WEIGHTS])
    rows[:], weights[:] = 1, 1
    for array in (model.coreset_.points, model.coreset_.weights, model.coreset_.sse):
        array[:] = 0
    expected = create_model(metric="cosine").partial_fit(
        np.r_[X, X[:9]], sample_weight=np.r_[WEIGHTS, WEIGHTS[:9]]
    )
    assert_same_coreset(model.coreset_, expected.coreset_)


def test_fit_accepts_an_iterator(create_model, capsys):
    chunks = [X[:0], X[:10], (X[10:], np.ones(len(X) - 10))]
    model = create_model(verbose=True).fit(iter(chunks))
    assert_same_coreset(model.coreset_, create_model().fit(X).coreset_)
    assert "6.00k rows" in capsys.readouterr().err


def test_refine_is_one_lloyd_step(create_model):
    model = create_model(9).fit(X)
    labels = model.labels_
    means = [np.average(X[labels == i], axis=0, weights=WEIGHTS[labels == i]) for i in range(9)]
    model.refine([(X[:100], WEIGHTS[:100]), (X[100:], WEIGHTS[100:])])
    np.testing.assert_allclose(model.cluster_centers_, means, atol=1e-5)


def test_iterable_of_chunks_equals_an_array_in_every_method(create_model):
    chunks = [X[:10], X[:0], X[10:]]
    model = create_model().fit(chunks)
    assert_same_coreset(model.coreset_, create_model().fit(X).coreset_)
    for method in (model.predict, model.nearest, model.transform):
        np.testing.assert_array_equal(method(chunks), method(X))
    weighted = [(X[:10], WEIGHTS[:10]), (X[10:], WEIGHTS[10:])]
    assert model.score(iter(weighted)) == pytest.approx(model.score(X, sample_weight=WEIGHTS))
    with pytest.raises(ValueError, match="row 11 contains NaN"):
        model.predict([X[:11], X[:1] * np.nan])


def test_pickle_references_only_the_estimator_class(create_model):
    model = create_model().fit(X)
    texts = {text for _, text, _ in pickletools.genops(pickle.dumps(model)) if isinstance(text, str)}
    assert {text for text in texts if text.startswith("gpu_birch")} == {type(model).__module__}
    assert {text for text in texts if re.match(r"_[a-z]", text)} <= {
        "_sklearn_version",
        "_frombuffer",
        "_reconstruct",
    }


def test_notes_persist_through_save_pickle_and_merge(create_model, tmp_path):
    create_model().fit(X).save(tmp_path / "model", notes={"inputs": [1], "by": "a"})
    load(tmp_path / "model").partial_fit(X).save(tmp_path / "model")
    model, other = pickle.loads(pickle.dumps(load(tmp_path / "model"))), create_model().fit(X)
    other.notes_ = {"inputs": [2], "by": "b", "for": "c"}
    assert model.merge(other).notes_ == {"inputs": [1, 2], "by": "a", "for": "c"}
    assert model.fit(X).notes_ == {}


@pytest.mark.parametrize("estimator_type", [BICO, StreamKMPlusPlus])
@pytest.mark.parametrize("k", [np.uint8(3), np.int16(200)])
def test_small_integer_dtype_of_k_does_not_overflow(estimator_type, k):
    assert estimator_type(k).fit(X[:300]).summary()["budget"] == estimator_type(int(k))._check_params()
