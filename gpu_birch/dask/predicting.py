"""Lazy prediction. Workers receive only the centers, not the coreset."""

import math
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np

from gpu_birch.dask.partitions import (
    PartitionLocation,
    is_frame,
    locate_partitions,
    rechunk_by_rows,
    to_frame,
)
from gpu_birch.dask.workers import choose_task_device, limit_task_threads
from gpu_birch.estimators.base import StreamClusterer
from gpu_birch.estimators.inputs import extract_features, to_row_matrix
from gpu_birch.host.assignment import Solution


def predict(model: StreamClusterer, data: Any) -> Any:
    """Label rows with their nearest center, lazily.

    Parameters
    ----------
    model : a fitted BICO, Birch or StreamKMPlusPlus
        Its centers are read at the time of the call. Later changes to it do not affect the result.
    data : Dask array of shape (n_samples, n_features), or Dask DataFrame or Series

    Returns
    -------
    Dask array of shape (n_samples,), or Dask Series with the index of `data`
        int32 labels, partitioned like the rows.
    """
    if not isinstance(model, StreamClusterer):
        raise TypeError(f"model must be a BICO, Birch or StreamKMPlusPlus, got {type(model).__name__}.")
    solution = model._get_solution()
    if is_frame(data):
        data = to_frame(data)
        if hasattr(model, "feature_names_in_"):
            model._check_input(data._meta.astype(float))
        labeler = _Labeler(solution, model.device, math.nan, locate_partitions([math.nan] * data.npartitions))
        meta = _to_series(np.empty(0, np.int32), data._meta)
        return data.map_partitions(_label_frame, dask.delayed(labeler, traverse=False), meta=meta)
    blocks = rechunk_by_rows(data)
    if not math.isnan(blocks.shape[1]):
        model._check_input(np.empty((0, blocks.shape[1])))
    labeler = _Labeler(solution, model.device, blocks.size, locate_partitions(blocks.chunks[0]))
    delayed_labeler = dask.delayed(labeler, traverse=False)
    return da.map_blocks(_label_block, blocks, delayed_labeler, drop_axis=1, meta=np.empty(0, np.int32))


class _Labeler(NamedTuple):
    solution: Solution
    device: str
    n_values: float
    locations: list[PartitionLocation]

    def label_partition(self, X: Any, partition: int) -> np.ndarray:
        if not X.shape[0]:
            return np.empty(0, np.int32)
        n_features = self.solution.centers.shape[1]
        with limit_task_threads(len(self.locations)), self.locations[partition].translate_row_errors():
            rows = to_row_matrix(extract_features(X, n_features))
            if (actual_count := rows.shape[1]) != n_features:
                raise ValueError(
                    f"Partition {partition} has {actual_count} features, but the model has {n_features}."
                )
            labels = self.solution.predict_labels(rows, choose_task_device(self.device, self.n_values))
        return labels.astype(np.int32, copy=False)


def _label_block(block: Any, labeler: _Labeler, block_id: Any = None) -> np.ndarray:
    return labeler.label_partition(block, block_id[0])


def _label_frame(frame: Any, labeler: _Labeler, partition_info: Any = None) -> Any:
    return _to_series(labeler.label_partition(frame, partition_info["number"]), frame)


def _to_series(labels: np.ndarray, frame: Any) -> Any:
    return frame.iloc[:, :0].assign(label=labels)["label"]
