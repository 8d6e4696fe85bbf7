"""Scatter plots of the coreset and of the tree nodes in feature space."""

from collections.abc import Callable, Iterable
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import EllipseCollection
from matplotlib.lines import Line2D
from sklearn.utils.extmath import randomized_svd

from gpu_birch.coreset.protocol import CoresetLike
from gpu_birch.coreset.tables import NOISE, get_feature_names
from gpu_birch.host.kmeans.problem import normalize_host_rows
from gpu_birch.host.scaling import apply_scale
from gpu_birch.plot import common

_MARKERS = "os^DvX"  # Five markers x seven colors distinguish 35 clusters. The last marker is for noise.
_LEVEL_COLORS = common.COLORS[:-1]  # Gray is reserved for the CFs.
_LINE_STYLES = ("solid", "dashed", "dotted")  # One for each cycle through `_LEVEL_COLORS`.
_TOTAL_MARKER_AREA, _MAX_MARKER_AREA = 22_000, 300  # In square points.
_MAX_DEFAULT_CIRCLES = 1200
_MIN_RELATIVE_RADIUS = 0.005  # Fraction of the data's extent below which a node is drawn as a fixed ring.
_MAX_VECTOR_MARKERS = 1000  # More markers are rasterized to limit the size of SVG and PDF files.
_MAX_POINTS, _MAX_CENTERS = 50_000, 5000  # More markers are slow to render and overlap.


