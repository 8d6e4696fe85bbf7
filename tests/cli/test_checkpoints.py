import errno
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from gpu_birch import BICO, load
from gpu_birch.io.model_file import read_header
from gpu_birch.io.options import ReadOptions
from gpu_birch.io.output import atomic

CHECKPOINT_EVERY_CHUNK = "--checkpoint-every 1e-9"


class Killed(BaseException):
    """Simulates SIGKILL, since no handler catches it."""


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(
        "gpu_birch.cli.options.ReadOptions.__post_init__",
        lambda self, init=ReadOptions.__post_init__: (init(self), setattr(self, "chunk_bytes", 20_000)),
    )


@pytest.fixture
def install_post_call_hook(monkeypatch):
    """Return a function that makes `action` run after the `count`-th call of a target function."""

    def install_hook(owner, name, count, action):
        original, calls = getattr(owner, name), iter(range(count - 1, -(10**9), -1))

        def call_with_counter(*args, **kwargs):
            result = original(*args, **kwargs)
            if next(calls) == 0:
                action()
            return result

        monkeypatch.setattr(owner, name, call_with_counter)

    return install_hook


def raise_killed():
    raise Killed


def assert_same_model(path, other):
    a, b = load(path), load(other)
    assert a.n_samples_seen_ == b.n_samples_seen_
    np.testing.assert_array_equal(a.coreset_.points, b.coreset_.points)
    np.testing.assert_array_equal(a.cluster_centers_, b.cluster_centers_)


@pytest.mark.parametrize("options", ["-k 5 --seed 0 --coreset-size 60 --refine 2", "--update"])
def test_resume_after_a_kill_at_every_write_equals_an_uninterrupted_run(
    cli, X, install_post_call_hook, options
):
    frame = pd.read_csv("x.csv")
    frame[:700].to_parquet("1.parquet", row_group_size=300)
    frame[700:1500].assign(a=lambda rows: rows.a.mask(rows.index % 50 == 0)).to_csv("2.csv.gz", index=False)
    frame[1500:].to_csv("0.csv", index=False)
    cli("fit 0.csv -k 5 --seed 0 --coreset-size 60 -o whole")
    shutil.copy("whole", "m")
    command = f"fit 1.parquet 2.csv.gz {options} --skip-invalid --json"
    expected = cli(f"{command} -o whole").json

    kill_count = 0
    while not (read_header("m")["notes"]["cli"]["run"]["settings"]["skip_invalid"]):
        install_post_call_hook(atomic, "_sync_directory", 1, raise_killed)
        with pytest.raises(Killed):
            cli(f"{command} -o m --resume {CHECKPOINT_EVERY_CHUNK}")
        kill_count += 1
    assert kill_count > 4
    for _ in range(2):  # Run with a stale checkpoint and the finished model, then without the checkpoint.
        assert cli(f"{command} -o m --resume").json["skipped_rows"] == expected["skipped_rows"] == 16
        assert_same_model("m", "whole")
        assert load("m").notes_["cli_skipped"] == [["a", 16]]
        assert not Path("m.checkpoint").exists()


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("during", ["partial_fit", "_get_solution", "refine"])
def test_signal_writes_a_checkpoint_and_exits(cli, X, install_post_call_hook, signum, during):
    command = "fit x.npy -k 5 --seed 0 --coreset-size 60 --refine 1"
    cli(f"{command} -o whole")
    install_post_call_hook(BICO, during, 1, lambda: signal.raise_signal(signum))
    assert cli(f"{command} -o m", error="--resume continues").exit_code == 128 + signum
    assert not Path("m").exists()
    assert cli("info m.checkpoint --json").json["checkpoint"]
    cli(f"{command} -o m --resume")
    assert_same_model("m", "whole")


@pytest.fixture
def interrupted(cli, X, install_post_call_hook):
    install_post_call_hook(BICO, "partial_fit", 2, lambda: signal.raise_signal(signal.SIGINT))
    cli("fit x.npy -k 3 --seed 0 -o m", error="1,250 rows")


def test_resume_rejects_changed_options_and_inputs(cli, X, interrupted):
    cli("fit x.npy -k 4 --seed 0 -o m --resume", error="-k was 3 and is now 4")
    cli("fit x.npy -k 3 --seed 0 --exclude 1 -o m --resume", error="--exclude was not given and is now 1")
    cli("fit x.npy x.csv -k 3 --seed 0 -o m --resume", error="expected 1 input")
    np.save("x.npy", X[::-1])
    cli("fit x.npy -k 3 --seed 0 -o m --resume", error="x.npy has changed")
    assert load("m.checkpoint").n_samples_seen_ == 1250


@pytest.mark.parametrize("options", ["--update", "-k 3 --overwrite"])
def test_resume_keeps_a_model_that_was_saved_after_the_checkpoint(cli, X, install_post_call_hook, options):
    BICO(3).fit(X[:100] + 1).save("m")
    install_post_call_hook(BICO, "partial_fit", 2, lambda: signal.raise_signal(signal.SIGINT))
    cli(f"fit x.npy {options} -o m", error="--resume continues")
    load("m").partial_fit(X[:10] + 2).save("m")
    cli(f"fit x.npy {options} --resume -o m", error="m was saved after this run began")
    assert load("m").n_samples_seen_ == 110


