import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn.cluster import DBSCAN
from sklearn.exceptions import NotFittedError
from sklearn.preprocessing import normalize

from gpu_birch import BICO, Birch, find_duplicates, limit_threads, load, read_chunks, sample_rows
from gpu_birch.errors import InvalidRowError
from gpu_birch.host.assignment.hierarchy import compute_ancestors
from gpu_birch.host.deduplication import finder, search, store
from gpu_birch.io.output.grouping import BalancedSelector


def compute_cosines(X):
    unit_rows = X / np.linalg.norm(X.astype(float), axis=1, keepdims=True)
    return unit_rows @ unit_rows.T


def find_removed_rows_naively(X, similarity):
    cosines, is_kept = compute_cosines(X), np.zeros(len(X), bool)
    for row in range(len(X)):
        is_kept[row] = not (cosines[row, is_kept] >= similarity).any()
    return np.flatnonzero(~is_kept)


def assert_valid_duplicates(X, duplicates, similarity):
    rows, duplicate_of, similarities = duplicates
    assert (np.diff(rows) > 0).all() and (duplicate_of < rows).all() and not np.isin(duplicate_of, rows).any()
    cosines = compute_cosines(X)[rows, duplicate_of]
    assert (cosines >= similarity).all()
    np.testing.assert_allclose(similarities, cosines, rtol=0, atol=3e-7)


