import csv
import json
import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from gpu_birch.io.output.writers import open_table_writer

READERS = {
    ".csv": pd.read_csv,
    ".parquet": pd.read_parquet,
    ".jsonl": lambda path: pd.read_json(path, lines=True),
    ".npy": np.load,
}


@pytest.mark.parametrize("suffix", READERS)
def test_appended_batches_form_one_table(tmp_path, suffix):
    with open_table_writer(path := tmp_path / f"out{suffix}", suffix, print) as append:
        for batch in np.split(np.arange(1200), [0, 5]):
            append(pa.table({"label": batch, "distance": batch / 4}))
    table = READERS[suffix](path)
    np.testing.assert_array_equal(table["label"], np.arange(1200))
    np.testing.assert_array_equal(table["distance"], np.arange(1200) / 4)


@pytest.mark.parametrize("suffix", READERS)
def test_failed_write_creates_no_file(tmp_path, suffix):
    with pytest.raises(KeyError), open_table_writer(tmp_path / "out", suffix, print) as append:
        append(pa.table({"label": np.arange(3)}))
        raise KeyError
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kind", [pa.string(), pa.large_string(), pa.binary()])
def test_formulas_are_escaped_in_csv(tmp_path, kind):
    formulas, plain_values = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", " =1"], ["-7", "007", 'a,"=b"\n=c']
    notices = []
    with open_table_writer(path := tmp_path / "out.csv", ".csv", notices.append) as append:
        append(pa.table({"=name": pa.array(formulas + plain_values).cast(kind)}))
    assert "before 6 of the values in the column '=name'" in notices[0] and "header" in notices[1]
    with path.open(newline="") as file:
        assert [row[0] for row in csv.reader(file)] == [
            "'" + text for text in ["=name", *formulas]
        ] + plain_values


def test_binary_and_nested_types_are_written_as_text(tmp_path):
    key = uuid.UUID(int=2**127 + 5)
    table = pa.table(
        {
            "uuid": pa.array([key.bytes, None], pa.uuid()),
            "hash": pa.array([b"\xff\x00", b"ab"], pa.binary(2)),
            "bytes": [b"\xff", None],
            "text": ["é".encode(), b""],
            "list": [[0.5, float("nan")], None],
        }
    )
    for suffix in [".csv", ".jsonl"]:
        with open_table_writer(tmp_path / f"out{suffix}", suffix, pytest.fail) as append:
            append(table)
    expected = {"uuid": str(key), "hash": "ff00", "bytes": "ff", "text": "é", "list": [0.5, None]}
    assert json.loads((tmp_path / "out.jsonl").read_text().splitlines()[0]) == expected
    assert pd.read_csv(tmp_path / "out.csv").iloc[0].to_dict() == expected | {"list": "[0.5, null]"}
