"""The BICO estimator."""

from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from sklearn.utils._param_validation import Interval

from gpu_birch.estimators.base import StreamClusterer
from gpu_birch.estimators.given_centers import convert_centers
from gpu_birch.estimators.stream import Stream
from gpu_birch.host.backends.matrices import get_padded_width
from gpu_birch.host.backends.validation import MAX_CFS
from gpu_birch.host.bico.sizes import Sizes, compute_default_sizes, find_max_sizes
from gpu_birch.host.bico.summary import BicoSummary, Settings
from gpu_birch.host.runtime.memory import get_memory_limit

_BUFFER_BYTES = 96 << 20  # Staging buffers for chunks of up to 16 MB, and distance matrices.
_MAX_UNCHECKED_MODEL_BYTES = 1 << 30  # For a smaller default model, the memory limit is not queried.


class BICO(StreamClusterer):
    """One-pass k-means on a coreset kept in a tree of clustering features (CFs).

    Parameters
    ----------
    n_clusters : int, default=8
        The number of centers, up to 1,048,576. It may be changed mid-stream, up to
        `summary()["max_clusters"]`. The default budget then increases for later rows.
    coreset_size : int, optional
        The maximum CF count. By default there are 50 for each cluster up to 300 clusters, and fewer above
        that or if the model would use over half of the machine's memory. The model also keeps a sample of
        rows: nine for each CF up to 25,000 CFs, and at most 600,000. Memory is allocated on demand.
    max_memory : int or str, optional
        An alternative to `coreset_size`: the peak memory during ingest, rebuilds and solves, in bytes or as
        a string such as "4GB".
    balanced : bool, default=False
        Choose centers whose clusters have similar weights, at a slightly higher cost. Labels are still plain
        nearest centers. It may be changed for a fitted model, without reading the data again.
    init : array-like of shape (n_clusters, n_features), optional
        The initial centers. They keep their labels, and are relocated only if the cost drops significantly.
    scale : bool or array-like of shape (n_features,), optional
        The divisor of each column in distance computations; 0 counts as 1. With True, `fit` computes the
        standard deviations in a preliminary pass, and later `partial_fit` calls keep them. Rows and centers
        stay in the original units; distances and costs are in scaled units.
    branching_factor : int or None, default=32
        The maximum child count of a node. None is the published rule, which is slow in high dimensions.
    initial_threshold : float, optional
        The initial bound on a CF's cost. By default rows are stored unmerged until there are more than
        `coreset_size` distinct ones. The threshold rises whenever the tree is full.
    metric : {"euclidean", "cosine"}, default="euclidean"
        Under "cosine" rows are normalized as they arrive, centers are unit vectors, and distances and
        costs are 1 - cos.
    half_life : float, optional
        A row's weight halves whenever this many more rows have arrived. At least 1.
    device : {"auto", "cpu", "cuda", "cuda:N"}, default="auto"
        "auto" selects a working GPU for GPU arrays and for jobs large enough to benefit.
    random_state : int, RandomState, Generator or None
        For a fixed seed, the coreset does not depend on chunk sizes or threads.
    verbose : bool, default=False
        Show a progress bar in `fit`.

    Attributes
    ----------
    cluster_centers_ : ndarray of shape (n_clusters, n_features)
    labels_ : ndarray of shape (n_samples,)
        For the array passed to `fit`, or for the last `partial_fit` chunk if it had at most 64 MB.
    inertia_ : float
    coreset_ : Coreset
    n_samples_seen_ : int
    device_ : str
    history_ : ndarray of shape (n_entries, 4)
    n_features_in_ : int
    feature_names_in_ : ndarray of str
        Only if the first chunk had column names.

    References
    ----------
    Fichtenberger, Gillé, Schmidt, Schwiegelshohn, Sohler: "BICO: BIRCH meets coresets for k-means
    clustering", ESA 2013.

    Examples
    --------
    >>> model = BICO(n_clusters=2, random_state=0)
    >>> for chunk in ([[0.0], [1.0]], [[10.0], [11.0]]):
    ...     model = model.partial_fit(chunk)
    >>> sorted(model.cluster_centers_.ravel().tolist())
    [0.5, 10.5]
    """

    algorithm = "BICO"
    _summary_type = BicoSummary
    _parameter_constraints = StreamClusterer._parameter_constraints | {
        "coreset_size": [Interval(Integral, 1, MAX_CFS, closed="both"), None],
        "max_memory": [Interval(Real, 1, None, closed="left"), str, None],
        "balanced": ["boolean"],
        "init": ["array-like", None],
        "scale": ["array-like", bool, None],
        "branching_factor": [Interval(Integral, 2, MAX_CFS, closed="both"), None],
        "initial_threshold": [Interval(Real, 0, None, closed="left"), None],
        "half_life": [Interval(Real, 1, None, closed="left"), None],
    }

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        coreset_size: int | None = None,
        max_memory: int | str | None = None,
        balanced: bool = False,
        init: Any = None,
        scale: Any = None,
        branching_factor: int | None = 32,
        initial_threshold: float | None = None,
        metric: str = "euclidean",
        half_life: float | None = None,
        device: str = "auto",
        random_state: Any = None,
        verbose: bool = False,
    ) -> None:
        self.n_clusters = n_clusters
        self.coreset_size = coreset_size
        self.max_memory = max_memory
        self.balanced = balanced
        self.init = init
        self.scale = scale
        self.branching_factor = branching_factor
        self.initial_threshold = initial_threshold
        self.metric = metric
        self.half_life = half_life
        self.device = device
        self.random_state = random_state
        self.verbose = verbose

    @classmethod
    def from_centers(
        cls, centers: Any, *, metric: str = "euclidean", scale: Any = None, device: str = "auto"
    ) -> Self:
        """Create a centers-only model, which labels rows with centers from any source.

        It has no coreset, and so no `partial_fit` or `inertia_`. To continue clustering, use `init` instead.

        Parameters
        ----------
        centers : array-like, table or tensor of shape (n_clusters, n_features)
            Row i is the center of label i. They are copied, and normalized under the cosine metric.
        metric, scale, device
            As for `BICO`.

        Returns
        -------
        BICO
        """
        header, arrays = convert_centers(centers, metric == "cosine", scale)
        model = cls(len(arrays["centers"]), metric=metric, scale=scale, device=device)
        model._check_params()
        model._import_state(header, arrays)
        return model

    def _build_settings(self, seed: int) -> Settings:
        k = int(self.n_clusters)
        if self.coreset_size and self.max_memory:
            raise ValueError(
                f"Pass coreset_size or max_memory, not both; got coreset_size={self.coreset_size} and "
                f"max_memory={self.max_memory!r}."
            )
        if self.scale is not None and self.scale is not False and self.metric == "cosine":
            raise ValueError("scale requires metric='euclidean', got metric='cosine'.")
        _parse_byte_count(self.max_memory)
        sizes = (
            Sizes.from_budget(check_budget(self.coreset_size, k))
            if self.coreset_size
            else compute_default_sizes(k)
        )
        return Settings(
            budget=sizes.n_cfs,
            min_size=k,
            max_children=self.branching_factor and int(self.branching_factor),
            initial_threshold=float(self.initial_threshold or 0),
            half_life=self.half_life and float(self.half_life),
            seed=seed,
            sample_size=sizes.n_sampled,
        )

    def _build_sized_settings(self, seed: int, n_features: int, dtype: np.dtype) -> Settings:
        settings = self._build_settings(seed)
        sizes, k = Sizes(settings.budget, settings.sample_size), settings.min_size
        shape = get_padded_width(n_features), dtype, k
        if self.max_memory:
            max_bytes = _parse_byte_count(self.max_memory) - _BUFFER_BYTES
            sizes = find_max_sizes(max_bytes, MAX_CFS, *shape)
            if (peak_bytes := sizes.estimate_peak_bytes(*shape)) > max_bytes:
                raise ValueError(
                    f"max_memory={self.max_memory!r} is insufficient: {k:,} clusters of {n_features:,} "
                    f"features require {(peak_bytes + _BUFFER_BYTES) / 1e6 + 1:,.0f} MB."
                )
        elif not self.coreset_size and sizes.estimate_peak_bytes(*shape) > _MAX_UNCHECKED_MODEL_BYTES:
            sizes = find_max_sizes(get_memory_limit() / 2, sizes.n_cfs, *shape)
        return settings._replace(budget=sizes.n_cfs, sample_size=sizes.n_sampled)

    def _build_enlarged_settings(self, stream: Stream) -> Settings | None:
        current = stream.settings
        if self.n_clusters <= current.min_size or self.coreset_size or self.max_memory:
            return None
        self._validate_params()
        required = self._build_sized_settings(current.seed, stream.n_features, stream.dtype)
        return current._replace(
            budget=max(current.budget, required.budget),
            min_size=required.min_size,
            sample_size=max(current.sample_size, required.sample_size),
        )


def check_budget(n_cfs: int, n_clusters: int) -> int:
    if n_cfs < n_clusters:
        raise ValueError(f"coreset_size={n_cfs} must be at least n_clusters={n_clusters}.")
    return int(n_cfs)


def _parse_byte_count(size: float | str | None) -> float:
    if not isinstance(size, str):
        return size or 0
    from dask.utils import parse_bytes  # Deferred, since the import is slow.

    try:
        return parse_bytes(size)
    except ValueError:
        raise ValueError(
            f"max_memory must be a number of bytes or a size such as '4GB', got {size!r}."
        ) from None
