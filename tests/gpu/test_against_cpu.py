"""Compare complete models on a GPU with the same models on the CPU."""

import copy

import numpy as np
import pytest
from ml_dtypes import bfloat16
from sklearn.base import clone

from gpu_birch import Birch, find_duplicates, load, sample_rows
from gpu_birch.host import devices, tuning
from gpu_birch.host.backends.cpu import kmeans as cpu_kmeans
from gpu_birch.host.bico import training
from gpu_birch.host.bico.tree import Tree
from gpu_birch.host.deduplication import finder
from gpu_birch.host.kmeans import solver
from tests.gpu.support import assert_same_tree, get_gpu, make_model, select_size, to_gpu
from tests.oracles import assert_conserves_moments, assert_same_coreset, compute_squared_distances, make_blobs

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("dtype", "n_features", "params"),
    [
        (np.float64, select_size(5, 67), {}),
        (np.float32, select_size(19, 771), {}),
        (np.float32, 3, {"branching_factor": None}),
        *select_size([], [(np.float32, 130, {"branching_factor": None, "coreset_size": 5000})]),
        *select_size(
            [], [(np.float64, 1, {}), (np.float32, 4099, {}), (np.float32, 40, {"half_life": 5000})]
        ),
    ],
)
def test_the_tree_matches_the_cpu(dtype, n_features, params):
    X = make_blobs(select_size(101, min(300_001, 40_000_001 // n_features)), n_features, dtype=dtype)
    weights = np.random.default_rng(0).integers(0, 3, len(X))
    gpu, cpu = make_model("cuda", **params), make_model("cpu", **params)
    for each in (gpu, cpu):
        for chunk, part in zip(np.array_split(X, 3), np.array_split(weights, 3), strict=True):
            each.partial_fit(chunk, sample_weight=part).summary()
    assert gpu.device_ == "cuda:0" and gpu.summary()["n_rebuilds"] > 0
    assert_same_tree(gpu, cpu)


def test_end_to_end_fit_matches_the_cpu():
    X = make_blobs(select_size(41, 100_003), select_size(3, 50), k=3, dtype=np.float32)
    gpu, cpu = (make_model(device).fit(X) for device in ("cuda", "cpu"))
    np.testing.assert_allclose(gpu.cluster_centers_, cpu.cluster_centers_, rtol=1e-6)
    np.testing.assert_array_equal(gpu.labels_, cpu.labels_)
    assert gpu.inertia_ == pytest.approx(cpu.inertia_)
    np.testing.assert_allclose(
        gpu.transform(X[:7]) ** 2, compute_squared_distances(X[:7], gpu.cluster_centers_), rtol=1e-5
    )


def test_a_trained_tree_matches_the_cpu(monkeypatch):
    monkeypatch.setattr(training, "MIN_TRAINING_BUDGET", 1)
    monkeypatch.setattr(training, "_CELL_SIZE", select_size(8, 32))
    X = make_blobs(select_size(70, 100_003), select_size(3, 50), dtype=np.float32)
    params = {"coreset_size": select_size(40, 5000), "branching_factor": 32}
    gpu, cpu = (make_model(device, **params).partial_fit(X) for device in ("cuda", "cpu"))
    assert_same_tree(gpu, cpu)
    assert gpu._stream._summary._tree.n_routers


@pytest.mark.parametrize(
    ("metric", "uses_neighbors"), [("euclidean", False), ("cosine", False), ("euclidean", True)]
)
def test_many_centers_match_the_cpu_cost(metric, uses_neighbors, monkeypatch):
    k = select_size(9, 1100)
    monkeypatch.setattr(get_gpu(), "min_k_for_neighbors", k if uses_neighbors else 2 * k)
    monkeypatch.setattr(cpu_kmeans, "MIN_K_FOR_NEIGHBORS", k)
    monkeypatch.setattr(solver, "_LARGE_K", min(k, solver._LARGE_K))
    X = make_blobs(select_size(18, 100_003), select_size(9, 50), dtype=np.float32)
    cpu = make_model("cpu", k, metric=metric, coreset_size=select_size(18, 20_000)).partial_fit(X)
    gpu = copy.deepcopy(cpu).set_params(device="cuda")
    assert (
        gpu.inertia_ <= 1.005 * cpu.inertia_
    )  # A search among all centers may be better than the CPU's lists.
    assert gpu.inertia_ == pytest.approx(-gpu.set_params(device="cpu").score(X), rel=select_size(1e-3, 0.3))


@pytest.mark.parametrize(
    "cpu",
    [
        make_model("cpu", select_size(10, 300)),
        make_model("cpu", metric="cosine"),
        make_model("cpu", scale=np.arange(1, 34)),
        Birch(threshold=2.0),
    ],
    ids=["products", "cosine", "scale", "subclusters"],
)
def test_device_rows_are_labeled_on_the_device(cpu):
    X = make_blobs(select_size(40, 100_003), 33, dtype=np.float16)
    cpu, X = clone(cpu).fit(X[:5000]), X[: select_size(5, None)]
    rows = to_gpu(np.repeat(X, 2, axis=0))[::2]
    for actual, expected in zip(
        (cpu.predict(rows), *cpu.nearest(rows), cpu.transform(rows[:9])),
        (cpu.predict(X), *cpu.nearest(X), cpu.transform(X[:9])),
        strict=True,
    ):
        assert actual.dtype == expected.dtype
        np.testing.assert_allclose(actual.get(), expected, rtol=1e-5, atol=1e-6)
    assert cpu.predict(rows[:0]).shape == (0,)
    X[-1, 2] = np.inf
    with pytest.raises(ValueError, match=f"row {len(X) - 1} contains infinity in column 2"):
        cpu.predict(to_gpu(X))


def test_overlapped_batches_do_not_change_the_tree(monkeypatch):
    X = make_blobs(select_size(120, 500_000), 3, dtype=np.float32)
    params = {"initial_threshold": select_size(100, 1e4), "coreset_size": 2000}
    monkeypatch.setattr(tuning, "OVERLAP_DEFERRED_FRACTION", 2)
    monkeypatch.setattr(Tree, "_choose_batch_size", lambda tree: select_size(13, 20_001))
    stale, screen = [], Tree._insert_batch

    def record_staleness(tree, batch, route, accumulate):
        stale.append(route is not None and route.routed_slots < tree.n_slots)
        return screen(tree, batch, route, accumulate)

    monkeypatch.setattr(Tree, "_insert_batch", record_staleness)
    assert_same_tree(make_model("cuda", **params).partial_fit(X), make_model("cpu", **params).partial_fit(X))
    assert any(stale)


def test_runs_are_identical_for_any_chunking():
    X = make_blobs(select_size(60, 400_000), select_size(3, 100), dtype=np.float32)
    unchunked, chunked = make_model("cuda").partial_fit(X), make_model("cuda")
    for chunk in np.array_split(X, select_size(2, 37)):
        chunked.partial_fit(chunk)
    assert_same_coreset(unchunked.coreset_, chunked.coreset_)
    assert_conserves_moments(unchunked.coreset_, X)


@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.uint8, np.int64, ">f4"])
def test_tree_matches_the_cpu_for_each_input_dtype(dtype):
    X = np.abs(make_blobs(select_size(9, 20_001), 13)).astype(dtype)
    assert_same_tree(make_model("cuda").partial_fit(X), make_model("cpu").partial_fit(X))


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_every_16_bit_float_is_read_exactly(dtype):
    values = np.arange(0, 2**16, select_size(257, 1), dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore"):
        X = values[np.abs(values.astype(np.float32)) < 1e17][:, None]
    backend = devices.create_backend("cuda:0")
    with backend.activate_device():
        rows = backend.allocate_matrix(len(X), 8, np.float32)
        backend.stage_rows(to_gpu(np.repeat(X, 2, axis=1).view(np.int16)).view(dtype)[:, :1], rows, False)
        np.testing.assert_array_equal(backend.to_host(rows), np.pad(X.astype(np.float32), ((0, 0), (0, 7))))


def test_cosine_metric_conserves_moments_and_rejects_zero_rows():
    X = make_blobs(select_size(13, 20_001), 5, dtype=np.float32)
    gpu = make_model("cuda", metric="cosine").partial_fit(X)
    assert_conserves_moments(gpu.coreset_, X / np.linalg.norm(X, axis=1, keepdims=True), rtol=1e-6)
    with pytest.raises(ValueError, match="row 1 is zero"):
        gpu.partial_fit(X[:2] * np.float32([[1], [0]]))


def test_invalid_row_in_a_later_batch_leaves_the_model_unchanged():
    X = make_blobs(select_size(90, 600_000), 6, dtype=np.float32)
    gpu, cpu = make_model("cuda").partial_fit(X[:15]), make_model("cpu").partial_fit(X[:15])
    bad = np.tile(X, (select_size(6, 1), 1))
    bad[select_size(70, 599_998), 4] = np.nan
    with pytest.raises(ValueError, match=f"row {select_size(70, 599_998)} contains NaN in column 4"):
        gpu.partial_fit(bad)
    assert gpu.n_samples_seen_ == 15
    assert_same_tree(gpu.partial_fit(X[15:]), cpu.partial_fit(X[15:]))


def test_models_load_and_merge_across_devices(tmp_path):
    first, second = np.array_split(make_blobs(select_size(50, 50_000), 4), 2)
    make_model("cuda").partial_fit(first).save(tmp_path / "gpu")
    make_model("cpu").partial_fit(first).save(tmp_path / "cpu")
    other = make_model("cpu").partial_fit(second)
    gpu, cpu = load(tmp_path / "cpu", "cuda").merge(other), load(tmp_path / "gpu", "cpu").merge(other)
    assert (gpu.device_, cpu.device_) == ("cuda:0", "cpu")
    assert_same_tree(gpu, cpu)


def test_duplicates_and_samples_match_the_cpu(monkeypatch):
    """The small block size forces the search to read kept rows from disk."""
    monkeypatch.setattr(finder, "_BLOCK_BYTES", select_size(20, 2000) * 512)
    monkeypatch.setattr(finder, "_BLOCK_ROWS_PER_CLUSTER", 0)
    X = make_blobs(select_size(16, 5000), 10, dtype=np.float32)
    X = np.vstack([X, X[::2] + np.float32(0.01)])
    model = make_model("cpu", select_size(3, 200), metric="cosine").fit(X)
    expected = find_duplicates(model, X, 0.9999)
    assert len(expected.row) >= len(X) // 4
    np.testing.assert_array_equal(find_duplicates(model, to_gpu(X), 0.9999), expected)
    np.testing.assert_array_equal(*(sample_rows(model, rows, 7, random_state=0) for rows in (X, to_gpu(X))))


def test_balanced_sizes_are_even():
    X, k = make_blobs(select_size(40, 100_000), 5, k=1, dtype=np.float32), select_size(4, 200)
    X[::2] = 30 + 0.05 * X[::2]
    model = make_model("cuda", k, balanced=True, coreset_size=select_size(40, 10_000)).fit(X)
    assert np.bincount(model.labels_).max() <= 2 * len(X) / k


def test_error_names_the_missing_gpu():
    with pytest.raises(RuntimeError, match="cuda:99"):
        make_model("cuda:99").fit(make_blobs(10, 2))
