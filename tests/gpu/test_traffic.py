"""The launches, synchronizations and transferred bytes of each call must not increase with the tree size."""

import numpy as np
import pytest

from gpu_birch.host import tuning
from gpu_birch.host.bico.tree import Tree
from tests.gpu.support import get_gpu, make_model, requires_simulator, to_gpu
from tests.oracles import make_blobs

pytestmark = [pytest.mark.gpu, requires_simulator]


def count_traffic(call, *args):
    get_gpu().counts.clear()
    call(*args)
    return +get_gpu().counts


def make_model_with_cfs(n_cfs):
    """Return a GPU model with `n_cfs` CFs and free capacity, and rows that those CFs absorb."""
    X = make_blobs(n_cfs, 3, dtype=np.float16)
    gpu = make_model("cpu", coreset_size=2 * n_cfs, initial_threshold=1e-9).partial_fit(X)
    assert gpu.set_params(device="cuda").partial_fit(X[:4]).summary()["n_cfs"] > 0.9 * n_cfs
    return gpu, X


@pytest.mark.parametrize("n_cfs", [20, 2000])
@pytest.mark.parametrize("location", [to_gpu, np.asarray])
def test_small_chunk_requires_one_launch_and_one_synchronization(n_cfs, location):
    gpu, X = make_model_with_cfs(n_cfs)
    sent = 0 if location is to_gpu else X[:5].nbytes
    for _ in range(3):
        assert count_traffic(gpu.partial_fit, location(X[:5])) == {
            "launches": 1,
            "waits": 1,
            "bytes_mapped": sent + 1,
        }


def test_batch_uploads_only_the_changes_of_the_previous_batch():
    counts = []
    for n_cfs in (100, 10_000):
        gpu, X = make_model_with_cfs(n_cfs)
        for shift in (0, 0.5, 1):  # These rows create nodes.
            counts.append(count_traffic(lambda rows: gpu.partial_fit(rows).summary(), to_gpu(X[:4] + shift)))  # noqa: B023
    for small, large in zip(counts[:3], counts[3:], strict=True):
        assert (small["launches"], small["waits"]) == (large["launches"], large["waits"])
        assert large.total() < min(1.5 * small.total(), 2000)


def test_a_long_array_on_the_device_is_validated_instead_of_rolled_back(monkeypatch):
    gpu, X = make_model_with_cfs(20)
    monkeypatch.delattr(type(gpu._stream._summary), "create_checkpoint")
    monkeypatch.setattr(type(gpu._stream._summary), "export_state", None)
    monkeypatch.setattr(gpu._stream._input_buffer, "_max_retained_rows", 0)
    bad = np.vstack([np.tile(X, (14, 1)), np.float16([[0, np.nan, 0]])])
    with pytest.raises(ValueError, match="row 280 contains NaN"):
        gpu.partial_fit(to_gpu(bad))
    assert gpu.n_samples_seen_ == 24


@pytest.mark.parametrize(("k", "n_launches"), [(3, 2), (10, 4)])
def test_labels_of_device_rows_are_not_downloaded(k, n_launches):
    X = make_blobs(30, 16, dtype=np.float32)
    fitted, rows = make_model("cpu", k).fit(X), to_gpu(X[:7])
    for method in (fitted.predict, fitted.nearest):
        method(rows)
        assert count_traffic(method, rows) == {"launches": n_launches, "waits": 1, "bytes_mapped": 1}


def test_rebuild_downloads_distances_and_new_references_but_no_cfs(monkeypatch):
    monkeypatch.setattr(get_gpu(), "max_batch_bytes", 1 << 20)
    X = make_blobs(22, 400, dtype=np.float32)
    gpu = make_model("cuda").partial_fit(X[:21])
    gpu.summary()
    summary = gpu._stream._summary
    with summary.backend.activate_device():
        summary._detach_cfs(summary._tree.cfs, raise_threshold=True)
        monkeypatch.setattr(summary.backend.tree, "get_search_rows", None)
        moved = count_traffic(summary.rebuild_if_needed)
    assert summary.n_rebuilds == 1 and summary.size < 21
    assert moved["bytes_fetched"] - (summary.size + 1) * X[0].nbytes < X.nbytes / 4


@pytest.mark.parametrize("routes_ahead", [False, True])
def test_device_nodes_equal_host_nodes(routes_ahead, monkeypatch):
    from gpu_birch.host.backends.cuda.nodes import DeviceNodes

    update_from_host, n_patched = DeviceNodes.update_from_host, []

    def update_and_check_nodes(self, tree):
        if tree.revision.recent_batches and tree.revision.id != self._revision_id:
            n_patched.append(tree.revision.list_changed_nodes(self._revision_id) is not None)
        nodes = update_from_host(self, tree)
        for node, (first, count) in enumerate(
            zip(tree.nodes.first_child, tree.nodes.n_children, strict=True)
        ):
            listed = slice(first, first + count)
            np.testing.assert_array_equal(
                nodes.children.get()[listed], tree.nodes.children[listed], str(node)
            )
        for actual, expected in zip(nodes[1:], tree.nodes[1:], strict=True):
            np.testing.assert_array_equal(actual.get()[: len(expected)], expected)
        return nodes

    monkeypatch.setattr(DeviceNodes, "update_from_host", update_and_check_nodes)
    if routes_ahead:
        monkeypatch.setattr(tuning, "OVERLAP_DEFERRED_FRACTION", 2)
        monkeypatch.setattr(Tree, "_choose_batch_size", lambda tree: 3)
    gpu = make_model("cuda")
    for chunk in np.split(make_blobs(70, 2), 14):
        gpu.partial_fit(chunk).summary()
    n_rebuilds = gpu.summary()["n_rebuilds"]
    assert n_rebuilds and sum(n_patched) > 5 and n_patched.count(False) <= 1 + 3 * n_rebuilds
