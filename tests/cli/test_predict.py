import io
import json
import subprocess
import sys
import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gpu_birch import BICO, load


@pytest.fixture
def distances(cli, X):
    cli("fit x.csv -k 3 --seed 0 -o m")
    return np.linalg.norm(X[:, None] - load("m").cluster_centers_, axis=2)


def test_every_output_format_has_the_nearest_center(cli, distances):
    labels = distances.argmin(axis=1)
    assert cli("predict m x.npy").stdout.split() == list(map(str, labels))
    assert [
        json.loads(line)["label"] for line in cli("predict m x.npy --json").stdout.splitlines()
    ] == labels.tolist()
    cli("predict m x.npy x.csv -o out.npy")
    np.testing.assert_array_equal(np.load("out.npy"), np.tile(labels, 2))
    for name, read in [("out.csv", pd.read_csv), ("out.parquet", pd.read_parquet)]:
        assert cli(f"predict m x.csv --id-column name --distance -o {name} --json").json["rows"] == 3000
        table = read(name)
        assert table["name"].tolist() == pd.read_csv("x.csv")["name"].tolist()
        np.testing.assert_array_equal(table["label"], labels)
        np.testing.assert_allclose(table["distance"], distances.min(axis=1))


def test_outlier_score_equals_the_estimator(cli, X):
    cli("fit x.npy -k 3 -o m")
    np.save("y.npy", np.vstack([X[:9], X[:1] + 500, X[:1] * np.nan]))
    cli("predict m y.npy --outlier-score --skip-invalid -o out.csv")
    scores = pd.read_csv("out.csv")["outlier_score"]
    np.testing.assert_allclose(scores[:10], load("m").outlier_score(np.load("y.npy")[:10]))
    assert scores[9] > 10 and np.isnan(scores[10])
    cli("export m --what model -o small")
    cli("predict small y.npy --outlier-score", error="--outlier-score requires a full model")


def test_top_writes_one_column_per_rank(cli, distances):
    frame = pd.read_csv("x.csv")
    frame.loc[5, "a"] = np.nan
    frame.to_csv("gap.csv", index=False)
    cli("predict m gap.csv --top 3 --distance --skip-invalid -o out.parquet")
    table, expected_labels, expected_distances = (
        pd.read_parquet("out.parquet"),
        distances.argsort(),
        np.sort(distances),
    )
    expected_labels[5], expected_distances[5] = -1, np.nan
    np.testing.assert_array_equal(table[["label", "top2_label", "top3_label"]], expected_labels)
    np.testing.assert_allclose(table[["distance", "top2_distance", "top3_distance"]], expected_distances)


@pytest.mark.parametrize("training_file", ["x.csv", "x.npy"])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_exported_centers_give_the_labels_of_their_model(cli, X, training_file, metric):
    cli(f"fit {training_file} -k 7 --metric {metric} --seed 0 -o m")
    expected = cli("predict m x.csv").stdout
    for name in "centers.npy", "centers.csv", "centers.parquet":
        cli(f"export m -o {name}")
        result = cli(f"predict {name} x.csv --metric {metric}")
        assert result.stdout == expected
        assert f"its 7 rows are the centers, with the {metric} metric" in result.stderr


def test_columns_of_a_centers_file_are_matched_by_name(cli, distances):
    pd.DataFrame(load("m").cluster_centers_, columns=list("abcd"))[list("dcba")].to_csv("c.csv", index=False)
    assert cli("predict c.csv x.csv").stdout == cli("predict m x.csv").stdout


def test_centers_file_may_be_a_url(cli, distances):
    cli("export m -o memory://given/centers.npy")
    assert cli("predict memory://given/centers.npy x.npy").stdout == cli("predict m x.npy").stdout


def test_invalid_centers_file_is_rejected(cli, X):
    Path("gap.csv").write_text("a,b,c,d\n1,2,3,4\n1,,3,4\n")
    cli(
        "predict gap.csv x.csv --skip-invalid",
        error="gap.csv is not a gpu_birch model, nor a file of centers",
    )


