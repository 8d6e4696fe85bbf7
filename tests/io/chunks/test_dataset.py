import os
import pickle
import threading
from contextlib import suppress

import numpy as np
import pytest

from gpu_birch import read_chunks
from gpu_birch.io.chunks.chunk import Position
from gpu_birch.io.chunks.dataset import Dataset
from gpu_birch.io.errors import InputError
from gpu_birch.io.options import ReadOptions
from gpu_birch.io.sources.source import Source


@pytest.fixture
def shards(tmp_path):
    def write_shards(*texts):
        for number, text in enumerate(texts):
            (tmp_path / f"part-{number}.csv").write_text(text)
        return tmp_path

    return write_shards


def test_directories_and_globs_are_read_in_natural_order(tmp_path, read):
    (directory := tmp_path / "data [1]").mkdir()
    for name, value in [("part-10.npy", 3), ("part-2.NPY", 2), ("_temporary.npy", 9), ("._part-1.npy", 9)]:
        with (directory / name).open("wb") as file:
            np.save(file, [[value]])
    np.save(tmp_path / "a.npy", [[1]])
    (directory / "README.md").write_text("About")
    assert read(tmp_path).ravel().tolist() == [1, 2, 3]
    assert read([tmp_path / "a.npy", directory]).ravel().tolist() == [1, 2, 3]
    assert read(f"{tmp_path}/**/part-*").ravel().tolist() == [2, 3]
    assert read(f"{tmp_path}/**").ravel().tolist() == [1, 2, 3]
    with pytest.raises(InputError, match="no such file"):
        read(tmp_path / "*.csv")


def test_shards_are_matched_by_name(shards, read):
    directory = shards("a,b\n", "id,a,b\n7,1,2\n", "B ;note;A\n4;x;3\n", "8,5,6\n")
    assert read(directory, exclude="id").tolist() == [[1, 2], [3, 4], [5, 6]]
    assert read(directory, columns="3,2").tolist() == [[2, 1], [4, 3], [6, 5]]


@pytest.mark.parametrize("options", [{"columns": "2,3"}, {"exclude": "1"}])
def test_single_shard_uses_the_columns_of_first_selection(shards, options):
    sources = list(map(Source, sorted(shards("id,a,b\n7,1,2\n", "b,a,id\n4,3,8\n").iterdir())))
    with Dataset(sources, reading := ReadOptions(**options)) as dataset:
        rows = [
            chunk.block.X
            for one in sources
            for chunk in Dataset([one], reading, first_selection=dataset.first_selection).prefetch_chunks()
        ]
    assert np.concatenate(rows).tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("texts", "cause"),
    [
        (["a,b\n1,2\n", "a,c\n1,2\n"], "part-1.csv is missing 'b', present in .*part-0.csv"),
        (["a,b\n1,2\n", "a,b,c\n1,2,3\n"], "part-1.csv has numbers in 'c'"),
        (["a,b\n1,x\n", "a,b\n1,2\n"], "part-1.csv has numbers in 'b'"),
        (["1,2\n", "1,2,5\n"], "3 columns without names, but .* 2 columns without names"),
        (["1,2\n", "a,b\n1,2\n"], "with names, but"),
    ],
)
def test_mismatched_shards_are_rejected_before_reading(shards, texts, cause):
    with pytest.raises(InputError, match=cause):
        read_chunks(shards(*texts))


def test_dtype_converts_to_float32(shards, read):
    np.testing.assert_array_equal(
        read(shards("a,b\n0.1,2\n"), dtype="float32"), np.float32([[0.1, 2]]), strict=True
    )


def test_invalid_weights_raise_or_are_skipped(shards):
    directory = shards("a,w\n1,2\n3,-1\n4,\n5,0\n")
    with pytest.raises(InputError, match="row 3, column 'w': the weight -1"):
        list(read_chunks(directory, weight_column="w"))
    [(X, weights)] = read_chunks(directory, weight_column="w", skip_invalid=True)
    assert (X.tolist(), weights.tolist()) == ([[1], [5]], [2, 0])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"columns": "a,z"}, "no column 'z' for --columns: its columns are 'a', 'b'"),
        ({"exclude": "3"}, "no column '3' for --exclude"),
        ({"exclude": "a,b"}, "no numeric column"),
        ({"weight_column": "1-2"}, "one column"),
        ({"dim": 1, "dtype": "uint8"}, "omit --dim"),
        ({"dtype": "uint8"}, "float32 or float64"),
        ({"dim": 3, "format": "raw"}, "requires --dim and --dtype"),
        ({"dim": 1, "dtype": "real", "format": "raw"}, "not a NumPy type"),
        ({"encoding": "elvish"}, "not a known encoding"),
        ({"delimiter": "::"}, "one ASCII character"),
        ({"decimal": ",", "thousands": ","}, "must differ"),
    ],
)
def test_invalid_options_are_rejected(shards, options, cause):
    with pytest.raises(InputError, match=cause):
        read_chunks(shards("a,b\n1,2\n"), **options)


