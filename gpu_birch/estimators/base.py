"""The public methods of every estimator.

They pass the state from `StatefulEstimator` explicitly to `Stream` (ingest), `chunking` (input validation),
`solving` (k-means), `merging`, `snapshots` (read-only copies), `persistence` and `reporting`.
"""

import os
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self

import numpy as np
from sklearn import get_config
from sklearn.base import ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin

from gpu_birch.coreset.tables import Clustering
from gpu_birch.estimators import chunking, merging, outliers, persistence, reporting, snapshots, solving
from gpu_birch.estimators.inputs import add_column_names_to_errors, is_stream, validate_sample_weight
from gpu_birch.estimators.nearest_rows import NearestRows, NearestRowSearch
from gpu_birch.estimators.progress import show_ingest_progress
from gpu_birch.estimators.stateful import StatefulEstimator
from gpu_birch.host.assignment.hierarchy import build_hierarchy
from gpu_birch.host.summary import Levels
from gpu_birch.io.model_file import FileName, write_model


class StreamClusterer(TransformerMixin, ClassNamePrefixFeaturesOutMixin, ClusterMixin, StatefulEstimator):
    """Inserts rows into a coreset, and solves k-means on it lazily, when the centers are next read."""

    algorithm: ClassVar[str]  # The estimator's name in a model file.

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Reset the model, build a coreset of `X` and compute the centers.

        Parameters
        ----------
        X : array-like, sparse matrix or tensor of shape (n_samples, n_features), or an iterable
            An iterable yields chunks, each `X` or `(X, sample_weight)`. It is read once, so `labels_` is
            not set. An array is read a second time to compute `labels_` and an exact `inertia_`.
        y : ignored
        sample_weight : array-like of shape (n_samples,), optional

        Returns
        -------
        self
        """
        with self._reset_fitted_state():
            if self.scale is True:
                self._create_standardized_stream(X, sample_weight)
            if is_stream(X):
                self._add_chunks(X, sample_weight)
                self._get_solution()
            else:
                rows = self._check_input(X, min_rows=1)
                weights = validate_sample_weight(sample_weight, rows.shape[0])
                with show_ingest_progress(self.verbose, rows.shape[0]) as report_progress:
                    self._add_rows(rows, weights, report_progress)
                self._record_rows(X)
                self._compute_labels(rows, weights)
        return self

    def fit_predict(self, X: Any, y: Any = None, **params: Any) -> np.ndarray:
        """Call `fit` on an array, and return `labels_`."""
        if is_stream(X):
            raise ValueError(
                f"X must be an array for fit_predict, got {type(X).__name__}: an iterable of chunks is "
                "read only once. Call fit, then predict."
            )
        return super().fit_predict(X, y, **params)

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Add a chunk of any size to the coreset, without running k-means.

        If a row is invalid, the model is unchanged. After Ctrl-C it contains the first `n_samples_seen_`
        rows of the stream.

        Parameters
        ----------
        X : array-like, sparse matrix or tensor of shape (n_samples, n_features)
        y : ignored
        sample_weight : array-like of shape (n_samples,), optional

        Returns
        -------
        self
        """
        stream, row_count = self._stream, 0
        if stream and sample_weight is None and not self._build_enlarged_settings(stream):
            row_count = stream.try_add_small_chunk(X, self.device)
        if row_count := row_count or self._add_chunk(X, sample_weight):
            self._last_chunk_end = row_count
            self._invalidate_labels()
        return self

    def merge(self, other: Self, *, allow_repeats: bool = False) -> Self:
        """Add the rows of `other` to this model by merging the coresets.

        Parameters
        ----------
        other : fitted model of the same class, feature count, column names and metric
            It is not modified. If the budgets differ, this model's budget applies.
        allow_repeats : bool, default=False
            Merge even if rows would be counted twice. By default that raises ValueError, if one model
            derives from a copy of the other or both have read the same rows through `read_chunks`.

        Returns
        -------
        self
        """
        if type(other) is not type(self):
            raise ValueError(
                f"Cannot merge a {type(other).__name__} into a {type(self).__name__}. Expected other to be a "
                f"{type(self).__name__}."
            )
        other_stream, other_names = other._get_stream(), other._feature_names
        if not self.__sklearn_is_fitted__():
            with self._reset_fitted_state():
                self._set_features(other_stream.n_features, other_names)
                rows = np.empty((0, other_stream.n_features), other_stream.dtype)
                self._create_stream(rows, other_stream.scale if self.scale is True else self.scale)
                return self.merge(other)
        stream = self._get_stream()
        merging.check_compatibility(stream, self._feature_names, other_stream, other_names)
        max_overlap = min(stream.n_rows, other_stream.n_rows)
        with other_stream.lock:
            other_provenance = other.provenance_.copy_with_closed_segment()
        with stream.lock:
            overlap = merging.check_overlap(self.provenance_, other_provenance, max_overlap, allow_repeats)
        if self.device != "auto":
            stream.move_to_device(self._compute_device)
        stream.merge_stream(other_stream)
        with stream.lock:
            self.provenance_ = self.provenance_.merge_with(other_provenance, overlap)
        self.notes_ = merging.merge_notes(self.notes_, other.notes_)
        self._invalidate_labels()
        return self

    @add_column_names_to_errors
    def refine(self, chunks: Iterable[Any], *, approximate: bool = False) -> Self:
        """Update the centers by one Lloyd iteration over `chunks`.

        Parameters
        ----------
        chunks : iterable of `X` or `(X, sample_weight)`
            The coreset does not change. After new data, the next solve starts from the refined centers.
        approximate : bool, default=False
            As for `predict`.

        Returns
        -------
        self
        """
        solution, device = self._get_solution(), self.device_ if self._stream else "cpu"
        checked_chunks = chunking.iterate_checked_chunks(chunks, None, self._check_input)
        self._solution = solving.refine_solution(solution, checked_chunks, approximate, device)
        self._invalidate_labels()
        return self

    def set_params(self, **params: Any) -> Self:
        """Set parameters, as in scikit-learn. `n_clusters`, `balanced` and `device` apply immediately."""
        if params.keys() & {"n_clusters", "balanced"} and self._last_chunk_end:
            self._invalidate_labels()
        return super().set_params(**params)

    def predict(self, X: Any, *, approximate: bool = False) -> Any:
        """Return the label of each row's nearest center.

        Parameters
        ----------
        X : array, table, sparse matrix or tensor of shape (n_samples, n_features), or an iterable of chunks
            A row that `read_chunks` skips gets the label -1, and NaN from `nearest` and `transform`.
        approximate : bool, default=False
            With 4,096 or more centers, use a faster search that may miss the nearest.

        Returns
        -------
        int32 array of shape (n_samples,), on the device of `X`
        """
        solution, device = self._get_solution().select_search_mode(approximate), self._compute_device
        return self._map_chunks(X, lambda rows: solution.predict_on_input_device(rows, device))[0]

    def nearest(self, X: Any, *, n_centers: int | None = None, approximate: bool = False) -> tuple[Any, Any]:
        """Like `predict`, but also return the distance to that center, or find several nearest centers.

        Parameters
        ----------
        X : array, table, sparse matrix or tensor of shape (n_samples, n_features), or an iterable of chunks
        n_centers : int, optional
            Return this many centers for each row, sorted by distance and then by label. If `Birch` labels
            rows by its subclusters, those are the centers, and a label may occur more than once in a row.
        approximate : bool, default=False

        Returns
        -------
        labels, distances : arrays on the device of `X`
            Of shape (n_samples,), or (n_samples, n_centers) if `n_centers` is given.
        """
        solution, device = self._get_solution().select_search_mode(approximate), self._compute_device
        if n_centers is None:
            return self._map_chunks(
                X, lambda rows: solution.predict_on_input_device(rows, device, with_distances=True)
            )
        is_integer = isinstance(n_centers, int | np.integer) and not isinstance(n_centers, bool)
        if not (is_integer and 1 <= n_centers <= len(solution.centers)):
            raise ValueError(
                f"n_centers must be an integer in [1, {len(solution.centers)}], got {n_centers!r}."
            )
        return self._map_chunks(X, lambda rows: solution.rank_centers(rows, device, int(n_centers)))

    def transform(self, X: Any) -> Any:
        """Return the distance from each row to each center: Euclidean, or 1 - cos.

        Parameters
        ----------
        X : array, table, sparse matrix or tensor of shape (n_samples, n_features), or an iterable of chunks

        Returns
        -------
        array of shape (n_samples, n_clusters), on the device of `X`
        """
        assigner = self._get_solution().assigner
        return self._map_chunks(X, lambda rows: (assigner.compute_distances(rows, self._compute_device),))[0]

    @add_column_names_to_errors
    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return the negative cost of the centers on `X`, so that higher is better.

        Parameters
        ----------
        X : array, table, sparse matrix or tensor of shape (n_samples, n_features), or an iterable of chunks
        y : ignored
        sample_weight : array-like of shape (n_samples,), optional

        Returns
        -------
        float
        """
        chunks = chunking.iterate_checked_chunks(X, sample_weight, self._check_input)
        return -solving.compute_cost(self._get_center_assigner(), chunks, self._compute_device)

    def outlier_score(self, X: Any) -> Any:
        """Score how much each row differs from the stream. A typical row scores about 1.

        The score increases with the distance to the three nearest reference points: sampled rows or CFs.
        With `BICO`'s sample it is calibrated, so that about 1% of the stream's rows exceed 2. A row is not
        compared with itself, so a row of the stream can have a high score.

        Parameters
        ----------
        X : array, sparse matrix or tensor of shape (n_samples, n_features), or an iterable of chunks

        Returns
        -------
        array of shape (n_samples,), on the device of `X`
        """
        scorer = outliers.get_scorer(self._get_solution(), self._get_stream(), self._build_clustering)
        return self._map_chunks(X, lambda rows: (scorer.score_rows(rows, self._compute_device),))[0]

    @add_column_names_to_errors
    def nearest_rows(self, X: Any, n: int = 5) -> NearestRows:
        """Find the `n` rows nearest each center, in one pass and bounded memory.

        Parameters
        ----------
        X : array, sparse matrix or tensor of shape (n_samples, n_features), or an iterable of chunks
            Weights are ignored. The indices also count the rows that `read_chunks` skips.
        n : int, default=5
            If `X` has fewer rows, all are returned. Ties are broken by the lower index.

        Returns
        -------
        NearestRows
            A named tuple of `indices`, `distances` (Euclidean, or 1 - cos) and `rows`.
        """
        if not isinstance(n, int | np.integer) or n < 1:
            raise ValueError(f"n must be an integer >= 1, got {n!r}.")
        search = NearestRowSearch(self._get_center_assigner(), self._compute_device, int(n))
        for chunk, valid_mask in chunking.iterate_masked_chunks(X):
            search.add_rows(self._check_input(chunk), valid_mask)
        return search.result

    def build_hierarchy(self, levels: Iterable[int]) -> list[np.ndarray]:
        """Group the clusters into nested levels, each by k-means on the centers of the level below.

        The result depends only on `cluster_centers_`, so it can change when the model is updated.

        Parameters
        ----------
        levels : sequence of int
            The number of groups on each level, in decreasing order, such as [64, 8].

        Returns
        -------
        list of int32 arrays
            For each level, the parent of every cluster in the level below. The first array has an entry
            for each row of `cluster_centers_`.
        """
        return build_hierarchy(self._get_center_assigner(), levels)

    def summary(self) -> dict[str, Any]:
        """Describe the coreset without running k-means.

        Returns
        -------
        dict
            JSON values: `n_samples_seen`, `n_cfs`, `budget`, `threshold`, `memory_bytes`, `device` and more.
        """
        return snapshots.describe_stream(self._get_stream(), type(self).__name__, self.n_clusters)

    @add_column_names_to_errors
    def cluster_table(self, X: Any = None, *, texts: Any = None) -> Any:
        """Describe each cluster, using the coreset. Requires pandas.

        The values are estimates. For exact sizes, count the labels from `predict`.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features), or an iterable of chunks, optional
        texts : sequence of str, or True, optional
            The text of each row of `X`, from which the column `keywords` is computed. True selects the ids
            from `read_chunks(id_column=...)`.

        Returns
        -------
        DataFrame
            One row for each label: `weight`, `share` of all weight, `radius`, `cost` and `n_cfs`. The radius
            is the root mean square distance to the center or, under the cosine metric, the mean of 1 - cos.
        """
        return reporting.create_cluster_table(self, X, texts)

    @add_column_names_to_errors
    def report(
        self,
        path: str | os.PathLike[str] | None = None,
        X: Any = None,
        *,
        ids: Any = None,
        texts: Any = None,
        previous: Any = None,
    ) -> Any:
        """Create an HTML page that maps and describes the clusters. Requires the "plot" extra.

        Parameters
        ----------
        path : path-like, optional
            The HTML file to write.
        X : array-like of shape (n_samples, n_features), or an iterable of chunks, optional
            The page shows the rows nearest each center. Without `X` it contains no input rows.
        ids : sequence, optional
            The text to show for each row of `X`. By default the ids from `read_chunks(id_column=...)`, or
            else `texts`, or else the row index.
        texts : sequence of str, or True, optional
            As for `cluster_table`. The page names each cluster by its keywords.
        previous : fitted model, optional
            The page shows the changes since this model, as `compare_models` finds them.

        Returns
        -------
        None, or without `path` an object that a notebook renders as the page. Its `html` is the source.
        """
        return reporting.create_report(self, path, X, ids, texts, previous)

    def save(
        self, path: FileName, notes: dict[str, Any] | None = None, *, centers_only: bool = False
    ) -> None:
        """Write the model to one file, atomically. `gpu_birch.load` restores it on any device.

        A full model contains input rows, and the center of a one-row cluster equals that row. The file is
        at most as permissive as the files that the model was loaded from or read with `read_chunks`.

        Parameters
        ----------
        path : path-like or URL
        notes : dict, optional
            JSON values to store in the file's header, in addition to `notes_`.
        centers_only : bool, default=False
            Write a small model without the coreset. It can label rows, but does not support `partial_fit`.
        """
        header, arrays = self._export_centers() if centers_only else self._export_state()
        self._validate_params()  # `load` rejects a file with invalid parameters.
        params, init = persistence.encode_params(self.get_params(deep=False), self._stream)
        if init is not None and header["stream"]:
            arrays["init"] = init
        header |= {"algorithm": self.algorithm, "params": params, "notes": header["notes"] | (notes or {})}
        write_model(path, header, arrays, self.provenance_.permissions)

    def _copy_tree_levels(self) -> Levels:
        """Return the `centers`, `radii` (in scaled units) and `levels` (1 at the top) of the tree nodes."""
        return snapshots.copy_tree_levels(self._get_stream())

    def _build_clustering(self) -> Clustering:
        """Assign each CF to its cluster, for tables and plots."""
        cf_labels, centers = self._get_solution().subcluster_labels, self._get_center_assigner().centers
        if cf_labels is not None:
            return Clustering.from_labels(self.coreset_, centers, cf_labels)
        return Clustering.from_centers(self.coreset_, centers)

    @add_column_names_to_errors
    def _map_chunks(self, X: Any, compute_results: Callable[[Any], tuple[Any, ...]]) -> tuple[Any, ...]:
        return chunking.map_chunks(compute_results, X, self._check_input, self.n_features_in_)

    def __dir__(self) -> Iterable[str]:
        # scikit-learn's `__dir__` reads every property, so tab completion would run k-means.
        return object.__dir__(self)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    @property
    def _n_features_out(self) -> int:
        return len(self.cluster_centers_)

    def _repr_html_inner(self) -> str:
        if self._stream is None:
            return super()._repr_html_inner()
        return reporting.render_model(self, self._stream, self._is_solved)

    def _repr_mimebundle_(self, **options: Any) -> dict[str, str]:
        html = {"text/html": self._repr_html_inner()} if get_config()["display"] == "diagram" else {}
        return {"text/plain": repr(self), **html}
