"""The weighted point set that every estimator produces."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from sklearn.utils import check_array, check_random_state

from gpu_birch.coreset import elbow, html_repr, tables
from gpu_birch.coreset.cluster_limit import check_cluster_limit
from gpu_birch.host.assignment import solving
from gpu_birch.host.assignment.assigner import Assigner
from gpu_birch.host.backends.cpu import CpuBackend
from gpu_birch.host.backends.records import Batch
from gpu_birch.host.backends.validation import FLOAT64, MAX_CLUSTERS
from gpu_birch.host.kmeans import cost_curve
from gpu_birch.host.kmeans.problem import normalize_host_rows
from gpu_birch.host.scaling import apply_scale, revert_scale
from gpu_birch.host.summary import PointSets

_MAX_EXACT_SEARCH_WORK = 2 * 10**12  # Multiply-adds; about ten seconds.
_COST_TOLERANCE = 1e-9  # Bounds the relative rounding error of a cost summed in float64.


@dataclass(frozen=True, eq=False)
class Coreset:
    """A small weighted point set that approximates the k-means cost of any centers on the stream.

    The cost of centers is the weighted sum of squared distances to the nearest one or, under the
    cosine metric, of 1 - cos.

    Attributes
    ----------
    points : ndarray of shape (n_cfs, n_features)
        The centroid of each clustering feature (CF).
    weights : ndarray of shape (n_cfs,)
        The total weight of the rows in each CF.
    sse : ndarray of shape (n_cfs,)
        The weighted sum of squared distances from those rows to the centroid.
    metric : {"euclidean", "cosine"}
        Under "cosine", the CFs describe the normalized rows.
    feature_names : ndarray of str or None
    dtype : numpy.dtype
        The working precision of `cluster`. The arrays above are always float64.
    device : str
        The device on which `cluster` runs.
    has_bounds : bool
        Whether every row belongs to exactly one CF, as `cost_bounds` requires.
    description : dict
        The model's `summary()` when the snapshot was taken.
    scale : ndarray of shape (n_features,) or None
        The divisor of each column in distance computations. `points` is in the original units; `sse` and
        all costs are in scaled units.
    finer : Coreset or None
        This coreset expanded with the model's row sample. It has no cost bounds, but its costs and cluster
        sizes are more accurate, and `cluster` runs its final iterations on it.
    origins : ndarray or None
        In a `finer` coreset, the index of each point's source CF.

    Examples
    --------
    >>> coreset = Coreset(np.array([[0.0], [10.0]]), np.array([4.0, 1.0]), np.array([1.0, 0.0]))
    >>> coreset.cost([[1.0], [10.0]])
    5.0
    """

    points: np.ndarray
    weights: np.ndarray
    sse: np.ndarray
    metric: str = "euclidean"
    feature_names: np.ndarray | None = None
    dtype: np.dtype = FLOAT64
    device: str = "auto"
    has_bounds: bool = True
    description: dict[str, Any] = field(default_factory=dict)
    scale: np.ndarray | None = None
    finer: "Coreset | None" = None
    origins: np.ndarray | None = None

    @property
    def finest(self) -> "Coreset":
        """`finer`, or this coreset if `finer` is None."""
        return self.finer or self

    @property
    def cost_scale(self) -> float:
        """The factor that converts a squared distance to a cost."""
        return 0.5 if self.metric == "cosine" else 1.0

    def __len__(self) -> int:
        return len(self.weights)

    def __repr__(self) -> str:
        return (
            f"Coreset({len(self):,} CFs, {self.points.shape[1]:,} features, weight {self.weights.sum():,.6g})"
        )

    def _repr_html_(self) -> str:
        return html_repr.render_coreset(self)

    def to_frame(self) -> Any:
        """Return the CFs as a DataFrame. Requires pandas.

        Returns
        -------
        DataFrame
            One column per feature (x0, x1, ... if unnamed), then `weight` and `sse`. If a feature has one
            of those two names, the added column gets the suffix ".1".
        """
        return tables.build_coreset_frame(self)

    def nearest(self, centers: Any) -> tuple[np.ndarray, np.ndarray]:
        """Assign each CF to its nearest center. The search is approximate above 2e12 multiply-adds.

        Parameters
        ----------
        centers : array-like of shape (k, n_features)

        Returns
        -------
        labels : ndarray of shape (n_cfs,)
        costs : ndarray of shape (n_cfs,)
            The cost of each CF's rows at that center. Their sum is `cost(centers)`.
        """
        labels, squared_distances = self._find_nearest_center(centers, require_exact=False)
        return labels, (self.weights * squared_distances + self.sse) * self.cost_scale

    def cost(self, centers: Any) -> float:
        """Estimate the cost of `centers` on the stream. If `has_bounds`, the estimate is an upper bound.

        Parameters
        ----------
        centers : array-like of shape (k, n_features)

        Returns
        -------
        float
        """
        return float(self.nearest(centers)[1].sum())

    def cost_bounds(self, centers: Any) -> tuple[float, float]:
        """Compute lower and upper bounds on the true cost of `centers` on the stream.

        Parameters
        ----------
        centers : array-like of shape (k, n_features)

        Returns
        -------
        lower, upper : float
            `upper` is `cost`, plus a rounding tolerance. `lower` is loose in high dimensions.
        """
        if not self.has_bounds:
            raise ValueError(
                "cost_bounds requires has_bounds=True, got False: a sampled coreset guarantees no bounds. "
                "Use cost() for an estimate."
            )
        distances = np.sqrt(self._find_nearest_center(centers, require_exact=True)[1])
        # Bound the distance by which rounding may have shifted each centroid relative to its rows.
        norms = np.linalg.norm(apply_scale(self.points, self.scale), axis=1)
        rounding_error = 4 * np.finfo(float).eps * norms * (self.sse > 0)
        if self.metric == "cosine":  # Normalization adds rounding error to every row.
            rounding_error += 2 * np.finfo(self.dtype).eps
        if self.scale is not None:  # Scaling adds rounding error to every row.
            rounding_error += 2 * np.finfo(self.dtype).eps * (norms + np.sqrt(self.sse / self.weights))
        root_sse = np.sqrt(self.sse) + np.sqrt(self.weights) * rounding_error
        min_distances = np.maximum(np.sqrt(self.weights) * (distances - rounding_error) - root_sse, 0)
        lower = np.square(min_distances).sum()
        upper = (self.weights * np.square(distances + rounding_error) + np.square(root_sse)).sum()
        lower, upper = lower * (1 - _COST_TOLERANCE), upper * (1 + _COST_TOLERANCE)
        return float(lower * self.cost_scale), float(upper * self.cost_scale)

    def cluster(self, k: int, random_state: Any = None) -> np.ndarray:
        """Run weighted k-means, on the coreset, without a second pass over the stream.

        Parameters
        ----------
        k : int
            The number of centers, at most `description["max_clusters"]` if that is set. If there are fewer
            distinct points, centers repeat, with a warning.
        random_state : int, RandomState, Generator or None

        Returns
        -------
        ndarray of shape (k, n_features)
        """
        if not isinstance(k, int | np.integer) or not 1 <= k <= MAX_CLUSTERS:
            raise ValueError(f"k must be an integer from 1 to {MAX_CLUSTERS:,}, got {k!r}.")
        check_cluster_limit(int(k), self.description.get("max_clusters"))
        with self._open_problems(self.finer, int(k)) as problems:
            centers, _ = solving.solve_kmeans(
                problems, int(k), self.points.shape[1], derive_seed(random_state)
            )
        return revert_scale(centers, self.scale)

    def cost_curve(self, ks: Any, random_state: Any = None) -> np.ndarray:
        """Estimate the cost of k-means for each of `ks`, in less time than `cluster(max(ks))` takes.

        Parameters
        ----------
        ks : sequence of int
            Each from 1 to 4,096, and at most `description["max_clusters"]` if that is set.
        random_state : int, RandomState, Generator or None

        Returns
        -------
        ndarray of shape (len(ks),)
            The `cost` of approximate solutions. The result of `cluster` may cost a few percent less.
        """
        ks = cost_curve.validate_ks(ks)
        check_cluster_limit(int(ks.max()), self.description.get("max_clusters"))
        with self._open_problems(None, int(ks.max())) as (problem, _):
            costs = cost_curve.compute_cost_curve(
                problem, ks, np.random.default_rng(derive_seed(random_state))
            )
        return costs * self.cost_scale

    def suggest_k(self, max_k: int | None = None, random_state: Any = 0) -> int | None:
        """Find the elbow of the cost curve: the k above which the cost decreases much more slowly.

        Parameters
        ----------
        max_k : int, optional
            The largest k to evaluate, at most 4,096. The default is `max(2 * n_clusters, 30)`. An elbow is
            detected only below about `0.8 * max_k`. It is clipped to `description["max_clusters"]`.
        random_state : int, RandomState, Generator or None, default=0

        Returns
        -------
        int or None
            None if there is no clear elbow, as is usual for embeddings and for clusters that overlap.
        """
        return elbow.suggest_k(self, max_k, random_state)

    def _open_problems(self, finer: "Coreset | None", k: int) -> Any:
        backend = CpuBackend()

        def to_batch(coreset: Coreset) -> Batch:
            points = backend.to_device(apply_scale(coreset.points, self.scale), self.dtype)
            return Batch(points, coreset.weights, coreset.sse)

        cfs = to_batch(self)
        point_sets = PointSets(cfs, to_batch(finer), finer.origins) if finer else PointSets(cfs)
        return solving.open_problems(backend, point_sets, k, self.metric == "cosine", self.device)

    def _find_nearest_center(self, centers: Any, require_exact: bool) -> tuple[np.ndarray, np.ndarray]:
        check_column_order(centers, self.feature_names, "centers")
        centers = check_array(centers, dtype=[np.float64, self.points.dtype], input_name="centers")
        if centers.shape[1] != self.points.shape[1]:
            raise ValueError(
                f"centers has {centers.shape[1]} features, but the coreset has {self.points.shape[1]}."
            )
        if self.metric == "cosine":
            if len(zero_indices := np.flatnonzero(~centers.any(axis=1))):
                raise ValueError(
                    f"centers[{zero_indices[0]}] is zero, but metric='cosine' requires a nonzero direction."
                )
            centers = normalize_host_rows(centers)
        assigner = Assigner(centers, cosine=False, scale=self.scale)
        if not require_exact and self.points.size * len(centers) > _MAX_EXACT_SEARCH_WORK:
            assigner = assigner.approximate
        return assigner.find_nearest_center(self.points, CpuBackend.name)


def check_column_order(centers: Any, feature_names: np.ndarray | None, parameter_name: str) -> None:
    """Raise if `centers` is a table with a feature at the wrong index. Its columns are read by position."""
    columns = list(getattr(centers, "column_names", None) or getattr(centers, "columns", ()))
    features = [] if feature_names is None else list(feature_names)
    for index, (column, feature) in enumerate(zip(columns, features, strict=False)):
        if column != feature and column in features:
            raise ValueError(
                f"The columns of {parameter_name} are not in the order of the features: "
                f"column {index} is {column!r}, expected {feature!r}."
            )


def derive_seed(random_state: Any) -> int:
    """Convert `random_state` to the integer seed of all later random number generators."""
    if isinstance(random_state, np.random.Generator):
        return int(random_state.integers(2**32))
    if isinstance(random_state, int | np.integer) and random_state >= 0:
        return int(random_state)
    return int(check_random_state(random_state).randint(2**32, dtype=np.uint32))
