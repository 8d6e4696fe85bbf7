from functools import reduce

import ml_dtypes
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu_birch.io.chunks.row_hashes import InputInfo, hash_block
from gpu_birch.io.formats.reader import Block, Cursor
from gpu_birch.io.model_file.provenance import Provenance
from gpu_birch.io.model_file.sketches import SAMPLE_SIZE
from gpu_birch.io.output.permissions import UNRESTRICTED
from gpu_birch.io.tables.columns import Column

X = np.random.default_rng(0).normal(size=(600_000, 3))
split_points = st.lists(st.integers(0, 600), max_size=6).map(sorted)
quick_settings = settings(derandomize=True, max_examples=50, deadline=None)


def hash_chunks(chunks, path_hash="path", **other_values):
    info, columns = InputInfo(path_hash, UNRESTRICTED), [Column(name, 9) for name in other_values]
    blocks = (Block(rows, None, None, (), Cursor(), other_values=other_values) for rows in chunks)
    return [hash_block(block, columns, info) for block in blocks]


def record_inputs(*inputs):
    provenance = Provenance()
    for rows in inputs:
        provenance.add_rows(hash_chunks(np.array_split(rows, 3)), len(rows))
    return provenance


def test_hashes_equal_those_in_stored_models():
    [rows] = hash_chunks([np.arange(4.0).reshape(2, 2)], name=pa.array(["abcdefghijk", "7"]))
    assert rows.feature_hashes[0] == 2494554236565815020
    assert rows.row_hashes.tolist() == [7400356989830642768, 1800348471556617209]


@pytest.mark.parametrize(
    "values",
    [
        pa.array(["a", "b", None, "long text " * 9, "long text " * 8 + "long test ", "7"]),
        pa.array(["a", "b", "c", "d", "e", None]).dictionary_encode(),
        pa.array([2**62, 2**62 + 1, None, 0, -1, 1]),
        pa.array([0.5, 1.5, None, 0, -1, 1], pa.float32()),
        pa.array([1, 2, 3, 4, 5, None], pa.date32()),
        pa.array([1, 2, 3, 4, 5, None], pa.decimal128(5, 2)),
        pa.array([bytes([byte] * 16) for byte in range(6)], pa.uuid()),
        pa.array([{"x": row // 2, "y": bool(row % 2)} for row in range(6)]),
        pa.array(list("abcdef"), pa.string_view()),
        np.arange(6, dtype=np.float16),
    ],
    ids=lambda values: str(getattr(values, "type", "numpy")),
)
def test_distinct_values_of_any_column_type_give_distinct_hashes(values):
    [rows] = hash_chunks([np.zeros((6, 1))], other=values)
    [tail] = hash_chunks([np.zeros((4, 1))], other=values[2:])
    assert len(set(rows.row_hashes)) == 6
    np.testing.assert_array_equal(tail.row_hashes, rows.row_hashes[2:])


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.int8, np.uint16, np.int64, bool])
def test_hashes_do_not_depend_on_the_dtype(dtype):
    rows = np.abs(X[:100] * 20).astype(dtype)
    actual, expected = hash_chunks([rows, rows.astype(np.float32)])
    np.testing.assert_array_equal(actual.row_hashes, expected.row_hashes)


def test_long_text_beside_an_embedding_does_not_change_the_hash():
    embeddings = [X[:64, :2].T]
    [with_text], [without] = hash_chunks(embeddings, text=pa.array(["x" * 129, "x"])), hash_chunks(embeddings)
    assert (with_text.row_hashes == without.row_hashes).tolist() == [True, False]


@quick_settings
@given(split_points)
def test_state_does_not_depend_on_chunking(points):
    provenance = Provenance()
    provenance.add_rows(hash_chunks(np.split(X[:60_000], 100 * np.array(points, int))), 60_000)
    header, arrays = provenance.to_state()
    expected_header, expected_arrays = record_inputs(X[:60_000]).to_state()
    assert header["segments"] == expected_header["segments"]
    np.testing.assert_equal(arrays, expected_arrays)


@quick_settings
@given(split_points, split_points, st.integers(0, 600))
def test_ingested_prefix_is_the_longest_chain_of_complete_segments(ends, points, length):
    provenance = record_inputs(*reversed(np.split(X[:600], ends)[:-1])).copy_with_closed_segment()
    expected = max([0, *(end for end in ends if end <= length)])
    chunks = hash_chunks(np.split(X[:length], points))
    assert provenance.count_ingested_rows(chunks, same_path_only=False) == (expected, expected == length)


def test_a_row_that_is_appended_again_is_new():
    provenance = record_inputs(X[:9], X[9:10]).copy_with_closed_segment()
    assert provenance.count_ingested_rows(hash_chunks([X[:10], X[9:10]]), same_path_only=False) == (10, False)


def test_a_new_input_is_recognized_by_its_first_chunk():
    chunks = iter(hash_chunks(np.split(X[300:600], 3)))
    assert record_inputs(X[:300]).copy_with_closed_segment().count_ingested_rows(
        chunks, same_path_only=False
    ) == (0, False)
    assert len(list(chunks)) == 2


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (X[300_000:], 0),
        (X[299_975:], 25),
        (X[299_700:], 300),
        (X[100_000:103_000], 3000),
        (np.random.default_rng(0).permutation(X[270_000:]), 30_000),
    ],
    ids=["disjoint", "25-at-boundary", "300-at-boundary", "middle", "shuffled"],
)
def test_overlap_estimate_persists_through_merge_and_serialization(rows, expected):
    shards = map(record_inputs, np.split(X[:300_000], 3))
    header, arrays = reduce(lambda merged, shard: merged.merge_with(shard, 0), shards).to_state()
    assert max(map(len, arrays.values())) == SAMPLE_SIZE
    provenance = Provenance.from_state(header, arrays)
    assert provenance.estimate_model_overlap(record_inputs(rows)) == pytest.approx(expected, rel=0.4)
    provenance.add_rows(hash_chunks([rows]), len(rows))
    assert provenance.estimate_input_overlap() == pytest.approx(expected, rel=0.4)


NATURAL_DISTRIBUTIONS = {
    "ratings": lambda rng, count: rng.integers(1, 6, (count, 3)),
    "pixels": lambda rng, count: rng.normal(128 + 5 * rng.normal(size=3), 20, (count, 3)).astype(np.uint8),
    "popular-documents": lambda rng, count: X[rng.zipf(1.1, count) % len(X)],
    "rare-duplicates": lambda rng, count: X[rng.integers(len(X), size=count)],
    "constant": lambda rng, count: np.zeros((count, 3)),
}


@pytest.mark.parametrize("name", NATURAL_DISTRIBUTIONS)
def test_natural_duplicates_are_not_overlap(name):
    rng = np.random.default_rng(0)
    for _ in range(20):
        inputs = [NATURAL_DISTRIBUTIONS[name](rng, int(count)) for count in 10 ** rng.uniform(0, 4.7, 6)]
        assert record_inputs(*inputs).copy_with_closed_segment().repeated_row_count == 0


def test_overlap_is_found_among_natural_duplicates():
    rows = X[np.random.default_rng(0).integers(len(X), size=100_000)]
    provenance = record_inputs(rows[:60_000], np.sort(rows[40_000:].view("f8,f8,f8"), axis=0).view(float))
    assert provenance.estimate_input_overlap() > 18_000