def make_near_duplicates(row_count, n_features, seed=0):
    """Return rows of random lengths around 20 topics. Half are noisy copies of other rows."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(20, n_features))[rng.integers(20, size=row_count)]
    X += rng.normal(size=X.shape)
    for row in rng.permutation(row_count)[: row_count // 2]:
        X[row] = X[rng.integers(row_count)] + rng.uniform(0, 0.7) * rng.normal(size=n_features)
    return (X * rng.uniform(0.5, 2, (row_count, 1))).astype(np.float32)


def fit_model(X, k, **params):
    return BICO(k, **{"metric": "cosine", "random_state": 0} | params).fit(X)


def shrink_buffers(monkeypatch, block_rows, page_bytes, table_entries):
    monkeypatch.setattr(finder, "_BLOCK_BYTES", block_rows * finder._MIN_ROW_BYTES)
    monkeypatch.setattr(finder, "_BLOCK_ROWS_PER_CLUSTER", 0)
    monkeypatch.setattr(finder, "_MAX_TABLE_ENTRIES", table_entries)
    monkeypatch.setattr(store, "_PAGE_BYTES", page_bytes)


@given(
    seed=st.integers(0, 1000),
    n_features=st.sampled_from([3, 8, 50, 150]),
    similarity=st.sampled_from([0.5, 0.9, 0.99]),
    block_rows=st.integers(20, 400),
    page_bytes=st.sampled_from([3000, 30_000, 1 << 20]),
    table_entries=st.sampled_from([8, 500, 1 << 19]),
)
def test_search_of_all_clusters_equals_the_oracle(
    seed, n_features, similarity, block_rows, page_bytes, table_entries
):
    X = make_near_duplicates(300, n_features, seed)
    with pytest.MonkeyPatch.context() as monkeypatch:
        shrink_buffers(monkeypatch, block_rows, page_bytes, table_entries)
        monkeypatch.setattr(finder, "_MEMBERSHIP_MARGIN", 100)
        monkeypatch.setattr(search, "_MIN_INDEXED_ROWS", 1)
        monkeypatch.setattr(search, "_MIN_INDEXED_PAIRS", 2000)
        monkeypatch.setattr(search, "_MAX_WORK_PER_CALL", 100_000)
        duplicates = find_duplicates(fit_model(X, 1 + seed % 4), X, similarity)
    np.testing.assert_array_equal(duplicates.row, find_removed_rows_naively(X, similarity))
    assert_valid_duplicates(X, duplicates, similarity)


@pytest.mark.parametrize("similarity", [0.9, 0.95, 0.99])
@pytest.mark.parametrize("metric", ["cosine", "euclidean"])
def test_duplicates_across_cluster_boundaries_are_found(metric, similarity):
    X = make_near_duplicates(3000, 32)
    duplicates = find_duplicates(fit_model(X, 60, metric=metric), X, similarity)
    assert np.isin(find_removed_rows_naively(X, similarity), duplicates.row).mean() >= 0.99
    assert_valid_duplicates(X, duplicates, similarity)


@pytest.mark.parametrize(("n_features", "similarity"), [(8, 0.99), (128, 0.9)])
def test_duplicates_at_the_threshold_are_found_in_data_without_clusters(n_features, similarity):
    rng = np.random.default_rng(0)
    rows, noise = rng.normal(size=(2, 2000, n_features))
    rows = normalize(rows)
    noise = normalize(noise - (noise * rows).sum(axis=1, keepdims=True) * rows)
    X = np.vstack([rows, rows + np.tan(0.99 * np.arccos(similarity)) * noise]).astype(np.float32)
    duplicates = find_duplicates(fit_model(rng.normal(size=X.shape).astype(np.float32), 50), X, similarity)
    assert np.isin(find_removed_rows_naively(X, similarity), duplicates.row).mean() >= 0.99


def test_removed_rows_do_not_depend_on_blocks_chunks_or_threads(monkeypatch):
    X = make_near_duplicates(3000, 32)
    model = fit_model(X, 60)
    expected = find_duplicates(model, X, 0.9)
    with limit_threads(1):
        np.testing.assert_array_equal(find_duplicates(model, iter(np.array_split(X, 7)), 0.9), expected)
    shrink_buffers(monkeypatch, block_rows=200, page_bytes=10_000, table_entries=1000)
    duplicates = find_duplicates(model, X, 0.9)
    np.testing.assert_array_equal(duplicates.row, expected.row)
    assert_valid_duplicates(X, duplicates, 0.9)


@pytest.mark.parametrize("block_rows", [1, 7, 1000])
def test_chain_retains_every_row_without_a_retained_duplicate(block_rows, monkeypatch):
    shrink_buffers(monkeypatch, block_rows, page_bytes=1000, table_entries=50)
    angles = 0.1 * np.arange(50)
    X = np.column_stack([np.cos(angles), np.sin(angles)])
    duplicates = find_duplicates(fit_model(X, 5), X, np.cos(0.15))
    assert duplicates.row.tolist() == list(range(1, 50, 2))
    assert duplicates.duplicate_of.tolist() == list(range(0, 50, 2))


def test_identical_rows_need_a_linear_number_of_comparisons(monkeypatch):
    X = make_near_duplicates(200, 16)
    model, pair_counts, search_lists = fit_model(X, 8), [], search._search_lists

    def count_pairs(backend, points, list_ids, references, lists, max_distance):
        pair_counts.append(lists.lengths[list_ids].sum())
        return search_lists(backend, points, list_ids, references, lists, max_distance)

    monkeypatch.setattr(search, "_search_lists", count_pairs)
    duplicates = find_duplicates(model, np.repeat(X[:2], 50_000, axis=0), 0.99)
    assert np.bincount(duplicates.duplicate_of)[[0, 50_000]].tolist() == [49_999, 49_999]
    assert (duplicates.similarity == 1).all() and 0 < sum(pair_counts) < 20 * 100_000


def test_one_large_cluster_is_searched_exactly():
    X = make_near_duplicates(4000, 128)
    duplicates = find_duplicates(fit_model(X, 1), X, 0.95)
    np.testing.assert_array_equal(duplicates.row, find_removed_rows_naively(X, 0.95))
    assert_valid_duplicates(X, duplicates, 0.95)


def test_memory_is_independent_of_the_retained_row_count(monkeypatch):
    shrink_buffers(monkeypatch, block_rows=2000, page_bytes=1 << 20, table_entries=1 << 19)
    X = np.random.default_rng(0).normal(size=(20_000, 128)).astype(np.float32)
    model, peaks = fit_model(X[:2000], 40), []
    for row_count in (6000, 6000, 20_000):  # The first run loads the kernels.
        tracemalloc.start()
        assert not len(find_duplicates(model, iter(np.split(X[:row_count], row_count // 500))).row)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 16 * len(X)


@pytest.mark.parametrize("scale", [np.float32(1.01), np.float32(1e-20), 1e90])
def test_similarity_one_removes_only_scaled_copies(scale):
    X = np.random.default_rng(0).normal(size=(500, 40)).astype(type(scale))
    duplicates = find_duplicates(fit_model(X, 10), np.vstack([X, X + 1e-4, X * scale]), 1)
    np.testing.assert_array_equal(duplicates, [np.arange(1000, 1500), np.arange(500), np.ones(500)])


@pytest.mark.parametrize("convert", [np.float16, np.float64, np.int8, sparse.csr_array, pd.DataFrame, list])
def test_input_types_give_the_same_result(convert):
    X = np.round(5 * make_near_duplicates(300, 20))
    model = fit_model(X, 5)
    converted = X.tolist() if convert is list else convert(X)
    np.testing.assert_allclose(find_duplicates(model, converted), find_duplicates(model, X), atol=1e-6)
    np.testing.assert_array_equal(*(sample_rows(model, each, 50, random_state=0) for each in (converted, X)))


def test_indices_count_the_rows_that_read_chunks_skips(tmp_path):
    X = make_near_duplicates(300, 20)
    model, valid_rows = fit_model(X, 5), np.arange(300) * 2 + 1
    padded = np.full((601, 20), np.nan, np.float32)
    padded[valid_rows] = X
    np.save(tmp_path / "x.npy", padded)
    first, second = (read_chunks(tmp_path / "x.npy", skip_invalid=True, chunk_bytes=4000) for _ in range(2))
    np.testing.assert_array_equal(
        find_duplicates(model, first)[:2], valid_rows[[*find_duplicates(model, X)[:2]]]
    )
    np.testing.assert_array_equal(
        sample_rows(model, second, 40, random_state=1), valid_rows[sample_rows(model, X, 40, random_state=1)]
    )


def test_invalid_input_is_reported():
    X = make_near_duplicates(100, 8)
    model = fit_model(X, 3, metric="euclidean")
    for similarity in (0, 95, np.nan, "0.9", True):
        with pytest.raises(ValueError, match="similarity must be a cosine"):
            find_duplicates(model, X, similarity)
    for n in (0, 2.5, True, 101):
        with pytest.raises(ValueError, match="n must be"):
            sample_rows(model, X, n)
    with pytest.raises(InvalidRowError, match="100 is zero"):
        find_duplicates(model, iter([X, 0 * X]))
    with pytest.raises(InvalidRowError, match="100 contains NaN"):
        sample_rows(model, iter([X, np.nan * X]), 5)
    with pytest.raises(ValueError, match="expecting 8 features"):
        find_duplicates(model, X[:, :7])
    with pytest.raises(NotFittedError):
        find_duplicates(BICO(3), X)
    assert [len(array) for array in find_duplicates(model, X[:0])] == [0, 0, 0]


def assert_even_allocation(sizes, counts, hierarchy):
    """Assert that no node has two more selected rows than a sibling that has unselected rows."""
    for parents in [*hierarchy, None]:
        parents = np.zeros(len(sizes), int) if parents is None else parents
        for node in np.flatnonzero(counts < sizes):
            assert counts[parents == parents[node]].max() <= counts[node] + 1
        sizes, counts = np.bincount(parents, sizes), np.bincount(parents, counts)


@given(seed=st.integers(0, 1000), n=st.integers(1, 600), depth=st.integers(0, 2), is_sorted=st.booleans())
def test_streaming_selection_is_even_and_equals_selection_from_all_rows(seed, n, depth, is_sorted):
    rng = np.random.default_rng(seed)
    labels, keys = rng.zipf(1.4, 600) % 30, rng.random(600)
    labels = np.sort(labels) if is_sorted else labels
    hierarchy = [rng.permutation(30) % 9, rng.permutation(9) % 3][:depth]
    results = []
    for chunk_count in (1, 40):
        selector, candidates = BalancedSelector(30, n, hierarchy, np.random.default_rng(0)), []
        for rows in np.split(np.arange(600), chunk_count):
            candidates.extend(rows[selector.add_candidates(labels[rows], keys[rows], rows)])
        results.append(selector.get_selected_rows())
        assert set(results[-1]) <= set(candidates) and len(set(results[-1])) == n
    np.testing.assert_array_equal(*results)
    assert_even_allocation(
        *(np.bincount(each, minlength=30) for each in (labels, labels[results[0]])), hierarchy
    )


@pytest.mark.parametrize(("levels", "expected_levels"), [(None, [8]), ([20, 4], [20, 4]), ([], [])])
def test_sample_is_allocated_top_down(levels, expected_levels, tmp_path):
    X = np.random.default_rng(0).lognormal(size=(3000, 4))
    model = fit_model(X, 70, metric="euclidean")
    rows = sample_rows(model, X, 500, levels=levels, random_state=0)
    assert len(rows) == 500 and (np.diff(rows) > 0).all()
    sizes, counts = (np.bincount(each, minlength=70) for each in (model.labels_, model.labels_[rows]))
    assert_even_allocation(sizes, counts, model.build_hierarchy(expected_levels))
    model.save(tmp_path / "m", centers_only=True)
    chunks = iter(np.array_split(X, 9))
    assert (
        sample_rows(load(tmp_path / "m"), chunks, 500, levels=levels, random_state=0).tolist()
        == rows.tolist()
    )


def test_rows_and_remainders_are_drawn_uniformly():
    X = np.repeat(np.eye(3), 4, axis=0)
    model = fit_model(X, 3)
    counts = np.bincount(np.concatenate([sample_rows(model, X, 4, random_state=seed) for seed in range(300)]))
    assert len(counts) == 12 and np.abs(counts - 100).max() < 30


def test_birch_noise_is_never_sampled():
    X = np.repeat([0.0, 1, 2, 50, 100, 101, 102], 10)[:, None]
    model = Birch(threshold=0.1, n_clusters=DBSCAN(eps=1.5, min_samples=2)).fit(X)
    assert np.bincount(model.labels_[sample_rows(model, X, 40)] + 1).tolist() == [0, 20, 20]
    assert compute_ancestors(model.build_hierarchy([1]))[0].tolist() == [0, 0]
