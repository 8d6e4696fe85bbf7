import gzip
import io
import pickle
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16

from gpu_birch import read_chunks
from gpu_birch.io.errors import InputError
from tests.optional_modules import OptionalModule

safetensors = OptionalModule("safetensors.numpy")

X = np.random.default_rng(0).integers(0, 100, (40, 6))
TENSOR_HEADER = b'{"x":{"dtype":"F32","shape":[40,6],"data_offsets":[0,960]}}'


def serialize_npy(array, save=np.save):
    file = io.BytesIO()
    save(file, array)
    return file.getvalue()


def serialize_vecs(array):
    return b"".join(struct.pack("<i", len(row)) + row.tobytes() for row in array)


FILES = {
    "a.npy": serialize_npy(X.astype("f4")),
    "f.npy": serialize_npy(np.asfortranarray(X)),
    "a.npy.gz": gzip.compress(serialize_npy(X), mtime=0),
    "a.npz": serialize_npy(np.asfortranarray(X), np.savez_compressed),
    "a.fvecs": serialize_vecs(X.astype("<f4")),
    "a.bvecs": serialize_vecs(X.astype("u1")),
    "a.ivecs": serialize_vecs(X.astype("<i4")),
    "a.fbin": struct.pack("<II", *X.shape) + X.astype("<f4").tobytes(),
    "a.f16bin": struct.pack("<II", *X.shape) + X.astype("<f2").tobytes(),
    "b.fbin": struct.pack("<QQ", *X.shape) + X.astype("<f4").tobytes(),
    "a.u8bin": struct.pack("<II", *X.shape) + X.astype("u1").tobytes(),
    "a.safetensors": struct.pack("<Q", len(TENSOR_HEADER)) + TENSOR_HEADER + X.astype("<f4").tobytes(),
}


@pytest.mark.parametrize("name", FILES)
def test_each_format_is_read_from_a_file_and_a_pipe(tmp_path, read, pipe_of, name):
    (tmp_path / name).write_bytes(FILES[name])
    np.testing.assert_array_equal(read(tmp_path / name), X)
    needs_format = "np" not in name
    np.testing.assert_array_equal(read(pipe_of(FILES[name]), format=name[2:] if needs_format else None), X)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["?", "u1", ">i2", "<u8", "<f2", ">f2", ">f4", "<f8"])
def test_npy_keeps_its_dtype(tmp_path, read, dtype, order):
    np.save(tmp_path / "a.npy", array := X.astype(dtype, order=order))
    result = read(tmp_path / "a.npy")
    np.testing.assert_array_equal(result, array)
    assert result.dtype == np.dtype(dtype).newbyteorder("=")


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("shape", [(240,), (40, 1, 6), (40, 6, 1), (1, 240)])
def test_unambiguous_shapes_are_reshaped_to_rows(tmp_path, read, shape, order):
    np.save(tmp_path / "a.npy", X.reshape(shape).copy(order).astype(np.longdouble))
    np.testing.assert_array_equal(read(tmp_path / "a.npy"), X.reshape(shape[0], -1))


@pytest.mark.parametrize("order", "CF")
def test_dim_selects_the_trailing_axes_of_a_tensor(tmp_path, read, order):
    np.save(tmp_path / "a.npy", X.reshape(4, 5, 4, 3).copy(order))
    for options in [{}, {"dim": 5}]:
        with pytest.raises(InputError, match=r"\(4, 5, 4, 3\): pass --dim 60 for 4 rows or --dim 12 for 20"):
            read(tmp_path, **options)
    for dim in (60, 12, 3):
        np.testing.assert_array_equal(read(tmp_path, dim=dim), X.reshape(-1, dim))


def test_raw_binary_requires_matching_dim_and_dtype(tmp_path, read, pipe_of):
    (path := tmp_path / "a.bin").write_bytes(X.astype(">f2").tobytes())
    np.testing.assert_array_equal(read(path, dim=6, dtype=">f2"), X)
    np.testing.assert_array_equal(read(pipe_of(path.read_bytes()), dim=6, dtype=">f2"), X)
    with pytest.raises(InputError, match="rows are not 7 values"):
        read_chunks(path, dim=7, dtype="f2")
    with pytest.raises(InputError, match="--dim and --dtype"):
        read_chunks(path)


def test_array_columns_are_selected_by_position(tmp_path):
    np.save(tmp_path / "a.npy", X)
    [(rows, weights)] = read_chunks(tmp_path / "a.npy", columns="1-4", exclude=[2], weight_column=6)
    np.testing.assert_array_equal(rows, X[:, [0, 2, 3]])
    np.testing.assert_array_equal(weights, X[:, 5])


