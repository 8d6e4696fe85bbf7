"""The HTML representation of a model or a coreset in a notebook."""

import warnings
from collections.abc import Mapping, Sequence
from html import escape

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from gpu_birch.coreset.formatting import (
    format_cost_field,
    format_headline,
    format_number,
    format_percent,
    format_size,
    format_summary_fields,
)
from gpu_birch.coreset.profiles import (
    N_DISTINCTIVE_FEATURES,
    ClusterProfile,
    ClusterProfiles,
    compute_profiles,
)
from gpu_birch.coreset.protocol import CoresetLike
from gpu_birch.coreset.tables import Clustering
from gpu_birch.host.assignment import Assigner

# Limits in points x features x centers. Each is about one second, so that rendering never blocks a notebook.
_MAX_SOLVE_WORK, _MAX_ASSIGNMENT_WORK = 5e8, 4e10
_COPY_WORK = 200  # Copying a point from the coreset takes as long as computing this many center distances.
_MAX_DISPLAYED_CLUSTERS = 12
_ALIGN_LEFT = 'style="text-align:left"'


def is_within_work_limits(n_values: int, k: int, *, is_solved: bool) -> bool:
    """Return whether `k` clusters of a coreset with `n_values` coordinates are within the work limits."""
    can_solve = is_solved or n_values * k <= _MAX_SOLVE_WORK
    return can_solve and n_values * (k + _COPY_WORK) <= _MAX_ASSIGNMENT_WORK


def render_overview(
    title: str,
    summary_fields: Mapping[str, str],
    clustering: Clustering | str,
    notices: Sequence[str] = (),
    *,
    is_preview: bool,
    rows: np.ndarray | None = None,
) -> str:
    """Render the cluster table, followed by `summary_fields` in a collapsed section.

    A string `clustering` is a message that replaces the table. Examples are selected from `rows`, of shape
    (n_rows, n_features).
    """
    if isinstance(clustering, str):
        paragraphs, table = [clustering, *notices], ""
    else:
        profiles = compute_profiles(clustering, _MAX_DISPLAYED_CLUSTERS)
        headline = format_headline(clustering.coreset.description, profiles)
        if is_preview:
            headline += " They were solved for this display, so they have no labels."
        paragraphs = [headline, profiles.warning or "", *notices]
        if not profiles.columns:
            paragraphs.append("To read each cluster's examples, call report(X=embeddings, ids=texts).")
        table = _render_cluster_table(profiles, _format_examples(clustering, profiles, rows), is_preview)
        summary_fields = {**summary_fields, **format_cost_field(clustering)}
    text = "".join(f"<p>{escape(paragraph)}</p>" for paragraph in paragraphs if paragraph)
    details = f"<details><summary>About the coreset</summary>{render_field_table(summary_fields)}</details>"
    # Without these classes, Jupyter renders text between two dollar signs as a formula.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><code>{escape(title)}</code>{text}{table}{details}</div>'
    )


def solve_preview(coreset: CoresetLike, seed: int) -> Clustering | str:
    """Solve k-means for display only. Return a message if the solve exceeds the work limits or fails."""
    k = coreset.description.get("n_clusters")
    if not k or len(coreset) < k:
        return "There are no clusters yet."
    if not is_within_work_limits(coreset.finest.points.size, k, is_solved=False):
        return f"Solving for n_clusters={k} would take too long for a display."
    try:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            return Clustering.from_centers(coreset, coreset.cluster(k, seed))
    except ValueError as error:
        return str(error)


def render_coreset(coreset: CoresetLike) -> str:
    n_bytes = sum(
        part.points.nbytes + part.weights.nbytes + part.sse.nbytes for part in {coreset, coreset.finest}
    )
    description = coreset.description | {
        "n_cfs": len(coreset),
        "n_features": coreset.points.shape[1],
        "metric": coreset.metric,
        "memory_bytes": n_bytes,
    }
    fields = {"Weight": format_number(coreset.weights.sum())} | format_summary_fields(description)
    return render_overview(repr(coreset), fields, solve_preview(coreset, seed=0), is_preview=True)


def render_field_table(fields: Mapping[str, str]) -> str:
    """Render a table of labels and values. It sets no colors, so it works in any theme."""
    rows = (
        f"<tr><th {_ALIGN_LEFT}>{escape(label)}</th><td {_ALIGN_LEFT}>{escape(text)}</td></tr>"
        for label, text in fields.items()
    )
    return f"<table><tbody>{''.join(rows)}</tbody></table>"


def _format_examples(clustering: Clustering, profiles: ClusterProfiles, rows: np.ndarray | None) -> list[str]:
    """For each cluster, format the distinctive features of the member of `rows` nearest to its center."""
    are_normalized = clustering.coreset.metric == "cosine"
    if rows is None or not len(rows) or are_normalized or not profiles.columns:
        return []
    labels, costs = Assigner(clustering.centers, False, clustering.coreset.scale).find_nearest_center(
        rows, "cpu"
    )

    def format_example(profile: ClusterProfile) -> str:
        if not len(member_indices := np.flatnonzero(labels == profile.center_index)):
            return ""
        row, columns = rows[member_indices[costs[member_indices].argmin()]], profiles.columns
        return ", ".join(
            f"{columns[i].name} {columns[i].format_exact(row[i])}"
            for i in profile.find_distinctive_features(N_DISTINCTIVE_FEATURES)
        )

    return list(map(format_example, profiles.largest))


def _render_cluster_table(profiles: ClusterProfiles, examples: list[str], is_preview: bool) -> str:
    largest = profiles.largest
    columns = {
        "cluster": [] if is_preview else [str(profile.label) for profile in largest],
        "size": [format_size(profile.weight, profiles.weights_are_row_counts) for profile in largest],
        "share": [format_percent(profile.weight_fraction) for profile in largest],
        "radius": [format_number(profile.radius) for profile in largest],
        "distinctive features": [profile.format_features(profiles.columns) for profile in largest],
        "example row": examples,
    }
    columns = {name: cells for name, cells in columns.items() if any(cells)}
    header = "".join(f"<th {_ALIGN_LEFT}>{name}</th>" for name in columns)
    rows = (
        "".join(f"<td {_ALIGN_LEFT}>{escape(cell)}</td>" for cell in row)
        for row in zip(*columns.values(), strict=True)
    )
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    return f"<table><thead><tr>{header}</tr></thead><tbody>{body}</tbody></table>"
