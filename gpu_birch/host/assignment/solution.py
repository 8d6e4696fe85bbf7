"""The result of a model's solver."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpu_birch.host.assignment.assigner import Assigner
from gpu_birch.host.backends.arrays import get_gpu_name, move_to_device_of, use_gpu_of


@dataclass(eq=False)
class Solution:
    """Centers with their index and cost, and the model state that they were computed for.

    A row's label is the index of its nearest center. After BIRCH's global step, the centers are those of the
    subclusters, and `subcluster_labels` maps each to its cluster.
    """

    assigner: Assigner
    solved_for: tuple[int, Any] | None = None  # (n_samples_seen, n_clusters)
    cost: float | None = None  # None until it is computed
    subcluster_labels: np.ndarray | None = None
    is_balanced: bool = False

    def __post_init__(self) -> None:
        labels, size = self.subcluster_labels, len(self.centers)
        if labels is not None and (labels.shape != (size,) or labels.dtype.kind not in "iu"):
            raise ValueError(
                f"subcluster_labels must contain one integer for each of the {size:,} subclusters, "
                f"got dtype {labels.dtype} and shape {labels.shape}."
            )

    @property
    def centers(self) -> np.ndarray:
        return self.assigner.centers

    def select_search_mode(self, approximate: bool) -> "Solution":
        return replace(self, assigner=self.assigner.approximate) if approximate else self

    def predict_labels(self, X: Any, device: str) -> np.ndarray:
        return self._map_to_clusters(self.assigner.predict_labels(X, device))

    def find_nearest_center(self, X: Any, device: str) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's label, and its cost at the nearest center."""
        nearest, costs = self.assigner.find_nearest_center(X, device)
        return self._map_to_clusters(nearest), costs

    def rank_centers(self, X: Any, device: str, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the labels of the `count` nearest centers and the distances, [row, count] on the host."""
        nearest, costs = self.assigner.rank_centers(X, device, count)
        return self._map_to_clusters(nearest), self.assigner.convert_costs_to_distances(costs)

    def predict_on_input_device(self, X: Any, device: str, with_distances: bool = False) -> tuple[Any, ...]:
        """Return (labels,) or (labels, distances to the nearest center), on the device of `X`."""
        if get_gpu_name(X):
            nearest, *distances = self.assigner.predict_on_gpu(X, with_distances)
            if self.subcluster_labels is not None:
                with use_gpu_of(X):
                    nearest = move_to_device_of(self.subcluster_labels, X)[nearest]
            return nearest, *distances
        if not with_distances:
            return (self.predict_labels(X, device),)
        labels, costs = self.find_nearest_center(X, device)
        return labels, self.assigner.convert_costs_to_distances(costs)

    def _map_to_clusters(self, nearest: np.ndarray) -> np.ndarray:
        return nearest if self.subcluster_labels is None else self.subcluster_labels[nearest]
