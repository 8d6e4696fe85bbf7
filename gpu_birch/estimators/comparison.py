"""`compare_models`, and the snapshots of estimators that it compares."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from gpu_birch.coreset.changes import ChangeTable, ModelSnapshot, compare_snapshots
from gpu_birch.coreset.changes.table import NO_LABEL
from gpu_birch.estimators.inputs import check_feature_names
from gpu_birch.estimators.named_rows import NamedRows, find_keywords, read_texts
from gpu_birch.estimators.snapshots import copy_snapshot_points, list_cluster_labels
from gpu_birch.estimators.stateful import StatefulEstimator
from gpu_birch.host.assignment import Assigner, Solution


def compare_models(old: Any, new: Any, X: Any = None, *, texts: Any = None) -> Any:
    """Find the clusters that are new, removed or significantly different. Requires pandas.

    Clusters are matched by the data that they cover, so the models may differ in their labels and in
    `n_clusters`. If `new` is a later snapshot of the stream of `old`, the rows added since are compared
    with the earlier ones.

    Parameters
    ----------
    old, new : fitted models with a coreset, the same features and the same metric
        To keep a snapshot of a model, use `copy.deepcopy` or `save`.
    X : array-like of shape (n_samples, n_features), or an iterable of chunks, optional
    texts : sequence of str, or True, optional
        The text of each row of `X`, from which the column `keywords` is computed. True selects the ids
        from `read_chunks(id_column=...)`.

    Returns
    -------
    DataFrame
        One row for each cluster of `new` and each removed cluster, with the changes first: `label`,
        `previous_label`, `status` ("new", "removed", "grown", "shrunk", "moved" or "stable"),
        `previous_share`, `share`, `added_share` and `shift`.

    Examples
    --------
    >>> import copy
    >>> from gpu_birch import BICO
    >>> rows = np.random.default_rng(0).normal(size=(2000, 2)) + np.tile([[0], [20]], (1000, 1))
    >>> old = BICO(n_clusters=2, random_state=0).fit(rows[:1000])
    >>> new = copy.deepcopy(old).partial_fit(rows[1000::2])
    >>> sorted(compare_models(old, new).status)
    ['grown', 'shrunk']
    """
    check_comparable(old, new)
    return compute_changes(old, new, read_texts(X, texts, new._check_input)).to_frame()


def compute_changes(old: Any, new: Any, chunks: Iterable[NamedRows] | None = None) -> ChangeTable:
    """Compare two models that passed `check_comparable`, with keywords unless `chunks` is None."""
    table = compare_snapshots(*(take_snapshot(model, model._get_solution()) for model in (old, new)))
    if chunks is None:
        return table
    keywords, *previous_keywords = find_keywords([new, old] if NO_LABEL in table.label else [new], chunks)
    return table.add_keywords(keywords, *previous_keywords)


def check_comparable(old: Any, new: Any) -> None:
    for name, model in ("old", old), ("new", new):
        if not isinstance(model, StatefulEstimator):
            raise TypeError(f"{name} must be a fitted gpu_birch model, got {type(model).__name__}.")
    streams = old._get_stream(), new._get_stream()
    for name in ("n_features", "metric"):
        old_value, new_value = (getattr(stream, name) for stream in streams)
        if old_value != new_value:
            raise ValueError(
                f"Cannot compare models that differ in {name}: {old_value!r} and {new_value!r}. Expected "
                "equal values."
            )
    if old._feature_names is not None and new._feature_names is not None:
        check_feature_names(list(new._feature_names), list(old._feature_names))


def take_snapshot(model: Any, solution: Solution) -> ModelSnapshot:
    """Copy the comparison's inputs from `model`. `solution` must be computed for the model's current rows."""
    stream, labels = model._get_stream(), list_cluster_labels(solution)
    if not len(labels):
        raise ValueError(
            "Cannot compare a model with 0 clusters: all its rows are labeled as noise. Expected at least 1 "
            "cluster."
        )
    assigner = Assigner(solution.centers, False, stream.scale)
    centers, center_clusters = assigner.centers, labels
    if (subcluster_labels := solution.subcluster_labels) is not None:
        centers = model._get_center_assigner().centers
        center_clusters = np.where(
            subcluster_labels >= 0, labels.searchsorted(subcluster_labels), len(labels)
        )
    with stream.open_summary() as summary:
        return ModelSnapshot(
            points=copy_snapshot_points(stream),
            centers=centers,
            labels=labels,
            assigner=assigner,
            center_clusters=center_clusters,
            row_count=summary.n_rows,
            half_life=stream.half_life,
            has_bounds=summary.has_cost_bounds,
            stream_id=model.provenance_.stream_ids[0],
            device=model._compute_device,
        )
