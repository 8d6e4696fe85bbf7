import numpy as np
import pandas as pd
import pytest
import sklearn
from scipy import sparse
from scipy.spatial.distance import cdist
from scipy.stats import spearmanr
from sklearn.cluster import DBSCAN
from sklearn.datasets import make_blobs
from sklearn.exceptions import NotFittedError

from gpu_birch import BICO, Birch, Coreset, load, read_chunks
from gpu_birch.coreset import formatting, html_repr
from gpu_birch.coreset.tables import Clustering
from gpu_birch.errors import InvalidRowError
from gpu_birch.estimators import nearest_rows
from tests.estimators.factories import (
    ESTIMATOR_FACTORIES,
    PARTITIONING_FACTORIES,
    create_bico,
    create_sensitivity_sampler,
)

X, TRUE_LABELS = make_blobs(
    [1500, 700, 300], 4, cluster_std=[1, 0.5, 0.1], center_box=(-40, 40), random_state=0
)


def render_html(value):
    return value._repr_html_()


@pytest.mark.parametrize("create_model", PARTITIONING_FACTORIES)
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_cluster_table_agrees_with_the_rows(create_model, metric):
    weights = np.random.default_rng(0).uniform(1, 2, len(X))
    model = create_model(3, metric=metric).fit(X, sample_weight=weights)
    labels, distances = model.nearest(X)
    power = 1 if metric == "cosine" else 2
    weight, cost = np.bincount(labels, weights), np.bincount(labels, weights * distances**power)
    table = model.cluster_table()
    assert list(table.index) == [0, 1, 2]
    np.testing.assert_allclose(table.weight, weight)
    np.testing.assert_allclose(table.share, weight / weight.sum())
    np.testing.assert_allclose(table.cost, cost, rtol=1e-6)
    np.testing.assert_allclose(table.radius, (cost / weight) ** (1 / power), rtol=1e-6)
    assert table.n_cfs.sum() == len(model.coreset_)


def test_row_sample_improves_size_and_cost_estimates_of_overlapping_clusters():
    rows = np.random.default_rng(0).normal(size=(6000, 30))
    model = create_bico(4, size=100).fit(rows)
    table, coreset = model.cluster_table(), model.coreset_
    true_sizes, cf_labels = np.bincount(model.labels_), coreset.nearest(model.cluster_centers_)[0]
    errors = [
        np.abs(sizes - true_sizes).sum()
        for sizes in (table.weight, np.bincount(cf_labels, coreset.weights, 4))
    ]
    assert errors[0] < errors[1] / 2
    assert table.cost.sum() == pytest.approx(model.inertia_, rel=0.03)


def test_inspection_with_scale_equals_prescaled_rows():
    scale = np.array([1, 1024, 1 / 8, 4])
    unscaled_model, model = create_bico(5).fit(X), create_bico(5, scale=scale).fit(X * scale)
    np.testing.assert_allclose(model.cluster_table(), unscaled_model.cluster_table())
    np.testing.assert_allclose(model.outlier_score(X * scale), unscaled_model.outlier_score(X))
    np.testing.assert_allclose(
        model._copy_tree_levels().centers, unscaled_model._copy_tree_levels().centers * scale
    )
    np.testing.assert_allclose(
        model.nearest_rows(X * scale).rows, unscaled_model.nearest_rows(X).rows * scale
    )
    assert "x1 holds" not in render_html(model) and "x1 holds" in render_html(create_bico(5).fit(X * scale))


def test_centers_only_model_supports_only_nearest_rows(tmp_path):
    (full := create_bico(3).fit(X)).save(tmp_path / "m", centers_only=True)
    model = load(tmp_path / "m")
    np.testing.assert_array_equal(model.nearest_rows(X).indices, full.nearest_rows(X).indices)
    assert "BICO" in render_html(model)
    for method in model.cluster_table, model.report, lambda: model.outlier_score(X):
        with pytest.raises(NotFittedError, match="centers_only"):
            method()