@pytest.mark.parametrize(
    ("first", "later", "options"),
    [
        (b"a,b\n1,2\n3,", b"4\n", {}),
        (b'{"v": [1, 2]}\n{"v": [3', b", 4]}\n", {}),
        (b"\x01\x02\x03", b"\x04", {"dim": 2, "dtype": "uint8"}),
    ],
)
def test_pipe_rows_are_yielded_on_arrival(tmp_path, first, later, options, monkeypatch):
    monkeypatch.setattr("gpu_birch.io.formats.text.lines._PEEK_TIMEOUT_SECONDS", 0.05)
    os.mkfifo(path := tmp_path / "pipe")
    with os.fdopen(os.open(path, os.O_RDWR), "wb", buffering=0) as producer:
        producer.write(first)
        chunks = read_chunks(path, **options)
        assert next(chunks).tolist() == [[1, 2]]
        producer.write(later)
        assert next(chunks).tolist() == [[3, 4]]
    assert list(chunks) == []


def test_slow_continuous_pipe_yields_after_the_timeout(tmp_path, monkeypatch):
    monkeypatch.setattr("gpu_birch.io.formats.text.lines._PEEK_TIMEOUT_SECONDS", 0.1)
    os.mkfifo(path := tmp_path / "pipe")
    stop_event = threading.Event()

    def write_rows_continuously():
        with suppress(BrokenPipeError), path.open("wb", buffering=0) as pipe:
            while not stop_event.wait(0.005):
                pipe.write(b"1,2\n")

    threading.Thread(target=write_rows_continuously, daemon=True).start()
    assert len(next(read_chunks(path))) < 5000
    stop_event.set()


def test_blank_lines_do_not_rewind_a_resumed_pipe(pipe_of):
    def read_end_positions(start):
        source = Source(pipe_of(b"1,2\n" + b"\n" * 8 + b"3,4\n5,6\n"))
        with (
            Dataset([source], ReadOptions(chunk_bytes=4)) as dataset,
            dataset.prefetch_chunks(start) as chunks,
        ):
            return [chunk.end for chunk in chunks]

    *_, second, third = read_end_positions(Position())
    assert read_end_positions(second) == [third]


def test_a_pipe_resumes_only_on_the_same_rows(pipe_of):
    def read_pipe(content, start):
        with (
            Dataset([Source(pipe_of(content))], ReadOptions()) as dataset,
            dataset.prefetch_chunks(start) as found,
        ):
            return list(found)

    end = read_pipe(b"1,2\n3,4\n", Position())[-1].end
    assert [chunk.block.X.tolist() for chunk in read_pipe(b"1,2\n3,4\n5,6\n", end)] == [[[5, 6]]]
    for other in [b"1,2\n3,9\n5,6\n", b"1,2\n"]:
        with pytest.raises(InputError, match="does not begin with the 2 rows"):
            read_pipe(other, end)


@pytest.mark.parametrize("chunk_bytes", [4, 9, 1000])
def test_chunks_have_ids_and_a_valid_row_mask(shards, chunk_bytes):
    directory = shards("k,a\nu,NA\nv,1\nw,NA\nx,NA\n", "k,a\ny,2\nz,NA\n")
    chunks = list(read_chunks(directory, id_column="k", skip_invalid=True, chunk_bytes=chunk_bytes))
    chunks = pickle.loads(pickle.dumps(chunks))
    masks = [np.ones(len(X), bool) if X.kept is None else X.kept for X in chunks]
    assert np.concatenate(masks).tolist() == [False, True, False, False, True, False]
    assert np.concatenate([X.ids for X in chunks]).tolist() == ["v", "y"]
    assert all(X.feature_names == ["a"] for X in chunks)


def test_arrays_derived_from_a_chunk_have_no_metadata(shards):
    [X] = read_chunks(shards("a,b\n1,2\n3,5\n"))
    assert X[:, ::-1].feature_names is None
    assert (type(X * 2), type(X.sum())) == (np.ndarray, np.float64)
