import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import gpu_birch
from gpu_birch.cli.fitting import changes

WORDS = np.array(["perl module", "=python <b>library</b>", "fonts", "games"])


@pytest.fixture
def update(cli):
    """Fit old.model to 0.csv, and return the result of updating a copy, new.model, with 1.csv."""
    rng = np.random.default_rng(0)
    for day, counts in enumerate([[300, 300, 30, 0], [600, 600, 0, 600]]):
        topics = rng.permutation(np.repeat(np.arange(4), counts))
        rows = np.array([[0, 0], [50, 0], [0, 20], [90, 90]])[topics] + rng.normal(size=(len(topics), 2))
        pd.DataFrame(rows, columns=["a", "b"]).assign(text=WORDS[topics], name="x").to_csv(
            f"{day}.csv", index=False
        )
    cli("fit 0.csv -k 3 --seed 0 -o old.model")
    shutil.copy("old.model", "new.model")
    return cli("fit 1.csv --update -o new.model")


def test_update_prints_the_same_changes_as_diff(cli, update):
    output = cli("diff old.model new.model").stdout
    assert output.startswith("Changes  1 new, 1 removed") and update.stdout.endswith(output.split("  ", 1)[1])
    shutil.copy("old.model", "copy.model")
    records = json.loads(cli("diff old.model new.model --json").stdout)["clusters"]
    changed = [record for record in records if record["status"] != "stable"]
    assert cli("fit 1.csv --update --json -o copy.model").json["changes"] == changed
    assert changed[0]["previous_label"] is None and changed[0]["added_share"] == pytest.approx(
        1 / 3, abs=0.03
    )


def test_update_of_a_large_model_omits_the_comparison(cli, update, monkeypatch):
    monkeypatch.setattr(changes, "_MAX_MODEL_BYTES", 1)
    result = cli("fit 1.csv --update --json -o old.model")
    assert result.json["changes"] is None and "too large to compare" in result.stderr


def test_diff_writes_the_table_of_compare_models(cli, update):
    cli("diff old.model new.model 0.csv 1.csv --text-column text -o changes.parquet")
    chunks = gpu_birch.read_chunks(["0.csv", "1.csv"], id_column="text")
    expected = gpu_birch.compare_models(*map(gpu_birch.load, ["old.model", "new.model"]), chunks, texts=True)
    actual = pd.read_parquet("changes.parquet").astype({"label": "Int64", "previous_label": "Int64"})
    pd.testing.assert_frame_equal(actual, expected)
    assert actual.keywords[:2].tolist() == ["games", "fonts"]


def test_export_writes_the_cluster_table(cli, update):
    cli("export new.model 1.csv --what clusters --text-column text -o clusters.csv")
    frame = pd.read_csv("1.csv")
    expected = gpu_birch.load("new.model").cluster_table(frame[["a", "b"]], texts=frame.text)
    actual = pd.read_csv("clusters.csv", index_col="label")
    pd.testing.assert_frame_equal(
        actual, expected.rename_axis("label"), check_dtype=False, check_index_type=False
    )
    assert sorted(actual.keywords) == ["games", "library, python", "module, perl"]
    assert len(cli("export new.model --what clusters -k 2").stdout.splitlines()) == 3


def test_report_shows_changes_and_keywords(cli, update):
    pytest.importorskip("bokeh")
    cli("report new.model 0.csv 1.csv --previous old.model --text-column text --id-column name -o r.html")
    page = Path("r.html").read_text("utf-8")
    assert "1 new, 1 removed" in page and ": games</b>" in page and '"name">fonts</td>' in page
    assert "<b>library" not in page and '"name">x</td>' in page


def test_invalid_arguments_are_rejected(cli, update):
    cli("export new.model --what model -o centers.model")
    for command, error in [
        ("diff old.model centers.model", "diff requires a full model"),
        ("diff old.model new.model 1.csv", "requires --text-column"),
        ("diff old.model new.model --text-column text", "requires INPUT"),
        ("diff old.model new.model 1.csv --text-column missing", "--text-column"),
        ("diff old.model new.model 1.csv --text-column text,name", "exactly one column"),
        ("diff old.model new.model 1.csv --text-column text -o 1.csv", "overwrite an input"),
        ("diff old.model new.model -o changes.npy", "must end in"),
        ("export new.model 1.csv --text-column text", "require --what clusters"),
        ("export new.model --what clusters --seed 1", "applies to the centers"),
        ("export centers.model --what clusters", "requires a full model"),
    ]:
        cli(command, error=error)