def test_cluster_table_uses_subcluster_labels_and_excludes_noise():
    angles = np.linspace(0, 2 * np.pi, 400)
    ring = np.column_stack([np.cos(angles), np.sin(angles)])
    rows = np.vstack([10 * ring, 3 * ring[::2], [[50, 50]]])  # Two concentric clusters.
    model = Birch(threshold=0.2, n_clusters=DBSCAN(2, min_samples=2)).fit(rows)
    table = model.cluster_table()
    assert table.weight[model.labels_[[0, 400]]].tolist() == [400, 200]
    np.testing.assert_allclose(table.radius[model.labels_[[0, 400]]], [10, 3], rtol=1e-3)
    assert table.share.sum() == pytest.approx(600 / 601)


@pytest.mark.parametrize("create_model", ESTIMATOR_FACTORIES)
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_outlier_score_is_normalized_per_cluster(create_model, metric):
    model = create_model(3, metric=metric).fit(X)
    scores = model.outlier_score(X)
    medians = [np.median(scores[label == TRUE_LABELS]) for label in range(3)]
    assert min(medians) > 0.4 and max(medians) < 1.5  # The radii differ by a factor of 10.
    in_wide, in_tight = model.outlier_score(X[[TRUE_LABELS.argmin(), TRUE_LABELS.argmax()]] + [1.5, 0, 0, 0])
    assert in_wide < 3 < in_tight


def test_outlier_score_detects_empty_regions_inside_a_cluster():
    angles = np.random.default_rng(0).uniform(0, 2 * np.pi, 3000)
    model = create_bico(1).fit(np.column_stack([np.cos(angles), np.sin(angles)]))
    on_the_ring, inside = model.outlier_score([[1.0, 0.0], [0.5, 0.0]])
    assert on_the_ring < 1.1 and inside > 2.5


@pytest.mark.parametrize("n_rows", [50, 2500])
def test_isolated_training_row_is_an_outlier(n_rows):
    rows = np.vstack([np.random.default_rng(0).normal(size=(n_rows, 4)), [[12, 0, 0, 0]]])
    assert create_bico(1).fit(rows).outlier_score(rows).argmax() == n_rows


def test_singleton_cluster_is_an_outlier():
    rows = np.vstack([X, [[900, 0, 0, 0]]])
    model = create_bico(4).fit(rows)
    assert model.cluster_table().weight.min() == 1 and model.outlier_score(rows[-1:]) > 100


@pytest.mark.parametrize("n_features", [1, 2, 40])
def test_training_and_held_out_inliers_score_about_one(n_features):
    seen, new = np.random.default_rng(0).normal(size=(2, 5000, n_features))
    model = create_bico(3, size=600).fit(seen)
    for scores in map(model.outlier_score, [seen, new]):
        assert 0.85 < np.median(scores) < 1.15 and 0.003 < np.mean(scores > 2) < 0.02


def test_outlier_score_ranks_the_dense_part_of_a_skewed_table():
    seen, new = np.random.default_rng(0).lognormal(sigma=2.5, size=(2, 3000, 3))
    scores = create_bico(4).fit(seen).outlier_score(new)
    assert np.quantile(scores, 0.75) > 1.2 * np.quantile(scores, 0.25)
    assert spearmanr(scores, cdist(new, seen).min(axis=1)).statistic > 0.6


def test_outlier_score_flags_noise_among_high_dimensional_topics():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(20, 128))[rng.integers(20, size=4000)] + 1.5 * rng.normal(size=(4000, 128))
    model = BICO(5, metric="cosine", random_state=0).fit(rows[:3000])
    assert np.mean(model.outlier_score(rows[3000:]) > 2) < 0.03
    assert np.mean(model.outlier_score(rng.normal(size=(200, 128))) > 2) > 0.8


def test_outlier_score_is_independent_of_query_order():
    rows = np.random.default_rng(0).normal(size=(5000, 40))
    model, second_model = (create_bico(3, size=600).fit(rows) for _ in range(2))
    reversed_scores = [second_model.outlier_score(part) for part in np.array_split(rows[::-1], 7)]
    np.testing.assert_array_equal(model.outlier_score(rows), np.concatenate(reversed_scores)[::-1])
    held_out_scores = model.outlier_score(np.random.default_rng(1).normal(size=(5000, 40)))
    # Rows do not match themselves.
    assert abs(np.median(model.outlier_score(rows)) - np.median(held_out_scores)) < 0.05