def test_a_model_from_centers_can_be_inspected_and_used(cli, distances):
    BICO.from_centers(load("m").cluster_centers_).save("given.model")
    assert cli("info given.model --json").json["inertia"] is None
    assert cli("predict given.model x.npy").stdout == cli("predict m x.npy").stdout


def test_columns_are_matched_by_name(cli, distances, X):
    frame = pd.read_csv("x.csv")
    frame.assign(extra=1)[["extra", "d", "c", "b", "a"]].rename(columns=str.upper).to_parquet("other.parquet")
    expected = cli("predict m x.csv").stdout
    assert cli("predict m other.parquet").stdout == expected
    assert cli("predict m other.parquet --columns 2-5").stdout == expected
    BICO(3, random_state=0).fit(pd.DataFrame(X, columns=list("abcd"))).save("python.model")
    assert cli("predict python.model other.parquet").stdout == expected

    frame.rename(columns={"b": "e"}).to_csv("renamed.csv", index=False)
    cli("predict m renamed.csv", error="is missing 'b', present in the model")
    assert cli("predict m renamed.csv --columns a,e,c,d").stdout == expected
    cli("predict m x.npy --exclude 1", error="has 3 features, but the model has 4")


def test_model_stores_the_indices_of_unnamed_columns(cli, X):
    cli("fit x.npy -k 3 --exclude 2 -o m")
    assert cli("predict m x.npy").stdout.split() == list(map(str, load("m").predict(X[:, [0, 2, 3]])))


def test_skipped_rows_keep_their_index(cli, distances):
    Path("t.csv").write_text('label,a,b,c,d\n007,1,2,3,4\n=x,1,,3,4\nshort,1\n9",1,2,3,4\n')
    cli("predict m t.csv -o out.csv", error="row 3, column 'b'")
    assert not Path("out.csv").exists()
    result = cli("predict m t.csv --skip-invalid --distance --id-column label")
    table = pd.read_csv(io.StringIO(result.stdout), dtype={"input_label": str}).fillna({"input_label": ""})
    assert table["input_label"].tolist() == ["007", "'=x", "", '9"']
    assert (table["label"] == -1).tolist() == table["distance"].isna().tolist() == [False, True, True, False]
    assert "2 invalid rows (1 for 'b', 1 malformed)" in result.stderr
    assert "apostrophe was put before 1 of the values in the column 'input_label'" in result.stderr


def test_passthrough_columns_are_copied_unchanged(cli, distances, X):
    keys = [uuid.UUID(int=row << 100) for row in range(len(X))]
    table = pa.table(
        {"key": pa.array(keys, pa.uuid()), "tag": pa.array(["x", "y"] * 1500).dictionary_encode()}
    )
    table = table.append_column("vector", pa.array(list(X)))
    pq.write_table(table[:1000], "1.parquet")
    pq.write_table(table[1000:].select([2, 1, 0]), "2.parquet")
    cli("fit x.npy -k 3 --seed 0 -o m")
    cli("predict m ?.parquet --id-column tag --id-column key -o out.csv")
    expected = {
        "tag": ["x", "y"] * 1500,
        "key": list(map(str, keys)),
        "label": list(distances.argmin(axis=1)),
    }
    assert pd.read_csv("out.csv").to_dict("list") == expected
    cli("predict m ?.parquet --all-columns -o out.parquet")
    assert pq.read_table("out.parquet").to_pydict() == table.to_pydict() | {"label": expected["label"]}


