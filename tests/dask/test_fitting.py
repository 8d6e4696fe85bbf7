import pickle
from functools import partial

import pytest

pytest.importorskip("dask")

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
from sklearn.cluster import KMeans

import gpu_birch.dask as birch_dask
from gpu_birch import BICO, Birch
from gpu_birch.dask import workers
from gpu_birch.errors import InvalidRowError
from gpu_birch.estimators.base import StreamClusterer
from gpu_birch.host import devices
from tests.estimators.factories import (
    ESTIMATOR_FACTORIES,
    HALF_LIFE_FACTORIES,
    PARTITIONING_FACTORIES,
    create_bico,
)

NAMES = ["a", "b", "c", "d"]


def assert_same_model(first, second):
    np.testing.assert_array_equal(first.coreset_.points, second.coreset_.points)
    np.testing.assert_array_equal(first.coreset_.weights, second.coreset_.weights)
    np.testing.assert_array_equal(first.cluster_centers_, second.cluster_centers_)


def assert_moments_conserved(model, X, weights=None):
    weights = np.ones(len(X)) if weights is None else weights
    coreset, mean = model.coreset_, np.average(X, axis=0, weights=weights)
    assert model.n_samples_seen_ == len(X)
    assert coreset.weights.sum() == pytest.approx(weights.sum())
    np.testing.assert_allclose(np.average(coreset.points, axis=0, weights=coreset.weights), mean, atol=1e-9)
    assert coreset.cost([mean]) == pytest.approx(weights @ np.square(X - mean).sum(axis=1))


@pytest.mark.parametrize("create_model", ESTIMATOR_FACTORIES)
def test_fit_is_in_place_and_matches_the_single_stream_cost(create_model, X):
    model = create_model()
    parameters = model.get_params()
    assert birch_dask.fit(model, da.from_array(X, chunks=(500, 4)), n_runs=6) is model
    assert model.get_params() == parameters
    assert model.n_samples_seen_ == len(X)
    assert model.score(X) > 1.02 * create_model().fit(X).score(X)


@pytest.mark.parametrize("create_model", PARTITIONING_FACTORIES)
@pytest.mark.parametrize("chunks", [(250, 4), (700, 3), ((0, 3000, 0, 0, 1, 2999, 0), 4)])
def test_fit_conserves_weight_mean_and_sse(create_model, chunks, X):
    weights = np.random.default_rng(1).uniform(0, 3, len(X))
    model = birch_dask.fit(create_model(), da.from_array(X, chunks=chunks), weights, n_runs=7)
    assert_moments_conserved(model, X, weights)


@pytest.mark.parametrize("create_model", ESTIMATOR_FACTORIES)
def test_one_run_equals_partial_fit(create_model, X):
    assert_same_model(
        birch_dask.fit(create_model(), da.from_array(X, chunks=(700, 4)), n_runs=1),
        create_model().partial_fit(X),
    )


@pytest.mark.parametrize("create_model", ESTIMATOR_FACTORIES)
def test_local_schedulers_produce_equal_models(create_model, X):
    data = da.from_array(X, chunks=(300, 4))
    with dask.config.set(scheduler="synchronous"):
        expected = birch_dask.fit(create_model(metric="cosine"), data, n_runs=9)
    with dask.config.set({"scheduler": "threads", "optimization.fuse.active": False}):
        assert_same_model(birch_dask.fit(create_model(metric="cosine"), data, n_runs=9), expected)


@pytest.mark.parametrize("n_runs", [1, 3])
@pytest.mark.parametrize("n_clusters", [5, None, KMeans(5, random_state=0)])
def test_birch_predicts_labels_from_subclusters(n_clusters, n_runs, X):
    data = da.from_array(X, chunks=(1000, 4))
    model = birch_dask.fit(Birch(threshold=2, n_clusters=n_clusters), data, n_runs=n_runs)
    assert_moments_conserved(model, X)
    assert not hasattr(model, "labels_")
    np.testing.assert_array_equal(birch_dask.predict(model, data).compute(), model.predict(X))


def test_birch_clusterer_is_fitted_once_and_in_place(X):
    clusterer = KMeans(5, random_state=0)
    model = birch_dask.fit(Birch(threshold=2, n_clusters=clusterer), da.from_array(X, chunks=(3000, 4)))
    labels = clusterer.labels_
    assert model.subcluster_labels_ is labels


@pytest.mark.parametrize(("size", "n_runs"), [(15, 1), (3, 2), (1, 4)])
def test_default_run_count_depends_on_rows_per_cf(size, n_runs, X):
    for data in (da.from_array(X, chunks=(500, 4)), dd.from_array(X, chunksize=500)):
        assert_same_model(
            birch_dask.fit(create_bico(1, size), data),
            birch_dask.fit(create_bico(1, size), data, n_runs=n_runs),
        )


def test_fit_accepts_unknown_chunk_sizes(X):
    data = da.from_array(X, chunks=(500, 4))
    filtered = data[data[:, 0] > 0]
    assert_moments_conserved(
        birch_dask.fit(create_bico(), filtered, abs(filtered[:, 1])), X[X[:, 0] > 0], abs(X[X[:, 0] > 0, 1])
    )


def test_fit_accepts_a_weight_column_and_empty_partitions(X):
    frame = pd.DataFrame(X, columns=NAMES).assign(w=np.arange(len(X)) % 3, row=np.arange(len(X)))
    data = dd.from_pandas(frame, npartitions=12)
    model = birch_dask.fit(create_bico(), data[data.row >= 1700].drop(columns="row"), "w", n_runs=5)
    assert list(model.feature_names_in_) == NAMES
    assert_moments_conserved(model, X[1700:], frame.w.to_numpy()[1700:])