def test_outlier_score_is_updated_after_partial_fit():
    model, far = create_bico(3).fit(X), X[:500] + 1000
    assert model.outlier_score(far).min() > 100
    assert model.partial_fit(far).outlier_score(far).max() < 5


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_outlier_score_is_finite_for_zero_radius_clusters(dtype):
    model = create_bico(2).fit(np.array([[0.1], [0.1], [99], [101]], dtype))
    same, near, far, between, beyond = model.outlier_score([[0.1], [1.1], [20], [100], [111]])
    assert same < near < 1 and far > 5 and between < beyond
    same, other = create_bico(1).fit(np.zeros((3, 1), dtype)).outlier_score([[0.0], [1.0]])
    assert same == 0 and 1e6 < other < np.inf


@pytest.mark.parametrize("create_model", ESTIMATOR_FACTORIES)
@pytest.mark.parametrize(("n", "chunk_size"), [(1, 2500), (7, 3), (7, 400), (3000, 900)])
def test_nearest_rows_equal_a_full_sort(create_model, n, chunk_size, monkeypatch):
    monkeypatch.setattr(nearest_rows, "_MAX_DISTANCE_COUNT", 1000)
    rows = X.round()[: 60 if chunk_size < 10 else None]  # Rounding creates tied distances.
    model = create_model(3).fit(X)
    actual = model.nearest_rows(
        (rows[start : start + chunk_size] for start in range(0, len(rows) + 9, chunk_size)), n
    )
    table = cdist(model.cluster_centers_, rows)
    np.testing.assert_array_equal(actual.indices, np.argsort(table, axis=1, kind="stable")[:, :n])
    np.testing.assert_allclose(actual.distances, np.take_along_axis(table, actual.indices, 1))
    np.testing.assert_array_equal(actual.rows, rows[actual.indices])


@pytest.mark.parametrize(
    "convert", [sparse.csr_matrix, pd.DataFrame, np.ndarray.tolist, lambda rows: iter([(rows, 1.0)])]
)
def test_nearest_rows_accepts_every_input_type(convert):
    model = create_bico(3, metric="cosine").fit(X)
    actual = model.nearest_rows(convert(X), 4)
    np.testing.assert_array_equal(actual.indices, cdist(model.cluster_centers_, X, "cosine").argsort()[:, :4])
    np.testing.assert_array_equal(actual.rows, X[actual.indices])


def test_results_align_with_a_file_with_skipped_rows(tmp_path):
    model, rows = create_bico(3).fit(X), X.copy()
    rows[::4] = rows[500:900] = rows[-200:] = np.nan
    np.save(path := tmp_path / "x.npy", rows)
    options = {"skip_invalid": True, "chunk_bytes": 4000}
    actual = model.nearest_rows(read_chunks(path, **options), 9)
    np.testing.assert_array_equal(actual.indices, cdist(model.cluster_centers_, rows).argsort()[:, :9])
    scores, is_valid = model.outlier_score(read_chunks(path, **options)), ~np.isnan(rows[:, 0])
    np.testing.assert_array_equal(scores, np.where(is_valid, model.outlier_score(X), np.nan))


def test_nearest_rows_uses_birch_clusters_not_subclusters():
    model = Birch(n_clusters=3).fit(X)
    np.testing.assert_array_equal(model.labels_[model.nearest_rows(X, 2).indices], [[0, 0], [1, 1], [2, 2]])


def test_nearest_rows_rejects_invalid_input():
    model, invalid_rows = create_bico(3).fit(X), X.copy()
    invalid_rows[1234, 0] = np.nan
    with pytest.raises(InvalidRowError, match="row 1234 contains NaN"):
        model.nearest_rows(iter(np.split(invalid_rows, 5)))
    with pytest.raises(ValueError, match="n must be"):
        model.nearest_rows(X, 0)
    with pytest.raises(NotFittedError):
        create_bico().nearest_rows(X)


