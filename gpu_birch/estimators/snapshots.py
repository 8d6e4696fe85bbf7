"""Read-only copies of a stream's content, on the host and in the input's units."""

from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from gpu_birch.coreset import Coreset
from gpu_birch.coreset.changes import SnapshotPoints
from gpu_birch.estimators.stream import Stream
from gpu_birch.host.assignment import Solution
from gpu_birch.host.scaling import revert_scale
from gpu_birch.host.summary import Levels, SampledRows


def describe_stream(stream: Stream, algorithm: str, n_clusters: Any) -> dict[str, Any]:
    """Return the result of an estimator's `summary()`."""
    with stream.open_summary() as summary:
        details = summary.get_statistics()
        return {
            "algorithm": algorithm,
            "metric": stream.metric,
            "n_samples_seen": summary.n_rows,
            "n_features": summary.n_features,
            "n_clusters": int(n_clusters) if isinstance(n_clusters, Integral) else None,
            "dtype": summary.dtype.name,
            "n_cfs": summary.size,
            "budget": summary.settings.budget,
            "max_clusters": stream.get_max_clusters(),
            "threshold": summary.threshold,
            **details,
            "memory_bytes": summary.estimate_bytes(),
            "device": stream.device,
        }


def build_coreset(
    stream: Stream, description: dict[str, Any], feature_names: np.ndarray | None, device: str
) -> Coreset:
    with stream.open_summary() as summary:
        points, weights, sse = summary.get_features()
        coreset = Coreset(
            revert_scale(points, stream.scale),
            weights,
            sse,
            metric=stream.metric,
            feature_names=feature_names,
            dtype=summary.dtype,
            device=device,
            has_bounds=summary.has_cost_bounds,
            description=description,
            scale=stream.scale,
        )
        _, finer, origins, cf_indices = (
            summary.get_point_sets() if description.get("n_sampled_rows") else (None,) * 4
        )
        if finer is None or cf_indices is None:
            return coreset
        points = revert_scale(summary.backend.to_host(finer.points)[:, : stream.n_features], stream.scale)
        expanded = replace(
            coreset, points=points, weights=finer.weights, sse=finer.sse, origins=cf_indices[origins]
        )
        return replace(coreset, finer=replace(expanded, has_bounds=False))


def copy_snapshot_points(stream: Stream) -> SnapshotPoints:
    with stream.open_summary() as summary:
        points = SnapshotPoints.from_summary(summary.get_features(), summary.get_sampled_rows())
    return points._replace(rows=revert_scale(points.rows, stream.scale))


def list_cluster_labels(solution: Solution) -> np.ndarray:
    """Return the cluster labels of `solution` in ascending order, excluding the noise label."""
    labels = solution.subcluster_labels
    return np.arange(len(solution.centers)) if labels is None else np.unique(labels[labels >= 0])


def copy_tree_levels(stream: Stream) -> Levels:
    with stream.open_summary() as summary:
        levels = summary.get_levels()
    return levels._replace(centers=revert_scale(levels.centers, stream.scale))


def copy_sampled_rows(stream: Stream) -> SampledRows:
    with stream.open_summary() as summary:
        sample = summary.get_sampled_rows()
    return sample._replace(rows=revert_scale(sample.rows, stream.scale))