@pytest.mark.parametrize("fuse", [True, False])
def test_fit_accepts_partitions_with_shared_dependencies(fuse, X):
    zarr = pytest.importorskip("zarr")
    data = da.from_zarr(zarr.create_array({}, data=X, chunks=(500, 4)))
    with dask.config.set({"optimization.fuse.active": fuse}):
        assert_same_model(birch_dask.fit(create_bico(), data, n_runs=1), create_bico().partial_fit(X))
        assert_moments_conserved(birch_dask.fit(create_bico(), data - data.mean(axis=0)), X - X.mean(axis=0))


def test_run_loads_one_partition_at_a_time(X, monkeypatch):
    events = []

    def load_block(block):
        events.append("load_block")
        return block

    original = StreamClusterer.partial_fit
    monkeypatch.setattr(
        StreamClusterer, "partial_fit", lambda *args, **kw: events.append("fit") or original(*args, **kw)
    )
    birch_dask.fit(create_bico(), da.from_array(X, chunks=(2000, 4)).map_blocks(load_block, meta=X[:0]))
    assert events == ["load_block", "fit"] * 3


def test_fit_resets_the_model_and_supports_partial_fit(X):
    model = birch_dask.fit(
        create_bico().fit(X[:100, :2]), da.from_array(X[:4000], chunks=(1000, 4)), n_runs=4
    )
    assert not hasattr(model, "labels_")
    assert_moments_conserved(pickle.loads(pickle.dumps(model)).partial_fit(X[4000:]), X)


def test_sources_yield_chunks_with_or_without_weights(X):
    sources = [partial(iter, [X[:1000], X[:0], X[1000:2000]]), list, partial(iter, [(X[2000:], 2.0)])]
    assert_moments_conserved(
        birch_dask.fit_sources(create_bico(), sources), X, np.repeat([1.0, 2.0], [2000, 4000])
    )


def test_invalid_row_is_located_and_the_model_is_unchanged(X):
    model, invalid_rows = create_bico().fit(X), X.copy()
    invalid_rows[2345, 2] = np.nan
    with pytest.raises(InvalidRowError, match="row 2345 contains NaN in column 2"):
        birch_dask.fit(model, da.from_array(invalid_rows, chunks=(1000, 4)))
    with pytest.raises(InvalidRowError, match="row 345 of partition 2 contains NaN"):
        birch_dask.fit(model, dd.from_pandas(pd.DataFrame(invalid_rows), npartitions=6))
    with pytest.raises(InvalidRowError, match="row 1345 of source 1 contains NaN"):
        birch_dask.fit_sources(
            model, [lambda: [invalid_rows[:1000]], lambda: np.split(invalid_rows[1000:], 5)]
        )
    with pytest.raises(ValueError, match="n_samples=3 should be >= n_clusters=5"):
        birch_dask.fit(model, da.from_array(X[:3], chunks=(1, 4)))
    assert_same_model(model, create_bico().fit(X))


@pytest.mark.parametrize("create_model", HALF_LIFE_FACTORIES)
def test_half_life_is_rejected(create_model, X):
    with pytest.raises(ValueError, match="half_life cannot be used with Dask"):
        birch_dask.fit(create_model(half_life=100), da.from_array(X))
    with pytest.raises(ValueError, match="half_life cannot be used with Dask"):
        birch_dask.fit_sources(create_model(half_life=100), [lambda: [X]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda X: birch_dask.fit(create_bico(), X), "must be a Dask array or DataFrame, got ndarray"),
        (lambda X: birch_dask.fit(KMeans(), da.from_array(X)), "got KMeans"),
        (lambda X: birch_dask.fit(create_bico(0), da.from_array(X)), "n_clusters"),
        (lambda X: birch_dask.fit(create_bico(), da.from_array(X[0])), "rows and columns"),
        (lambda X: birch_dask.fit(create_bico(), da.from_array(X[:0])), "no rows"),
        (lambda X: birch_dask.fit(create_bico(), da.from_array(X), X[1:, 0]), "sample_weight has shape"),
        (lambda X: birch_dask.fit(create_bico(), dd.from_array(X), "w"), "name of one of its columns"),
        (lambda X: birch_dask.fit(create_bico(), da.from_array(X), n_runs=0), "n_runs"),
        (lambda X: birch_dask.fit_sources(create_bico(), []), "no rows"),
        (lambda X: birch_dask.fit_sources(create_bico(), ["rows.npy"]), "function that returns chunks"),
        (
            lambda X: birch_dask.fit_sources(create_bico(), [lambda: pd.DataFrame(X)]),
            "function that returns chunks",
        ),
        (lambda X: birch_dask.fit_sources(create_bico(), [lambda: [X], lambda: [X[:, :3]]]), "3 features"),
    ],
)
def test_invalid_input_is_rejected(call, message, X):
    with pytest.raises((TypeError, ValueError), match=message):
        call(X)


def test_auto_selects_a_gpu_by_job_size(monkeypatch):
    monkeypatch.setattr(devices, "_may_use_gpu", lambda: True)
    monkeypatch.setattr(devices, "_choose_gpu_or_cpu", lambda index, n_bytes: f"cuda:{index}")
    assert workers.choose_task_device("auto", 1e12) == workers.choose_task_device("auto", np.nan) == "cuda:0"
    assert workers.choose_task_device("auto", 1e3) == workers.choose_task_device("cpu", 1e12) == "cpu"


def test_balanced_fit_gives_even_sizes():
    rows = np.random.default_rng(0).normal(size=(4000, 6))
    rows[::2] = 3 + 0.05 * rows[::2]
    model = birch_dask.fit(
        BICO(20, balanced=True, random_state=0), da.from_array(rows, chunks=(500, 6)), n_runs=4
    )
    assert np.bincount(model.predict(rows)).max() <= 2 * 200