def test_to_frame_deduplicates_column_names():
    coreset = create_bico().fit(pd.DataFrame(X, columns=["a", "weight", "<b>", "é"])).coreset_
    frame = coreset.to_frame()
    assert list(frame) == ["a", "weight", "<b>", "é", "weight.1", "sse"]
    np.testing.assert_array_equal(frame, np.column_stack([coreset.points, coreset.weights, coreset.sse]))
    assert list(create_bico().fit(X).coreset_.to_frame()) == ["x0", "x1", "x2", "x3", "weight", "sse"]


@pytest.mark.parametrize("create_model", PARTITIONING_FACTORIES)
def test_display_shows_the_summary_and_true_bounds(create_model):
    model = create_model(3).fit(X)
    description, (lower, upper) = model.summary(), model.coreset_.cost_bounds(model.cluster_centers_)
    assert model._repr_mimebundle_()["text/html"] == render_html(model)
    bounds = f"{formatting.format_number(lower)} to {formatting.format_number(upper)}"
    for page in render_html(model), render_html(model.coreset_):
        for text in ["2,500", f"{description['n_cfs']} of 200", bounds, "cpu", "kB"]:
            assert text in page
        assert all(("Depth" in page) == (key in description) for key in ["depth", "n_rebuilds"])


def test_display_lists_distinctive_features_first():
    frame = pd.DataFrame(
        {"year": np.repeat([2007, 2008, 2009], [50, 30, 20]), "<b>": np.tile([0, 0.1], 50), "one": 1}
    )
    page = render_html(create_bico(3).fit(frame))
    assert (
        page.index("low year (2007.00)")
        < page.index("high year (2009.00)")
        < page.index("<details>")
        < page.index("CFs")
    )
    assert "year holds 100% of the variance" in page
    assert "year 2008, " in page or ", year 2008" in page  # The example row.
    assert "high &lt;b&gt;" in render_html(create_bico(6).fit(frame))
    assert "of the variance" not in render_html(create_bico(3).fit(frame / frame.std().replace(0, 1)))


def test_display_formats_numbers_consistently():
    coreset = Coreset(np.zeros((1, 1)), np.array([10820.58781]), np.array([11760.4]))
    assert ">10,821<" in render_html(coreset)
    assert list(
        formatting.format_cost_field(Clustering.from_centers(coreset, np.zeros((1, 1)))).values()
    ) == ["0 to 11,760"]


def test_display_does_not_solve_and_respects_work_limits(monkeypatch):
    model = create_bico(3).partial_fit(X)
    assert "Cost bounds, k = 3" in render_html(model)
    assert model._solution is None
    monkeypatch.setattr(html_repr, "_MAX_SOLVE_WORK", 10)
    monkeypatch.setattr(Coreset, "cluster", None)
    assert "Call cluster_table()" in render_html(model)
    assert "too long" in render_html(model.coreset_)


@pytest.mark.parametrize(("before", "after"), [("ward", "kmeans"), ("kmeans", "ward")])
def test_display_does_not_run_a_changed_global_step(before, after):
    model = Birch(global_step=before).fit(X)
    solution = model._solution
    assert "Cost bounds" in render_html(model.set_params(global_step=after))
    assert model._solution is solution


@pytest.mark.parametrize(
    ("create_model", "expected"),
    [
        (lambda: create_bico(), "coreset_size"),
        (lambda: create_bico().partial_fit(X[:2]), "2 of 200"),
        (lambda: create_bico().partial_fit(X, sample_weight=0), "0 of 200"),
        (lambda: create_bico().partial_fit(X * 1e-154), "Rescale the input"),
        (lambda: create_sensitivity_sampler().fit(X), "Cost, k = 5"),
        (lambda: Birch(n_clusters=DBSCAN(1e-9)).fit(X), "Depth"),
        (lambda: Birch(n_clusters=None).partial_fit(X), "Depth"),
        (lambda: Coreset(X, np.ones(len(X)), np.zeros(len(X))), "2,500"),
    ],
)
def test_display_renders_in_every_model_state(create_model, expected):
    assert expected in render_html(create_model())


def test_display_respects_scikit_learn_config():
    with sklearn.config_context(display="text"):
        assert list(create_bico().fit(X)._repr_mimebundle_()) == ["text/plain"]
