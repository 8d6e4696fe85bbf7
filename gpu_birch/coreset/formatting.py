"""Text formatting shared by the notebook representation and the report."""

import math
from collections.abc import Mapping
from inspect import signature
from numbers import Number
from typing import Any

import numpy as np

from gpu_birch.coreset.profiles import ClusterProfiles
from gpu_birch.coreset.tables import Clustering

_MAX_COST_BOUNDS_WORK = 5e9  # Points x features x centers; about one second.


def format_number(value: float) -> str:
    """Format `value` with at least four significant digits, and an exponent only if very large or small."""
    if math.isnan(value):
        return "–"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def format_percent(fraction: float) -> str:
    if 0 < fraction < 1e-4:
        return "under 0.01%"
    return f"{100 * fraction:.3g}%" if fraction >= 0.1 else f"{100 * fraction:.2g}%"


def format_size(weight: float, is_row_count: bool) -> str:
    if not is_row_count:
        return f"weight {format_number(weight)}"
    count = format_number(round(weight) if weight >= 1 else weight)
    return "1 row" if count == "1" else f"{count} rows"


def format_estimator(estimator: Any) -> str:
    """Like `repr`, but elide non-scalar parameters: an array such as `init` may contain input rows."""

    def format_value(value: Any) -> str:
        if isinstance(value, str | Number | np.bool_ | None):
            return repr(value)
        return format_estimator(value) if hasattr(value, "get_params") else "..."

    defaults = {name: repr(item.default) for name, item in signature(type(estimator)).parameters.items()}
    values = {name: format_value(value) for name, value in estimator.get_params(deep=False).items()}
    arguments = [f"{name}={value}" for name, value in values.items() if value != defaults.get(name)]
    return f"{type(estimator).__name__}({', '.join(arguments)})"


def format_summary_fields(description: Mapping[str, Any]) -> dict[str, str]:
    """Map labels to formatted values for the entries of `description`, the result of `model.summary()`."""
    n_rows, n_cfs, budget = description.get("n_samples_seen"), description["n_cfs"], description.get("budget")
    details = [description[key] for key in ("dtype", "metric") if key in description]

    def format_entry(key: str) -> str | None:
        return None if description.get(key) is None else format_number(description[key])

    megabytes = description["memory_bytes"] / 1e6
    fields = {
        "Rows seen": format_entry("n_samples_seen"),
        "Features": f"{description['n_features']:,} ({', '.join(details)})",
        "CFs": f"{n_cfs:,} of {budget:,} ({n_cfs / budget:.0%})" if budget else f"{n_cfs:,}",
        "Rows seen per CF": f"{n_rows / n_cfs:,.1f}" if n_rows and n_cfs else None,
        "Sampled rows": format_entry("n_sampled_rows"),
        "Depth": format_entry("depth"),
        "Threshold": format_entry("threshold"),
        "Rebuilds": format_entry("n_rebuilds"),
        "Buckets": format_entry("n_buckets"),
        "Memory": f"{megabytes:,.1f} MB" if megabytes >= 1 else f"{1000 * megabytes:.1f} kB",
        "Device": description.get("device"),
    }
    return {label: text for label, text in fields.items() if text}


def format_cost_field(clustering: Clustering) -> dict[str, str]:
    """Format the cost bounds, or the cost estimate if bounds are unavailable or exceed the work limit."""
    coreset, centers = clustering.coreset, clustering.centers
    k_label = f"k = {len(centers):,}"
    if not coreset.has_bounds or coreset.points.size * len(centers) > _MAX_COST_BOUNDS_WORK:
        return {f"Cost, {k_label}": f"about {format_number(clustering.to_table().cost.sum())}"}
    lower, upper = map(format_number, coreset.cost_bounds(centers))
    return {f"Cost bounds, {k_label}": upper if lower == upper else f"{lower} to {upper}"}


def format_headline(description: Mapping[str, Any], profiles: ClusterProfiles) -> str:
    weights, n_shown = profiles.weights, len(profiles.largest)
    text = "1 cluster" if len(weights) == 1 else f"{len(weights):,} clusters"
    if "n_samples_seen" in description:
        text += f" in {description['n_samples_seen']:,} rows of {description['n_features']:,} features"
    if len(weights) > 1:
        text += f", from {format_size(weights.max(), profiles.weights_are_row_counts)}"
        text += f" down to {format_size(weights.min(), profiles.weights_are_row_counts)}"
    return text + (f". The {n_shown:,} largest are shown." if n_shown < len(weights) else ".")
