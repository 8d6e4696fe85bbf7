import io
import uuid
from decimal import Decimal
from itertools import permutations

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu_birch import read_chunks
from gpu_birch.io.errors import InputError
from gpu_birch.io.formats.dispatch import open_reader
from gpu_birch.io.formats.reader import Cursor
from gpu_birch.io.options import ReadOptions
from gpu_birch.io.sources.source import Source
from gpu_birch.io.tables.selection import select_columns

X = np.random.default_rng(0).integers(0, 100, (40, 3))


def serialize_table(table, name):
    file = io.BytesIO()
    if name.endswith("parquet"):
        pq.write_table(table, file, row_group_size=15, write_page_checksum=True)
    else:
        with (pa.ipc.new_file if name.endswith("feather") else pa.ipc.new_stream)(
            file, table.schema
        ) as writer:
            writer.write_table(table, max_chunksize=15)
    return file.getvalue()


def make_embedding_table(data_type):
    flat = pa.array(X.ravel()).cast(data_type.value_type)
    lists = pa.FixedSizeListArray.from_arrays(flat, 3).cast(data_type)
    return pa.table({"id": range(40), "text": ["word"] * 40, "embedding": lists})


NAMES = ["a.parquet", "a.feather", "a.arrow"]


@pytest.fixture(params=NAMES)
def save_table(tmp_path, request):
    def save_table(table):
        (tmp_path / request.param).write_bytes(serialize_table(pa.table(table), request.param))
        return tmp_path / request.param

    return save_table


@pytest.mark.parametrize(
    "kind", [pa.list_(pa.float32()), pa.large_list(pa.uint8()), pa.list_(pa.float16(), 3)]
)
def test_list_column_is_selected_and_keeps_its_dtype(save_table, read, pipe_of, kind):
    path = save_table(make_embedding_table(kind))
    expected = X.astype(kind.value_type.to_pandas_dtype())
    np.testing.assert_array_equal(read(path), expected, strict=True)
    np.testing.assert_array_equal(read(pipe_of(path.read_bytes())), expected, strict=True)


def test_tensor_column_is_flattened(save_table, read):
    path = save_table({"image": pa.FixedShapeTensorArray.from_numpy_ndarray(X.reshape(40, 3, 1).copy())})
    np.testing.assert_array_equal(read(path), X)


def test_mixed_dtypes_are_promoted_without_precision_loss(save_table, read):
    path = save_table(
        {"a": np.int32([2**30 + 1] * 2), "b": np.float32([0.5, 1]), "c": ["x", "y"], "d": [True, False]}
    )
    np.testing.assert_array_equal(read(path), [[2**30 + 1, 0.5], [2**30 + 1, 1]])
    path = save_table({"a": [Decimal("1.25")], "b": np.float16([2]), "c": [" 3"], "d": [True]})
    np.testing.assert_array_equal(read(path), [[1.25, 2]])
    np.testing.assert_array_equal(read(path, columns="d,c"), [[1, 3]])


@pytest.mark.parametrize("index_name", [None, "id"])
def test_pandas_index_is_excluded(save_table, read, index_name):
    frame = pd.DataFrame(X, columns=list("abc"), index=pd.Index(X[:, 0] * 7, name=index_name))
    np.testing.assert_array_equal(read(save_table(frame)), X)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ([[1, 2], [3, 4], None], "the value is missing"),
        ([[1, 2], [3, 4], [5]], "the list has 1 values, expected 2"),
        ([[1, 2], [3, 4], [5, None]], "item 2 of the list is missing"),
        ([1, 3, None], "the value is missing"),
    ],
)
def test_null_or_wrong_length_value_invalidates_its_row(save_table, read, values, cause):
    path = save_table({"v": values})
    with pytest.raises(InputError, match=f"row 3, column 'v': {cause}.*--skip-invalid"):
        read(path)
    np.testing.assert_array_equal(read(path, skip_invalid=True), np.reshape(values[:2], (2, -1)))


def test_two_list_columns_are_ambiguous(save_table, read):
    path = save_table({"tokens": [[1]], "embedding": [[0.5, 2]], "when": pa.array([1], pa.date32())})
    with pytest.raises(InputError, match="'tokens', 'embedding'.*--columns"):
        read(path)
    with pytest.raises(InputError, match="'when' has type date32"):
        read(path, columns="when")
    np.testing.assert_array_equal(read(path, exclude="tokens"), [[0.5, 2]])


def test_truncated_file_is_rejected(save_table, read):
    path = save_table(make_embedding_table(pa.list_(pa.float32())))
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match="truncated"):
        read(path)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(name=st.sampled_from(NAMES), position=st.integers(0, 10**6), mask=st.integers(1, 255))
