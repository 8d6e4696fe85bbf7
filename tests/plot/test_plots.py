import pytest

pytest.importorskip("matplotlib")

import matplotlib.style
import numpy as np
import pandas as pd
from matplotlib import pyplot
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from sklearn.cluster import DBSCAN
from sklearn.datasets import make_blobs
from sklearn.decomposition import PCA
from sklearn.exceptions import NotFittedError

from gpu_birch import Birch, Coreset, plot
from gpu_birch.plot import charts, scatter
from gpu_birch.plot.charts import _compute_ingest_rates
from gpu_birch.plot.common import ACCENT_COLOR, COLORS
from tests.estimators.factories import ESTIMATOR_FACTORIES, create_bico, create_birch, create_streamkm

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")

X, _ = make_blobs([1500, 700, 300], 5, center_box=(-30, 30), random_state=0)
AXES_COUNTS = {plot.coreset: 1, plot.cost_curve: 1, plot.clusters: 2, plot.history: 3}


@pytest.fixture(autouse=True)
def _headless_backend():
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")


@pytest.mark.parametrize("create_model", ESTIMATOR_FACTORIES)
def test_every_plot_draws_on_the_given_axes(create_model):
    model = create_model(3).fit(X)
    for draw_plot, count in AXES_COUNTS.items():
        axes = Figure().subplots(count)
        assert np.array_equal(draw_plot(model, ax=axes), axes)
        assert np.ravel(axes)[0].has_data()
    assert not pyplot.get_fignums()


@pytest.mark.parametrize(
    "create_model",
    [
        lambda: create_bico(1).fit(X[:1]),
        lambda: create_bico(1).fit(np.ones((9, 1))),
        lambda: create_bico(60, metric="cosine").fit(X).merge(create_bico(60, metric="cosine").fit(X)),
        lambda: Birch(threshold=0.9, n_clusters=DBSCAN(1.5)).fit(X),
    ],
)
def test_degenerate_models_plot_with_finite_limits(create_model):
    model, figure = create_model(), Figure()
    for subfigure, (draw_plot, count) in zip(
        figure.subfigures(len(AXES_COUNTS)), AXES_COUNTS.items(), strict=True
    ):
        draw_plot(model, ax=subfigure.subplots(count))
    figure.draw_without_rendering()
    assert all(np.isfinite(ax.axis()).all() for ax in figure.axes)


def test_markers_are_sized_by_weight_and_colored_by_label():
    model = create_bico(3, size=30).fit(X[:, :2])
    coreset, ax = model.coreset_, plot.coreset(model)
    (markers,), order = ax.collections, np.argsort(-coreset.weights)
    np.testing.assert_array_equal(markers.get_offsets(), coreset.points[order])
    np.testing.assert_allclose(
        markers.get_sizes()[:5] / markers.get_sizes()[0], coreset.weights[order[:5]] / coreset.weights.max()
    )
    expected = [COLORS[label].lower() for label in model.predict(coreset.points[order])]
    assert [to_hex(color) for color in markers.get_facecolors()] == expected
    np.testing.assert_allclose([text.get_position() for text in ax.texts], model.cluster_centers_)


def test_the_projection_is_the_pca_of_repeated_points():
    points, weights = X[:40] + 1e6, np.arange(40, 0, -1)
    ax = plot.coreset(Coreset(points, weights.astype(float), np.zeros(40)))
    pca = PCA(2, svd_solver="full").fit(np.repeat(points, weights, axis=0))
    np.testing.assert_allclose(abs(ax.collections[0].get_offsets()), abs(pca.transform(points)), atol=1e-3)
    assert f"{pca.explained_variance_ratio_[0]:.0%}" in ax.get_xlabel()


def test_column_names_are_not_parsed_as_mathtext():
    names = [r"from $\nonsense to $", "_b"]
    ax = plot.coreset(create_bico().fit(pd.DataFrame(X[:, :2], columns=names)))
    ax.figure.draw_without_rendering()
    assert [ax.get_xlabel(), ax.get_ylabel()] == names


@pytest.mark.parametrize("create_model", [create_bico, create_birch])
def test_levels_show_every_node_of_the_chosen_depths(create_model):
    model = create_model().fit(X[:, :2])
    depth = model.summary()["depth"]
    ax = plot.levels(model, range(1, depth + 1))
    counts = [len(circles.get_offsets()) for circles in ax.collections[1:]]
    assert len(counts) == depth
    assert (sum(counts) if create_model is create_bico else counts[-1]) == len(model.coreset_)


def test_history_ends_at_the_current_state():
    model = create_bico()
    for chunk in np.split(X, 5):
        model.partial_fit(chunk)
    size_ax, threshold_ax, _ = plot.history(model)
    assert size_ax.lines[0].get_xydata()[-1].tolist() == [len(X), len(model.coreset_)]
    assert threshold_ax.lines[0].get_ydata()[-1] == model.summary()["threshold"]


def test_merged_rows_have_no_rate():
    rates, edges = _compute_ingest_rates(np.array([0.0, 100, 1000, 1200]), np.array([0.0, 1, 1, 2]))
    np.testing.assert_array_equal(rates, [100, np.nan, 200])
    assert edges.tolist() == [0, 100, 1000, 1200]


