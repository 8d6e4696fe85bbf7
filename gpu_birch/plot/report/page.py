"""Renders the report's HTML template."""

import base64
import hashlib
import io
from collections.abc import Callable, Sequence
from importlib.resources import files
from typing import Any

import jinja2
import matplotlib.style
import numpy as np
from bokeh.resources import Resources
from matplotlib.figure import Figure

from gpu_birch.coreset import elbow, formatting
from gpu_birch.coreset.changes import ChangeTable
from gpu_birch.coreset.html_repr import render_field_table
from gpu_birch.coreset.model_protocol import ModelLike
from gpu_birch.coreset.profiles import compute_profiles
from gpu_birch.coreset.protocol import CoresetLike
from gpu_birch.coreset.tables import Clustering, get_feature_names
from gpu_birch.plot import charts, common
from gpu_birch.plot.report.groups import compute_group_labels, nest_panels
from gpu_birch.plot.report.layout import compute_layout
from gpu_birch.plot.report.map_figure import build_map_item
from gpu_birch.plot.report.panels import ClusterPanel, RowSummary, build_panels

MAX_CLUSTERS = 1000
_MAX_COMPARED_COLUMNS, _MAX_CELLS = 50, 12_000  # Limits of the table of centers.
_MAX_CURVE_WORK = 1.5e9  # CFs x features x max_k; about one second.
_MIN_CURVE_K = 12

# Placeholder colors, which page.css overrides with the colors of the browser's theme.
_FOREGROUND, _BACKGROUND = "#010203", "#fefdfc"
_CHART_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "gpu_birch",
    "figure.facecolor": "none",
    "axes.facecolor": _BACKGROUND,
    **dict.fromkeys(
        ["text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"], _FOREGROUND
    ),
}
_CHART_WIDTH_INCHES = 4.0  # At this width, chart text is 12 pixels high on a phone.


def render_page(
    model: ModelLike,
    clustering: Clustering,
    title: str,
    notices: Sequence[str],
    read_rows: Callable[[np.ndarray], RowSummary] | None,
    changes: ChangeTable | None,
) -> str:
    """Render the page. `read_rows` takes the displayed center indices. Without it the page has no rows."""
    changed_labels = changes.label[changes.status != "stable"].tolist() if changes else []
    coreset, profiles = clustering.coreset, compute_profiles(clustering, MAX_CLUSTERS, changed_labels)
    center_indices = np.array([profile.center_index for profile in profiles.largest])
    examples, word_counts, previous_keywords = read_rows(center_indices) if read_rows else (None, None, {})
    cluster_keywords = word_counts.find_keywords() if word_counts else [""] * len(clustering.labels)
    keywords = dict(zip(clustering.labels.tolist(), cluster_keywords, strict=True))
    records = changes.add_keywords(keywords, previous_keywords).to_records() if changes else []
    layout, group_labels = (
        compute_layout(clustering, center_indices),
        compute_group_labels(clustering, center_indices),
    )
    color_indices = group_labels[0] if group_labels else clustering.labels[center_indices]
    changes_by_label = {record["label"]: record for record in records}
    panels = build_panels(profiles, coreset.scale, color_indices, examples, keywords, changes_by_label)
    texts = {
        "color": [panel.color for panel in panels],
        "title": [f"Cluster {panel.profile.label}: {panel.size_text}" for panel in panels],
        "description": [common.truncate_text(panel.name, 90) for panel in panels],
        "annotation": [panel.annotation for panel in panels],
        "status": [panel.status for panel in panels],
    }
    size_unit = "rows" if profiles.weights_are_row_counts else "weight"
    axis_labels = [common.truncate_text(name, 50) for name in [*get_feature_names(coreset)[:2], size_unit]]
    fields = formatting.format_summary_fields(coreset.description) | formatting.format_cost_field(clustering)
    scripts = [*Resources("inline", components=["bokeh"]).js_raw, _read_resource("page.js")]
    return _load_template().render(
        title=title,
        headline=formatting.format_headline(coreset.description, profiles),
        warnings=[*notices, *filter(None, [profiles.warning])],
        panels=panels,
        nodes=nest_panels(panels, group_labels, word_counts),
        is_grouped=bool(group_labels),
        change_counts=changes and changes.format_counts(),
        changes=[record for record in records if record["status"] != "stable"][:MAX_CLUSTERS],
        names={panel.profile.label: panel.name for panel in panels},
        columns=profiles.columns,
        compared_columns=_select_compared_columns(panels),
        has_rows=read_rows is not None,
        weights_are_row_counts=profiles.weights_are_row_counts,
        is_cosine=coreset.metric == "cosine",
        is_scaled=coreset.scale is not None,
        layout=layout,
        map_item=build_map_item(layout, profiles.weights[center_indices], texts, axis_labels),
        cost_curve=_render_cost_curve(coreset),
        history=_render_svg(lambda ax: charts.history(model, ax=ax), 3, 4),
        field_table=render_field_table({"Model": formatting.format_estimator(model)} | fields),
        scripts=scripts,
        script_hashes=" ".join(map(_hash_script, scripts)),
    )


def _render_cost_curve(coreset: CoresetLike) -> str | None:
    """Render the cost curve up to the k that `_MAX_CURVE_WORK` allows. Return None if that k is too small."""
    if (k_limit := int(_MAX_CURVE_WORK / coreset.points.size)) < _MIN_CURVE_K:
        return None
    max_k = min(elbow.get_default_max_k(coreset), k_limit)
    return _render_svg(lambda ax: charts.plot_sampled_cost_curve(coreset, max_k, ax), 1, 2.7)


def _select_compared_columns(panels: list[ClusterPanel]) -> list[int]:
    z_scores = [panel.profile.z_scores for panel in panels if not panel.is_redacted]
    if not z_scores:
        return []
    order = np.argsort(-np.ptp(z_scores, axis=0), kind="stable")
    return sorted(order[: min(_MAX_COMPARED_COLUMNS, _MAX_CELLS // len(z_scores))].tolist())


def _render_svg(draw_chart: Callable[[Any], Any], n_axes: int, height: float) -> str:
    buffer = io.StringIO()
    with matplotlib.style.context(["default", _CHART_STYLE]):
        figure = Figure(figsize=(_CHART_WIDTH_INCHES, height), layout="constrained")
        draw_chart(figure.subplots(n_axes, sharex=True))
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    svg = buffer.getvalue()
    return svg[svg.index("<svg") :]


def _format_cell_color(z_score: float) -> str:
    return f"{common.COLORS[int(z_score > 0)]}{int(70 * min(abs(z_score), 2)):02x}"


def _hash_script(script: str) -> str:
    """Return the Content-Security-Policy source expression that allows `script` to run."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"


def _read_resource(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")


def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_read_resource),
        autoescape=True,
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.policies["json.dumps_kwargs"] = {"ensure_ascii": False}  # Bokeh requires unsorted keys.
    environment.filters |= {
        "format_number": formatting.format_number,
        "format_percent": formatting.format_percent,
        "format_color": _format_cell_color,
    }
    return environment.get_template("page.html")
