import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from benchmarks.cli import curation as benchmark
from gpu_birch import find_duplicates, load, sample_rows
from gpu_birch.host.assignment.hierarchy import compute_ancestors
from gpu_birch.io.output import spool
from tests.estimators.test_curation import find_removed_rows_naively, make_near_duplicates, shrink_buffers


@pytest.fixture
def embeddings():
    return make_near_duplicates(1000, 16)


@pytest.fixture
def table(cli, embeddings):
    """The rows of shards/, for which the model m is fitted."""
    rows = np.arange(1000)
    columns = {
        "id": rows + 2**60,
        "row": [f"text {row}" if row % 7 else None for row in rows],
        "embedding": pa.array(list(embeddings)),
        "tags": [{"names": ["a"] * (row % 3)} for row in rows],
    }
    table = pa.table(columns)
    Path("shards").mkdir()
    for start in range(0, 1000, 130):
        pq.write_table(table[start : start + 130], f"shards/{start:04}.parquet")
    cli("fit shards -k 12 --metric cosine --seed 0 -o m")
    return table


@pytest.mark.parametrize("block_rows", [50, 130, 300, 5000])
def test_deduplicate_splits_all_columns_in_input_order(cli, table, embeddings, block_rows, monkeypatch):
    shrink_buffers(monkeypatch, block_rows, page_bytes=5000, table_entries=1000)
    monkeypatch.setattr(spool, "_MIN_TABLE_BYTES", 20_000)
    result = cli("deduplicate m shards --similarity 0.9 -o kept.parquet --duplicates removed.parquet --json")
    expected = find_duplicates(load("m"), embeddings, 0.9)
    assert pq.read_table("kept.parquet").equals(table.take(np.setdiff1d(np.arange(1000), expected.row)))
    removed = pq.read_table("removed.parquet")
    assert removed.column_names == ["id", "input_row", "embedding", "tags", *expected._fields]
    assert removed.select(range(4)).rename_columns(table.column_names).equals(table.take(expected.row))
    np.testing.assert_array_equal([removed[name] for name in expected._fields], expected)
    counts = [result.json[key] for key in ("rows", "rows_written", "rows_removed")]
    assert counts == [1000, 1000 - len(removed), len(removed)] and len(removed) > 100
    assert cli("deduplicate m kept.parquet --similarity 0.9 -o b.csv --duplicates c.parquet --json").json[
        "rows_written"
    ] == 1000 - len(removed)
    assert pq.read_table("c.parquet").equals(removed[:0])


def test_sample_copies_the_rows_of_the_python_function(cli, table, embeddings, monkeypatch):
    monkeypatch.setattr(spool, "_MIN_TABLE_BYTES", 5000)
    assert "100 of 1,000 rows" in cli("sample m shards -n 100 --seed 3 --levels 4,2 -o s.parquet").stdout
    rows = sample_rows(load("m"), embeddings, 100, levels=[4, 2], random_state=3)
    assert pq.read_table("s.parquet").equals(table.take(rows))
    lines = cli("sample m shards -n 1000 --json").stdout.splitlines()
    assert [json.loads(line)["id"] for line in lines] == table["id"].to_pylist()


def test_predict_levels_are_the_ancestors_of_the_label(cli, table, embeddings):
    embeddings[5] = np.nan
    np.save("x.npy", embeddings)
    cli("predict m x.npy --levels 6,2 --skip-invalid -o labels.parquet")
    labels = pd.read_parquet("labels.parquet")
    assert list(labels) == ["label", "label_6", "label_2"] and labels.loc[5].tolist() == [-1, -1, -1]
    ancestors = np.column_stack([range(12), *compute_ancestors(load("m").build_hierarchy([6, 2]))])
    np.testing.assert_array_equal(labels.drop(5), ancestors[labels["label"].drop(5)])
    cli("predict m x.npy --levels 12", error="below the model's 12 clusters")
    cli("predict m x.npy --levels 6,x", error="comma-separated integers")


def test_invalid_rows_are_reported_or_skipped(cli):
    Path("good.csv").write_text("a,b,name\n1,0,p\n0,1,q\n")
    Path("x.csv").write_text("a,b,name\n1,0,p\n,1,q\n0,0,r\n0,1,s\n0,2,t\n")
    cli("fit good.csv -k 2 -o m")
    Path("kept.csv").write_text("previous")
    cli("deduplicate m x.csv -o kept.csv --duplicates removed.csv", error="column 'a'")
    assert Path("kept.csv").read_text() == "previous" and not list(Path().glob("*removed*"))
    result = cli("deduplicate m x.csv --skip-invalid --duplicates removed.csv")
    assert (
        pd.read_csv(io.StringIO(result.stdout))["name"].tolist() == ["p", "s"]
        and "skipped 2" in result.stderr
    )
    assert pd.read_csv("removed.csv").values.tolist() == [[0, 2, "t", 4, 3, 1]]
    cli("sample m x.csv --skip-invalid -n 5 -o s.csv", error="valid rows, 4, got 5")
    assert not Path("s.csv").exists()
    Path("empty.csv").write_text("a,b,name\n0,0,p\n")
    cli("deduplicate m empty.csv --skip-invalid -o kept.csv", error="no valid rows")


def test_outputs_are_validated_and_inherit_permissions(cli, table):
    cli("deduplicate m shards -o a.csv --duplicates ./a.csv", error="must be different files")
    cli("deduplicate m shards -o a.csv --duplicates shards/0000.parquet", error="would overwrite an input")
    cli("deduplicate m shards -o a.npy", error="-o must end in")
    cli("deduplicate m shards --similarity nan -o a.csv", error="similarity must be")
    cli("sample m shards -n 1001 -o a.csv", error="1,000, got 1,001")
    Path("shards/0130.parquet").chmod(0o600)
    existing_paths = set(Path().iterdir())
    cli("deduplicate m shards -o a.parquet --duplicates b.jsonl")
    cli("sample m shards -n 5 -o c.csv")
    modes = {path.name: path.stat().st_mode & 0o777 for path in set(Path().iterdir()) - existing_paths}
    assert modes == {"a.parquet": 0o600, "b.jsonl": 0o600, "c.csv": 0o600}


def test_deduplicate_reads_an_array_from_a_pipe(cli, table, embeddings):
    np.save("x.npy", embeddings)
    command = [sys.executable, "-m", "gpu_birch", "deduplicate", "m", "-", "-o", "kept.parquet"]
    subprocess.run(command, input=Path("x.npy").read_bytes(), check=True)
    expected = np.delete(embeddings, find_duplicates(load("m"), embeddings).row, axis=0)
    np.testing.assert_array_equal(pq.read_table("kept.parquet")["vector"].to_pylist(), expected)


def test_recall_benchmark_counts_the_removals_of_the_oracle(embeddings, tmp_path, capsys):
    np.save(tmp_path / "x.npy", embeddings)
    benchmark.main(["recall", str(tmp_path / "x.npy"), "-k", "1", "--similarities", "0.9"])
    cells = capsys.readouterr().out.splitlines()[-1].split("|")[2:-1]
    assert list(map(float, cells)) == [len(find_removed_rows_naively(embeddings, 0.9)), 100, 0]