def test_checkpoint_is_private_and_excludes_detected_overlap(cli, X):
    Path("x.npy").chmod(0o600)
    np.save("y.npy", np.vstack([X[:1250] + 1, X[::-1]]))
    cli(f"fit x.npy y.npy -k 3 -o m {CHECKPOINT_EVERY_CHUNK}", error="rows of y.npy")
    assert load("m.checkpoint").n_samples_seen_ == 3000 + 1250
    assert Path("m.checkpoint").stat().st_mode & 0o777 == 0o600
    cli("fit x.npy y.npy -k 3 -o m --resume", error="about 3,000 rows of y.npy")
    cli("fit x.npy y.npy -k 3 -o m --resume --allow-repeats")
    assert load("m").n_samples_seen_ == 7250


def test_long_checkpoint_is_not_discarded_without_resume(cli, interrupted, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("gpu_birch.cli.fitting.initial_state._MAX_DISCARDED_SECONDS", 0)
        cli("fit x.npy -k 3 --seed 0 -o m", error="add --resume")
    assert cli("fit x.npy -k 3 --seed 0 -o m --json").json["n_samples_seen"] == 3000


def test_update_adds_only_the_unread_rows_of_a_partly_read_file(cli, interrupted):
    Path("m.checkpoint").rename("m")
    assert "the first 1,250 rows of x.npy" in cli("fit x.npy --update -o m").stderr
    cli("fit x.npy -k 3 --seed 0 -o whole")
    assert_same_model("m", "whole")


def test_update_resumes_within_the_skipped_prefix(cli, X, install_post_call_hook):
    np.save("grown.npy", X[:1500])
    cli("fit grown.npy -k 3 --seed 0 -o m")
    np.save("grown.npy", X)
    install_post_call_hook(atomic, "_sync_directory", 1, raise_killed)
    with pytest.raises(Killed):
        cli(f"fit grown.npy --update -o m {CHECKPOINT_EVERY_CHUNK}")
    assert load("m.checkpoint").n_samples_seen_ == 1500
    cli("fit grown.npy --update -o m --resume")
    np.testing.assert_allclose(load("m").coreset_.weights @ load("m").coreset_.points, X.sum(axis=0))
    Path("grown.npy").rename("renamed.npy")
    assert cli("fit renamed.npy --update -o m --json").json["n_samples_seen"] == 3000


def test_fit_continues_if_the_checkpoint_cannot_be_replaced(cli, X, monkeypatch):
    """Simulates Windows, where an open file can be neither replaced nor deleted."""

    def deny_access(method, get_target):
        def call_unless_checkpoint(path, *args, **kwargs):
            if (target := get_target(path, *args)).name == "m.checkpoint" and target.exists():
                raise PermissionError(errno.EACCES, "Access is denied", str(path))
            return method(path, *args, **kwargs)

        return call_unless_checkpoint

    monkeypatch.setattr(Path, "replace", deny_access(Path.replace, lambda temporary_path, target: target))
    monkeypatch.setattr(Path, "unlink", deny_access(Path.unlink, lambda path: path))
    assert "keeping the previous checkpoint" in cli(f"fit x.npy -k 3 -o m {CHECKPOINT_EVERY_CHUNK}").stderr
    assert load("m").n_samples_seen_ == 3000


def test_invalid_row_preserves_the_checkpoint(cli, X):
    X[2900, 1] = np.nan
    np.save("x.npy", X)
    command = "fit x.npy -k 3 --seed 0"
    cli(f"{command} -o m {CHECKPOINT_EVERY_CHUNK}", error="row 2901, column 2")
    assert load("m.checkpoint").n_samples_seen_ == 2500
    cli(f"{command} -o m --resume --skip-invalid")
    cli(f"{command} -o whole --skip-invalid")
    assert_same_model("m", "whole")


def test_full_disk_preserves_the_checkpoint(cli, X, install_post_call_hook):
    def raise_disk_full():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    install_post_call_hook(
        os, "fsync", 5, raise_disk_full
    )  # Each write syncs its file and then its directory.
    cli(f"fit x.npy -k 3 -o m {CHECKPOINT_EVERY_CHUNK}", error="m.checkpoint: No space left")
    assert load("m.checkpoint").n_samples_seen_ == 1250
    assert sorted(path.name for path in Path().iterdir() if path.suffix != ".lock") == [
        "m.checkpoint",
        "x.csv",
        "x.npy",
    ]


def test_pipe_resumes_after_sigkill(cli, X):
    options = "--dim 4 --dtype float64 -k 3 --seed 0 --coreset-size 60"
    command = [sys.executable, "-m", "gpu_birch", *f"fit - {options} -o m --checkpoint-every 0.05".split()]
    with subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0) as process:
        process.stdin.write(X[:1000].tobytes() + X[1000].tobytes()[:5])
        while not Path("m.checkpoint").exists() or load("m.checkpoint").n_samples_seen_ < 1000:
            assert process.poll() is None
            time.sleep(0.05)
        process.kill()
    assert len(cli("predict m.checkpoint x.npy").stdout.split()) == len(X)
    subprocess.run([*command, "--resume"], input=X.tobytes(), check=True)
    cli(f"fit x.npy {options.partition('float64')[2]} -o whole")
    assert_same_model("m", "whole")
