import sys
import warnings
from types import SimpleNamespace

import pytest

from gpu_birch import BICO
from gpu_birch.host import devices, self_test, tuning
from gpu_birch.host.backends.cpu import CpuBackend
from gpu_birch.host.runtime.threads import get_thread_count
from tests.oracles import make_blobs

LARGE_WORK = 1e15


class FaultyBackend(CpuBackend):
    def stage_rows(self, X, out, normalize):
        super().stage_rows(X, out, normalize)
        out *= 1.01


@pytest.fixture
def stub_gpu(monkeypatch):
    """Stub the driver, and return a function that sets the back end class used for GPUs."""

    def clear_caches():
        devices._run_self_test.cache_clear()
        devices._warn_cpu_fallback.cache_clear()
        devices._retry_time_by_gpu.clear()

    clear_caches()
    monkeypatch.setattr(devices, "_has_driver", lambda: True)
    monkeypatch.setattr(devices, "_IS_PYTHON_SUPPORTED", True)
    monkeypatch.setattr(devices, "_cuda_process_id", None)
    monkeypatch.setattr(devices, "_get_free_bytes", lambda index: 8 << 30)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    yield lambda backend: monkeypatch.setattr(devices, "create_backend", lambda name: backend())
    clear_caches()


def test_unsupported_python_is_reported_instead_of_install_advice(monkeypatch):
    monkeypatch.setattr(devices, "_IS_PYTHON_SUPPORTED", False)
    with pytest.raises(RuntimeError, match="requires Python 3.14"):
        BICO(2, device="cuda").fit(make_blobs(9, 2))
    description = "\n".join(devices.describe_devices())
    assert "requires Python 3.14" in description and "cuda13" not in description


def test_missing_driver_error_names_the_extras(monkeypatch):
    monkeypatch.setattr(devices, "_IS_PYTHON_SUPPORTED", True)
    monkeypatch.setattr(devices, "_has_driver", lambda: False)
    model = BICO(2, device="cuda")
    with pytest.raises(RuntimeError, match=r"no NVIDIA driver.*cuda12.*cuda13"):
        model.fit(make_blobs(9, 2))
    assert not hasattr(model, "n_features_in_")
    assert devices.choose_device("auto", LARGE_WORK) == "cpu"


def test_auto_selects_a_working_gpu_only_for_large_jobs(stub_gpu):
    stub_gpu(CpuBackend)
    assert [devices.choose_device("auto", size) for size in (1000, LARGE_WORK, 1000)] == [
        "cpu",
        "cuda:0",
        "cpu",
    ]


def test_auto_includes_the_solve_in_the_work_estimate(stub_gpu, monkeypatch):
    X, requested_bytes = make_blobs(3000, 8), []
    stub_gpu(CpuBackend)
    monkeypatch.setattr(tuning, "MAX_BATCH_ROWS", 500)
    monkeypatch.setattr(
        tuning, "WORK_TO_START_GPU", 5 * devices.estimate_job_work(8, ingested=3000) / get_thread_count()
    )
    monkeypatch.setattr(
        devices, "_choose_gpu_or_cpu", lambda index, n_bytes: requested_bytes.append(n_bytes) or "cpu"
    )
    for k in (2, 1000):
        assert not requested_bytes
        model = BICO(k)
        for start in range(0, len(X), 100):
            model.partial_fit(X[start : start + 100])
    assert min(requested_bytes) > X.nbytes


def test_auto_warns_once_if_the_self_test_fails(stub_gpu):
    stub_gpu(FaultyBackend)
    with pytest.warns(UserWarning, match="differs from the CPU"):
        assert devices.choose_device("auto", LARGE_WORK) == "cpu"
    with warnings.catch_warnings(action="error"):
        assert devices.choose_device("auto", LARGE_WORK) == "cpu"


def test_auto_skips_a_gpu_with_insufficient_free_memory(stub_gpu, monkeypatch):
    attempts = []

    def raise_out_of_memory():
        attempts.append(1)
        raise MemoryError("cuda:0 is out of memory")

    stub_gpu(raise_out_of_memory)
    with warnings.catch_warnings(action="error"):
        assert [devices.choose_device("auto", LARGE_WORK) for _ in range(3)] == ["cpu"] * 3 and len(
            attempts
        ) == 1
    with pytest.raises(RuntimeError, match="memory is full"):
        devices.choose_device("cuda")
    stub_gpu(CpuBackend)
    devices._retry_time_by_gpu.clear()
    assert [devices.choose_device("auto", LARGE_WORK, n_bytes) for n_bytes in (8e9, 1e9)] == ["cpu", "cuda:0"]


def test_gpu_array_without_cupy_error_names_the_extras(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(ImportError, match=r"X is on a GPU.*cuda12.*cuda13"):
        BICO(2).fit(SimpleNamespace(shape=(9, 2), __cuda_array_interface__={}))


def test_error_names_the_missing_cuda_library(stub_gpu):
    stub_gpu(lambda: __import__("a_cuda_library"))
    assert "a_cuda_library" in devices.diagnose_gpu(0) and "cuda13" in devices.diagnose_gpu(0)


def test_self_test_accepts_the_cpu_and_rejects_a_faulty_backend():
    self_test.check_against_cpu(CpuBackend())
    with pytest.raises(ArithmeticError):
        self_test.check_against_cpu(FaultyBackend())


@pytest.mark.parametrize("device", ["gpu", "cuda:", "cuda:-1", "CPU"])
def test_invalid_device_names_are_rejected(device):
    with pytest.raises(ValueError, match="device must be"):
        BICO(2, device=device).fit(make_blobs(9, 2))
