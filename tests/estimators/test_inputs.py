"""Tables, datasets and loaders give the same model as the equivalent array."""

import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from ml_dtypes import bfloat16

from gpu_birch import Birch, read_chunks
from gpu_birch.errors import InvalidRowError
from gpu_birch.host import tuning
from gpu_birch.io.in_memory import tables
from tests.estimators.factories import create_bico
from tests.optional_modules import OptionalModule
from tests.oracles import assert_same_coreset, make_blobs
from tests.stubs import Tensor

da = OptionalModule("dask.array")
dd = OptionalModule("dask.dataframe")
datasets = OptionalModule("datasets")
pl = OptionalModule("polars")

X = make_blobs(1500, 6, dtype=np.float32)
METADATA_COLUMNS = {"id": np.arange(len(X)), "text": [f"row {i}" for i in range(len(X))]}
FRAME = pd.DataFrame(METADATA_COLUMNS | {"embedding": list(X)})
TABLE = pa.table(METADATA_COLUMNS | {"embedding": list(X)})
CHUNKED_TABLE = pa.Table.from_batches(TABLE.to_batches(400))
NAMED = pd.DataFrame(X, columns=list("abcdef"))


class Exporter:
    """A table that implements only the Arrow C stream protocol."""

    def __init__(self, table=CHUNKED_TABLE):
        self.table = table

    def __arrow_c_stream__(self, requested_schema=None):
        return self.table.__arrow_c_stream__(requested_schema)


TABLES = {
    "pandas": lambda: FRAME,
    "pandas column": lambda: FRAME.embedding,
    "pandas values": lambda: FRAME.embedding.to_numpy(),
    "pandas on Arrow": lambda: CHUNKED_TABLE.to_pandas(types_mapper=pd.ArrowDtype),
    "pandas with dates": lambda: FRAME.assign(day=pd.Timestamp(0), tags=[["a"]] * len(X)),
    "pandas, nested": lambda: FRAME.assign(embedding=list(X[:, None])),
    "Arrow": lambda: CHUNKED_TABLE,
    "Arrow column": lambda: CHUNKED_TABLE["embedding"],
    "Arrow array": lambda: TABLE["embedding"].chunk(0),
    "Arrow batch": lambda: TABLE.to_batches()[0],
    "Arrow tensors": lambda: pa.table({"v": pa.FixedShapeTensorArray.from_numpy_ndarray(X)}),
    "Arrow C stream": Exporter,
    "Polars": lambda: pl.from_arrow(CHUNKED_TABLE, rechunk=False),
    "Polars arrays": lambda: pl.DataFrame(METADATA_COLUMNS | {"embedding": X}),
    "Polars column": lambda: pl.Series(X),
    "dictionary": lambda: METADATA_COLUMNS | {"embedding": X},
    "records": lambda: FRAME.to_dict("records"),
    "nested records": lambda: [{"id": 1, "output": {"v": row}} for row in X],
    "Arrow struct": lambda: pa.table(
        {"id": METADATA_COLUMNS["id"], "output": CHUNKED_TABLE.to_struct_array()}
    ),
    "Dask": lambda: dd.from_pandas(CHUNKED_TABLE.to_pandas(types_mapper=pd.ArrowDtype), npartitions=2),
}
STREAMS = {
    "list of tables": lambda: [FRAME[:700], FRAME[:0], FRAME[700:]],
    "Arrow reader": CHUNKED_TABLE.to_reader,
    "Polars batches": lambda: pl.from_arrow(CHUNKED_TABLE).lazy().collect_batches(chunk_size=400),
    "dataset": lambda: datasets.Dataset(CHUNKED_TABLE),
    "dataset as NumPy": lambda: datasets.Dataset(CHUNKED_TABLE.append_column("w", [list(X)])).with_format(
        "numpy", ["embedding"]
    ),
    "dataset, reordered": lambda: datasets.Dataset(TABLE[::-1]).select(np.arange(len(X))[::-1]),
    "dataset's column": lambda: datasets.Dataset(CHUNKED_TABLE)["embedding"],
    "dataset, streamed": lambda: datasets.Dataset(CHUNKED_TABLE).to_iterable_dataset(),
    "dataset with a transform": lambda: datasets.Dataset(CHUNKED_TABLE).with_transform(
        lambda b: {"v": X[b["id"]]}
    ),
    "loader": lambda: [[Tensor(rows)] for rows in np.split(X, 5)],
    "loader of dictionaries": lambda: [{"v": Tensor(rows), "y": rows[:, 0]} for rows in np.split(X, 5)],
}


