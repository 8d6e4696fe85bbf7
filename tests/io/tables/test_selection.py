"""Feature selection in each format that has column names."""

import base64

import numpy as np
import pandas as pd
import pytest

from gpu_birch import read_chunks
from gpu_birch.io.chunks.dataset import Dataset
from gpu_birch.io.errors import InputError
from gpu_birch.io.options import ReadOptions
from gpu_birch.io.sources.discovery import find_sources

X = np.random.default_rng(0).normal(size=(30, 4)).round(3)
FEATURES = pd.DataFrame(X, columns=list("abcd"))
SHUFFLED = np.random.default_rng(0).permutation(30) * 7


@pytest.fixture(params=["csv", "parquet", "feather", "jsonl"])
def save_table(tmp_path, request):
    def save_table(frame, stem="t"):
        path = tmp_path / f"{stem}.{request.param}"
        if request.param == "jsonl":
            frame.to_json(path, orient="records", lines=True)
        else:
            getattr(frame, f"to_{request.param}")(path, **{"index": False} if request.param == "csv" else {})
        return path

    return save_table


def open_dataset(path, *arguments, **keywords):
    return Dataset(find_sources([path])[0], ReadOptions(skip_invalid=True), *arguments, **keywords)


@pytest.mark.parametrize(
    ("name", "values"),
    [("n", range(5, 35)), *((name, SHUFFLED) for name in ["id", "CustomerID", "doc_id", "Order No."])],
)
def test_id_column_is_excluded_and_reported(save_table, read, name, values):
    path = save_table(FEATURES.assign(**{name: values}))
    np.testing.assert_array_equal(read(path), X)
    with open_dataset(path) as dataset:
        assert dataset.excluded_column_kinds == {name: "id"}
    np.testing.assert_array_equal(read(path, columns=[name]).ravel(), values)


@pytest.mark.parametrize(
    ("name", "values"),
    [("paid", SHUFFLED), ("heat index", SHUFFLED), ("store_id", SHUFFLED % 5), ("id", X[:, 0])],
)
def test_non_id_numeric_columns_are_features(save_table, read, name, values):
    np.testing.assert_array_equal(read(save_table(FEATURES.assign(**{name: values}))), np.c_[X, values])


def test_file_with_only_an_id_column_is_rejected(save_table, read):
    with pytest.raises(InputError, match="'id' is classified as an id"):
        read(save_table(pd.DataFrame({"id": range(30), "text": "word"})))


def test_short_shard_uses_the_selection_of_the_first(save_table, read):
    table = FEATURES.assign(n=range(30))
    save_table(table[:27], "part-0")
    np.testing.assert_array_equal(read(save_table(table[27:].reset_index(drop=True), "part-1").parent), X)


@pytest.mark.parametrize(
    "encode",
    [np.ndarray.tolist, lambda row: row.reshape(2, 2).tolist(), lambda row: str(row[None].tolist()), str],
)
def test_vectors_are_read_from_lists_and_strings(save_table, read, encode):
    table = pd.DataFrame({"label": SHUFFLED % 3, "size": "3 kB", "v": list(map(encode, X))})
    np.testing.assert_array_equal(read(save_table(table)), X)


