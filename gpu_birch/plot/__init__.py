"""Plots of a model or a coreset. Each function draws on `ax`, or on a new figure, and returns the axes.

Text and lines follow matplotlib's style, and the data colors work on light and dark backgrounds.
"""

try:
    import matplotlib  # noqa: F401
except ImportError as error:
    raise ImportError(f'{error}; install the "plot" extra of gpu_birch') from error

from gpu_birch.plot.charts import clusters, cost_curve, history
from gpu_birch.plot.scatter import coreset, levels

__all__ = ["clusters", "coreset", "cost_curve", "history", "levels"]