def test_corrupt_file_yields_rows_or_raises_input_error(tmp_path_factory, name, position, mask):
    content = bytearray(serialize_table(make_embedding_table(pa.list_(pa.float32())), name))
    content[position % len(content)] ^= mask
    (path := tmp_path_factory.getbasetemp() / name).write_bytes(content)
    try:
        assert all(chunk.ndim == 2 and np.isfinite(chunk).all() for chunk in read_chunks(path))
    except InputError as error:
        assert name in str(error)


def test_dense_and_sparse_spark_vectors_are_read(save_table, read):
    fields = {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32())}
    vectors = [
        {"type": 0, "size": 3, "indices": [0, 2], "values": [1, 3]},
        {"type": 1, "values": [4, 5, 6]},
        None,
        {"type": 0, "size": 3, "indices": [], "values": []},
        {"type": 1, "values": [7]},
    ]
    features = pa.array(vectors, pa.struct(fields | {"values": pa.list_(pa.float64())}))
    path = save_table({"label": [1] * 5, "features": features})
    assert read(path, skip_invalid=True).tolist() == [[1, 0, 3], [4, 5, 6], [0, 0, 0]]


def test_nested_lists_with_nulls_are_flattened(save_table, read):
    path = save_table({"v": [[[1, 2], [3]], None, [[4], None, [5, 6]], [], [[7]]]})
    assert read(path, skip_invalid=True).tolist() == [[1, 2, 3], [4, 5, 6]]


def test_uuid_and_nullable_integer_ids_are_preserved(save_table):
    keys = [uuid.UUID(int=number) for number in (1, 2)]
    table = {
        "v": [1.0, 2.0],
        "big": [2**60 + 1, None],
        "key": pa.array([key.bytes for key in keys], pa.uuid()),
    }
    assert next(read_chunks(save_table(table), id_column="key", columns="v")).ids.tolist() == keys
    assert next(read_chunks(save_table(table), id_column="big")).ids.tolist() == [2**60 + 1, None]


@pytest.mark.parametrize("permutation", list(permutations(range(3))))
def test_tensors_are_flattened_in_logical_order(save_table, read, permutation):
    physical = np.arange(48.0).reshape(2, 2, 3, 4)
    data_type = pa.fixed_shape_tensor(pa.float64(), [2, 3, 4], permutation=permutation)
    storage = pa.FixedSizeListArray.from_arrays(physical.ravel(), 24)
    expected = [tensor.transpose(permutation).ravel() for tensor in physical]
    np.testing.assert_array_equal(
        read(save_table({"v": pa.ExtensionArray.from_storage(data_type, storage)})), expected
    )


@pytest.mark.parametrize("lengths", [[16] * 3, [128] * 3, [200, 300, 400]])
def test_binary_column_is_rejected_unless_a_wider_list_column_exists(save_table, read, lengths):
    blobs = list(map(np.random.default_rng(0).bytes, lengths))
    with pytest.raises(InputError, match="column 'blob' contains binary"):
        read(save_table({"year": [1, 2, 1], "blob": blobs}))
    np.testing.assert_array_equal(
        read(save_table({"v": [[0.5] * 64] * 3, "blob": blobs})), np.full((3, 64), 0.5)
    )


def test_binary_column_wider_than_the_list_column_is_rejected(save_table, read):
    with pytest.raises(InputError, match="column 'embedding' contains binary"):
        read(save_table({"box": [[0, 0, 1, 1]] * 40, "embedding": [row.tobytes() for row in X]}))


def test_strings_stored_as_binary_are_excluded(save_table, read):
    assert read(save_table({"a": [0.5, 1], "name": ["Zoë\n".encode(), b"Bob"]})).tolist() == [[0.5], [1]]


@pytest.mark.parametrize(("width", "expected"), [(3, ["short", "medium"]), (64, ["short"])])
def test_large_parquet_columns_are_omitted_from_other_values(tmp_path, width, expected):
    lengths = {"short": 10, "medium": 300, "long": 600}
    texts = {name: [f"{index:{length}}" for index in range(40)] for name, length in lengths.items()}
    pq.write_table(pa.table(texts | {"v": [[0.5] * width] * 40}), path := tmp_path / "a.parquet")
    reader = open_reader(Source(path), ReadOptions())
    with reader.request.resources:
        selection = select_columns(reader.schema, ReadOptions(), [])
        selection.other_columns = reader.schema.columns[:3]
        [block] = reader.read_blocks(selection, Cursor())
    assert {name: values.to_pylist() for name, values in block.other_values.items()} == {
        name: texts[name] for name in expected
    }
