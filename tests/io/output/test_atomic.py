import errno
import os
from pathlib import Path

import pytest

from gpu_birch.io.output.atomic import lock_path, open_atomic_writer, remove_temporary_files
from gpu_birch.io.output.permissions import Permissions


def test_failed_write_preserves_the_file_and_reports_its_path(tmp_path):
    path = tmp_path / "out"
    path.write_bytes(b"old")
    with pytest.raises(OSError) as caught, open_atomic_writer(path) as file:
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert caught.value.filename == str(path)
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]


def test_symlinks_and_permissions_are_preserved(tmp_path):
    path, link = tmp_path / "out", tmp_path / "link"
    path.touch(mode=0o600)
    link.symlink_to(path)
    with open_atomic_writer(link) as file:
        file.write(b"new")
    assert link.is_symlink()
    assert path.read_bytes() == b"new"
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(("group_offset", "expected"), [(0, 0o640), (1, 0o600)])
def test_group_permissions_apply_only_to_the_same_group(tmp_path, group_offset, expected):
    (path := tmp_path / "out").touch()
    path.chmod(0o664)
    with open_atomic_writer(path, Permissions(0o740, path.stat().st_gid + group_offset)) as file:
        assert os.fstat(file.fileno()).st_mode & 0o777 == expected
    assert path.stat().st_mode & 0o777 == expected


def test_every_user_can_open_the_lock_file(tmp_path):
    with lock_path(tmp_path / "model", pytest.fail):
        [lock_file] = tmp_path.iterdir()
    assert lock_file.stat().st_mode & 0o777 == 0o666


def test_a_named_pipe_is_written_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    with open_atomic_writer(pipe) as file:
        file.write(b"rows")
    assert os.read(reader, 10) == b"rows"
    assert pipe.is_fifo()
    os.close(reader)


def test_only_the_paths_own_temporary_files_are_removed(tmp_path):
    own_path, other_path = (tmp_path / f"{'[long] ' * 30}{end}" for end in "ab")
    with open_atomic_writer(other_path) as file:
        file.write(b"whole")
        killed = open_atomic_writer(own_path)
        killed.__enter__()
        assert len(list(tmp_path.iterdir())) == 2
        remove_temporary_files(own_path)
        assert len(list(tmp_path.iterdir())) == 1
    assert other_path.read_bytes() == b"whole"


def test_replace_is_retried_after_permission_error(tmp_path, monkeypatch):
    errors, replace = [PermissionError(), PermissionError()], Path.replace

    def replace_after_errors(temporary_path, target):
        if errors:
            raise errors.pop()
        replace(temporary_path, target)

    monkeypatch.setattr("gpu_birch.io.output.atomic._RETRY_DELAY_SECONDS", (0, 0))
    monkeypatch.setattr(Path, "replace", replace_after_errors)
    with open_atomic_writer(tmp_path / "out") as file:
        file.write(b"new")
    assert (tmp_path / "out").read_bytes() == b"new"
