"""The StreamKM++ estimator."""

from numbers import Integral
from typing import Any

from sklearn.utils._param_validation import Interval, StrOptions

from gpu_birch.estimators.base import StreamClusterer
from gpu_birch.estimators.bico import check_budget
from gpu_birch.estimators.stream import Stream
from gpu_birch.host.backends.validation import MAX_CFS
from gpu_birch.host.merge_reduce.summary import REDUCERS, MergeReduceSummary, Settings


def get_unsampled_default_budget(n_clusters: int) -> int:
    """Return the CF budget of an algorithm that keeps no row sample."""
    return min(200 * n_clusters, MAX_CFS)


class StreamKMPlusPlus(StreamClusterer):
    """One-pass k-means on a coreset kept by merge & reduce. The stream's length need not be known.

    The coreset is built on the CPU. Prediction and k-means run on either device.

    Parameters
    ----------
    n_clusters : int, default=8
        The number of centers. It may be changed mid-stream, up to `summary()["max_clusters"]`.
    coreset_size : int, optional
        The size of the coreset and of a bucket; 200 for each cluster by default. There is one more
        bucket whenever the stream doubles in length.
    reducer : {"tree", "sensitivity"}, default="tree"
        "tree" is the coreset tree. Each leaf becomes a CF, so weight, mean and sse are conserved and
        `coreset_.cost_bounds` holds. "sensitivity" keeps a weighted sample of the rows themselves:
        `coreset_.cost` is then unbiased, but has no guaranteed bounds.
    metric : {"euclidean", "cosine"}, default="euclidean"
        Under "cosine" rows are normalized as they arrive, centers are unit vectors, and distances and
        costs are 1 - cos.
    device : {"auto", "cpu", "cuda", "cuda:N"}, default="auto"
        The device for prediction and k-means.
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
        Includes the buffered rows.
    n_samples_seen_ : int
    device_ : str
    history_ : ndarray of shape (n_entries, 4)
    n_features_in_ : int
    feature_names_in_ : ndarray of str
        Only if the first chunk had column names.

    References
    ----------
    Ackermann, Märtens, Raupach, Swierkot, Lammersen, Sohler: "StreamKM++: a clustering algorithm for
    data streams", 2012.

    Examples
    --------
    >>> model = StreamKMPlusPlus(n_clusters=2, random_state=0)
    >>> for chunk in ([[0.0], [1.0]], [[10.0], [11.0]]):
    ...     model = model.partial_fit(chunk)
    >>> sorted(model.cluster_centers_.ravel().tolist())
    [0.5, 10.5]
    """

    algorithm = "StreamKMPlusPlus"
    _summary_type = MergeReduceSummary
    _parameter_constraints = StreamClusterer._parameter_constraints | {
        "coreset_size": [Interval(Integral, 1, MAX_CFS, closed="both"), None],
        "reducer": [StrOptions(set(REDUCERS))],
    }

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        coreset_size: int | None = None,
        reducer: str = "tree",
        metric: str = "euclidean",
        device: str = "auto",
        random_state: Any = None,
        verbose: bool = False,
    ) -> None:
        self.n_clusters = n_clusters
        self.coreset_size = coreset_size
        self.reducer = reducer
        self.metric = metric
        self.device = device
        self.random_state = random_state
        self.verbose = verbose

    def _build_settings(self, seed: int) -> Settings:
        k = int(self.n_clusters)
        budget = check_budget(self.coreset_size or get_unsampled_default_budget(k), k)
        return Settings(budget, self.reducer, k, seed)

    def _build_enlarged_settings(self, stream: Stream) -> Settings | None:
        current = stream.settings
        if self.n_clusters <= current.k or self.coreset_size:
            return None
        self._validate_params()
        required = self._build_settings(current.seed)
        return current._replace(budget=max(current.budget, required.budget), k=required.k)
