"""The k-means interface of a back end: complete steps, on per-row state that stays on its device.

The solver receives scalars, and host vectors with an entry for each cluster. Costs are weighted sums of
squared distances.
"""

import copy
from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Self

import numpy as np

from gpu_birch.host.backends.records import Lists, Matrix

SPLIT_ITERATIONS = 2  # Lloyd iterations on the two halves of each cluster.

Labels = Any  # uint32 [row], on the device


class Partition(NamedTuple):
    """Centers, with each point assigned to the nearest one that it is compared with."""

    centers: Matrix
    labels: Labels
    neighbors: Lists | None  # The centers that each cluster's points are compared with; None means all.
    state: Any  # Private to the back end.


class Splits(NamedTuple):
    """A candidate two-way split for each of k clusters."""

    halves: Matrix  # Rows j and k + j are the two centers for cluster j.
    gains: np.ndarray  # float64 [k]


class LloydState(ABC):
    """One run of Lloyd's algorithm. Call `update_centers` and `reassign_points` alternately."""

    @abstractmethod
    def update_centers(self) -> float:
        """Compute the mean of each cluster, and return the cost at those means."""

    @abstractmethod
    def compute_first_saving(self) -> float:
        """Return the cost reduction of the first `update_centers` call."""

    @abstractmethod
    def reassign_points(self, momentum: float) -> int:
        """Extrapolate the means by `momentum` times their last shift. Return the number of changed labels."""

    @abstractmethod
    def get_partition(self, needs_cost: bool) -> Partition:
        """Return the partition. If `needs_cost` is false, call `refresh_distances` before other steps."""


class KMeansSteps(ABC):
    """The steps of k-means on one set of weighted points."""

    max_exhaustive_work: float  # The maximum multiply-adds of a pass over all centers.

    def __init__(self, points: Matrix, is_spherical: bool) -> None:
        self.points = points
        self.is_spherical = is_spherical  # Centers are unit vectors.
        self.is_exhaustive = False  # If true, points are compared with all centers for any k.
        self.length_tolerance = 8 * float(np.finfo(points.dtype).eps)  # The rounding error of a unit vector.

    def with_exhaustive_search(self) -> Self:
        steps = copy.copy(self)
        steps.is_exhaustive = True
        return steps

    # Assignment

    @abstractmethod
    def assign_points(self, centers: Matrix, nearby_labels: Labels | None = None) -> Partition:
        """Assign the points to `centers`. A neighbor search may start from each point's `nearby_labels`."""

    @abstractmethod
    def assign_to_neighbors(self, centers: Matrix, labels: Labels, neighbors: Lists) -> Partition:
        """Assign each point to the nearest of `neighbors[its label]`."""

    @abstractmethod
    def assign_with_offsets(self, centers: Matrix, labels: Labels, offsets: np.ndarray) -> Partition:
        """Assign each point among its label's neighbors, adding float64 `offsets[center]` to each distance.

        The result has the true distances to the assigned centers, and no valid second distances.
        """

    @abstractmethod
    def refresh_distances(self, partition: Partition) -> Partition:
        """Return `partition` with exact distances, as `split_clusters` and `compute_removal_costs` need."""

    @abstractmethod
    def take_labels(self, labels: Labels, index: Labels) -> Labels:
        """Return `labels[index]` on the device. Either argument may be on the host."""

    @abstractmethod
    def replace_labels(self, labels: Labels, rows: np.ndarray, new_labels: np.ndarray) -> Labels:
        """Return a copy of `labels` with `new_labels` at `rows`."""

    # Updating centers

    @abstractmethod
    def start_lloyd(self, partition: Partition) -> LloydState: ...

    @abstractmethod
    def compute_means(self, partition: Partition) -> tuple[Matrix, np.ndarray, np.ndarray]:
        """After `assign_with_offsets`, return each cluster's optimal center, weight, and cost at it."""

    @abstractmethod
    def compute_cost(self, partition: Partition) -> float: ...

    @abstractmethod
    def compute_cluster_weights(self, partition: Partition) -> np.ndarray:
        """Return float64 [k], which is 0 for an empty cluster."""

    @abstractmethod
    def sample_distances(self, partition: Partition, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the squared distances of the sampled `rows` to their centers, and their weights."""

    # Splitting

    @abstractmethod
    def split_clusters(
        self, partition: Partition, rng: np.random.Generator, selected: np.ndarray | None = None
    ) -> Splits:
        """Compute a split for each cluster. If `selected` is given, only those labels need valid results."""

    @abstractmethod
    def find_highest_cost_points(self, partition: Partition, max_count: int) -> np.ndarray:
        """Return up to `max_count` rows at which a new center gives the largest positive cost reduction."""

    # Merging

    @abstractmethod
    def compute_removal_costs(self, partition: Partition) -> np.ndarray:
        """Return float64 [k]: the cost of moving each cluster's points to their second nearest center."""

    @abstractmethod
    def find_nearest_other_centers(self, partition: Partition) -> np.ndarray:
        """Return uint32 [k]: the label of each center's nearest other center."""

    @abstractmethod
    def match_centers(self, queries: Matrix, centers: Matrix) -> tuple[np.ndarray, np.ndarray]:
        """Return the nearest of `centers` to each of `queries`, and a key that is monotonic in distance."""

    @abstractmethod
    def merge_points(
        self, n_groups: int, is_one_cell: bool, rng: np.random.Generator
    ) -> tuple["KMeansSteps", Labels]:
        """Merge the points into about `n_groups` by Ward's method. Return those, and each point's group.

        Unless `is_one_cell`, the points are first divided into cells, and only merge within a cell.
        """
