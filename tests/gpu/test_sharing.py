"""Tests of a GPU that is shared with other libraries, and of a machine with several GPUs."""

import gc
import itertools

import numpy as np
import pytest

from gpu_birch import load
from gpu_birch.host import devices, tuning
from gpu_birch.host.backends.cuda import memory
from gpu_birch.host.backends.current_gpu import use_gpu
from gpu_birch.host.bico import training
from tests.gpu.support import assert_same_tree, get_gpu, make_model, requires_simulator, select_size, to_gpu
from tests.oracles import make_blobs

pytestmark = pytest.mark.gpu
X = make_blobs(select_size(30, 60_000), select_size(3, 37), dtype=np.float32)


def test_memory_is_freed_after_a_call_and_with_the_model(monkeypatch):
    monkeypatch.setattr(memory, "_MAX_CACHED_BYTES_BETWEEN_CALLS", 2000)
    gc.collect()
    pool = get_gpu().pool
    assert (pool.allocated_bytes, pool.cached_bytes) == (0, 0)
    gpu = make_model("cuda").fit(X)
    assert pool.allocated_bytes and pool.cached_bytes <= 2000
    del gpu
    assert (pool.allocated_bytes, pool.cached_bytes) == (0, 0)


def test_reading_a_model_releases_its_input_buffer(monkeypatch):
    monkeypatch.setattr(get_gpu(), "max_batch_bytes", select_size(1 << 20, 512 << 20))
    monkeypatch.setattr(tuning, "MAX_RETAINED_CHUNK_BYTES", select_size(1 << 10, 64 << 20))
    monkeypatch.setattr(get_gpu(), "get_free_bytes", lambda: 64 * get_gpu().max_batch_bytes)
    gc.collect()
    before = get_gpu().pool.allocated_bytes
    gpu = make_model("cuda").partial_fit(X)
    assert get_gpu().pool.allocated_bytes - before >= get_gpu().max_batch_bytes
    gpu.summary()
    assert get_gpu().pool.allocated_bytes - before < get_gpu().max_batch_bytes / 2


def test_gpu_with_insufficient_memory_is_rejected_immediately(monkeypatch):
    gpu = make_model("cuda", coreset_size=10**6).partial_fit(X[:5])
    gpu.summary()
    monkeypatch.setattr(get_gpu(), "get_free_bytes", lambda: 10**6)
    rows = np.broadcast_to(X[:1], (select_size(10**4, 10**6), X.shape[1]))
    with pytest.raises(
        MemoryError, match=rf"{len(rows):,} CFs of \d+ features would require .* but cuda:0 has"
    ):
        make_model("cuda", coreset_size=10**6).fit(rows)
    assert gpu.partial_fit(X[5:9]).summary()["n_samples_seen"] == 9


def test_model_can_be_saved_without_free_gpu_memory(monkeypatch, tmp_path):
    gpu = make_model("cuda").partial_fit(X)
    gpu.summary()

    def fail_allocation(size, use):
        raise get_gpu()._create_memory_error(size)

    monkeypatch.setattr(get_gpu().pool, "allocate_block", fail_allocation)
    gpu.save(tmp_path / "model")
    expected = make_model("cpu").partial_fit(X).partial_fit(X[:3])
    assert_same_tree(gpu.set_params(device="cpu").partial_fit(X[:3]), expected)
    assert_same_tree(load(tmp_path / "model", "cpu").partial_fit(X[:3]), expected)


def test_buffer_sizes_scale_with_free_memory(monkeypatch):
    full_size = devices.create_backend("cuda:0").get_batch_size(select_size(8, 768), X.dtype)
    monkeypatch.setattr(get_gpu(), "get_free_bytes", lambda: 32 * get_gpu().max_batch_bytes)
    assert devices.create_backend("cuda:0").get_batch_size(select_size(8, 768), X.dtype) <= 0.6 * full_size


@requires_simulator
def test_predict_succeeds_with_low_free_memory(monkeypatch):
    rows = make_blobs(130, 64, dtype=np.float32)
    cpu, array = make_model("cpu").fit(rows), to_gpu(rows)
    monkeypatch.setattr(get_gpu(), "max_table_bytes", 1 << 20)
    monkeypatch.setattr(get_gpu(), "total_bytes", get_gpu().pool.allocated_bytes + rows.nbytes // 2)
    np.testing.assert_array_equal(cpu.predict(array).get(), cpu.labels_)


@pytest.mark.parametrize("min_training_budget", [10**9, 1], ids=["reinserted", "trained"])
def test_out_of_memory_error_preserves_ingested_rows(min_training_budget, monkeypatch):
    """Each allocation in turn runs out of GPU memory, as do all later allocations of the same call."""
    monkeypatch.setattr(training, "MIN_TRAINING_BUDGET", min_training_budget)
    monkeypatch.setattr(training, "_CELL_SIZE", select_size(8, 32))
    params = {"k": 1, "coreset_size": select_size(14, 1500), "branching_factor": 16}
    pool, rows = get_gpu().pool, X[: select_size(16, None)]
    expected, allocate_block = make_model("cpu", **params).partial_fit(rows), pool.allocate_block
    for max_allocations in itertools.count(0, 9):
        gpu, calls = make_model("cuda", **params).partial_fit(rows[:4]), itertools.count()
        gpu.summary()

        def allocate_until_limit(size, use, calls=calls, max_allocations=max_allocations):
            if next(calls) >= max_allocations:
                raise get_gpu()._create_memory_error(size)
            return allocate_block(size, use)

        with monkeypatch.context() as patch:
            patch.setattr(pool, "allocate_block", allocate_until_limit)
            try:
                gpu.partial_fit(rows[4:]).summary()
            except MemoryError as error:
                assert "cuda:0 is out of memory" in str(error)
        assert_same_tree(gpu.partial_fit(rows[gpu.n_samples_seen_ :]), expected)
        if next(calls) <= max_allocations or max_allocations > 300:
            break
    assert max_allocations > 10


@pytest.fixture
def second_gpu():
    if problem := devices.diagnose_gpu(1):
        pytest.skip(problem)


def test_device_cuda_binds_the_model_to_the_current_gpu(second_gpu):
    with use_gpu(1):
        gpu = make_model("cuda").partial_fit(X[:10])
    assert gpu.partial_fit(to_gpu(X[10:])).device_ == "cuda:1"
    assert_same_tree(gpu, make_model("cpu").partial_fit(X))
    assert gpu.predict(to_gpu(X[:5], 1)).device.id == 1


def test_rows_are_scaled_on_their_own_gpu(second_gpu):
    gpu, cpu = (make_model(device, scale=1.0 + np.arange(X.shape[1])) for device in ("cuda:1", "cpu"))
    assert_same_tree(gpu.partial_fit(to_gpu(X, 1)), cpu.partial_fit(X))
    np.testing.assert_array_equal(cpu.predict(to_gpu(X[:5], 1)).get(), cpu.predict(X[:5]))


@requires_simulator
def test_model_on_another_gpu_does_not_use_gpu_0(second_gpu):
    get_gpu().counts.clear()
    with use_gpu(1):
        gpu = make_model("cuda", 2).fit(X[:12])
    gpu.merge(make_model("cpu").fit(X[12:16])).partial_fit(X[16:20])
    for use in (gpu.predict, gpu.transform, gpu.score, gpu.outlier_score):
        use(X[:3])
    assert len(gpu.labels_) == 4 and len(gpu.coreset_.cluster(1)) == 1
    assert get_gpu(1).counts["launches"] and not get_gpu().counts