def coreset(source: Any, centers: Any = None, *, ax: Axes | None = None) -> Axes:
    """Plot each CF as a marker whose area is its weight and whose color and shape identify its cluster.

    With more than two features, the axes are the first two principal components of the weighted CFs.
    At most 50,000 CFs are plotted, sampled by weight. Centers are omitted if there are more than 5,000.

    Parameters
    ----------
    source : fitted model or Coreset
    centers : array-like of shape (k, n_features), optional
        By default the model's centers. Without centers, a Coreset is plotted in one color.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes
    """
    clustering = common.get_clustering(source, centers)
    cfs: CoresetLike
    if clustering is None:
        cfs = common.get_coreset(source)
        labels = np.zeros(len(cfs), int)
    else:
        cfs, center_indices = clustering.coreset, clustering.center_indices
        labels = np.where(center_indices == NOISE, NOISE, clustering.labels[center_indices])
    sample = common.sample_by_weight(cfs.weights, _MAX_POINTS)
    points, weights, labels = cfs.points[sample], cfs.weights[sample], labels[sample]
    project_points, axis_labels = _fit_projection(cfs, sample)
    positions, areas = project_points(points), _compute_marker_areas(weights)
    if points.shape[1] == 1:
        positions[:, 1] = weights

    ax = common.prepare_axes(ax)
    order = np.argsort(-weights)
    marker_ids = np.where(labels == NOISE, NOISE, labels // len(common.COLORS) % (len(_MARKERS) - 1))[order]
    for marker_id in np.unique(marker_ids):
        indices = order[marker_ids == marker_id]
        ax.scatter(
            positions[indices, 0],
            positions[indices, 1],
            s=areas[indices],
            c=common.get_label_colors(labels[indices]),
            marker=_MARKERS[marker_id],
            alpha=0.8,
            linewidths=0,
            rasterized=len(cfs) > _MAX_VECTOR_MARKERS,
        )
    if clustering is not None and len(clustering.centers) <= _MAX_CENTERS:
        centers = clustering.centers
        if cfs.metric == "cosine":  # CF centroids have norm < 1, so scale the unit centers to match.
            centers = (
                normalize_host_rows(centers) * (1 - np.nan_to_num(clustering.to_table().radius))[:, None]
            )
        _plot_centers(ax, project_points(centers), clustering.labels)
    if cfs.points.shape[1] > 2:  # An equal aspect ratio shows the relative variance of the components.
        ax.set_aspect("equal", adjustable="datalim")
    _set_axis_labels(ax, axis_labels)
    count = f"{len(sample):,} of {len(cfs):,}" if len(sample) < len(cfs) else f"{len(cfs):,}"
    ax.set_title(f"{count} CFs, sized by weight", loc="left")
    return ax


def levels(model: Any, depths: Iterable[int] | None = None, *, ax: Axes | None = None) -> Axes:
    """Plot the tree nodes of each level as circles over the coreset. Requires two features.

    A BICO node is centered on its reference point, with the radius beyond which a row creates a sibling.
    A Birch node is centered on its centroid, with the root mean square distance of its rows as the radius.
    A node with a negligible radius, such as any node before the first rebuild, is a ring of fixed size.
    The legend lists the node count and the median radius of each level.

    Parameters
    ----------
    model : fitted BICO or Birch
    depths : iterable of int, optional
        The levels to plot; the top level is 1. By default up to four levels, fewer if they have many nodes.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes
    """
    cfs = common.get_coreset(common.check_model(model))
    if cfs.points.shape[1] != 2:
        raise ValueError(f"model must have exactly 2 features to plot its levels, got {cfs.points.shape[1]}.")
    nodes = model._copy_tree_levels()
    all_depths = range(1, int(nodes.levels.max()) + 1)
    level_count = np.searchsorted(np.bincount(nodes.levels)[1:].cumsum(), _MAX_DEFAULT_CIRCLES, side="right")
    depths = list(all_depths[: np.clip(level_count, 1, 4)] if depths is None else depths)
    if not depths or any(depth not in all_depths for depth in depths):
        raise ValueError(f"depths must be levels from 1 to {all_depths[-1]}, got {depths}.")

    ax = common.prepare_axes(ax)
    x, y = cfs.points[common.sample_by_weight(cfs.weights, _MAX_POINTS)].T
    ax.scatter(x, y, s=3, color=common.NEUTRAL_COLOR, linewidths=0, rasterized=len(cfs) > _MAX_VECTOR_MARKERS)
    legend_handles, scale = [], np.ones(2) if cfs.scale is None else cfs.scale
    for rank, depth in enumerate(depths):
        centers, radii = nodes.centers[nodes.levels == depth], nodes.radii[nodes.levels == depth]
        cycle, color_index = divmod(depth - 1, len(_LEVEL_COLORS))
        color, line_style = _LEVEL_COLORS[color_index], _LINE_STYLES[cycle % len(_LINE_STYLES)]
        style: dict[str, Any] = {"linewidth": max(1.5 - 0.4 * rank, 0.6), "linestyle": line_style}
        semi_axes = radii[:, None] * scale
        circles = EllipseCollection(
            2 * semi_axes[:, 0],
            2 * semi_axes[:, 1],
            0,
            units="xy",
            offsets=centers,
            offset_transform=ax.transData,
            facecolor="none",
            edgecolor=color,
            zorder=2 - rank / 1000,
            rasterized=len(radii) > _MAX_VECTOR_MARKERS / 10,
            **style,
        )
        ax.add_collection(circles, autolim=False)
        ax.update_datalim(np.concatenate([centers - semi_axes, centers + semi_axes]))
        is_too_small = radii < _MIN_RELATIVE_RADIUS * (np.ptp(cfs.points, axis=0) / scale).max()
        ring_style = {"markersize": max(9 - 2 * rank, 3), "markeredgewidth": style["linewidth"]}
        ax.plot(*centers[is_too_small].T, "o", color=color, fillstyle="none", **ring_style)
        label = f"level {depth}: {len(radii):,}\nradius {np.median(radii):.3g}"
        legend_handles.append(Line2D([], [], color=color, label=label, **style))
    ax.set_aspect(scale[0] / scale[1], adjustable="datalim")
    ax.autoscale_view()
    ax.legend(
        handles=legend_handles, loc="upper left", bbox_to_anchor=(1, 1), fontsize="small", frameon=False
    )
    _set_axis_labels(ax, get_feature_names(cfs))
    ax.set_title(f"{type(model).__name__} tree of depth {all_depths[-1]}", loc="left")
    return ax


def _compute_marker_areas(weights: np.ndarray) -> np.ndarray:
    """Return areas proportional to `weights`, with a lower bound that keeps every marker visible."""
    relative_weights = weights / weights.max()
    min_area = np.clip(_TOTAL_MARKER_AREA / 5 / len(weights), 2, 8)
    max_area = min(_TOTAL_MARKER_AREA / relative_weights.sum(), _MAX_MARKER_AREA)
    return np.maximum(relative_weights * max_area, min_area)


def _fit_projection(
    cfs: CoresetLike, indices: np.ndarray
) -> tuple[Callable[[np.ndarray], np.ndarray], list[str]]:
    """Fit PCA to the CFs at `indices`. Return a function from (n, n_features) to (n, 2), and axis labels."""
    n_features = cfs.points.shape[1]
    if n_features <= 2:
        axis_labels = [*get_feature_names(cfs), "weight"]
        return lambda points: np.pad(points, [(0, 0), (0, 2 - n_features)]), axis_labels
    points = apply_scale(cfs.points[indices], cfs.scale)
    weight_fractions = cfs.weights[indices] / cfs.weights[indices].sum()
    mean = weight_fractions @ points
    deviations = points - mean
    deviations *= np.sqrt(weight_fractions)[:, None]
    norm = np.linalg.norm(deviations)
    components, variance_ratios = np.eye(2, n_features), np.zeros(2)
    if norm and len(points) > 1:
        deviations /= norm
        _, singular_values, components = randomized_svd(
            deviations.astype(np.float32), 2, flip_sign=False, random_state=0
        )
        # A fixed sign convention keeps the orientation stable between plots of a growing stream.
        components *= np.where(components.sum(axis=1, keepdims=True) < 0, -1, 1)
        variance_ratios = singular_values**2
    axis_labels = [
        f"component {i + 1} ({ratio:.0%} of the CFs' variance)" for i, ratio in enumerate(variance_ratios)
    ]
    return lambda points: apply_scale(points, cfs.scale) @ components.T - mean @ components.T, axis_labels


def _plot_centers(ax: Axes, positions: np.ndarray, labels: np.ndarray) -> None:
    foreground, background = _get_theme_colors(ax)
    if len(positions) > common.MAX_LABELED_CLUSTERS:
        area = np.clip(2000 / len(positions), 5, 24)
        xs, ys = positions.T
        ax.scatter(xs, ys, s=area, marker="P", color=foreground, edgecolor=background, linewidths=0.3)
        return
    ax.update_datalim(positions)
    ax.autoscale_view()
    text_style: dict[str, Any] = {"ha": "center", "va": "center", "color": foreground, "fontsize": "small"}
    for (x, y), label, color in zip(positions, labels, common.get_label_colors(labels), strict=True):
        box = {"boxstyle": "round,pad=0.2", "facecolor": background, "edgecolor": color}
        ax.text(x, y, str(label), bbox=box, clip_on=True, **text_style)


def _get_theme_colors(ax: Axes) -> tuple[Any, Any]:
    """Return the foreground and background colors of `ax`, whose style may differ from `rcParams`."""
    background = mpl.colors.to_rgba(ax.get_facecolor())
    if not background[3]:
        return mpl.rcParams["text.color"], mpl.rcParams["figure.facecolor"]
    return "black" if np.mean(background[:3]) > 0.5 else "white", background


def _set_axis_labels(ax: Axes, labels: list[str]) -> None:
    for axis, label in zip((ax.xaxis, ax.yaxis), labels, strict=False):
        # Dollar signs in a column name must not be parsed as mathtext.
        axis.set_label_text(common.truncate_text(label, 50), parse_math=False, usetex=False)
