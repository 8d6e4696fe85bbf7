import json
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu_birch.io.model_file import ModelFileError, read_header, read_model, write_model
from gpu_birch.io.sources.signature import MAGIC

HEADER = {"name": "é", "count": 2**70, "nested": {"ratio": 0.1, "none": None}}
ARRAYS = {
    "big_endian": np.arange(6, dtype=">f8").reshape(2, 3),
    "fortran": np.asfortranarray(np.arange(12, dtype=np.int32).reshape(3, 4)),
    "strided": np.arange(10, dtype=np.uint64)[::3],
    "scalar": np.array(1.5, np.float16),
    "empty": np.empty((0, 5), np.float32),
    "flags": np.array([True, False]),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "good"
    write_model(path, HEADER, ARRAYS)
    return path


def read_bytes_as_model(directory, content):
    (directory / "other").write_bytes(content)
    return read_model(directory / "other")


def encode_index(index, version=1):
    text = json.dumps(index).encode()
    return struct.pack("<8sIIQ", MAGIC, version, zlib.crc32(text), len(text)) + text


def test_header_and_arrays_round_trip(saved):
    header, arrays = read_model(saved)
    assert header == read_header(saved) == HEADER | {"format_version": 3}
    assert list(arrays) == list(ARRAYS)
    for name, array in arrays.items():
        np.testing.assert_array_equal(array, ARRAYS[name].astype(array.dtype), strict=True)
        assert array.dtype == ARRAYS[name].dtype.newbyteorder("=")
        assert array.flags.writeable and array.flags.c_contiguous


def test_object_arrays_are_rejected(tmp_path):
    with pytest.raises(TypeError, match="cannot store"):
        write_model(tmp_path / "model", {}, {"names": np.array(["a"], object)})
    assert not list(tmp_path.iterdir())


def test_every_truncation_is_detected(saved):
    content = saved.read_bytes()
    for length in range(1, len(content)):
        with pytest.raises(ModelFileError, match="truncated"):
            read_bytes_as_model(saved.parent, content[:length])


@settings(derandomize=True, max_examples=300, deadline=None)
@given(position=st.integers(min_value=0), mask=st.integers(1, 255))
def test_any_modified_byte_is_detected(saved, position, mask):
    content = bytearray(saved.read_bytes())
    content[position % len(content)] ^= mask
    with pytest.raises(ModelFileError):
        read_bytes_as_model(saved.parent, content)


def encode_array_entry(dtype="<f8", shape=(1,)):
    return encode_index({"header": {}, "arrays": [{"name": "a", "dtype": dtype, "shape": shape, "crc32": 0}]})


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"\x80\x04a pickle, say, of some length", "not a gpu_birch model"),
        (encode_index({"header": {}, "arrays": []}, version=4), "upgrade"),
        (encode_index({"header": {}, "arrays": []}) + b"x", "follow"),
        (encode_index([]), "malformed"),
        (encode_index({"header": 1, "arrays": []}), "malformed"),
        (encode_array_entry(shape=[10**15]), "truncated"),
        (encode_array_entry(shape=[-1, -1]), "shape"),
        (encode_array_entry(shape=[0, 2**62, 2**62]), "shape"),
        (encode_array_entry(dtype="|O"), "dtype"),
    ],
    ids=range(10),
)
def test_malformed_file_error_names_the_cause(tmp_path, content, cause):
    with pytest.raises(ModelFileError, match=cause):
        read_bytes_as_model(tmp_path, content)


def test_import_does_not_load_table_libraries():
    code = "import sys, gpu_birch.io.model_file; print({'duckdb', 'pyarrow', 'pandas'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
