"""Tests that need a real GPU."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gpu_birch import BICO, Birch
from tests.gpu.support import assert_same_tree, make_model, requires_gpu
from tests.oracles import assert_same_coreset, make_blobs

pytestmark = [pytest.mark.gpu, requires_gpu]
X = make_blobs(60_000, 37, dtype=np.float32)


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


class OnlyArrayInterface:
    def __init__(self, array):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__


def test_cupy_arrays_are_accepted_in_any_layout(cupy):
    rows, expected = cupy.asarray(X), make_model("cpu").partial_fit(X)
    for array in (
        rows,
        cupy.asfortranarray(rows),
        cupy.repeat(rows, 2, axis=1)[:, ::2],
        OnlyArrayInterface(rows),
    ):
        gpu = make_model("auto").partial_fit(array, sample_weight=cupy.ones(len(X)))
        assert gpu.device_ == "cuda:0"
        assert_same_tree(gpu, expected)
    for method in ("predict", "transform"):
        np.testing.assert_allclose(getattr(gpu, method)(rows).get(), getattr(expected, method)(X), rtol=1e-5)
    assert gpu.score(rows) == pytest.approx(expected.score(X))
    rows[5, 3] = np.inf
    with pytest.raises(ValueError, match="row 5 contains infinity in column 3"):
        gpu.partial_fit(rows)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "uint8", "bool"])
@pytest.mark.parametrize("location", ["cuda", "cpu", "pinned"])
def test_torch_tensors_match_numpy_input(dtype, location):
    torch = pytest.importorskip("torch")
    tensor = torch.from_numpy(np.abs(X) // 2).to(getattr(torch, dtype))
    expected = make_model("cpu").partial_fit(tensor.float().numpy())
    tensor = tensor.pin_memory() if location == "pinned" else tensor.to(location)
    gpu = make_model("cuda").partial_fit(tensor)
    assert_same_tree(gpu, expected)
    if location == "cuda":
        assert gpu.predict(tensor).device == gpu.transform(tensor).device == tensor.device
        for rows in (tensor, tensor[::2], tensor.T.contiguous().T):
            np.testing.assert_array_equal(gpu.predict(rows).cpu(), gpu.predict(rows.float().cpu().numpy()))


def test_input_is_read_after_its_producer_has_finished():
    torch = pytest.importorskip("torch")
    source, tensor = torch.from_numpy(X).cuda(), torch.full(X.shape, torch.nan, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**9)
        tensor.copy_(source)
        gpu = make_model("cuda").partial_fit(tensor)
    assert_same_tree(gpu, make_model("cpu").partial_fit(X))


def test_labels_are_ready_on_the_callers_stream():
    torch = pytest.importorskip("torch")
    cpu, source = make_model("cpu").fit(X), torch.from_numpy(X).cuda().requires_grad_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**9)
        labels = cpu.predict(source + 0).cpu()
    np.testing.assert_array_equal(labels, cpu.labels_)


def test_auto_migrates_to_the_gpu_only_for_long_streams():
    auto, cpu = make_model("auto").partial_fit(X[:2000]), make_model("cpu").partial_fit(X[:2000])
    assert auto.device_ == "cpu"
    for _ in range(1000):
        auto.partial_fit(X), cpu.partial_fit(X)
        if auto.device_ != "cpu":
            break
    assert auto.device_ == "cuda:0"
    assert_same_tree(auto, cpu)


def test_concurrent_fits_produce_equal_coresets():
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: make_model("cuda").fit(X), range(2))
    assert_same_coreset(first.coreset_, second.coreset_)


def _get_device_after_fork():
    return BICO(3).partial_fit(np.tile(X, (60, 1))).device_


@pytest.mark.filterwarnings("ignore:.*fork")
def test_auto_uses_the_cpu_after_fork():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(_get_device_after_fork).get(60) == "cpu"


def test_birch_predicts_on_the_gpu(cupy):
    birch = Birch(threshold=8.0, device="cuda").fit(cupy.asarray(X[:5000]))
    np.testing.assert_array_equal(
        birch.predict(cupy.asarray(X)).get(), birch.set_params(device="cpu").predict(X)
    )
