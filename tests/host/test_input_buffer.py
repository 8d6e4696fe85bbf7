import numpy as np
import pytest

from gpu_birch import BICO, Birch
from gpu_birch.host import tuning
from tests.oracles import assert_same_coreset, make_blobs

X = make_blobs(9000, 5, dtype=np.float32)


@pytest.fixture(autouse=True)
def small_buffers(monkeypatch):
    monkeypatch.setattr(tuning, "MAX_BATCH_ROWS", 500)
    monkeypatch.setattr(tuning, "MAX_RETAINED_CHUNK_BYTES", 2000 * 8 * 4)


@pytest.mark.parametrize("model", [BICO(3, coreset_size=50, random_state=0), Birch(threshold=3.0)], ids=type)
def test_last_chunk_persists_across_reads_and_rejected_chunks(model):
    rng, start = np.random.default_rng(0), 0
    for size in (1, 300, 300, 400, 1500, 20, 2001, 2000, 1999, 7):
        chunk, start = X[start : start + size], start + size
        input_buffer = model.partial_fit(chunk)._stream._input_buffer
        for n_rows in (0, 5, 450, 1900, 2500):
            if n_rows:
                with pytest.raises(ValueError, match="NaN"):
                    model.partial_fit(np.vstack([X[-n_rows:], np.float32([[np.nan] * 5])]))
            if rng.random() < 0.2:
                model.summary()
            if size > 2000:
                assert input_buffer.last_chunk is None
            else:
                np.testing.assert_array_equal(input_buffer.last_chunk[:, :5], chunk)
    assert model.coreset_.weights.sum() == start


def test_weighted_and_unweighted_chunks_share_the_buffer():
    weights = np.where(np.arange(900) // 100 % 3 == 1, 2.5, 1.0)
    expected, chunked = (BICO(3, coreset_size=50, random_state=0) for _ in range(2))
    for rows, chunk_weights in zip(np.split(X[:900], 9), np.split(weights, 9), strict=True):
        chunked.partial_fit(rows, sample_weight=chunk_weights if chunk_weights[0] > 1 else None)
    assert_same_coreset(expected.partial_fit(X[:900], sample_weight=weights).coreset_, chunked.coreset_)


@pytest.mark.parametrize(("limit", "n_copies"), [(1000, 0), (1 << 20, 1)])
def test_only_a_small_summary_is_copied_for_rollback(limit, n_copies, monkeypatch):
    monkeypatch.setattr(tuning, "MAX_ROLLBACK_BYTES", limit)
    model = BICO(3, coreset_size=50, random_state=0).partial_fit(X[:900])
    before, summary, copies = model.coreset_, model._stream._summary, []
    checkpoint = type(summary).create_checkpoint
    monkeypatch.setattr(type(summary), "create_checkpoint", lambda self: copies.append(1) or checkpoint(self))
    with pytest.raises(ValueError, match="row 9000"):
        model.partial_fit(np.vstack([X, np.float32([[np.inf] * 5])]))
    assert len(copies) == n_copies
    assert_same_coreset(model.coreset_, before)


@pytest.mark.parametrize("params", [{}, {"metric": "cosine"}, {"scale": np.arange(1, 6)}], ids=str)
def test_single_rows_equal_one_chunk_in_any_layout(params):
    rows = X[:1200].astype(float if "scale" in params else np.float32)
    read_only, expected, single = (
        rows.copy(),
        *(BICO(3, coreset_size=50, random_state=0, **params) for _ in "ab"),
    )
    read_only.flags.writeable = False
    layouts = [rows, rows, read_only, np.asfortranarray(rows), rows.astype(rows.dtype.newbyteorder())]
    for i in range(len(rows)):
        single.partial_fit(layouts[i % 5][i : i + 1], sample_weight=[3.0] if i % 7 == 0 else None)
        if i % 100 == 50:
            for invalid_value in (np.nan, np.finfo(rows.dtype).max):
                with pytest.raises(ValueError, match="row 1 "):
                    single.partial_fit(np.array([rows[0], [1, 1, 1, 1, invalid_value]], rows.dtype))
            with pytest.raises(ValueError, match="4 features"):
                single.partial_fit(rows[:1, :4].copy())
            assert single.n_samples_seen_ == i + 1
    expected.partial_fit(rows, sample_weight=np.where(np.arange(len(rows)) % 7, 1.0, 3.0))
    assert_same_coreset(single.coreset_, expected.coreset_)
    np.testing.assert_array_equal(
        single.partial_fit(rows[:1]).partial_fit(rows[1:4]).labels_, single.predict(rows[1:4])
    )


def test_small_chunk_is_buffered_after_an_interrupt_in_the_last_batch(monkeypatch):
    """With many threads, the buffer is large enough that reading the model frees it."""
    monkeypatch.setattr(tuning, "MAX_RETAINED_CHUNK_BYTES", 100 * 8 * 4)
    model, expected = (BICO(3, coreset_size=50, random_state=0) for _ in "ab")
    summary = model.partial_fit(X[:20])._stream._summary
    insert = summary.insert_rows

    def insert_rows_and_interrupt(*args):
        insert(*args)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(summary, "insert_rows", insert_rows_and_interrupt)
        model.summary()
    model.summary()
    assert_same_coreset(model.partial_fit(X[20:22]).coreset_, expected.partial_fit(X[:22]).coreset_)
