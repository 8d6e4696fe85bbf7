import numpy as np
import pandas as pd
import pytest

from gpu_birch import read_chunks
from gpu_birch.io.errors import InputError
from tests.optional_modules import OptionalModule

deltalake = OptionalModule("deltalake")

TABLE = pd.DataFrame(
    {
        "a": [0.5, 1.5, 2.5, 3.5],
        "b": [7.0, 5, 9, 2],
        "city": ["a/b", "c", "a/b", "c"],
        "year": [2020, 2020, 2021, 2021],
    }
)


def sort_rows(rows):
    return sorted(np.asarray(rows).tolist())


@pytest.fixture(params=["delta", "parquet", "csv"])
def directory(tmp_path, request):
    if request.param == "delta":
        deltalake.write_deltalake(tmp_path, TABLE, partition_by=["year", "city"])
    elif request.param == "parquet":
        TABLE.to_parquet(tmp_path, partition_cols=["year", "city"])
    else:
        for (year, city), part in TABLE.groupby(["year", "city"]):
            (path := tmp_path / f"year={year}" / f"city={city.replace('/', '%2F')}").mkdir(parents=True)
            part[["a", "b"]].to_csv(path / "part.csv", index=False)
    return tmp_path


def test_partition_columns_are_table_columns(directory, read):
    assert sort_rows(read(directory)) == sort_rows(TABLE[["a", "b", "year"]])
    assert sort_rows(read(directory, columns="b,year,a")) == sort_rows(TABLE[["b", "year", "a"]])
    chunks = read_chunks(directory, columns="a", id_column="city", weight_column="year")
    actual = [row for X, weights in chunks for row in zip(X[:, 0], X.ids, weights, strict=True)]
    assert sorted(actual) == list(TABLE[["a", "city", "year"]].itertuples(index=False, name=None))
    with pytest.raises(InputError, match="column 'city': the partition value is '.*', expected a number"):
        read(directory, columns="a,city")


def test_constant_partition_column_is_a_feature_only_when_named(directory, read):
    files = sorted(directory.glob("year=2021/*/*"))
    assert sort_rows(read(files)) == [[2.5, 9], [3.5, 2]]
    assert sort_rows(read(files, columns="a,year")) == [[2.5, 2021], [3.5, 2021]]


def test_null_partition_value_is_missing(tmp_path, read):
    TABLE.assign(year=pd.array([1, 1, None, 2])).to_parquet(tmp_path, partition_cols=["year"])
    with pytest.raises(InputError, match="column 'year': the partition value is None"):
        read(tmp_path)
    assert read(tmp_path, skip_invalid=True)[:, 2].tolist() == [1, 1, 2]