@pytest.fixture(scope="module")
def expected_model():
    return create_bico().fit(X)


@pytest.fixture(params=["at once", "in slices"])
def conversion_mode(request, monkeypatch):
    if request.param == "in slices":
        monkeypatch.setattr(tables, "_MAX_STACKED_VALUES", 0)
        monkeypatch.setattr(tuning, "MAX_BATCH_ROWS", 300)


@pytest.mark.parametrize("name", TABLES)
def test_list_column_is_selected_as_features(name, expected_model, conversion_mode):
    table = TABLES[name]()
    model = create_bico().fit(table)
    assert_same_coreset(model.coreset_, expected_model.coreset_)
    assert not hasattr(model, "feature_names_in_")
    np.testing.assert_array_equal([model.labels_, model.predict(table)], [expected_model.labels_] * 2)


def test_every_method_accepts_a_list_column(expected_model, conversion_mode):
    for method in (
        expected_model.nearest,
        expected_model.transform,
        expected_model.score,
        expected_model.outlier_score,
    ):
        np.testing.assert_array_equal(method(CHUNKED_TABLE), method(X))
    np.testing.assert_equal(expected_model.nearest_rows(CHUNKED_TABLE), expected_model.nearest_rows(X))
    for make in (create_bico, Birch):
        actual, reference = (
            make().partial_fit(rows[:9]).partial_fit(rows[9:]) for rows in (CHUNKED_TABLE, X)
        )
        assert_same_coreset(actual.coreset_, reference.coreset_)
        np.testing.assert_equal(getattr(actual, "labels_", None), getattr(reference, "labels_", None))
    np.testing.assert_array_equal(
        *(create_bico().fit(X).refine(rows).cluster_centers_ for rows in (CHUNKED_TABLE, X))
    )


@pytest.mark.parametrize("name", STREAMS)
def test_stream_gives_the_same_model_as_the_array(name, expected_model):
    model = create_bico().fit(STREAMS[name]())
    assert_same_coreset(model.coreset_, expected_model.coreset_)
    np.testing.assert_array_equal(model.predict(STREAMS[name]()), expected_model.labels_)


@pytest.mark.parametrize("first", [[1, 2], np.array([1, 2]), "[1, 2]"])
def test_integer_first_list_does_not_truncate_later_floats(first, conversion_mode):
    last = str([0.5, 0.25]) if isinstance(first, str) else [0.5, 0.25]
    assert create_bico(1).fit(pd.Series([first, last])).cluster_centers_.tolist() == [[0.75, 1.125]]


@pytest.mark.parametrize("convert", [pd.Series, pa.array, lambda cells: pl.Series(pa.array(cells))])
@pytest.mark.parametrize(
    ("cell", "cause"),
    [(None, "is missing"), ([1], "has 1 values, expected 2"), ([1, None], "NaN in column 1")],
)
def test_invalid_list_is_reported_and_leaves_the_model_unchanged(convert, cell, cause, conversion_mode):
    model = create_bico(1).fit([[0.0, 1]])
    with pytest.raises(InvalidRowError, match=f"row 1200 .*{cause}"):
        model.partial_fit(convert([[1, 2]] * 1200 + [cell] * 9))
    assert model.n_samples_seen_ == 1


def test_large_list_column_is_converted_by_slice():
    table = pa.concat_tables([pa.table({"v": list(make_blobs(1000, 200, dtype=np.float32))})] * 100)
    model = create_bico().fit(table[:5000])
    tracemalloc.start()
    model.partial_fit(table).predict(table)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < table.nbytes / 2