def test_npz_array_is_selected_by_shape_or_dataset_option(tmp_path, read):
    np.savez(path := tmp_path / "a.npz", y=X[:, 0], X=X)
    np.testing.assert_array_equal(read(path), X)
    np.savez(path, train=X, test=X[:5])
    with pytest.raises(InputError, match="'train', 'test'.*--dataset"):
        read(path)
    np.testing.assert_array_equal(read(path, dataset="test"), X[:5])
    scipy.sparse.save_npz(path, scipy.sparse.coo_array(X))
    with pytest.raises(InputError, match="sparse"):
        read(path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (serialize_npy(np.array([{}], object)), "type object"),
        (serialize_npy(X.astype(complex)), "type complex"),
        (serialize_npy(np.float32(1)), "a scalar of shape"),
        (serialize_npy(np.empty((0, 3))), "no rows"),
        (serialize_npy(np.empty((3, 0))), "rows of 0 values"),
        (serialize_npy(X) + serialize_npy(X), "more data than the 40 rows"),
        (serialize_npy(X)[:-1], "39 of the 40 rows"),
        (serialize_npy(np.array([[1, 2, np.inf]])), "row 1, column 3: the value is infinite"),
        (serialize_npy(np.float32([[1, 1e30]])), "row 1, column 2: 1e.30 is out of range"),
        (b"", "is empty"),
    ],
    ids=range(10),
)
def test_invalid_array_error_names_the_cause(tmp_path, read, pipe_of, content, cause):
    (path := tmp_path / "a.npy").write_bytes(content)
    for source in (path, pipe_of(content)):
        with pytest.raises(InputError, match=cause):
            read(source)


@pytest.mark.parametrize("shape", [(2**31, 100_000), (1, 2**31)])
def test_oversized_header_shape_causes_no_large_allocation(tmp_path, read, pipe_of, shape):
    (path := tmp_path / "a.fbin").write_bytes(content := struct.pack("<II", *shape) + bytes(100))
    tracemalloc.start()
    for source in (path, pipe_of(content)):
        with pytest.raises(InputError, match="truncated|expected 1 to"):
            read(source, format="fbin")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6


@settings(derandomize=True, max_examples=150, deadline=None)
@given(name=st.sampled_from(list(FILES)), length=st.integers(min_value=0))
def test_truncation_is_detected_at_any_length(tmp_path_factory, name, length):
    length %= len(FILES[name])
    if "vecs" in name and length % (len(FILES[name]) // len(X)) == 0:
        length += 1  # Without a row count, truncation between records is undetectable.
    (path := tmp_path_factory.getbasetemp() / name).write_bytes(FILES[name][:length])
    with pytest.raises(InputError, match=name):
        list(read_chunks(path))


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    name=st.sampled_from(list(FILES)), position=st.integers(0, 140), patch=st.binary(min_size=1, max_size=3)
)
def test_corrupt_file_yields_rows_or_raises_input_error(tmp_path_factory, name, position, patch):
    content = FILES[name]
    path = tmp_path_factory.getbasetemp() / name
    path.write_bytes(content[:position] + patch + content[position + len(patch) :])
    try:
        assert sum(chunk.size for chunk in read_chunks(path)) == X.size
    except InputError as error:
        assert name in str(error)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.int8, bfloat16])
def test_safetensors_matrix_is_read_with_its_dtype(tmp_path, read, pipe_of, dtype):
    tensors = {"a_ids": np.arange(40), "embeddings": X.astype(dtype), "z": np.ones(3, np.uint8)}
    safetensors.save_file(tensors, path := tmp_path / "a.safetensors", {"made": "today"})
    np.testing.assert_array_equal(read(tmp_path), X.astype(dtype), strict=True)
    np.testing.assert_array_equal(read(pipe_of(path.read_bytes()), format="safetensors"), X)
    np.testing.assert_array_equal(read(path, dataset="a_ids").ravel(), range(40))


def test_npy_void_dtype_is_read_as_bfloat16(tmp_path, read):
    np.save(tmp_path / "a.npy", X.astype(bfloat16))
    np.testing.assert_array_equal(read(tmp_path), X.astype(bfloat16), strict=True)


def test_one_dimensional_files_require_dim(tmp_path, read):
    for number, row in enumerate(X[:4]):
        np.save(tmp_path / f"{number}.npy", row)
    with pytest.raises(InputError, match="--dim 6 if each file is one row, or --dim 1"):
        read(tmp_path)
    np.testing.assert_array_equal(read(tmp_path, dim=6), X[:4])
    np.testing.assert_array_equal(read(tmp_path, dim=1), X[:4].reshape(-1, 1))
    with pytest.raises(InputError, match="6 values, but --dim is 3"):
        read(tmp_path, dim=3)


def test_npy_without_header_is_read_as_raw_binary(tmp_path, read):
    X.astype("f4").tofile(path := tmp_path / "a.npy")
    with pytest.raises(InputError, match="no .npy header.*--dim and --dtype"):
        read(path)
    np.testing.assert_array_equal(read(path, dim=6, dtype="float32"), X)


def test_pickle_files_are_rejected_with_their_format(tmp_path, read):
    (tmp_path / "old.pt").write_bytes(pickle.dumps(X, protocol=2))
    with zipfile.ZipFile(tmp_path / "new.pt", "w") as archive:
        archive.writestr("new/data.pkl", b"")
    for name in ("old.pt", "new.pt"):
        with pytest.raises(InputError, match="PyTorch or pickle.*safetensors"):
            read(tmp_path / name)
