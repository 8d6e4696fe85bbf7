"""Line and bar charts: the ingest history, the cost curve and the cluster sizes."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from gpu_birch.coreset import elbow
from gpu_birch.coreset.protocol import CoresetLike
from gpu_birch.plot import common

_RATE_BIN_COUNT = 40
_MAX_BARS = 4000  # More bars would be narrower than a pixel.
_LOG_SCALE_RATIO = 30  # The y axis is logarithmic if max / min exceeds this ratio.
_REFERENCE_LINE_STYLE: dict[str, Any] = {"color": common.NEUTRAL_COLOR, "linestyle": "dashed", "linewidth": 1}


def history(model: Any, *, ax: Any = None) -> np.ndarray:
    """Plot the CF count, the threshold and the ingest rate against the number of rows seen.

    Rows added by `merge` are interpolated linearly and have no rate.

    Parameters
    ----------
    model : fitted model
    ax : sequence of three matplotlib.axes.Axes, optional

    Returns
    -------
    ndarray of three matplotlib.axes.Axes
    """
    entries, description = common.check_model(model).history_, model.summary()
    row_counts, cf_counts, thresholds, seconds = np.vstack([np.zeros(4), entries]).T
    size_ax, threshold_ax, rate_ax = axes = common.prepare_stacked_axes(ax, 3, (6.4, 5.4))
    marker = "o" if len(row_counts) < 30 else ""
    line_style: dict[str, Any] = {"color": common.ACCENT_COLOR, "marker": marker, "markersize": 3}

    size_ax.plot(row_counts, cf_counts, **line_style)
    if budget := description["budget"]:
        size_ax.axhline(budget, **_REFERENCE_LINE_STYLE)
        size_ax.text(
            0.01, budget, "budget", va="bottom", fontsize="small", transform=size_ax.get_yaxis_transform()
        )
    size_ax.set_ylim(0, 1.2 * max(budget or 1, cf_counts.max()))
    size_ax.set_ylabel("CFs")

    if (is_positive := thresholds > 0).any():
        threshold_ax.plot(row_counts[is_positive], thresholds[is_positive], **line_style)
        _set_y_scale(threshold_ax, thresholds[is_positive])
    else:
        has_threshold = description["threshold"] is not None
        message = "0: every distinct row is retained" if has_threshold else "this algorithm has none"
        threshold_ax.text(0.5, 0.5, message, ha="center", va="center", transform=threshold_ax.transAxes)
        threshold_ax.set_yticks([])
    threshold_ax.set_ylabel("threshold")

    rates, bin_edges = _compute_ingest_rates(row_counts, seconds)
    rate_ax.stairs(rates, bin_edges, baseline=None, color=common.ACCENT_COLOR, linewidth=1.5)
    rate_ax.set_ylim(bottom=0)
    rate_ax.yaxis.set_major_formatter(EngFormatter())
    rate_ax.set(xlabel="rows seen", ylabel="rows per second")
    for subplot in axes:
        subplot.set_xlim(0, 1.02 * max(row_counts[-1], 1))
        _set_integer_ticks(subplot)
        subplot.xaxis.set_major_formatter(EngFormatter())
        common.add_grid(subplot)
    size_ax.set_title("Ingest history", loc="left")
    return axes


def _compute_ingest_rates(row_counts: np.ndarray, seconds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return rows per second (n_bins,) and bin edges (n_bins + 1,) from two cumulative arrays.

    History entries are binned because a single one is too short to time accurately.
    """
    durations = np.diff(seconds)
    timed_row_counts = np.append(0, np.cumsum(np.diff(row_counts) * (durations > 0)))
    edges = row_counts.searchsorted(np.linspace(0, row_counts[-1], _RATE_BIN_COUNT + 1))
    untimed_indices = np.flatnonzero(durations <= 0)
    edges = np.unique(np.concatenate([edges, untimed_indices, untimed_indices + 1]))
    durations, bin_row_counts = np.diff(seconds[edges]), np.diff(timed_row_counts[edges])
    rates = np.divide(bin_row_counts, durations, out=np.full(len(durations), np.nan), where=durations > 0)
    return rates, row_counts[edges]


def cost_curve(source: Any, ks: Iterable[int] | None = None, *, ax: Axes | None = None) -> Axes:
    """Plot the cost against the number of clusters, using only the coreset.

    The costs come from `Coreset.cost_curve`. A dashed line marks the model's `n_clusters`, and a ring marks
    the elbow that `Coreset.suggest_k` finds, if any.

    Parameters
    ----------
    source : fitted model or Coreset
    ks : iterable of int, optional
        By default from 1 to `max(2 * n_clusters, 30)`.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes
    """
    coreset = common.get_coreset(source)
    if ks is None:
        return plot_sampled_cost_curve(coreset, elbow.get_default_max_k(coreset), ax)
    ks = np.unique(list(ks))
    return _plot_costs(coreset, ks, coreset.cost_curve(ks, random_state=0), ax)


