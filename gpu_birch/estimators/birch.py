"""The Birch estimator."""

from collections.abc import Iterable
from functools import cached_property
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.base import ClusterMixin
from sklearn.utils._param_validation import Interval, StrOptions

from gpu_birch.estimators.base import StreamClusterer
from gpu_birch.estimators.stream import Stream
from gpu_birch.host.assignment import Solution
from gpu_birch.host.assignment.assigner import Assigner
from gpu_birch.host.backends.cpu import CpuBackend
from gpu_birch.host.backends.validation import MAX_CFS
from gpu_birch.host.birch.global_step import check_ward_memory, label_subclusters
from gpu_birch.host.birch.summary import BirchSummary, Settings
from gpu_birch.host.kmeans.problem import normalize_host_rows
from gpu_birch.host.kmeans.solver import Progress, check_scale
from gpu_birch.host.summary import State, get_validated_array


class Birch(StreamClusterer):
    """BIRCH, with the parameters, attributes and results of `sklearn.cluster.Birch`.

    Rows are inserted one at a time by compiled code on one CPU thread. Prediction runs on either device.
    The parameters of the tree are fixed by the first chunk.

    Parameters
    ----------
    threshold : float, default=0.5
        A subcluster absorbs a row only if its radius, the root mean squared distance to its centroid,
        stays <= `threshold`.
    branching_factor : int, default=50
        The maximum CF count of a node. With 2, nodes may have 3 once the tree would otherwise degenerate.
    n_clusters : int, clusterer or None, default=3
        A number of clusters for `global_step`, a clusterer that is fitted to `subcluster_centers_`, or
        None to make each subcluster a cluster. It may be changed mid-stream.
    compute_labels : bool, default=True
        Whether to provide `labels_`.
    criterion : {"distance", "variance"}, default="distance"
        The closest CF is that with the nearest centroid, or that whose sse increases least.
    max_subclusters : int, optional
        Above this count, the threshold increases and the tree is rebuilt. With `threshold=0`, the
        data's scale need not be known.
    global_step : {"ward", "kmeans"}, default="ward"
        The algorithm for an integer `n_clusters`. "ward" is scikit-learn's step: it ignores the subclusters'
        weights, needs memory quadratic in their number, and a row gets its nearest subcluster's label.
        "kmeans" is weighted k-means: rows are compared with `cluster_centers_`, and the model behaves
        like `BICO`.
    metric : {"euclidean", "cosine"}, default="euclidean"
        Under "cosine" rows are normalized as they arrive, `threshold` applies to the unit vectors, and
        distances and costs are 1 - cos.
    device : {"auto", "cpu", "cuda", "cuda:N"}, default="auto"
        The device for prediction and k-means.
    random_state : int, RandomState, Generator or None
        For k-means. The tree is not random.
    verbose : bool, default=False
        Show a progress bar in `fit`.

    Attributes
    ----------
    subcluster_centers_ : ndarray of shape (n_subclusters, n_features)
    subcluster_labels_ : ndarray of shape (n_subclusters,)
    labels_ : ndarray of shape (n_samples,)
        For the array passed to `fit`, or for the last `partial_fit` chunk.
    cluster_centers_ : ndarray of shape (n_clusters, n_features)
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
    Zhang, Ramakrishnan, Livny: "BIRCH: an efficient data clustering method for very large databases",
    SIGMOD 1996.

    Examples
    --------
    >>> model = Birch(n_clusters=None).fit([[0.0], [0.5], [10.0], [10.5]])
    >>> model.subcluster_centers_.ravel().tolist(), model.labels_.tolist()
    ([0.25, 10.25], [0, 0, 1, 1])
    """

    algorithm = "Birch"
    _summary_type = BirchSummary
    _private_fitted_attributes = (*StreamClusterer._private_fitted_attributes, "_centroids", "_last_chunk")
    _parameter_constraints = StreamClusterer._parameter_constraints | {
        "threshold": [Interval(Real, 0, None, closed="left")],
        "branching_factor": [Interval(Integral, 2, None, closed="left")],
        "n_clusters": [Interval(Integral, 1, None, closed="left"), ClusterMixin, None],
        "compute_labels": ["boolean"],
        "criterion": [StrOptions({"distance", "variance"})],
        "max_subclusters": [Interval(Integral, 1, MAX_CFS, closed="both"), None],
        "global_step": [StrOptions({"ward", "kmeans"})],
    }

    # Caches of the form (row count, value). Each is valid while the stream has that row count.
    _centroids: tuple[int, np.ndarray] | None = None
    _last_chunk: tuple[int, Any] | None = None  # The rows (2-d), or their subcluster indices (1-d).

    def __init__(
        self,
        *,
        threshold: float = 0.5,
        branching_factor: int = 50,
        n_clusters: Any = 3,
        compute_labels: bool = True,
        criterion: str = "distance",
        max_subclusters: int | None = None,
        global_step: str = "ward",
        metric: str = "euclidean",
        device: str = "auto",
        random_state: Any = None,
        verbose: bool = False,
    ) -> None:
        self.threshold = threshold
        self.branching_factor = branching_factor
        self.n_clusters = n_clusters
        self.compute_labels = compute_labels
        self.criterion = criterion
        self.max_subclusters = max_subclusters
        self.global_step = global_step
        self.metric = metric
        self.device = device
        self.random_state = random_state
        self.verbose = verbose

    def _build_settings(self, seed: int) -> Settings:
        budget = self.max_subclusters and int(self.max_subclusters)
        if budget and isinstance(self.n_clusters, Integral) and budget < int(self.n_clusters):
            raise ValueError(f"max_subclusters={budget} must be at least n_clusters={self.n_clusters}.")
        branching_factor = min(int(self.branching_factor), MAX_CFS)
        return Settings(budget, float(self.threshold), branching_factor, self.criterion)

    def partial_fit(self, X: Any = None, y: Any = None, sample_weight: Any = None) -> Self:
        """Add a chunk of any size to the tree. The global step is deferred until its result is read.

        Parameters
        ----------
        X : array-like, sparse matrix or tensor of shape (n_samples, n_features), optional
            If None, the global step runs immediately.
        y : ignored
        sample_weight : array-like of shape (n_samples,), optional

        Returns
        -------
        self
        """
        if X is None:
            self._validate_params()
            if self._solution and not self._uses_kmeans:
                self._solution.solved_for = None
            self._get_solution()
            return self
        self._check_global_step()
        super().partial_fit(X, sample_weight=sample_weight)
        if self.compute_labels and not self._uses_kmeans and (rows := self._check_input(X)).shape[0]:
            # Labeling compares each row with every subcluster, so it is deferred until `labels_` is read.
            self._last_chunk = self.n_samples_seen_, rows.copy()
        return self

    def refine(self, chunks: Iterable[Any], *, approximate: bool = False) -> Self:
        """Update the centers by one Lloyd iteration, as `BICO.refine` does. Requires the k-means step.

        Parameters
        ----------
        chunks : iterable of `X` or `(X, sample_weight)`
        approximate : bool, default=False

        Returns
        -------
        self
        """
        if not self._uses_kmeans:
            raise ValueError(
                "refine requires global_step='kmeans' and an integer n_clusters, got "
                f"global_step={self.global_step!r} and n_clusters={self.n_clusters!r}."
            )
        return super().refine(chunks, approximate=approximate)

    @property
    def subcluster_centers_(self) -> np.ndarray:
        """The centroids in the leaves, in the working precision."""
        stream = self._get_stream()
        with stream.open_summary() as summary:
            if self._centroids is None or self._centroids[0] != summary.n_rows:
                self._centroids = summary.n_rows, _convert_centroids(summary.get_features().points, stream)
            return self._centroids[1]

    @property
    def subcluster_labels_(self) -> np.ndarray:
        """The label of each subcluster. It is writable unless `global_step="kmeans"`; new data resets it."""
        solution = self._get_solution()
        labels = solution.subcluster_labels
        return self.coreset_.nearest(solution.centers)[0] if labels is None else labels

    @subcluster_labels_.setter
    def subcluster_labels_(self, labels: Any) -> None:
        if self._uses_kmeans:
            raise ValueError(
                "subcluster_labels_ is read-only under global_step='kmeans': the centers determine it. Use "
                "another global_step to assign it."
            )
        self._solution = self._build_subcluster_solution(labels)

    @cached_property
    def labels_(self) -> np.ndarray:  # type: ignore[override]
        """The labels of the array passed to `fit`, or of the last `partial_fit` chunk, computed lazily."""
        if self.compute_labels and self._uses_kmeans:
            return super().labels_
        chunk = self._get_last_chunk()
        if chunk is None or not len(self.subcluster_centers_):
            raise AttributeError("labels_ requires compute_labels=True, and fit or partial_fit on an array.")
        if chunk.ndim == 1:
            return self.subcluster_labels_[chunk]
        return self._get_solution().predict_labels(chunk, self.device)

    @property
    def cluster_centers_(self) -> np.ndarray:
        """The k-means centers, or the mean of the rows in each cluster in the order of their labels."""
        solution = self._get_solution()
        if solution.subcluster_labels is None:
            return solution.centers
        coreset = self.coreset_
        indices = np.flatnonzero(solution.subcluster_labels >= 0)  # Negative labels are noise.
        labels, clusters = np.unique(solution.subcluster_labels[indices], return_inverse=True)
        weight_fractions = (
            coreset.weights[indices] / np.bincount(clusters, coreset.weights[indices])[clusters]
        )
        averaging_matrix = sparse.csr_array(
            (weight_fractions, (clusters, indices)), (len(labels), len(coreset))
        )
        return _convert_centroids(averaging_matrix @ coreset.points, self._get_stream())

    @property
    def _uses_kmeans(self) -> bool:
        return self.global_step == "kmeans" and isinstance(self.n_clusters, Integral)

    @property
    def _is_solved(self) -> bool:
        solved_by_kmeans = self._solution is not None and self._solution.subcluster_labels is None
        return super()._is_solved and solved_by_kmeans == self._uses_kmeans

    @property
    def _n_features_out(self) -> int:
        return len(self.cluster_centers_ if self._uses_kmeans else self.subcluster_centers_)

    def _export_state(self) -> State:
        header, arrays = super()._export_state()
        chunk = self._get_last_chunk()
        if "labels" not in arrays and chunk is not None and len(centers := self.subcluster_centers_):
            subclusters = Assigner(centers, self._get_stream().cosine)
            arrays["last_chunk"] = (
                chunk if chunk.ndim == 1 else subclusters.predict_labels(chunk, self.device)
            )
        return header, arrays

    def _import_state(self, header: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        super()._import_state(header, arrays)
        if "subcluster_labels" in arrays and not self._uses_kmeans:
            self.subcluster_labels_ = arrays["subcluster_labels"]
        if "last_chunk" in arrays:
            subclusters = get_validated_array(arrays, "last_chunk", "i", len(arrays["last_chunk"]))
            subcluster_count = len(self.subcluster_centers_)
            if len(invalid := subclusters[(subclusters < 0) | (subclusters >= subcluster_count)]):
                raise ValueError(f"last_chunk must have values in [0, {subcluster_count}), got {invalid[0]}")
            self._last_chunk = self.n_samples_seen_, subclusters
        elif "last_chunk_rows" in arrays:  # Migrated from a format 1 pickle.
            self._last_chunk = self.n_samples_seen_, arrays["last_chunk_rows"]

    def _get_last_chunk(self) -> Any:
        n_rows, chunk = self._last_chunk or (None, None)
        return chunk if chunk is not None and n_rows == self.n_samples_seen_ else None

    def _add_rows(self, rows: Any, weights: np.ndarray | None, report_progress: Any = None) -> None:
        def check_and_report_progress(n_rows: int) -> None:
            self._check_global_step()
            report_progress(n_rows)

        self._check_global_step()
        super()._add_rows(rows, weights, report_progress and check_and_report_progress)

    def _check_global_step(self) -> None:
        """Raise MemoryError as soon as the tree has too many subclusters for Ward's method."""
        if self._stream and isinstance(self.n_clusters, Integral) and not self._uses_kmeans:
            check_ward_memory(self._stream.n_cfs)

    def _compute_labels(self, rows: Any, weights: np.ndarray | None) -> None:
        solution = self._get_solution()
        if self.compute_labels and self._uses_kmeans:
            super()._compute_labels(rows, weights)
        elif self.compute_labels:
            self.labels_ = solution.predict_labels(rows, self.device)

    def _get_center_assigner(self) -> Assigner:
        if not len(centers := self.cluster_centers_):
            raise ValueError(
                f"n_clusters={self.n_clusters!r} found no clusters: every subcluster was labeled as noise. "
                "Expected at least 1 cluster; change the parameters of n_clusters."
            )
        return Assigner(centers, self._get_solution().assigner.cosine)

    def _compute_solution(self, stream: Stream, progress: Progress) -> Solution:
        if self._uses_kmeans:
            return super()._compute_solution(stream, progress)
        if not len(centers := self.subcluster_centers_):
            raise ValueError(
                "The tree has 0 subclusters, expected at least 1: every ingested sample_weight was zero."
            )
        backend = CpuBackend()
        check_scale(backend, backend.to_device(centers, stream.dtype))
        return self._build_subcluster_solution(label_subclusters(centers, self.n_clusters))

    def _build_subcluster_solution(self, labels: Any) -> Solution:
        assigner = Assigner(self.subcluster_centers_, self._get_stream().cosine)
        return Solution(
            assigner, (self.n_samples_seen_, self.n_clusters), subcluster_labels=np.asarray(labels)
        )


def _convert_centroids(centroids: np.ndarray, stream: Stream) -> np.ndarray:
    return (normalize_host_rows(centroids) if stream.cosine else centroids).astype(stream.dtype, copy=False)
