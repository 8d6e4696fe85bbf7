"""Each row is counted exactly once across updates and merges."""

import os
import pickle
import shutil
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from gpu_birch import BICO, load
from gpu_birch.cli.outputs import lock_model
from gpu_birch.io.model_file import read_header
from gpu_birch.io.model_file.exclusions import format_exclusions


def write_rows(name, rows):
    frame = pd.DataFrame(rows, columns=list("abcd"))
    if name.endswith(".npy"):
        np.save(name, rows)
    elif ".csv" in name:
        frame.to_csv(name, index=False)
    else:
        getattr(frame, f"to_{name.rpartition('.')[2]}")(name)


def assert_model_has_rows(path, rows):
    model = load(path)
    assert model.n_samples_seen_ == len(rows)
    np.testing.assert_allclose(model.coreset_.weights @ model.coreset_.points, rows.sum(axis=0))


def test_update_adds_only_new_files(cli, X):
    Path("days").mkdir()
    np.save("days/1.npy", X[:1000])
    cli("fit days -k 3 --seed 0 -o days/m")
    np.save("days/2.npy", X[1000:])
    for _ in range(2):
        assert "already in the model" in cli("fit days --update -o days/m").stderr
        np.testing.assert_array_equal(
            load("days/m").coreset_.points, BICO(3, random_state=0).fit(X).coreset_.points
        )


@pytest.mark.parametrize("name", ["t.npy", "t.csv", "t.csv.gz", "t.parquet", "t.feather"])
def test_update_adds_only_the_appended_rows_of_a_file(cli, X, name):
    write_rows(name, X[:5])
    cli(f"fit {name} -k 3 -o m")
    for length in [6, 1000, 1000, 1100]:
        write_rows(name, X[:length])
        cli(f"fit {name} --update -o m")
        assert_model_has_rows("m", X[:length])


def test_rows_are_recognized_under_any_name_and_in_any_format(cli, X):
    write_rows("1.csv", X[:1000])
    write_rows("2.csv", X[1000:1500])
    cli("fit 1.csv 2.csv -k 3 -o m")
    Path("1.csv").rename("renamed.csv")
    write_rows("converted.parquet", X[1000:1500])
    write_rows("joined.npy", X[:2000])
    cli("fit renamed.csv converted.parquet joined.npy --update -o m")
    assert_model_has_rows("m", X[:2000])


@pytest.mark.parametrize(
    "change",
    [
        lambda X: X[:500],
        lambda X: X[800:],
        lambda X: np.vstack([X[2000:], X[:1000]]),
        lambda X: np.vstack([X[0] + 1, X[1:1000]]),
        lambda X: np.delete(X, 500, axis=0),
        lambda X: X.astype(np.float32),
    ],
    ids=["cut", "sliding", "prepended", "edited", "deleted", "float32"],
)
def test_overlapping_file_is_rejected(cli, X, change):
    np.save("t.npy", X[:1000])
    cli("fit t.npy -k 3 -o m")
    np.save("t.npy", change(X))
    cli("fit t.npy --update -o m", error="counted twice")
    assert_model_has_rows("m", X[:1000])


def test_new_file_with_equal_metadata_is_added(cli):
    """The files have equal names, sizes, times, heads and tails, and few distinct rows."""
    days = np.random.default_rng(0).integers(2, size=(3, 9000, 4)).astype(float)
    days[:, :3000] = days[:, -3000:] = 0
    for number, rows in enumerate(days):
        Path(f"days/{number}").mkdir(parents=True)
        np.save(path := f"days/{number}/part-0.npy", rows)
        os.utime(path, (0, 0))
        cli(f"fit days -k 3 -o m {'--update' * bool(number)}")
    assert_model_has_rows("m", days.reshape(-1, 4))


def test_empty_shard_does_not_prevent_an_update(cli, X):
    for day, rows in enumerate([X[:100], X[:0], X[100:200]]):
        Path(f"days/{day}").mkdir(parents=True)
        write_rows(f"days/{day}/part-0.csv", rows)
        if day:
            cli(f"fit days -k 3 -o m {'--update' * (day > 1)}")
    assert_model_has_rows("m", X[:200])


def test_another_array_of_one_file_is_new(cli, X):
    np.savez("t.npz", monday=X[:1000], tuesday=X[1000:])
    cli("fit t.npz --dataset monday -k 3 -o m")
    cli("fit t.npz --dataset tuesday --update -o m")
    assert_model_has_rows("m", X)


