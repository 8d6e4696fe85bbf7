"""scikit-learn's global step for BIRCH: cluster the subclusters. Each row takes its subcluster's label."""

import warnings
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from gpu_birch.host.runtime.memory import check_memory


def label_subclusters(centers: np.ndarray, n_clusters: Any) -> np.ndarray:
    """Return a label per row of `centers`. `n_clusters` is None, an integer (Ward), or a clusterer."""
    size = len(centers)
    if n_clusters is None:
        return np.arange(size)
    if not isinstance(n_clusters, Integral):
        return n_clusters.fit_predict(centers.copy())
    if size < int(n_clusters):
        message = f"Number of subclusters found ({size}) by BIRCH is less than ({n_clusters})."
        warnings.warn(f"{message} Use a lower threshold.", ConvergenceWarning, stacklevel=2)
    if size < int(n_clusters) or size == 1:
        return np.arange(size)
    check_ward_memory(size)
    from sklearn.cluster import AgglomerativeClustering  # Slow to import, and only Birch needs it.

    return AgglomerativeClustering(n_clusters).fit_predict(centers)


def check_ward_memory(n_subclusters: int) -> None:
    check_memory(
        8 * n_subclusters**2,  # SciPy holds the condensed distances twice.
        f"Ward's method on {n_subclusters:,} subclusters",
        "Use global_step='kmeans', n_clusters=None, or a higher threshold.",
    )