@pytest.mark.parametrize(
    ("encode", "cause"),
    [
        (lambda row: "{" + ",".join(map(str, row)) + "}", "number sequences"),
        (lambda row: " ".join(map(str, row)), "number sequences"),
        (lambda row: str(list(row)), "number sequences"),
        (lambda row: {"x": row[0], "y": row[1]}, "number sequences"),
        (lambda row: f"{{1:{row[0]},7:{row[1]}}}/100", "number sequences"),
        (lambda row: "{3:1}/100", "number sequences"),
        (lambda row: f"1:{row[0]} 7:{row[1]}", "number sequences"),
        (lambda row: [{"index": 1, "value": row[0]}, {"index": 7, "value": row[1]}], "number sequences"),
        (lambda row: (np.tile(row, 2) > 0).tolist(), "number sequences"),
        (lambda row: "".join(map(str, (np.tile(row, 2) > 0) * 1)), "encoded"),
        (lambda row: "".join(map(str, (np.tile(row, 100) > 0) * 1)), "encoded"),
        (lambda row: "\\x" + row.tobytes().hex(), "encoded"),
        (lambda row: np.tile(row, 3).tobytes().hex(), "encoded"),
        (lambda row: str(row.tobytes()), "encoded"),
        (lambda row: [row.tolist()] * int(1 + abs(row[0]) * 9), "varying length"),
        (lambda row: base64.b64encode(np.tile(row, 8)).decode(), "encoded"),
        (lambda row: str(np.tile(row, 300)), "truncated"),
        (lambda row: f"{row[0]} kg", "numbers with a unit"),
        (lambda row: f"{row[0]}°C", "numbers with a unit"),
    ],
)
def test_unreadable_numeric_column_is_rejected(save_table, read, encode, cause):
    path = save_table(FEATURES.assign(v=list(map(encode, X))))
    with pytest.raises(InputError, match=f"column 'v' contains .*{cause}.*--exclude"):
        read(path)
    np.testing.assert_array_equal(read(path, exclude="v"), X)


@pytest.mark.parametrize(
    "text",
    [
        "2020-01-05 10:00:00.5",
        "5 March 2020",
        "10.0.0.1",
        "555 123 4567",
        "1st",
        "12 High Street",
        "f3" * 64,
        "Wed Oct 10 20:19:24 +0000 2018",
        "(555) 123-4567",
        r"C:\data\xdata",
        "0123abcd-0000-4000-8000-0123456789ab",
        "ACGT" * 99,
    ],
)
def test_text_with_digits_is_excluded(save_table, read, text):
    np.testing.assert_array_equal(read(save_table(FEATURES.assign(note=text))), X)


def test_boolean_column_is_a_feature_only_when_named(save_table, read):
    path = save_table(FEATURES.assign(flag=X[:, 0] > 0))
    np.testing.assert_array_equal(read(path), X)
    np.testing.assert_array_equal(read(path, columns="flag,b"), np.c_[X[:, 0] > 0, X[:, 1]])


def test_numeric_na_values_invalidate_rows(save_table, read):
    path = save_table(pd.DataFrame({"a": [1, -200, 3, 4], "b": np.float32([0.5, 1, -999.9, 2]).tolist()}))
    with pytest.raises(InputError, match=r"column 'a': the value is missing \(-200\)"):
        read(path, na_values=-200)
    assert read(path, na_values="\u2212200,0.5", skip_invalid=True)[:, 0].tolist() == [3, 4]


def test_na_values_are_compared_in_the_file_dtype(tmp_path, read):
    np.save(tmp_path / "a.npy", np.float32([[1], [-999.9]]))
    assert read(tmp_path, na_values=[-999.9], skip_invalid=True).tolist() == [[1]]


def test_skipped_rows_are_counted_by_column(save_table):
    table = FEATURES.copy()
    table.loc[[3, 4], "b"] = table.loc[[4, 9], "d"] = np.nan
    table.loc[20] = 0
    with open_dataset(save_table(table)) as dataset, dataset.prefetch_chunks() as chunks:
        [chunk] = chunks
    assert chunk.count_skipped_rows(chunk.filter_valid_rows("cosine", True)[1]) == {
        "b": 2,
        "d": 1,
        "(all zeros)": 1,
    }


def test_passthrough_columns_match_the_first_shard(save_table):
    table = FEATURES.assign(key=[f" k{i} " for i in range(30)], note="x")
    save_table(table[:20], "part-0")
    directory = save_table(table.iloc[20:, ::-1].reset_index(drop=True), "part-1").parent

    def read_passthrough_rows(*arguments, **keywords):
        with open_dataset(directory, *arguments, **keywords) as dataset, dataset.prefetch_chunks() as chunks:
            return [row for chunk in chunks for row in chunk.block.passthrough_table.to_pylist()]

    assert read_passthrough_rows(["note", "key"]) == table[["note", "key"]].to_dict("records")
    assert read_passthrough_rows(all_columns=True) == table.to_dict("records")
    assert [key for rows in read_chunks(directory, id_column="key") for key in rows.ids] == list(table.key)
    save_table(table.assign(more="y"), "part-2")
    with pytest.raises(InputError, match="requires equal columns"):
        read_passthrough_rows(all_columns=True)