def test_provenance_persists_through_python_and_has_no_paths(cli, X):
    for name, rows in [("private_a", X[:1000]), ("private_b", X[1000:2000])]:
        np.save(name, rows)
        cli(f"fit {name}.npy -k 3 -o {name}")
    pickle.loads(pickle.dumps(load("private_a"))).merge(load("private_b")).partial_fit(X[2000:]).save("m")
    cli("fit private_a.npy private_b.npy --update -o m")
    assert_model_has_rows("m", X)
    assert "private" not in (header := str(read_header("m"))) and Path.cwd().name not in header


def test_updated_model_is_replaced_only_with_overwrite(cli, X):
    np.save("new.npy", X + 1)
    cli("fit new.npy -k 3 -o m")
    cli("fit x.npy -k 3 -o m")
    cli("fit new.npy --update -o m")
    for command in ["fit new.npy -k 3 -o m", "fit new.npy -k 3 -o m --resume"]:
        cli(command, error="6,000 rows and was extended by --update")
    cli("fit new.npy -k 3 -o m --overwrite")
    assert_model_has_rows("m", X + 1)


def test_concurrent_updates_are_serialized(cli, X, monkeypatch):
    np.save("1.npy", X[:1000])
    np.save("3.npy", X[2000:])
    cli("fit 1.npy -k 3 -o m")
    locked, is_waiting = threading.Event(), threading.Event()
    monkeypatch.setattr("gpu_birch.cli.display.print_notices", lambda *notices: notices and is_waiting.set())

    def run_other_update():
        with lock_model(Path("m")):
            locked.set()
            is_waiting.wait(30)
            load("m").partial_fit(X[1000:2000]).save("m")

    (other := threading.Thread(target=run_other_update)).start()
    locked.wait()
    cli("fit 3.npy --update -o m")
    is_waiting.set()
    other.join()
    assert_model_has_rows("m", X)


def test_model_saved_during_an_update_is_not_overwritten(cli, X, monkeypatch):
    np.save("new.npy", X + 1)
    cli("fit x.npy -k 3 -o m")
    load("m").partial_fit(X[:10]).save("concurrent")
    monkeypatch.setattr(
        "gpu_birch.cli.fitting.runner.solve_centers", lambda *_: shutil.copy("concurrent", "m")
    )
    cli("fit new.npy --update -o m", error="another program modified m")
    assert load("m").n_samples_seen_ == 3010


def test_update_requires_the_previous_weight_column(cli):
    for day in range(4):
        Path(f"{day}.csv").write_text(f"a,b,w\n1,{day},5\n2,{day},5\n")
    Path("plain.csv").write_text("a,b\n1,7\n")
    cli("fit plain.csv -k 1 -o plain")
    cli("fit 0.csv -k 1 --weight-column w -o weighted")
    cli("merge plain weighted -o m")
    cli("fit 1.csv --update -o m", error="fitted with --weight-column w")
    cli("fit 1.csv --update --weight-column w -o m")
    cli("fit 2.csv --update --exclude w -o m")
    cli("fit 3.csv --update -o m", error="fitted with --weight-column w")
    assert load("m").coreset_.weights.sum() == 23


def test_update_can_change_k(cli, X):
    np.save("new.npy", X + 1)
    cli("fit x.npy -k 3 -o m")
    for inputs, k in [("x.npy", 2), ("x.npy new.npy", 5)]:
        cli(f"fit {inputs} --update -k {k} -o m")
        assert len(load("m").cluster_centers_) == k
    assert_model_has_rows("m", np.vstack([X, X + 1]))
    cli("fit x.npy --update -k 7000 -o m", error="-k 7000 exceeds the model's 6,000 rows")
    cli("fit x.npy --update --metric cosine -o m", error="cannot change --metric")


def test_exclusion_counts_accumulate_over_updates_and_merges(cli):
    for day in range(3):
        Path(f"{day}.csv").write_text(f"a,b,name\n1,{day},x\n2,,y\n3,4{day},z\n")
    cli("fit 0.csv -k 1 --skip-invalid -o first")
    cli("fit 0.csv 1.csv --update --skip-invalid -o first")
    cli("fit 2.csv -k 1 --skip-invalid -o second")
    cli("merge first second -o m")
    assert format_exclusions(load("m").notes_) == [
        "Skipped 3 invalid rows (3 for 'b').",
        "Excluded 'name' (text).",
    ]
    assert format_exclusions({}) == format_exclusions({"cli_skipped": 7}) == []
