import importlib.util
import pickle
import tracemalloc

import numpy as np
import pytest
import sklearn.cluster
from scipy import sparse
from sklearn.base import ClusterMixin
from sklearn.cluster import DBSCAN, AgglomerativeClustering, KMeans
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.metrics import adjusted_rand_score
from sklearn.utils import estimator_checks

import gpu_birch
from gpu_birch import BICO, Birch
from gpu_birch.host.assignment import Assigner
from gpu_birch.host.runtime import memory
from gpu_birch.io.model_file import ModelFileError, read_model, write_model
from tests.estimators.test_sklearn import EXPECTED_FAILURES
from tests.oracles import (
    assert_conserves_moments,
    assert_same_coreset,
    compute_squared_distances,
    compute_true_cost,
    make_blobs,
)

NODE_OBJECT_TESTS = {"test_n_samples_leaves_roots", "test_branching_factor", "test_threshold"}


def load_scikit_learn_tests():
    """Return the tests of the installed scikit-learn's test_birch.py, patched to use `gpu_birch.Birch`."""
    spec = importlib.util.find_spec("sklearn.cluster.tests.test_birch")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.Birch = Birch
    tests = {name: test for name, test in vars(module).items() if name.startswith("test_")}
    return {f"{name}_from_scikit_learn": tests[name] for name in sorted(tests.keys() - NODE_OBJECT_TESTS)}


globals().update(load_scikit_learn_tests())


@pytest.fixture(params=[42, 7])
def global_random_seed(request):
    return request.param


@pytest.fixture(params=[np.float64, np.float32])
def global_dtype(request):
    return request.param


@estimator_checks.parametrize_with_checks([Birch()], expected_failed_checks=lambda _: EXPECTED_FAILURES)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_scikit_learn_checks_with_default_settings(estimator, check):
    check(estimator)


def sort_rows(rows):
    return rows[np.lexsort(rows.T)]


@pytest.mark.parametrize(
    ("shape", "params"),
    [
        ((6000, 3), {}),
        ((1500, 20), {}),
        ((1500, 3), {"branching_factor": 4, "threshold": 0.8, "n_clusters": 7}),
    ],
)
def test_subclusters_and_labels_match_scikit_learn(shape, params):
    X = make_blobs(*shape)
    actual, expected = Birch(**params).fit(X), sklearn.cluster.Birch(**params).fit(X)
    np.testing.assert_allclose(sort_rows(actual.subcluster_centers_), sort_rows(expected.subcluster_centers_))
    np.testing.assert_array_equal(actual.labels_, expected.labels_)
    assert actual.labels_.dtype == expected.labels_.dtype
    np.testing.assert_allclose(
        np.sort(actual.transform(X[:9])), np.sort(expected.transform(X[:9])), atol=1e-5
    )


def test_subclusters_are_in_scikit_learns_order_where_its_arithmetic_is_exact():
    X = np.random.default_rng(0).integers(100_000, size=(900, 3)).astype(float)
    actual, expected = (
        estimator_type(n_clusters=None).fit(X) for estimator_type in (Birch, sklearn.cluster.Birch)
    )
    np.testing.assert_array_equal(actual.subcluster_centers_, expected.subcluster_centers_)


def test_defaults_match_scikit_learn():
    expected = sklearn.cluster.Birch().get_params()
    expected.pop("copy", None)
    assert expected.items() <= Birch().get_params().items()


def test_partial_fit_labels_the_last_chunk():
    actual, expected, buffer = Birch(), sklearn.cluster.Birch(), np.empty((200, 2))
    for chunk in np.split(make_blobs(600, 2), 3):
        buffer[:] = chunk
        actual.partial_fit(buffer)
        buffer[:] = 0
        np.testing.assert_array_equal(actual.labels_, expected.partial_fit(chunk).labels_)
    assert not hasattr(actual.merge(actual, allow_repeats=True), "labels_")
    assert not hasattr(actual.partial_fit(chunk).fit(iter([chunk] * 7)), "labels_")


def test_compute_labels_false_gives_no_labels():
    X = make_blobs(100, 2)
    assert not hasattr(Birch(compute_labels=False).fit(X), "labels_")
    assert not hasattr(Birch(compute_labels=False).partial_fit(X), "labels_")


class MedianSplitClusterer(ClusterMixin):
    n_calls = 0

    def fit_predict(self, X):
        self.n_calls += 1
        return (X[:, 0] > np.median(X[:, 0])).astype(int)


def test_the_global_step_runs_only_when_needed():
    clusterer = MedianSplitClusterer()
    model = Birch(n_clusters=clusterer)
    with pytest.raises(NotFittedError):
        model.partial_fit()
    for chunk in np.split(make_blobs(500, 2), 5):
        model.partial_fit(chunk)
    assert len(model.subcluster_centers_) > 2
    assert clusterer.n_calls == 0
    np.testing.assert_array_equal(model.labels_, model.predict(chunk))
    assert clusterer.n_calls == 1
    model.partial_fit()
    assert clusterer.n_calls == 2


