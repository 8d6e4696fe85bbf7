import psutil
import pytest

from gpu_birch.host.runtime import memory

V1_UNLIMITED = 9223372036854771712


@pytest.mark.parametrize(
    ("membership", "limit_files", "expected"),
    [
        pytest.param("0::/", {"memory.max": 5000, "memory.high": "max"}, 5000, id="v2 container"),
        pytest.param("0::/", {"memory.max": 5000, "memory.high": 4000}, 4000, id="v2 throttled"),
        pytest.param("0::/job/step", {"job/memory.max": 7, "job/step/memory.max": "max"}, 7, id="v2 nested"),
        pytest.param("0::/job", {"other/memory.max": 7, "job/memory.low": 7}, None, id="v2 unlimited"),
        pytest.param("4:memory:/docker/1\n0::/", {"memory/memory.limit_in_bytes": 9}, 9, id="v1 container"),
        pytest.param("4:cpu,memory:/job", {"memory/job/memory.limit_in_bytes": 9}, 9, id="v1 nested"),
        pytest.param("4:memory:/", {"memory/memory.limit_in_bytes": V1_UNLIMITED}, None, id="v1 unlimited"),
        pytest.param(None, {}, None, id="no cgroups"),
    ],
)
def test_memory_limit_is_the_lowest_applicable_limit(
    tmp_path, monkeypatch, membership, limit_files, expected
):
    if membership:
        (tmp_path / "cgroup").write_text(membership)
    for name, limit in limit_files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{limit}\n")
    monkeypatch.setattr(memory, "_CGROUP_MEMBERSHIP_FILE", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    assert memory.get_memory_limit.__wrapped__() == (expected or psutil.virtual_memory().total)