@pytest.mark.parametrize("convert", [pd.DataFrame, lambda columns: pl.DataFrame(columns), pa.table])
def test_invalid_column_is_named_in_the_error(convert):
    columns = {name: values.to_numpy() for name, values in NAMED.items()}
    model = create_bico().fit(convert(columns))
    assert list(model.feature_names_in_) == list("abcdef")
    table_with_nan = convert(columns | {"c": np.where(METADATA_COLUMNS["id"] == 7, np.nan, X[:, 2])})
    for method in (
        create_bico().fit,
        create_bico().partial_fit,
        model.partial_fit,
        model.predict,
        model.score,
        model.refine,
        model.nearest_rows,
    ):
        with pytest.raises(InvalidRowError, match="row 7 contains NaN in column 'c'"):
            method(table_with_nan)
    with pytest.raises(InvalidRowError, match="row 1507 contains NaN in column 'c'"):
        create_bico().fit([convert(columns), table_with_nan])
    for values in (METADATA_COLUMNS["id"].astype("datetime64[ms]"), METADATA_COLUMNS["text"]):
        with pytest.raises(ValueError, match="column 'when' has type"):
            create_bico().fit(convert(columns | {"when": values}))
    with pytest.raises(ValueError, match="list columns 'u', 'v'"):
        create_bico().fit(convert({"u": X.tolist(), "v": X.tolist()}))


@pytest.mark.parametrize(
    "table",
    [NAMED.to_dict("list"), NAMED.to_dict("series"), NAMED.to_dict("records"), Exporter(pa.table(NAMED))],
    ids=["lists", "series", "records", "exporter"],
)
def test_numeric_columns_are_features_in_every_container(table):
    model = create_bico().fit(table)
    assert list(model.feature_names_in_) == list("abcdef")
    np.testing.assert_allclose(model.coreset_.weights @ model.coreset_.points, X.sum(axis=0), rtol=1e-4)


def test_single_record_is_not_read_as_columns():
    for data in [{"v": X[0]}, iter([{"u": X[0], "v": X[1]}])]:
        with pytest.raises(ValueError, match="one record or a table of columns"):
            create_bico().fit(data)
    with pytest.raises(ValueError, match="columns of equal length"):
        create_bico().fit({"id": 1, "v": X[0]})


class Variable:
    """Exports a masked array, as a NetCDF variable does."""

    def __init__(self, values):
        self.values, self.shape = values, values.shape

    def __array__(self, dtype=None, copy=None):
        return self.values


MASKED_CONTAINERS = {
    "array": lambda rows: rows,
    "list": list,
    "variable": Variable,
    "Dask": lambda rows: da.from_array(rows, chunks=500),
    "pandas cells": lambda rows: pd.Series(list(rows)),
    "pandas nullable": lambda rows: pd.DataFrame(rows).astype("Int64"),
    "dictionary": lambda rows: {"v": rows},
    "dictionary of columns": lambda rows: {"a": rows[:, 0], "b": rows[:, 1]},
    "records": lambda rows: [{"v": row} for row in rows],
    "lists": lambda rows: rows.tolist(),
    "Arrow lists": lambda rows: pa.array(rows.tolist(), pa.list_(pa.int8(), 2)),
    "Arrow columns": lambda rows: pa.table({"a": rows[:, 0], "b": rows[:, 1]}),
    "Polars columns": lambda rows: pl.DataFrame(rows.tolist(), orient="row"),
}


@pytest.mark.parametrize("name", MASKED_CONTAINERS)
def test_masked_value_is_missing_in_every_container(name, conversion_mode):
    rows = np.ma.array(np.ones((1500, 2), int))
    rows[1200, 1] = np.ma.masked
    with pytest.raises(InvalidRowError, match="row 1200 "):
        create_bico(1).fit(MASKED_CONTAINERS[name](rows))


def test_masked_weight_is_rejected():
    with pytest.raises(InvalidRowError, match="row 7 has a masked sample_weight"):
        create_bico().fit(X, sample_weight=np.ma.masked_equal(METADATA_COLUMNS["id"], 7))


