from types import SimpleNamespace

import pytest

pytest.importorskip("dask")

from gpu_birch.dask import workers
from gpu_birch.host import devices


class Worker(SimpleNamespace):
    __hash__ = object.__hash__


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_workers_of_a_machine_get_gpus_round_robin(device, tmp_path, monkeypatch):
    def get_worker_device(worker, device=device):
        monkeypatch.setattr(workers, "_get_worker", lambda: worker)
        return workers.choose_task_device(device, 1e12)

    monkeypatch.setattr(devices, "_may_use_gpu", lambda: True)
    monkeypatch.setattr(devices, "count_gpus", lambda: 3)
    monkeypatch.setattr(devices, "diagnose_gpu", lambda index: None)
    monkeypatch.setattr(devices, "_get_free_bytes", lambda index: 8 << 30)
    stub_workers = [Worker(local_directory=tmp_path / f"worker-{i}") for i in range(4)]
    assert [get_worker_device(worker) for worker in stub_workers + stub_workers[1:2]] == [
        "cuda:0",
        "cuda:1",
        "cuda:2",
        "cuda:0",
        "cuda:1",
    ]
    assert get_worker_device(stub_workers[0], "cuda:2") == "cuda:2"
    workers._worker_slots.pop(stub_workers[1])[1].release()
    assert get_worker_device(Worker(local_directory=tmp_path / "replacement")) == "cuda:1"


def test_gpu_client_assigns_one_device_per_worker():
    with workers.start_gpu_client(["cpu", "cuda:7"]) as client:
        addresses = {info["name"]: address for address, info in client.scheduler_info()["workers"].items()}
        devices_used = [
            client.submit(workers.choose_task_device, "cuda", 1e12, workers=addresses[name], pure=False)
            for name in (0, 1)
        ]
        assert client.gather(devices_used) == ["cpu", "cuda:7"]
    with pytest.raises(ValueError, match="device must be"), workers.start_gpu_client(["gpu1"]):
        pass