def test_partition_groups_rows_by_label(cli, distances, X):
    labels = distances.argmin(axis=1)
    for _ in range(2):
        assert cli("predict m x.csv --partition -o out/ --json").json["files"] == 1
    for label in range(3):
        cluster = pd.read_parquet("out", filters=[("label", "==", label)])
        np.testing.assert_array_equal(cluster["row"], np.flatnonzero(labels == label))
        np.testing.assert_array_equal(cluster[list("abcd")], X[labels == label])
        assert cluster["name"].tolist() == [f"n{row}" for row in cluster["row"]]
    Path("out/.DS_Store").touch()
    cli("predict m out --partition -o out", error="contains an input")
    cli("predict m x.csv --partition --per-cluster 2 --id-column name -o out")
    assert pd.read_parquet("out").shape == (6, 3)
    Path("out/mine.txt").touch()
    cli("predict m x.csv --partition -o out", error="contains unrelated files")
    assert not list(Path().rglob(".gpu-birch*"))


def test_per_cluster_selects_nearest_or_random_rows(cli, distances):
    labels = distances.argmin(axis=1)
    cli("predict m x.csv --per-cluster 4 --id-column name --distance -o out.csv")
    nearest = np.concatenate([np.argsort(distances[:, label])[:4] for label in range(3)])
    table = pd.read_csv("out.csv")
    assert table["name"].tolist() == [f"n{row}" for row in nearest]
    np.testing.assert_allclose(table["distance"], distances.min(axis=1)[nearest])

    for name in "ab":
        cli(f"predict m x.npy --per-cluster 300 --random --seed 1 -o {name}.npy")
    np.testing.assert_array_equal(sample := np.load("a.npy"), np.load("b.npy"))
    np.testing.assert_array_equal(labels[sample["row"]], np.repeat(range(3), 300))
    assert sample["row"].mean() == pytest.approx(1500, rel=0.05)
    assert distances.min(axis=1)[sample["row"]].mean() == pytest.approx(
        distances.min(axis=1).mean(), rel=0.05
    )


def test_labels_for_another_k_match_the_exported_centers(cli, distances, X):
    cli("export m -k 5 -o centers.npy")
    labels = np.linalg.norm(X[:, None] - np.load("centers.npy"), axis=2).argmin(axis=1)
    assert len(set(labels)) == 5
    assert cli("predict m x.npy -k 5").stdout.split() == list(map(str, labels))


def test_model_stores_its_na_values(cli):
    Path("1.csv").write_text("a,b\n1,2\n-200,3\n4,-200.0\n-200,5\n")
    Path("2.csv").write_text("a,b\n3,4\n7,-200\n")
    summary_fields = cli("fit 1.csv -k 1 --na-values -200 --skip-invalid -o m --json").json
    assert summary_fields["skipped_by_column"] == {"a": 2, "b": 1}
    assert cli("predict m 2.csv --skip-invalid").stdout.split() == ["0", "-1"]
    cli("fit 2.csv --update --skip-invalid -o m")
    assert load("m").cluster_centers_.tolist() == [[2, 3]]


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ("m x.csv -o x.csv", "would overwrite an input"),
        ("m . -o x.npy", "would overwrite an input"),
        ("m x.csv -o out.xlsx", "must end in"),
        ("m x.csv --id-column name -o out.npy", "--id-column requires"),
        ("m x.csv --partition", "requires -o to be a directory"),
        ("m x.csv -o .", "is a directory"),
        ("m x.csv --random", "requires --per-cluster"),
        ("x.csv m", "m is a model file, expected a data file"),
        ("m x.csv --top 4", "--top 4 exceeds the model's 3 centers"),
        ("m x.csv --metric cosine", "--metric cosine differs from the metric of m, euclidean"),
        ("x.npy x.csv -k 2", "-k 2 requires a full model"),
        ("m m", "is a model file, expected a data file"),
    ],
)
def test_invalid_arguments_are_rejected(cli, distances, arguments, error):
    cli(f"predict {arguments}", error=error)


def test_broken_pipe_prints_no_error(cli, distances):
    command = [sys.executable, "-m", "gpu_birch", "predict", "m", "-"]
    with Path("x.csv").open() as rows:
        process = subprocess.Popen(command, stdin=rows, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    process.stdout.close()
    with process.stderr:
        assert [line for line in process.stderr if b"compiling" not in line] == []
    assert process.wait() == 1
