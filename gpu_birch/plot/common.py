"""Colors, axes setup and argument validation shared by the plots."""

from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from sklearn.utils import check_array

from gpu_birch.coreset import Coreset
from gpu_birch.coreset.model_protocol import ModelLike
from gpu_birch.coreset.tables import Clustering

# The colorblind-safe Okabe-Ito palette. Gray replaces its black and yellow, which lack contrast on a dark
# and a light background respectively.
COLORS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#56B4E9", "#CC79A7", "#8C8C8C")
ACCENT_COLOR, NEUTRAL_COLOR = "#2F8FD0", COLORS[-1]
MAX_LABELED_CLUSTERS = 40  # More text labels would overlap.


def truncate_text(text: str, max_length: int) -> str:
    text = " ".join(text[: 4 * max_length].split())
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


def sample_by_weight(weights: np.ndarray, max_count: int) -> np.ndarray:
    """Return at most `max_count` ascending indices, sampled by `weights` without replacement."""
    keys = np.random.default_rng(0).exponential(size=len(weights)) / weights
    if len(keys) <= max_count:
        return np.arange(len(keys))
    return np.sort(np.argpartition(keys, max_count)[:max_count])


def get_label_colors(labels: np.ndarray) -> np.ndarray:
    """Return RGBA colors of shape (len(labels), 4). A label has the same color in every plot."""
    return mpl.colors.to_rgba_array(COLORS)[labels % len(COLORS)]


def prepare_axes(ax: Axes | None, figure_size: tuple[float, float] = (6.4, 4.8)) -> Axes:
    return prepare_stacked_axes(None if ax is None else [ax], 1, figure_size)[0]


def prepare_stacked_axes(axes: Any, count: int, figure_size: tuple[float, float]) -> np.ndarray:
    """Validate and style `count` Axes. If `axes` is None, create them in a new figure."""
    if axes is None:
        from matplotlib import pyplot

        _, axes = pyplot.subplots(count, sharex=True, figsize=figure_size, layout="constrained")
    axes = np.ravel(axes)
    if len(axes) != count or not all(isinstance(ax, Axes) for ax in axes):
        type_names = ", ".join(sorted({type(ax).__name__ for ax in axes}))
        raise ValueError(f"ax must be {count} matplotlib Axes, got {len(axes)} of type {type_names}.")
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
    return axes


def add_grid(ax: Axes) -> None:
    ax.set_axisbelow(True)
    ax.grid(axis="y", color=NEUTRAL_COLOR, alpha=0.25, linewidth=0.6)


def check_model(model: Any, parameter_name: str = "model") -> ModelLike:
    if not hasattr(type(model), "coreset_"):
        raise TypeError(f"{parameter_name} must be a fitted gpu_birch model, got {type(model).__name__}.")
    return model


def get_coreset(source: Any) -> Coreset:
    coreset = source if isinstance(source, Coreset) else check_model(source, "source").coreset_
    if not len(coreset):
        raise ValueError("The coreset has 0 CFs, expected at least 1: every ingested sample_weight was 0.")
    return coreset


def get_clustering(source: Any, centers: Any) -> Clustering | None:
    """Assign the CFs to `centers`, by default the model's. Return None for a Coreset without `centers`."""
    if centers is not None:
        centers = check_array(centers, dtype=np.float64, input_name="centers")
        return Clustering.from_centers(get_coreset(source), centers)
    return None if isinstance(source, Coreset) else check_model(source, "source")._build_clustering()