def test_class_labels_are_rejected_as_weights():
    labels = np.arange(len(X)) % 3
    containers = [Tensor, np.asarray, np.ndarray.tolist, pd.Series, pa.array]
    batches = [(X, convert(labels)) for convert in containers]
    for batch in [*batches, (X, labels > 0), (X, pd.Categorical(labels)), [Tensor(X), Tensor(labels * 1.0)]]:
        with pytest.raises(ValueError, match="class labels"):
            create_bico().fit(iter([batch]))
    for convert in containers:
        assert create_bico().fit([(Tensor(X), convert(labels * 1.0))]).coreset_.weights.sum() == labels.sum()


def test_pytorch_loader_is_streamed_and_its_labels_rejected(expected_model):
    torch = pytest.importorskip("torch")
    data, rows = torch.utils.data, torch.from_numpy(X)
    for items in (rows, data.TensorDataset(rows), datasets.Dataset(TABLE).with_format("torch")):
        loader = data.DataLoader(items, batch_size=128)
        np.testing.assert_array_equal(create_bico().fit(loader).predict(loader), expected_model.labels_)
    loader = data.DataLoader(data.TensorDataset(rows, torch.arange(len(X))), batch_size=128)
    for chunks in (loader, ((x, y) for x, y in loader)):
        with pytest.raises(ValueError, match="class labels"):
            create_bico().fit(chunks)


class JaxArray(Tensor):
    """NumPy converts JAX's bfloat16 only through `__array__`."""

    def __array__(self, dtype=None, copy=None):
        return X.astype(bfloat16)


@pytest.mark.parametrize(
    "make",
    [lambda: JaxArray(X.astype(bfloat16)), lambda: pytest.importorskip("jax.numpy").array(X, bfloat16)],
)
def test_jax_bfloat16_is_accepted(make):
    assert_same_coreset(create_bico().fit(make()).coreset_, create_bico().fit(X.astype(bfloat16)).coreset_)


def test_paths_lazy_frames_and_unexpected_streams_are_rejected(tmp_path):
    for method in (create_bico().fit, create_bico().partial_fit):
        for paths in ("rows.npy", tmp_path, [tmp_path], [str(tmp_path)]):
            with pytest.raises(ValueError, match="read_chunks"):
                method(paths)
    with pytest.raises(ValueError, match="collect_batches"):
        create_bico().fit(pl.from_arrow(TABLE).lazy())
    with pytest.raises(ValueError, match="Pass each separately"):
        create_bico().partial_fit(iter([X]))


def test_read_chunks_feature_names_are_validated(tmp_path):
    NAMED.to_csv(tmp_path / "a.csv")
    NAMED.iloc[:, ::-1].to_csv(tmp_path / "b.csv")
    model = create_bico().fit(read_chunks(tmp_path / "a.csv"))
    with pytest.raises(ValueError, match="same order"):
        model.predict(read_chunks(tmp_path / "b.csv"))
    reordered = read_chunks(tmp_path / "b.csv", columns=model.feature_names_in_)
    np.testing.assert_array_equal(model.predict(reordered), model.predict(NAMED))


@pytest.mark.parametrize("chunk_bytes", [2000, 1 << 20])
def test_results_align_with_input_rows_after_skipping(tmp_path, expected_model, chunk_bytes):
    skipped = np.isin(np.arange(len(X)), [0, 5, *range(600, 900), *range(1300, 1500)])
    np.save(tmp_path / "a.npy", np.where(skipped[:, None], np.nan, X))

    def read_valid_chunks():
        return read_chunks(tmp_path, skip_invalid=True, chunk_bytes=chunk_bytes)

    labels, distances = expected_model.nearest(X)
    np.testing.assert_array_equal(expected_model.predict(read_valid_chunks()), np.where(skipped, -1, labels))
    np.testing.assert_array_equal(
        expected_model.nearest(read_valid_chunks())[1], np.where(skipped, np.nan, distances)
    )
    np.testing.assert_array_equal(
        np.isnan(expected_model.transform(read_valid_chunks())).all(axis=1), skipped
    )
    assert len(expected_model.predict(first := next(read_valid_chunks()))) == len(first)
