import base64
import hashlib
import json
import re
from html.parser import HTMLParser

import pytest

pytest.importorskip("bokeh")

import numpy as np
import pandas as pd
from scipy.cluster.hierarchy import linkage
from sklearn.cluster import DBSCAN, KMeans, MeanShift
from sklearn.datasets import make_blobs

from gpu_birch import BICO, Birch, read_chunks
from gpu_birch.plot.report import layout, page
from tests.estimators.factories import ESTIMATOR_FACTORIES, PARTITIONING_FACTORIES, create_bico

X, TRUE_LABELS = make_blobs([150, 70, 30], 4, center_box=(-30, 30), random_state=0)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.texts, self.scripts = [], [], [], []
        self.feed(html)
        self.text = " ".join(self.texts)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, text):
        (self.scripts if self.cdata_elem == "script" else self.texts).append(text)

    def get_marker_columns(self):
        """Return the columns of the map's ColumnDataSource."""

        def find_entries(node):
            if isinstance(node, dict) and node.get("name") == "markers":
                return [node["data"]["entries"]]
            children = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
            return [entries for child in children for entries in find_entries(child)]

        return dict(find_entries(json.loads(self.scripts[0]))[0])


def test_report_lists_clusters_first_and_is_self_contained(tmp_path):
    model = create_bico(3).fit(pd.DataFrame(X, columns=list("abcd")))
    assert model.report(tmp_path / "r.html") is None
    html = (tmp_path / "r.html").read_text("utf-8")
    report = Page(html)
    expected_texts = ["150 rows (60%)", "70 rows (28%)", "30 rows (12%)", "About the model", "Depth"]
    offsets = [report.text.index(text) for text in expected_texts]
    assert offsets == sorted(offsets)
    assert all(link.startswith("#") for link in report.links)
    for script in report.scripts[1:]:
        assert f"sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}" in html


@pytest.mark.parametrize("convert_input", [lambda X: X, lambda X: np.array_split(X, 100)])
def test_examples_are_the_nearest_rows(convert_input):
    model = create_bico(3).fit(X[:, :2])
    ids = pd.Series([f"id{i}" for i in range(len(X))], index=np.arange(len(X))[::-1])
    expected = model.nearest_rows(X[:, :2]).indices[np.argsort(-model.cluster_table().weight)].ravel()
    for names, pattern in (ids, r"id(\d+)"), (None, r"row (\d+)"):
        texts = Page(model.report(X=convert_input(X[:, :2]), ids=names).html).texts
        actual = [int(match[1]) for text in texts if (match := re.fullmatch(pattern, text))]
        assert list(dict.fromkeys(actual)) == expected.tolist()


def test_examples_use_chunk_ids_and_belong_to_their_cluster(tmp_path):
    frame = pd.DataFrame({"a": [np.nan, 0, 1, 2, 100], "name": ["id0", "id1", "id2", "id3", "id4"]})
    frame.to_csv(path := tmp_path / "x.csv", index=False)
    model = create_bico(2).fit(frame[["a"]].dropna())
    for options, ids in ({"id_column": "name"}, None), ({}, frame.name):
        texts = Page(model.report(X=read_chunks(path, skip_invalid=True, **options), ids=ids).html).texts
        # Each cluster's first example is also its caption.
        assert [text for text in texts if text in set(frame.name)] == [
            "id2",
            "id2",
            "id1",
            "id3",
            "id4",
            "id4",
        ]


@pytest.mark.parametrize(
    ("create_model", "n_features"),
    [(create_bico, 1), (create_bico, 3), *((create_model, 2) for create_model in ESTIMATOR_FACTORIES)],
)
def test_report_contains_no_rows_without_input_data(create_model, n_features):
    outlier = np.array([987_654.0, 876_543.0, 765_432.0])[:n_features]
    rows = np.vstack([1000 * X[:40, :n_features], outlier])
    model = create_model(2).fit(rows)
    positions = np.concatenate(layout.compute_layout(model._build_clustering(), np.arange(2))[:2])
    assert not np.isclose(positions.reshape(-1, 1), rows.ravel(), rtol=1e-7).any()
    without_rows, with_rows = (Page(model.report(X=data).html).text for data in (None, rows))
    assert not re.search(r"987,?65\d", without_rows) and "values are omitted" in without_rows
    assert "987654" in with_rows


@pytest.mark.parametrize(
    ("create_model", "expected"),
    [
        (lambda rows: BICO(2, init=rows), "BICO(init=..., n_clusters=2)"),
        (lambda rows: BICO(2, init=rows.tolist()), "BICO(init=..., n_clusters=2)"),
        (lambda rows: BICO(2, init=pd.DataFrame(rows)), "BICO(init=..., n_clusters=2)"),
        (
            lambda rows: Birch(n_clusters=KMeans(2, init=rows)),
            "Birch(n_clusters=KMeans(init=..., n_clusters=2))",
        ),
        (lambda rows: Birch(n_clusters=MeanShift(seeds=rows)), "Birch(n_clusters=MeanShift(seeds=...))"),
    ],
)
def test_report_omits_rows_passed_as_parameters(create_model, expected):
    rows = np.random.default_rng(0).integers(10**6, 10**7, (40, 2)).astype(float)
    report = Page(create_model(rows[:2]).fit(rows).report().html)
    assert expected in report.texts and "holds no rows" in report.text
    assert not any(f"{value:.0f}" in report.text for value in rows[:2].ravel())


