"""Estimator factories for the tests that cover every algorithm."""

from gpu_birch import BICO, Birch, StreamKMPlusPlus


def create_bico(n_clusters=5, size=200, **params):
    return BICO(n_clusters, coreset_size=size, **{"random_state": 0} | params)


def create_birch(n_clusters=5, size=200, **params):
    """Create a Birch estimator with the command line's defaults."""
    defaults = {"threshold": 0.0, "global_step": "kmeans", "random_state": 0}
    return Birch(n_clusters=n_clusters, max_subclusters=size, **defaults | params)


def create_streamkm(n_clusters=5, size=200, **params):
    return StreamKMPlusPlus(n_clusters, coreset_size=size, **{"random_state": 0} | params)


def create_sensitivity_sampler(n_clusters=5, size=200, **params):
    return create_streamkm(n_clusters, size, reducer="sensitivity", **params)


# Each takes `n_clusters`, `size` (the CF budget), and any parameter that all estimators share.
ESTIMATOR_FACTORIES = [create_bico, create_birch, create_streamkm, create_sensitivity_sampler]
# Estimators whose CFs partition the stream, so that weight, mean and sse are conserved.
PARTITIONING_FACTORIES = [create_bico, create_birch, create_streamkm]
# Estimators that accept `half_life`.
HALF_LIFE_FACTORIES = [create_bico]
