"""The report's map as a Bokeh figure. page.js looks up its models by `name`."""

from typing import Any

import numpy as np
from bokeh import models
from bokeh.embed import json_item
from bokeh.plotting import figure

from gpu_birch.plot.report.layout import Layout

_TOTAL_CENTER_AREA, _TOTAL_POINT_AREA = 70_000, 45_000  # In square pixels.
_TOOLTIP = '<div style="max-width: 16rem"><b>@title</b><br>@description</div>'  # Bokeh escapes the values.


def build_map_item(
    layout: Layout, weights: np.ndarray, texts: dict[str, list[str]], axis_labels: list[str]
) -> Any:
    """Return the figure as a Bokeh JSON item.

    `weights` and each list in `texts` (`color`, `title`, `description`, `annotation`, `status`) are
    indexed by rank.
    """
    n_points, n_clusters = len(layout.points), len(layout.centers)
    positions = np.concatenate([layout.points, layout.centers])
    ranks = np.concatenate([layout.point_ranks, np.arange(n_clusters)])
    center_sizes = (
        np.full(n_clusters, 12) if n_points else _compute_diameters(weights, _TOTAL_CENTER_AREA, 6, 40)
    )
    point_sizes = _compute_diameters(layout.point_weights, _TOTAL_POINT_AREA, 4, 12)
    markers = {
        "x": positions[:, 0],
        "y": positions[:, 1],
        "rank": ranks.astype(np.int32),
        "size": np.concatenate([point_sizes, center_sizes]).round(1),
        **{name: [texts[name][rank] for rank in ranks] for name in ("color", "title", "description")},
        "annotation": [""] * n_points + texts["annotation"],
    }

    lower, upper = positions.min(axis=0), positions.max(axis=0)
    margin = np.where(upper > lower, 0.07 * (upper - lower), 1)
    x_range, y_range = map(models.Range1d, lower - margin, upper + margin)
    # Bokeh's type hints reject documented values.
    chart: Any = figure(name="map", x_range=x_range, y_range=y_range, tools=[], sizing_mode="stretch_both")
    scatter = chart.scatter(
        source=models.ColumnDataSource(markers, name="markers"),
        size="size",
        fill_color="color",
        line_color=None,
        fill_alpha=0.7,
        selection_fill_alpha=1,
        nonselection_fill_alpha=0.25,
    )
    changed = np.flatnonzero([bool(status) for status in texts["status"]])
    rings = {
        "x": layout.centers[changed, 0],
        "y": layout.centers[changed, 1],
        "size": center_sizes[changed] + 6,
    }
    chart.scatter(
        source=models.ColumnDataSource(rings),
        name="ring_renderer",
        size="size",
        fill_color=None,
        line_width=2,
    )
    chart.text(
        source=models.ColumnDataSource({"x": [], "y": [], "text": []}, name="annotations"),
        name="annotation_renderer",
        anchor="center",
        y_offset=-15,
        text_font_size="12px",
        padding=(3, 1),
        border_radius=3,
        background_fill_alpha=0.8,
    )

    wheel_zoom = models.WheelZoomTool()
    chart.add_tools(
        models.PanTool(), wheel_zoom, models.ZoomInTool(), models.ZoomOutTool(), models.ResetTool()
    )
    chart.add_tools(
        models.TapTool(renderers=[scatter], mode="replace", visible=False),
        models.HoverTool(
            renderers=[scatter], tooltips=_TOOLTIP, limit=1, attachment="vertical", visible=False
        ),
    )
    chart.toolbar.update(active_scroll=wheel_zoom, logo=None)
    chart.update(
        toolbar_location="above", background_fill_color=None, border_fill_color=None, outline_line_color=None
    )
    chart.grid.visible, chart.axis.visible = False, layout.has_axes
    for axis, name in zip(chart.axis, axis_labels, strict=False):
        axis.update(axis_label=models.PlainText(text=name), axis_label_text_font_style="normal")
        axis.update(major_label_text_font_size="12px", minor_tick_line_color=None)
        axis.formatter.power_limit_high, axis.major_label_policy = 9, models.NoOverlap()
    return json_item(chart)


def _compute_diameters(
    weights: np.ndarray, total_area: float, min_size: float, max_size: float
) -> np.ndarray:
    return np.clip(np.sqrt(total_area * weights / (weights.sum() or 1)), min_size, max_size)