@pytest.fixture
def short_text_sample(monkeypatch):
    monkeypatch.setattr("gpu_birch.io.formats.text.lines._HEAD_BYTES", 4096)


def test_counter_that_restarts_after_the_sample_is_not_dropped(save_table, read, short_text_sample):
    table = pd.DataFrame({"x": np.tile(np.arange(1200), 2), "value": np.resize(X, 2400)})
    for chunk_bytes in (4800, 8 << 20):  # In Parquet, 4800 aligns the restart with a chunk boundary.
        with pytest.raises(InputError, match="'x' increments like an id.*0 follows 1199.*--columns"):
            list(read_chunks(save_table(table), chunk_bytes=chunk_bytes))
    np.testing.assert_array_equal(read(save_table(table), columns="1-2"), table)
    np.testing.assert_array_equal(read(save_table(table), exclude="x"), table[["value"]])


def test_counter_may_have_gaps_and_restart_per_shard(save_table, read, short_text_sample):
    table = pd.DataFrame({"n": np.r_[:1100, 1200:1300], "value": np.resize(X, 1200)})
    save_table(table, "part-0")
    assert read(directory := save_table(table, "part-1").parent).shape == (2400, 1)
    save_table(table.assign(n=table.n % 7), "part-2")
    with pytest.raises(InputError, match="part-2.*'n' increments like an id"):
        read(directory)


@pytest.mark.parametrize("value", ["[1.5, 2]", "{1:0.5,7:2}/9", "\\x00ff"])
def test_vectors_that_start_after_the_sample_are_not_dropped(save_table, read, value):
    path = save_table(pd.DataFrame({"a": 0.5, "v": [None] * 20_000 + [value] * 5}))
    with pytest.raises(InputError, match="column 'v'.*--exclude"):
        read(path)


@pytest.mark.parametrize("save_table", ["csv", "jsonl"], indirect=True)
def test_unreadable_column_is_rejected_only_if_wider_than_the_vectors(save_table, read):
    table = pd.DataFrame({"v": X.tolist(), "location": "(1.5, 2.5)"})
    np.testing.assert_array_equal(read(save_table(table)), X)
    with pytest.raises(InputError, match="column 'embedding'"):
        read(save_table(table.assign(embedding="\\x" + X.tobytes().hex())))


@pytest.mark.parametrize("save_table", ["parquet", "feather", "jsonl"], indirect=True)
@pytest.mark.parametrize("in_list", [False, True])
def test_nested_vectors_are_read_and_named_by_path(save_table, read, in_list):
    items = [{"begin": 0, "b": {"c": row}} for row in X.tolist()]
    cells = [None, *([item] if in_list else item for item in items)]
    path = save_table(pd.DataFrame({"year": 2020, "a": cells}))
    for options in [{}, {"columns": "a.b.c"}]:
        np.testing.assert_array_equal(read(path, skip_invalid=True, **options), X)
    assert read(path, exclude="a").shape == (31, 1)
    with pytest.raises(InputError, match="row 1, column 'a.b.c': the value is missing"):
        read(path)
    with pytest.raises(InputError, match="name its fields in --columns.*'a.b.c'"):
        read(path, columns="a")
    with pytest.raises(InputError, match="'box', 'a.b.c'"):
        read(save_table(pd.DataFrame({"box": [[1, 2]] * 31, "a": cells})))


@pytest.mark.parametrize("save_table", ["parquet", "jsonl"], indirect=True)
def test_nested_scalars_are_used_only_when_named(save_table, read):
    path = save_table(FEATURES.assign(meta=[{"key": f"k{index}", "count": index % 3} for index in range(30)]))
    np.testing.assert_array_equal(read(path), X)
    [(rows, weights)] = read_chunks(path, columns="a", id_column="meta.key", weight_column="meta.count")
    assert (rows.ids[4], weights[:4].tolist()) == ("k4", [0, 1, 2, 0])
    assert read(path, columns="meta.count,a")[2].tolist() == [2, X[2, 0]]
