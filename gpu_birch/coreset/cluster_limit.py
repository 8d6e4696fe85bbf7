"""The check that a coreset has enough CFs for a requested number of clusters."""


def check_cluster_limit(n_clusters: int, max_clusters: int | None) -> None:
    """Raise ValueError if `n_clusters` exceeds `max_clusters`, the entry of a model's `summary()`."""
    if max_clusters is not None and n_clusters > max_clusters:
        raise ValueError(
            f"k={n_clusters:,} is too large for this model: its coreset supports at most {max_clusters:,} "
            "clusters. Fit a new model with that k."
        )
