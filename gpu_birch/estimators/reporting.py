"""Collects the inputs of the report and of the notebook representation from a model and its data."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from html import escape
from typing import Any, Protocol

import numpy as np

from gpu_birch.coreset import html_repr
from gpu_birch.coreset.changes.table import NO_LABEL
from gpu_birch.coreset.formatting import format_estimator, format_summary_fields
from gpu_birch.coreset.model_protocol import ModelLike
from gpu_birch.coreset.tables import Clustering, build_cluster_frame
from gpu_birch.estimators.comparison import check_comparable, compute_changes
from gpu_birch.estimators.named_rows import NamedRows, WordCounter, find_keywords, read_named_rows, read_texts
from gpu_birch.estimators.nearest_rows import NearestRowSearch
from gpu_birch.estimators.snapshots import copy_sampled_rows
from gpu_birch.estimators.stream import Stream
from gpu_birch.host.assignment import Assigner, Solution
from gpu_birch.io.model_file.exclusions import format_exclusions
from gpu_birch.io.model_file.provenance import Provenance
from gpu_birch.io.output.atomic import open_atomic_writer

_N_EXAMPLES = 5


class ReportedModel(ModelLike, Protocol):
    """The estimator interface that this module uses."""

    device: str
    notes_: dict[str, Any]
    provenance_: Provenance

    @property
    def cluster_centers_(self) -> np.ndarray: ...

    def _get_solution(self) -> Solution: ...

    def _check_input(self, X: Any) -> Any: ...


@dataclass(frozen=True, repr=False)
class Report:
    """An HTML page, which a notebook renders in an iframe."""

    html: str

    def _repr_html_(self) -> str:
        attributes = 'sandbox="allow-scripts" style="width:100%;height:46rem;border:0"'
        return f'<div><iframe {attributes} srcdoc="{escape(self.html)}"></iframe></div>'


def create_cluster_table(model: ReportedModel, X: Any, texts: Any) -> Any:
    """Implement an estimator's `cluster_table`."""
    chunks = read_texts(X, texts, model._check_input)
    frame = build_cluster_frame(model._build_clustering())
    return (
        frame if chunks is None else frame.assign(keywords=list(find_keywords([model], chunks)[0].values()))
    )


def create_report(
    model: ReportedModel, path: Any, X: Any, ids: Any, texts: Any = None, previous: Any = None
) -> Report | None:
    """Implement an estimator's `report`."""
    if not isinstance(path, str | os.PathLike | None):
        raise TypeError(f"path must be a file path, got {type(path).__name__}. Pass rows as report(X=rows).")
    page = render_report(model, "Clusters", read_named_rows(X, ids, texts, model._check_input), previous)
    if path is None:
        return Report(page)
    permissions = model.provenance_.permissions
    if previous is not None:
        permissions = permissions.intersect(previous.provenance_.permissions)
    with open_atomic_writer(path, permissions) as file:
        file.write(page.encode("utf-8", "replace"))
    return None


def render_report(
    model: ReportedModel, title: str, chunks: Iterable[NamedRows] | None, previous: Any = None
) -> str:
    """Render the report, with examples from `chunks` and the changes since `previous`, if given."""
    from gpu_birch.plot import report  # Requires the "plot" extra.

    changes = None
    if previous is not None:
        check_comparable(previous, model)
        changes = compute_changes(previous, model)
    clustering = model._build_clustering()
    has_removed_clusters = changes is not None and NO_LABEL in changes.label

    def read_rows(center_indices: np.ndarray) -> report.RowSummary:
        counters = list(map(WordCounter, [model, previous] if has_removed_clusters else [model]))
        coreset = clustering.coreset
        assigner = Assigner(clustering.centers[center_indices], coreset.metric == "cosine", coreset.scale)
        search = NearestRowSearch(assigner, model.device, _N_EXAMPLES)
        names: dict[int, tuple[str, bool]] = {}  # Keyed by row index, for the rows in `search.result`.
        for chunk in chunks or ():
            offset = search.row_count
            search.add_rows(chunk.rows)
            indices = search.result.indices.ravel().tolist()
            names = {
                i: names[i] if i < offset else (chunk.get_name(i - offset), chunk.has_ids) for i in indices
            }
            for counter in counters:
                counter.add_rows(chunk)
        if not search.row_count:
            raise ValueError("The input has no rows, expected at least one to select examples from.")
        nearest = search.result
        # The nearest rows of a small cluster may belong to other clusters.
        labels = model._get_solution().predict_labels(np.concatenate(nearest.rows), model.device)
        is_member = labels.reshape(len(center_indices), -1) == clustering.labels[center_indices, None]
        examples = [
            [report.Example(*names[index], row) for index, row in zip(indices[mask], rows[mask], strict=True)]
            for indices, rows, mask in zip(nearest.indices, nearest.rows, is_member, strict=True)
        ]
        previous_keywords = counters[1].find_keywords() if has_removed_clusters else {}
        return report.RowSummary(examples, counters[0].count_words(), previous_keywords)

    notices = format_exclusions(model.notes_)
    return report.render_page(
        model, clustering, title, notices, None if chunks is None else read_rows, changes
    )


def render_model(model: ReportedModel, stream: Stream, is_solved: bool) -> str:
    """Render the notebook representation. It must be fast, and must not change the model's solution."""
    description = model.summary()
    n_cfs, n_features = description["n_cfs"], description["n_features"]
    n_points, k = n_cfs + description.get("n_sampled_rows", 0), description["n_clusters"] or n_cfs
    clustering: Clustering | str
    if not html_repr.is_within_work_limits(n_points * n_features, k, is_solved=is_solved):
        clustering = "The clusters would take too long for a display. Call cluster_table() or report()."
    elif not is_solved:
        clustering = html_repr.solve_preview(model.coreset_, stream.seed)
    else:
        clustering = model._build_clustering() if len(model.cluster_centers_) else "Every row is noise."
    return html_repr.render_overview(
        format_estimator(model),
        format_summary_fields(description),
        clustering,
        format_exclusions(model.notes_),
        is_preview=not is_solved,
        rows=None if isinstance(clustering, str) else copy_sampled_rows(stream).rows,
    )
