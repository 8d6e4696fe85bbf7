import sys
from subprocess import PIPE, Popen

import numpy as np
import pytest

from gpu_birch.io.errors import InputError
from tests.optional_modules import OptionalModule

zarr = OptionalModule("zarr")

X = np.arange(300, dtype=np.float32).reshape(50, 6)


@pytest.fixture
def hdf5_path(tmp_path):
    with pytest.importorskip("h5py").File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("group/train", data=X.astype(">f4"), chunks=(16, 2), compression="gzip")
        file["labels"] = np.arange(50)
    return tmp_path / "a.h5"


def test_hdf5_dataset_is_selected_and_read(hdf5_path, read, pipe_of):
    np.testing.assert_array_equal(read(hdf5_path), X, strict=True)
    np.testing.assert_array_equal(read(pipe_of(hdf5_path.read_bytes())), X)
    np.testing.assert_array_equal(read(hdf5_path, dataset="/labels"), np.arange(50)[:, None])
    with pytest.raises(InputError, match="no array 'test'.*'group/train'"):
        read(hdf5_path, dataset="test")


def test_truncated_hdf5_is_rejected(hdf5_path, read):
    hdf5_path.write_bytes(hdf5_path.read_bytes()[:-100])
    with pytest.raises(InputError, match="truncated"):
        read(hdf5_path)


def test_missing_h5py_error_names_the_extra(hdf5_path, read, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(InputError, match=r"gpu_birch\[hdf5\]"):
        read(hdf5_path)


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("name", [None, "group/train"])
def test_zarr_array_is_read_from_root_or_group(tmp_path, read, zarr_format, name):
    array = zarr.create_array(
        tmp_path / "store", name=name, shape=X.shape, dtype=X.dtype, chunks=(16, 6), zarr_format=zarr_format
    )
    array[:] = X
    np.testing.assert_array_equal(read(tmp_path), X, strict=True)


def test_write_locked_hdf5_is_rejected(hdf5_path, read):
    lock_script = (
        "import h5py, sys; file = h5py.File(sys.argv[1], 'a', locking=True); print(flush=True); input()"
    )
    with Popen([sys.executable, "-c", lock_script, hdf5_path], stdin=PIPE, stdout=PIPE) as writer:
        writer.stdout.readline()
        with pytest.raises(InputError, match="locked by a process"):
            read(hdf5_path)
        writer.communicate(b"\n")


def test_one_dimensional_store_is_one_row_with_dim(tmp_path, read):
    zarr.create_array(tmp_path / "store", data=X[0])
    np.testing.assert_array_equal(read(tmp_path, dim=6), X[:1])


@pytest.fixture(params=["hdf5", "zarr"])
def save_array(tmp_path, request):
    def save_array(values, attributes, fill_value=None):
        if request.param == "zarr":
            attributes = {name: np.asarray(value).tolist() for name, value in attributes.items()}
            zarr.create_array(tmp_path / "a", data=values, attributes=attributes, fill_value=fill_value)
        else:
            with pytest.importorskip("h5py").File(tmp_path / "a.h5", "w") as file:
                file.create_dataset("a", data=values, fillvalue=fill_value).attrs.update(attributes)
        return tmp_path

    return save_array


@pytest.mark.parametrize(
    ("dtype", "attributes", "fill_value", "expected"),
    [
        ("f4", {"_FillValue": np.float32(-99)}, None, [1, 4]),
        ("f4", {"_FillValue": "AAAAAADAWMA="}, None, [1, 4]),
        ("i2", {"missing_value": [-99, 4]}, None, [1]),
        ("i2", {}, -99, [1, 4]),
        ("i2", {"valid_range": [0, 3]}, None, [1]),
        ("i2", {"valid_min": 2}, None, [4]),
        ("i2", {"_FillValue": -99, "scale_factor": 0.5, "add_offset": 10}, None, [10.5, 12]),
        ("i1", {"_Unsigned": "true", "_FillValue": 4}, None, [1, 157]),
    ],
)
def test_cf_attributes_are_applied(save_array, read, dtype, attributes, fill_value, expected):
    path = save_array(np.array([[1], [-99], [4]], dtype), attributes, fill_value)
    with pytest.raises(InputError, match="the value is missing"):
        read(path)
    assert read(path, skip_invalid=True).ravel().tolist() == expected


@pytest.mark.parametrize("fill_value", [0, 1, np.nan])
def test_default_fill_value_is_data(save_array, read, fill_value):
    np.testing.assert_array_equal(read(save_array(X, {}, fill_value)), X, strict=True)


def test_fill_value_of_xarray_in_zarr_2_is_missing(tmp_path, read):
    attributes = {"_ARRAY_DIMENSIONS": ["row", "column"]}
    zarr.create_array(tmp_path / "a", data=X, attributes=attributes, fill_value=0, zarr_format=2)
    np.testing.assert_array_equal(read(tmp_path, skip_invalid=True), X[1:])


def test_dim_selects_the_last_axis_of_a_store(save_array, read):
    np.testing.assert_array_equal(read(save_array(X.reshape(2, 25, 6), {}), dim=6), X)


def test_rectilinear_chunk_grid_is_read(tmp_path, read):
    with zarr.config.set({"array.rectilinear_chunks": True}):
        zarr.create_array(tmp_path / "a", shape=X.shape, dtype=X.dtype, chunks=[[10, 35, 5], [6]])[:] = X
        np.testing.assert_array_equal(read(tmp_path), X)
