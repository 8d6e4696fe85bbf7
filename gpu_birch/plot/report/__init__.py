"""The report: a self-contained HTML page. Requires Bokeh for the map and Jinja for the template."""

try:
    import bokeh  # noqa: F401
except ImportError as error:
    raise ImportError(f'{error}; install the "plot" extra of gpu_birch') from error

from gpu_birch.plot.report.page import render_page
from gpu_birch.plot.report.panels import Example, RowSummary

__all__ = ["Example", "RowSummary", "render_page"]
