"""The GEMM and the pruned search must give the tile kernel's results, especially under cancellation."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from gpu_birch import BICO, limit_threads
from gpu_birch.errors import InvalidRowError
from gpu_birch.host import tuning
from gpu_birch.host.assignment.assigner import Assigner
from gpu_birch.host.backends.cpu import CpuBackend, center_codes, exhaustive, search_costs
from gpu_birch.host.backends.cpu.center_codes import CenterCodes, choose_frame
from gpu_birch.host.backends.cpu.index import CpuIndex, RelaxedIndex, create_approximate_index
from gpu_birch.host.backends.grouping.center_tree import CenterTree
from gpu_birch.host.backends.matrices import make_row_indices
from gpu_birch.host.backends.validation import compute_value_limit
from gpu_birch.kernels.cpu import gemm
from tests.oracles import make_blobs

BACKEND = CpuBackend()
KINDS = [
    "normal",
    "offset",
    "two scales",
    "ties",
    "near ties",
    "duplicates",
    "outliers",
    "short centers",
    "zero column",
    "huge",
    "tiny",
]


def generate_case(kind, n_rows, k, n_features, dtype, seed):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(n_rows + k, n_features))
    if kind == "offset":
        values += 1e5
    elif kind == "two scales":
        values += rng.choice([-1, 1], (len(values), 1)) / np.sqrt(np.finfo(dtype).eps)
    elif kind == "ties":
        values = values.round()
    elif kind == "near ties":
        values[k:] = (values[rng.integers(k, size=n_rows)] + values[rng.integers(k, size=n_rows)]) / 2
    elif kind == "short centers":
        values[:k] /= 30
    elif kind == "duplicates":
        values = values[rng.integers(k // 3 + 1, size=len(values))]
    elif kind == "outliers":
        values *= 10.0 ** rng.choice([0, 0, 0, 0, -12, 12], (len(values), 1))
    elif kind == "zero column":
        values[:k, -1], values[k:, -1] = 0, 0.3 / np.sqrt(np.finfo(dtype).eps)
    elif kind == "huge":
        values = values.clip(-1, 1) * float(compute_value_limit(np.dtype(dtype), n_features))
    elif kind == "tiny":
        values *= np.sqrt(np.finfo(dtype).tiny) / 1000
    return values[k:].astype(dtype), values[:k].astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("kind", KINDS)
@given(st.integers(1, 150), st.integers(1, 30), st.integers(1, 20), st.integers(0, 1000))
@example(90, 13, 401, 0)
def test_gemm_equals_the_tile_kernel(kind, dtype, n_rows, k, n_features, seed):
    X, centers = generate_case(kind, n_rows, k, n_features, dtype, seed)
    matrices = BACKEND.to_device(X, dtype), BACKEND.to_device(centers, dtype)
    table = BACKEND.distances.compute_table(*matrices)
    with mock.patch.object(tuning, "WORK_PER_THREAD", 1), limit_threads(3):
        np.testing.assert_array_equal(Assigner(centers, False).predict_labels(X, "cpu"), table.argmin(axis=1))
        index = np.arange(n_rows, dtype=np.uint32)[::-1].copy()
        with mock.patch.object(exhaustive, "_should_use_gemm", lambda *sizes: True):
            labels, min_distances, second_distances = (
                found[::-1]
                for found in BACKEND.distances.create_index(matrices[1]).find_nearest_center(
                    matrices[0], index
                )
            )
    ordered = np.sort(np.column_stack([table, np.full(n_rows, np.inf)]))
    np.testing.assert_array_equal([labels, min_distances], [table.argmin(axis=1), ordered[:, 0]])
    assert (min_distances <= second_distances).all() and (
        second_distances <= ordered[:, 1] * (1 + 1e-4)
    ).all()


@pytest.mark.parametrize("outlier", [0, 1e6])
@pytest.mark.parametrize("kind", ["normal", "offset"])
def test_gemm_labels_most_rows_without_fallback(kind, outlier):
    X, centers = generate_case(kind, 2000, 50, 100, np.float32, 0)
    centers[0] += outlier
    with mock.patch.object(gemm, "resolve_undecided_rows", lambda *arguments: None):
        labels = Assigner(centers, False).predict_labels(X, "cpu")
    assert (labels == gemm.UNDECIDED).mean() < 0.02


@pytest.mark.parametrize("n_rows", [1, 500])
@pytest.mark.parametrize("value", [np.nan, -np.inf, 3e18])
def test_error_reports_the_invalid_row(n_rows, value):
    X = make_blobs(n_rows, 9, dtype=np.float32)
    X[-1, 8] = value
    with pytest.raises(InvalidRowError, match=f"row {n_rows - 1} contains .* column 8"):
        Assigner(make_blobs(7, 9, dtype=np.float32), False).predict_labels(X, "cpu")


def rank_centers_exhaustively(points, centers, count):
    table = BACKEND.distances.compute_table(points, centers)
    return table.argsort(axis=1, kind="stable")[:, :count], np.sort(table)[:, :count]


def generate_embeddings(row_count, center_count, width, decay):
    """Return staged rows and centers whose standard deviation along axis i is proportional to i**-decay."""
    rng = np.random.default_rng(0)
    mixing = np.linalg.qr(rng.normal(size=(width, width)))[0] * np.arange(1.0, width + 1)[:, None] ** -decay
    return (
        BACKEND.to_device(rng.normal(size=(n, width)) @ mixing, np.float32) for n in (row_count, center_count)
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("kind", KINDS)
@given(st.integers(1, 50), st.integers(1, 130), st.integers(1, 24), st.integers(0, 24), st.integers(1, 5))
@example(40, 200, 401, 0, 1)
@example(40, 200, 401, 150, 2)
@example(200, 300, 2, 0, 1)
@example(200, 300, 3, 2, 3)
def test_pruned_search_equals_the_tile_kernel(kind, dtype, row_count, k, feature_count, axis_count, count):
    case = generate_case(kind, row_count, k, feature_count, dtype, seed=row_count)
    points, centers = (BACKEND.to_device(matrix, dtype) for matrix in case)
    count, frame, rows = min(count, k), choose_frame(centers), make_row_indices(row_count)[::-1].copy()
    basis = (
        np.linalg.svd((centers - frame[0]).astype(float) * frame[1], full_matrices=False)[2][:axis_count]
        if axis_count
        else None
    )
    with (
        mock.patch.object(center_codes, "MAX_GROUPS_PER_PASS", 2),
        mock.patch.object(tuning, "WORK_PER_THREAD", 1),
        limit_threads(3),
    ):
        labels, distances = CenterCodes(centers, frame, basis).search_rows(points, rows, count, k)
    is_decided = labels[:, 0] != gemm.UNDECIDED
    # A row is undecided only if it is too large for the scale of the centers.
    assert is_decided[np.abs(points[rows] - frame[0]).max(axis=1).astype(float) * frame[1] < 1e13].all()
    for actual, expected in zip(
        (labels, distances), rank_centers_exhaustively(points, centers, count), strict=True
    ):
        np.testing.assert_array_equal(actual[is_decided], expected[rows][is_decided])


@pytest.fixture
def zero_setup_cost(monkeypatch):
    """Make small inputs use the code paths of large inputs."""
    monkeypatch.setattr(search_costs, "MIN_SAVING", 0)
    monkeypatch.setattr(search_costs, "estimate_subspace_cost", lambda *shape: 0)


@pytest.mark.parametrize(("decay", "expects_subspace"), [(0, False), (1.5, True)])
def test_a_subspace_is_used_only_for_a_decaying_spectrum(zero_setup_cost, decay, expects_subspace):
    points, centers = generate_embeddings(1500, 2000, 128, decay)
    # These points are outside the subspace.
    points[::100] = 30 * np.random.default_rng(0).normal(size=(15, 128))
    index, (labels, distances) = CpuIndex(centers), rank_centers_exhaustively(points, centers, 3)
    with mock.patch.object(gemm, "propose_labels", None):
        for count in 1, 3:
            actual = index.rank_centers(BACKEND.distances, points, count)
            np.testing.assert_array_equal(actual, [labels[:, :count], distances[:, :count]])
        np.testing.assert_array_equal(index.find_nearest_center(points), [labels[:, 0], *distances.T[:2]])
    assert [codes is not None for codes in index.pruned._subspace_codes.values()] == [expects_subspace] * 3


@pytest.mark.parametrize(("duplicate_row_step", "is_effective"), [(1, False), (101, True)])
def test_rows_with_too_many_candidates_are_searched_exhaustively(
    zero_setup_cost, duplicate_row_step, is_effective
):
    points, centers = generate_embeddings(1500, 2000, 64, 0)
    centers[200:], points[::duplicate_row_step] = 5, 5.1
    index, (labels, distances) = CpuIndex(centers), rank_centers_exhaustively(points, centers, 2)
    np.testing.assert_array_equal(index.find_nearest_center(points)[:2], [labels[:, 0], distances[:, 0]])
    assert index.pruned.is_effective == is_effective
    np.testing.assert_array_equal(index.rank_centers(BACKEND.distances, points, 2), [labels, distances])


@pytest.mark.parametrize(("metric", "dtype"), [("euclidean", np.float32), ("cosine", np.float16)])
def test_predict_prunes_and_still_rejects_invalid_rows(zero_setup_cost, metric, dtype):
    points, centers = (matrix[:, :101].astype(dtype) for matrix in generate_embeddings(1500, 2000, 104, 1))
    model = BICO.from_centers(centers, metric=metric, device="cpu")
    with mock.patch.object(gemm, "propose_labels", None):
        np.testing.assert_array_equal(model.predict(points), model.transform(points).argmin(axis=1))
    points[1234, 100] = np.nan
    with pytest.raises(InvalidRowError, match="row 1234 contains NaN in column 100"):
        model.predict(points)


def test_approximate_labels_are_accurate_and_independent_of_chunks():
    points, centers = generate_embeddings(3000, 4096, 128, 0.8)
    assert isinstance(create_approximate_index(BACKEND, centers, 128), RelaxedIndex)
    model = BICO.from_centers(centers, device="cpu")
    labels, distances = model.nearest(points, approximate=True)
    assert np.mean(labels == model.predict(points)) > 0.98
    np.testing.assert_allclose(distances, np.linalg.norm(points - centers[labels], axis=1), 1e-5)
    chunks = iter(np.split(points, [1, 8, 1000]))
    np.testing.assert_array_equal(model.predict(chunks, approximate=True), labels)
    top_labels = model.nearest(points, n_centers=3, approximate=True)[0]
    assert np.mean(top_labels == model.nearest(points, n_centers=3)[0]) > 0.95


def test_approximate_search_uses_a_tree_for_large_k():
    points, centers = generate_embeddings(300, 100_000, 8, 1)
    index = create_approximate_index(BACKEND, centers, 8)
    assert isinstance(index, CenterTree)
    for count in 1, 3, 20:
        labels, distances = index.rank_centers(BACKEND.distances, points, count)
        assert np.mean(labels == CpuIndex(centers).rank_centers(BACKEND.distances, points, count)[0]) > 0.75
        np.testing.assert_allclose(distances, np.square(points[:, None] - centers[labels]).sum(axis=2), 1e-5)