@pytest.mark.parametrize(
    ("half_life", "sample_weight"),
    [(50, None), (None, np.full(len(X), 3.0)), (None, len(X) / 3 / np.bincount(TRUE_LABELS)[TRUE_LABELS])],
    ids=["decayed", "integer weights", "weights that sum to the row count"],
)
def test_weights_are_not_displayed_as_row_counts(half_life, sample_weight):
    model = create_bico(3, half_life=half_life).fit(X[:, :1], sample_weight=sample_weight)
    html = model.report().html
    for output in html, model._repr_html_(), model.coreset_._repr_html_():
        text = Page(output).text
        assert re.findall(r"(\d+) rows", text) == ["250"]  # The number of rows seen.
        assert all(f"weight {weight:.4g}" in text for weight in model.cluster_table().weight)
    chart_json = Page(html).scripts[0]
    assert "rows" not in chart_json and '"text": "weight"' in chart_json


@pytest.mark.parametrize("create_model", PARTITIONING_FACTORIES)
def test_unit_weights_are_displayed_as_row_counts(create_model):
    model = create_model(3, size=20).fit(X).merge(create_model(3, size=20).fit(X[::-1] + 0.1))
    assert "from 300 rows down to 60 rows" in model._repr_html_()


def test_column_names_and_ids_are_escaped():
    names = ["<script>alert(1)</script>", r'"$\x$" & 価格</text><b>']
    frame, text = pd.DataFrame(X[:, :2], columns=names), "</script><i>{{ 1 }}<!--"
    result = create_bico(3).fit(frame).report(X=frame, ids=[text] * len(X))
    report = Page(result.html)
    assert report.tags.count("script") == 4 and "i" not in report.tags
    assert {*names, text} <= {*report.texts}
    assert set(report.get_marker_columns()["description"]) == {text}
    assert Page(result._repr_html_()).tags == ["div", "iframe"]


def test_layout_preserves_the_nearest_center():
    rows, _ = make_blobs(400, 100, centers=8, random_state=0)
    map_layout = layout.compute_layout(BICO(8, random_state=0).fit(rows)._build_clustering(), np.arange(8))
    nearest = np.square(map_layout.points[:, None] - map_layout.centers).sum(axis=2).argmin(axis=1)
    np.testing.assert_array_equal(nearest, map_layout.point_ranks)


def test_layout_of_a_line_segment_has_no_gaps():
    rows = np.linspace(0, 1, 150)[:, None] * [1, 2, 3]
    map_layout = layout.compute_layout(create_bico(3).fit(rows)._build_clustering(), np.arange(3))
    merge_distances = linkage(map_layout.points, "single")[:, 2]
    assert merge_distances.max() < 3 * np.median(merge_distances)


def test_layout_and_examples_apply_scale():
    scale = np.array([1, 1024, 1 / 8, 4])
    unscaled_model, model = create_bico(7).fit(X[:90]), create_bico(7, scale=scale).fit(X[:90] * scale)
    actual, expected = Page(model.report(X=X * scale).html), Page(unscaled_model.report(X=X).html)
    assert actual.get_marker_columns()["x"] == expected.get_marker_columns()["x"]
    for pattern in r"row \d+", r"Nearest clusters:[\d\s]+":
        assert re.findall(pattern, actual.text) == re.findall(pattern, expected.text) != []


def test_report_states_each_truncation(monkeypatch):
    monkeypatch.setattr(page, "MAX_CLUSTERS", 2)
    monkeypatch.setattr(page, "_MAX_COMPARED_COLUMNS", 1)
    monkeypatch.setattr(layout, "_MAX_CLUSTERS_WITH_POINTS", 1)
    monkeypatch.setattr(page, "_MAX_CURVE_WORK", 1)
    report = Page(create_bico(3).fit(X).report(X=X).html)
    assert "too large for a cost curve" in report.text
    assert "The 2 largest are shown" in report.text and "Of 4 columns" in report.text
    assert len(report.get_marker_columns()["annotation"]) == 2


@pytest.mark.parametrize(
    "create_model",
    [
        lambda: create_bico(1).fit(X[:1]),
        lambda: create_bico(1).fit(np.ones((9, 1))),
        lambda: create_bico(2, metric="cosine").fit(X[:2]),
        lambda: Birch(threshold=0.9, n_clusters=DBSCAN(2.5)).fit(X),
    ],
)
def test_degenerate_models_have_one_panel_per_cluster(create_model):
    model = create_model()
    assert Page(model.report().html).text.count("Cluster ") == len(model.cluster_centers_)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"ids": ["a"]}, "it requires X"),
        ({"X": X, "ids": ["a"]}, "1 ids, but X has more"),
        ({"X": X[:1], "ids": ["a", "b"]}, "2 ids, but X has 1"),
        ({"X": X[:, :2]}, "2 features"),
        ({"X": X[:0]}, "no rows"),
    ],
)
def test_invalid_input_writes_no_file(arguments, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        create_bico(3).fit(X).report(tmp_path / "r.html", **arguments)
    assert not list(tmp_path.iterdir())


def test_array_as_path_raises_type_error():
    with pytest.raises(TypeError, match=r"got ndarray\. Pass rows as report\(X="):
        create_bico(3).fit(X).report(X)