def test_cost_curve_marks_the_elbow():
    curve, model_k_line, ring = plot.cost_curve(create_bico(8).fit(X).coreset_).lines
    ks, costs = curve.get_data()
    assert (ks[0], ks[-1], model_k_line.get_xdata()[0], ring.get_xdata()[0]) == (1, 30, 8, 3)
    assert costs[1] > 10 * costs[2] and costs[2] < 1.2 * costs[3]


def test_cost_curve_without_an_elbow_has_a_y_axis_from_zero():
    ax = plot.cost_curve(create_bico(8).fit(np.random.default_rng(0).normal(size=(2000, 50))))
    assert ax.get_ylim()[0] == 0 and "No clear elbow" in ax.get_title("left")


def test_principal_components_have_an_equal_aspect_ratio():
    assert plot.coreset(create_bico().fit(X * [1000, 1, 1, 1, 1])).get_aspect() == 1


def test_nodes_without_a_radius_are_marked():
    ax = plot.levels(
        create_bico().fit(X[:20, :2]), range(1, create_bico().fit(X[:20, :2]).summary()["depth"] + 1)
    )
    assert sum(len(rings.get_xdata()) for rings in ax.lines) == 20


def test_bar_colors_follow_labels_with_many_clusters():
    model = create_bico(50).fit(X)
    labels = model.cluster_table().sort_values("weight", ascending=False, kind="stable").index
    bars = plot.clusters(model)[0].collections[0]
    assert [to_hex(color) for color in bars.get_facecolors()] == [
        COLORS[label % 7].lower() for label in labels
    ]


def test_bars_match_the_cluster_table_sorted_by_weight():
    model = create_bico(3).fit(X)
    table, axes = model.cluster_table().sort_values("weight", ascending=False), plot.clusters(model)
    for ax, expected in zip(axes, [table.share, table.radius], strict=True):
        np.testing.assert_allclose([bar.vertices[1, 1] for bar in ax.collections[0].get_paths()], expected)
    assert [int(tick.get_text()) for tick in axes[1].get_xticklabels()] == list(table.index)


def test_colors_have_contrast_on_dark_and_light_backgrounds():
    with matplotlib.style.context("dark_background"):
        dark_axes = Figure().subplots()
    center_markers = plot.coreset(create_bico(50).fit(X), ax=dark_axes).collections[-1]
    assert to_hex(center_markers.get_facecolor()[0]) == "#ffffff"
    channels = matplotlib.colors.to_rgba_array([*COLORS, ACCENT_COLOR])[:, :3]
    luminance = ((channels + 0.055) / 1.055) ** 2.4 @ [0.2126, 0.7152, 0.0722] + 0.05
    assert (1.05 / luminance).min() > 2.2 and (luminance / 0.05).min() > 4


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: plot.coreset(create_bico()), NotFittedError, "not fitted yet"),
        (lambda: plot.coreset(X), TypeError, "got ndarray"),
        (lambda: plot.coreset(create_bico().fit(X), X[:3, :2]), ValueError, "2 features"),
        (lambda: plot.cost_curve(create_bico().partial_fit(X, sample_weight=0)), ValueError, "has 0 CFs"),
        (lambda: plot.clusters(create_bico().fit(X).coreset_), ValueError, "centers is required"),
        (lambda: plot.history(create_bico().fit(X).coreset_), TypeError, "got Coreset"),
        (lambda: plot.history(create_bico().fit(X), ax=Figure().subplots()), ValueError, "ax must be 3"),
        (lambda: plot.levels(create_bico().fit(X)), ValueError, "exactly 2 features"),
        (lambda: plot.levels(create_bico().fit(X[:, :2]), [0]), ValueError, "depths must be"),
        (lambda: plot.levels(create_streamkm().fit(X[:, :2])), ValueError, "BICO or Birch model"),
    ],
)
def test_invalid_input_raises_and_creates_no_figure(call, error, message):
    with pytest.raises(error, match=message):
        call()
    assert not pyplot.get_fignums()


def test_plots_subsample_above_their_limits(monkeypatch):
    monkeypatch.setattr(scatter, "_MAX_POINTS", 50)
    monkeypatch.setattr(scatter, "_MAX_CENTERS", 99)
    monkeypatch.setattr(charts, "_MAX_BARS", 25)
    coreset = Coreset(X, np.where(np.arange(len(X)) < 50, 1e9, 1), np.zeros(len(X)))
    ax = plot.coreset(coreset, X[:100])
    assert sum(len(markers.get_offsets()) for markers in ax.collections) == 50
    assert ax.get_title("left").startswith("50 of 2,500 CFs")
    bars = plot.clusters(coreset, X[:100])[0].collections[0].get_paths()
    weight_fractions = (
        np.sort(np.bincount(coreset.nearest(X[:100])[0], coreset.weights))[::-1] / coreset.weights.sum()
    )
    np.testing.assert_allclose([bar.vertices[:, 1].max() for bar in bars], weight_fractions[::4])
