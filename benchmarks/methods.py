"""The compared methods. Each takes X of shape (n, d), k, a coreset size (None: default) and a seed."""

import sys
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
from sklearn.cluster import KMeans, MiniBatchKMeans

from gpu_birch import BICO, Birch, Coreset, StreamKMPlusPlus

CHUNK_ROWS = 10_000
REFERENCE = "KMeans"


class ClusteringResult(NamedTuple):
    centers: np.ndarray | None
    coreset: Coreset | None = None


class Method(NamedTuple):
    run: Callable[[np.ndarray, int, int, int], ClusteringResult]
    module: str = "gpu_birch"
    builds_coreset: bool = True
    accepts_input: Callable[[np.ndarray], bool] = lambda X: True  # Slow peers skip large inputs.

    @property
    def is_installed(self):
        return find_spec(self.module) is not None


def ingest_chunks(model, X, chunk_rows=CHUNK_ROWS, dtype=None):
    for start in range(0, len(X), chunk_rows):
        model.partial_fit(np.asarray(X[start : start + chunk_rows], dtype))
    return model


def create_betula(k, seed, size=None):
    from betula_cluster import Betula

    return Betula(k, feature="spherical", method="kmeans", max_leaves=size or 200 * k, seed=seed)


def run_estimator(estimator, X, k, size, seed, **params):
    model = ingest_chunks(estimator(k, coreset_size=size, random_state=seed, device="cpu", **params), X)
    return ClusteringResult(model.cluster_centers_, model.coreset_)


def create_capped_birch(k, coreset_size, **params):
    return Birch(threshold=0, n_clusters=k, max_subclusters=coreset_size, global_step="kmeans", **params)


def run_uniform_sample(X, k, size, seed):
    size = min(size, len(X))
    rows = X[np.random.default_rng(seed).choice(len(X), size, replace=False)].astype(float)
    weights = np.full(size, len(X) / size)
    coreset = Coreset(rows, weights, np.zeros(size), dtype=X.dtype, device="cpu", has_bounds=False)
    return ClusteringResult(coreset.cluster(k, seed), coreset)


def run_betula(X, k, size, seed):
    model = ingest_chunks(create_betula(k, seed, size), X)
    model.partial_fit()
    points, weights, radii = (
        np.asarray(array, float)
        for array in (model.microcluster_centers_, model.microcluster_weights_, model.microcluster_radii_)
    )
    return ClusteringResult(model.cluster_centers_, Coreset(points, weights, weights * radii**2))


def run_bico_package(X, k, size, seed):
    import bico

    model = ingest_chunks(bico.BICO(k, size, n_random_projections=10, random_state=seed), X, dtype=np.float64)
    model.partial_fit()
    points, weights = model.coreset_points_, model.coreset_weights_
    centers = KMeans(k, random_state=seed).fit(points, sample_weight=weights).cluster_centers_
    return ClusteringResult(centers, Coreset(points, weights, np.zeros(len(weights))))


def run_clusopt(X, k, size, seed):
    """Run ingestion only, since it returns no weights. It drops a chunk's rows after a duplicate row."""
    from clusopt_core.cluster import Streamkm

    ingest_chunks(Streamkm(size, len(X), seed), X, dtype=np.float64).get_streaming_coreset_centers()
    return ClusteringResult(None)


def run_kmeans(X, k, size, seed):
    return ClusteringResult(KMeans(k, random_state=seed).fit(X).cluster_centers_)


def run_minibatch_kmeans(X, k, size, seed):
    return ClusteringResult(ingest_chunks(MiniBatchKMeans(k, random_state=seed), X, 1024).cluster_centers_)


def run_faiss_kmeans(X, k, size, seed):
    import faiss

    model = faiss.Kmeans(X.shape[1], k, seed=seed)
    model.train(X)
    return ClusteringResult(model.centroids)


def run_superkmeans(X, k, size, seed, hierarchical=False):
    from superkmeans import SuperKMeans

    return ClusteringResult(SuperKMeans(k, X.shape[1], hierarchical=hierarchical, seed=seed).train(X))


METHODS = {
    "BICO": Method(partial(run_estimator, BICO)),
    "BICO, uncapped": Method(partial(run_estimator, BICO, branching_factor=None)),
    "Birch": Method(partial(run_estimator, create_capped_birch)),
    "Birch, variance": Method(partial(run_estimator, create_capped_birch, criterion="variance")),
    "StreamKM++, tree": Method(partial(run_estimator, StreamKMPlusPlus)),
    "StreamKM++, sensitivity": Method(partial(run_estimator, StreamKMPlusPlus, reducer="sensitivity")),
    "uniform sample": Method(run_uniform_sample),
    "betula-cluster": Method(run_betula, "betula_cluster"),
    "bico package": Method(run_bico_package, "bico", accepts_input=lambda X: X.size <= 1e7),
    "clusopt-core": Method(
        run_clusopt,
        "clusopt_core",
        accepts_input=lambda X: X.size <= 2e6 and len(np.unique(X, axis=0)) == len(X),
    ),
    "MiniBatchKMeans": Method(run_minibatch_kmeans, "sklearn", builds_coreset=False),
    "faiss": Method(run_faiss_kmeans, "faiss", builds_coreset=False),
    "superkmeans": Method(run_superkmeans, "superkmeans", builds_coreset=False),
    "superkmeans, hierarchical": Method(
        partial(run_superkmeans, hierarchical=True), "superkmeans", builds_coreset=False
    ),
    REFERENCE: Method(run_kmeans, "sklearn", builds_coreset=False),
}


def filter_installed_methods(names):
    """Return the installed methods among `names`, and report the others on stderr."""
    if missing := [name for name in names if not METHODS[name].is_installed]:
        print("skipped, as they are not installed:", ", ".join(missing), file=sys.stderr)
    return [name for name in names if name not in missing]