def test_subcluster_labels_can_be_set():
    X = make_blobs(300, 2)
    model = Birch(n_clusters=None).fit(X)
    model.subcluster_labels_ = np.arange(len(model.subcluster_centers_)) % 2
    np.testing.assert_array_equal(model.predict(X), model.labels_ % 2)
    with pytest.raises(ValueError, match="one integer"):
        model.subcluster_labels_ = [0, 1]


def test_cluster_centers_are_the_means_of_clusters_without_noise():
    X = np.array([[0.0], [0.0], [0.0], [2.0], [20.0], [22.0], [100.0]])
    model = Birch(n_clusters=DBSCAN(eps=3, min_samples=2)).fit(X)
    assert model.labels_.tolist() == [0, 0, 0, 0, 1, 1, -1]
    np.testing.assert_allclose(model.cluster_centers_, [[0.5], [21.0]])
    assert model.inertia_ == pytest.approx(compute_true_cost(X, [[0.5], [21.0]]))
    assert model.score(X) == pytest.approx(-model.inertia_)
    with pytest.raises(ValueError, match="global_step='kmeans'"):
        model.refine([X])


@pytest.mark.parametrize("method", ["score", "nearest_rows", "outlier_score"])
def test_center_queries_raise_if_every_subcluster_is_noise(method):
    X = make_blobs(50, 2)
    model = Birch(n_clusters=DBSCAN(1e-9)).fit(X)
    with pytest.raises(ValueError, match="every subcluster was labeled as noise"):
        getattr(model, method)(X)


def test_kmeans_step_uses_weights_and_ward_does_not():
    X, weights = np.array([[0.0], [2.0], [10.0]]), [1000, 1000, 1]
    model = Birch(threshold=0.1, n_clusters=2, random_state=0).fit(X, sample_weight=weights)
    assert adjusted_rand_score(model.predict(X), [0, 0, 1]) == 1
    model.set_params(global_step="kmeans")
    assert adjusted_rand_score(model.predict(X), [0, 1, 1]) == 1
    np.testing.assert_array_equal(model.subcluster_labels_, model.predict(model.subcluster_centers_))
    assert model.transform(X).shape == (3, len(model.get_feature_names_out())) == (3, 2)
    assert adjusted_rand_score(model.set_params(global_step="ward").predict(X), [0, 0, 1]) == 1


def test_cosine_compares_directions():
    X = make_blobs(500, 4)
    scaled = X * np.random.default_rng(1).uniform(0.1, 10, (500, 1))
    model = Birch(threshold=0.1, metric="cosine").fit(scaled)
    unit_rows = X / np.linalg.norm(X, axis=1, keepdims=True)
    np.testing.assert_allclose(np.linalg.norm(model.subcluster_centers_, axis=1), 1)
    np.testing.assert_allclose(model.transform(X), 1 - unit_rows @ model.subcluster_centers_.T, atol=1e-12)
    np.testing.assert_array_equal(model.labels_, model.subcluster_labels_[model.transform(X).argmin(axis=1)])


def test_cosine_centers_of_opposite_rows_are_unit_vectors():
    X = [[0.0, 1.0], [0.0, -1.0]]
    model = Birch(n_clusters=1, metric="cosine").fit(X)
    assert np.linalg.norm(model.cluster_centers_) == 1
    assert model.inertia_ == -model.score(X) == 2


def test_ward_raises_above_the_memory_limit():
    model = Birch(threshold=0, compute_labels=False).partial_fit(np.arange(1e6)[:, None])
    with pytest.raises(MemoryError, match="1,000,000 subclusters.*8,000.0 GB.*global_step='kmeans'"):
        model.partial_fit()


def test_too_few_subclusters_raise_or_warn():
    with pytest.raises(ValueError, match="every ingested sample_weight was zero"):
        Birch().fit(make_blobs(10, 2), sample_weight=np.zeros(10))
    with pytest.warns(ConvergenceWarning, match="subclusters found"):
        assert Birch().fit([[1.0]]).labels_.tolist() == [0]
    with pytest.raises(ValueError, match="max_subclusters=2 must be at least n_clusters=3"):
        Birch(max_subclusters=2).fit(make_blobs(10, 2))


def test_large_tree_can_be_pickled():
    X = np.random.default_rng(0).random((10_000, 300))
    model = Birch(n_clusters=None, compute_labels=False).fit(X)
    copy = pickle.loads(pickle.dumps(model))
    assert len(copy.subcluster_centers_) == len(X)
    np.testing.assert_array_equal(copy.subcluster_centers_[copy.predict(X[:50])], X[:50])
    assert_same_coreset(copy.partial_fit(X[:50] + 1).coreset_, model.partial_fit(X[:50] + 1).coreset_)