def plot_sampled_cost_curve(coreset: CoresetLike, max_k: int, ax: Axes | None) -> Axes:
    return _plot_costs(coreset, *elbow.sample_cost_curve(coreset, max_k, random_state=0), ax)


def _plot_costs(coreset: CoresetLike, ks: np.ndarray, costs: np.ndarray, ax: Axes | None) -> Axes:
    model_k, elbow_k = coreset.description.get("n_clusters") or 0, elbow.find_elbow(coreset, ks, costs)
    ax = common.prepare_axes(ax, (6.4, 3.6))
    ax.plot(ks, costs, color=common.ACCENT_COLOR, marker="o", markersize=3)
    if ks[0] <= model_k <= ks[-1]:
        ax.axvline(model_k, label=f"the model's k = {model_k:,}", **_REFERENCE_LINE_STYLE)
    if elbow_k:
        ring_style: dict[str, Any] = {"markersize": 11, "fillstyle": "none", "markeredgewidth": 2}
        label = f"elbow at k = {elbow_k:,}"
        ax.plot(elbow_k, costs[ks == elbow_k], "o", color=common.COLORS[3], label=label, **ring_style)
    if len(ax.get_legend_handles_labels()[0]):
        ax.legend(edgecolor="none")
    _set_y_scale(ax, costs)
    _set_integer_ticks(ax)
    ax.set(xlabel="clusters", ylabel="cost")
    ax.set_title("Cost against k" if elbow_k else f"No clear elbow up to k = {ks[-1]:,}", loc="left")
    common.add_grid(ax)
    return ax


def clusters(source: Any, centers: Any = None, *, ax: Any = None) -> np.ndarray:
    """Plot each cluster's fraction of the total weight and its radius, in descending order of weight.

    Above 4,000 clusters, the sorted clusters are subsampled with a constant stride.

    Parameters
    ----------
    source : fitted model or Coreset
    centers : array-like of shape (k, n_features), optional
        By default the model's centers. Required if `source` is a Coreset.
    ax : sequence of two matplotlib.axes.Axes, optional

    Returns
    -------
    ndarray of two matplotlib.axes.Axes
    """
    if (clustering := common.get_clustering(source, centers)) is None:
        raise ValueError("centers is required if source is a Coreset, got None. Pass source.cluster(k).")
    table, k = clustering.to_table(), len(clustering.centers)
    order, is_labeled = np.argsort(-table.weight, kind="stable"), k <= common.MAX_LABELED_CLUSTERS

    weight_ax, radius_ax = axes = common.prepare_stacked_axes(ax, 2, (6.4, 4.2))
    stride = -(-k // _MAX_BARS)
    order, half_width = order[::stride], 0.4 if is_labeled else stride / 2
    vertex_xs = np.arange(1, k + 1, stride)[:, None] + np.array([-1, -1, 1, 1]) * half_width
    labels = clustering.labels[order]
    colors = common.get_label_colors(labels)
    for subplot, values in zip(axes, (table.share, np.nan_to_num(table.radius)), strict=True):
        # Use one PolyCollection, because `Axes.bar` takes seconds for thousands of bars.
        vertices = np.dstack([vertex_xs, np.outer(values[order], [0, 1, 1, 0])])
        subplot.add_collection(
            PolyCollection(list(vertices), facecolor=colors, linewidth=0, antialiased=is_labeled)
        )
        subplot.set(xlim=(0.3, k + 0.7), ylim=(0, 1.05 * values[order].max() or 1))
        if is_labeled:
            subplot.set_xticks(np.arange(1, k + 1), map(str, labels), fontsize="x-small" if k > 24 else None)
        common.add_grid(subplot)
    weight_ax.yaxis.set_major_formatter(PercentFormatter(1))
    weight_ax.set_ylabel("share of weight")
    weight_ax.set_title("Cluster sizes and radii", loc="left")
    radius_ax.set_ylabel("mean of 1 − cos" if clustering.coreset.metric == "cosine" else "radius")
    radius_ax.set_xlabel("cluster, largest first" if is_labeled else "rank by weight")
    return axes


def _set_integer_ticks(ax: Axes) -> None:
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))


def _set_y_scale(ax: Axes, values: np.ndarray) -> None:
    """Use a log axis or a linear axis from 0. Starting at `values.min()` would exaggerate small changes."""
    if 0 < _LOG_SCALE_RATIO * values.min() < values.max():
        ax.set_yscale("log")
    else:
        ax.set_ylim(0, 1.08 * values.max() or 1)
