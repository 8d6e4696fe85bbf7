"""The commands that take only models: export, info, merge and devices."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gpu_birch import Birch, load
from gpu_birch.cli.saved_model import open_model
from gpu_birch.io.model_file import ModelFileError, read_model, write_model


@pytest.fixture
def model(cli, X):
    Path("x.csv").write_text(Path("x.csv").read_text().replace("a,b,c,d", "=a,b,c,weight", 1))
    cli("fit x.csv -k 3 --seed 0 -o m")
    return load("m")


def test_exported_centers_equal_the_model_centers(cli, model):
    cli("export m -o centers.npy")
    np.testing.assert_array_equal(np.load("centers.npy"), model.cluster_centers_)
    cli("export m --what centers -o centers.csv")
    assert cli("export m").stdout == Path("centers.csv").read_text()
    table = pd.read_csv("centers.csv")
    assert list(table) == ["'=a", "b", "c", "weight"]
    np.testing.assert_allclose(table, model.cluster_centers_, rtol=1e-14)
    cli("export m -k 5 --seed 1 -o five.npy")
    np.testing.assert_array_equal(np.load("five.npy"), model.coreset_.cluster(5, random_state=1))
    for seed in ["", "--seed 1"]:
        cli(f"export m -k 5000 {seed}", error="-k 5000 exceeds the model's 3,000 rows")


def test_exported_coreset_equals_the_model_coreset(cli, model):
    coreset = model.coreset_
    cli("export m --what coreset -o coreset.parquet")
    expected = np.column_stack([coreset.points, coreset.weights, coreset.sse])
    np.testing.assert_array_equal(pd.read_parquet("coreset.parquet"), expected)
    cli("export m --what coreset -o coreset.npz")
    with np.load("coreset.npz") as arrays:
        np.testing.assert_array_equal(
            np.column_stack([arrays["points"], arrays["weights"], arrays["sse"]]), expected
        )
    cli("export m --what coreset -k 2", error="-k 2 applies to")


def test_centers_only_model_supports_only_predict(cli, model, X):
    summary_fields = cli("export m --what model -k 4 -o small --json").json
    assert (summary_fields["centers_only"], summary_fields["n_clusters"]) == (True, 4)
    header, arrays = read_model("small")
    assert list(arrays) == ["centers"] and header["provenance"] is None
    pd.read_csv("x.csv").iloc[:, ::-1].to_parquet("reordered.parquet")
    assert cli("predict small reordered.parquet -k 4").stdout == cli("predict m x.csv -k 4").stdout
    assert cli("export small").stdout == cli("export m -k 4").stdout
    assert "can only label rows" in cli("info small").stdout
    for command in [
        "fit x.csv --update -o small",
        "merge m small -o both",
        "report small -o page.html",
        "predict small x.csv -k 3",
        "export small --what coreset",
    ]:
        cli(command, error="small is a centers-only model")

    np.save("new.npy", X + 1)
    cli("fit new.npy --update -o m")
    cli("export small --what model -o m", error="extended by --update")
    cli("fit x.csv -k 3 -o small")


def test_info_describes_and_verifies_the_model(cli, model):
    summary_fields = cli("info m --json").json
    assert (summary_fields["n_samples_seen"], summary_fields["n_clusters"], summary_fields["checkpoint"]) == (
        3000,
        3,
        False,
    )
    assert summary_fields["inertia"] == model.inertia_
    assert "'=a', 'b', 'c', 'weight'" in cli("info m").stdout
    Path("cut").write_bytes(Path("m").read_bytes()[:-1])
    cli("info cut", error="cut is truncated")


@settings(
    derandomize=True,
    max_examples=40,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(data=st.data(), value=st.sampled_from([None, "text", -1.5, [], [["x"]], {"a": 1}]))
def test_malformed_notes_raise_model_file_error(cli, model, data, value):
    header, arrays = read_model("m")
    notes = header["notes"]["cli"]
    part = data.draw(st.sampled_from([header["notes"], notes, notes["run"], notes["features"]]))
    part[data.draw(st.sampled_from(sorted(part)))] = value
    write_model("odd", header, arrays)
    try:
        open_model(Path("odd"), "cpu")
    except ModelFileError as error:
        assert "notes are malformed" in str(error)
    else:
        assert cli("info odd --json").json["n_samples_seen"] == 3000
        cli("export odd")


@pytest.mark.parametrize("n_clusters", [3, None])
def test_commands_accept_a_birch_model_from_python(cli, X, n_clusters):
    model = Birch(threshold=5, n_clusters=n_clusters).fit(X)
    model.save("m")
    assert "Centers  3," in cli("info m").stdout
    assert cli("predict m x.csv").stdout.split() == list(map(str, model.labels_))
    cli("export m -o centers.npy")
    np.testing.assert_array_equal(np.load("centers.npy"), model.cluster_centers_)


def test_merge_combines_disjoint_models_and_rejects_others(cli, X):
    for name, rows in [("a", X[:1000]), ("b", X[1000:]), ("narrow", X[:, :2])]:
        np.save(name, rows)
        cli(f"fit {name}.npy -k 3 --seed 0 -o {name}")
    assert cli("merge a b -o both --json").json["n_samples_seen"] == 3000
    coreset = load("both").coreset_
    np.testing.assert_allclose(np.average(coreset.points, axis=0, weights=coreset.weights), X.mean(axis=0))
    assert "skipped 2 files" in cli("fit a.npy b.npy --update -o both").stderr
    cli("merge a narrow -o bad", error="cannot merge narrow with a")
    cli("merge a b -o a", error="would overwrite an input")
    cli("merge a a -o bad", error="twice")
    cli("merge both b -o bad", error="counted twice")
    cli("fit x.csv -k 3 -o whole")
    cli("merge whole a -o bad", error="column names")
    cli("fit x.npy -k 3 -o whole")
    cli("merge whole a -o bad", error="counted twice")
    cli("merge a b -o both")
    cli("fit a.npy -k 3 -o both", error="built by merging")
    assert not Path("bad").exists()


def test_devices_prints_the_same_lines_as_text_and_json(cli):
    assert cli("devices").stdout.splitlines() == json.loads(cli("devices --json").stdout)
    assert "cpu" in cli("devices").stdout