def test_result_is_invariant_to_an_offset_of_1e8():
    X = make_blobs(3000, 3) + 1e8
    centered, shifted = Birch(n_clusters=5).fit(X - 1e8), Birch(n_clusters=5).fit(X)
    np.testing.assert_allclose(shifted.subcluster_centers_ - 1e8, centered.subcluster_centers_, atol=1e-7)
    np.testing.assert_allclose(shifted.coreset_.sse, centered.coreset_.sse, atol=1e-5)
    np.testing.assert_array_equal(shifted.labels_, centered.labels_)


def test_labeling_millions_of_rows_takes_bounded_memory():
    X = np.random.default_rng(0).random((2_000_000, 2), np.float32)
    model = Birch(threshold=0.03).fit(X[:5000])
    assert len(model.subcluster_centers_) > 100
    tracemalloc.start()
    labels = model.predict(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 32 * len(X)
    nearest = compute_squared_distances(X[-500:], model.subcluster_centers_).argmin(axis=1)
    np.testing.assert_array_equal(labels[-500:], model.subcluster_labels_[nearest])


def test_sparse_rows_give_the_dense_tree():
    X = sparse.random_array((400, 30), density=0.2, format="csr", rng=0)
    model = Birch().partial_fit(X)
    assert_same_coreset(model.coreset_, Birch().fit(X.toarray()).coreset_)
    assert_conserves_moments(model.coreset_, X.toarray())
    np.testing.assert_array_equal(model.labels_, model.predict(X))


def round_trip_file(model, path):
    model.save(path)
    return gpu_birch.load(path)


def round_trip_pickle(model, path):
    return pickle.loads(pickle.dumps(model))


@pytest.mark.parametrize("round_trip", [round_trip_file, round_trip_pickle])
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
@pytest.mark.parametrize("n_clusters", [4, None, AgglomerativeClustering(4, linkage="average")])
def test_restored_birch_continues_identically(tmp_path, round_trip, method, n_clusters):
    first, second = np.split(make_blobs(800, 2), 2)
    model = getattr(Birch(n_clusters=n_clusters, branching_factor=5), method)(first)
    copy = round_trip(model, tmp_path / "model")
    assert repr(copy) == repr(model)
    np.testing.assert_array_equal(copy.labels_, model.labels_)
    np.testing.assert_array_equal(copy.predict(second), model.predict(second))
    np.testing.assert_array_equal(copy.partial_fit(second).labels_, model.partial_fit(second).labels_)


def test_file_stores_the_labels_of_a_randomized_clusterer(tmp_path):
    X = make_blobs(400, 2)
    model = Birch(n_clusters=KMeans(12, init="random", n_init=1)).fit(X)
    np.testing.assert_array_equal(round_trip_file(model, tmp_path / "model").predict(X), model.labels_)


@pytest.mark.parametrize(
    ("clusterer", "cause"),
    [
        (MedianSplitClusterer(), "must be from sklearn.cluster, not MedianSplitClusterer"),
        (BICO(2), "must be from sklearn.cluster, not BICO"),
        (KMeans(2, init=np.eye(2)), "parameter 'init'"),
        (AgglomerativeClustering(memory="cache"), "parameter 'memory'"),
    ],
)
def test_save_rejects_an_unserializable_clusterer(tmp_path, clusterer, cause):
    model = Birch(n_clusters=clusterer).partial_fit(make_blobs(50, 2))
    with pytest.raises(ValueError, match=cause):
        model.save(tmp_path / "model")
    assert not list(tmp_path.iterdir())
    assert_same_coreset(round_trip_pickle(model, None).coreset_, model.coreset_)


@pytest.mark.parametrize(
    "clusterer", [{"name": "k_means", "params": {}}, {"name": "OPTICS", "params": {"memory": "cache"}}, {}]
)
def test_load_rejects_an_invalid_clusterer(tmp_path, clusterer):
    path = tmp_path / "model"
    Birch().fit(make_blobs(50, 2)).save(path)
    header, arrays = read_model(path)
    header["params"]["n_clusters"] = clusterer
    write_model(path, header, arrays)
    with pytest.raises(ModelFileError, match="sound model"):
        gpu_birch.load(path)


def test_partial_fit_computes_labels_lazily(monkeypatch):
    monkeypatch.setattr(Assigner, "predict_labels", None)
    X = np.random.default_rng(0).normal(size=(600, 4000))
    assert len(Birch().partial_fit(X).subcluster_centers_) == 600


def test_partial_fit_raises_once_the_tree_is_too_large_for_ward(monkeypatch):
    monkeypatch.setattr(memory, "_MAX_UNCHECKED_BYTES", 0)
    monkeypatch.setattr(memory, "get_memory_limit", lambda: 8 * 1000**2)
    X = np.random.default_rng(0).normal(size=(3000, 20))
    model = Birch().partial_fit(X[:1500])
    with pytest.raises(MemoryError, match="Ward.*1,500 subclusters.*kmeans"):
        model.partial_fit(X[1500:])
    assert model.set_params(global_step="kmeans").partial_fit(X[1500:]).n_samples_seen_ == 3000
