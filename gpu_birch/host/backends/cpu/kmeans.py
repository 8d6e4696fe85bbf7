"""The k-means steps on the CPU. Per-row state is NumPy vectors."""

import numpy as np

from gpu_birch.host.backends.cpu.lloyd import Bounds, CpuLloydState, reassign_rows
from gpu_birch.host.backends.grouping.center_tree import CenterTree
from gpu_birch.host.backends.grouping.division import divide_points, sum_by_nearest_in_lists
from gpu_birch.host.backends.grouping.lists import (
    create_consecutive_lists,
    iterate_distance_tables,
    order_by_group,
)
from gpu_birch.host.backends.grouping.means import (
    Means,
    WeightedPoints,
    compute_squared_norms,
    stack_matrices,
)
from gpu_birch.host.backends.grouping.ward import merge_points
from gpu_birch.host.backends.groups import group_rows
from gpu_birch.host.backends.kmeans import SPLIT_ITERATIONS, KMeansSteps, Partition, Splits
from gpu_birch.host.backends.matrices import make_row_indices, select_all_rows
from gpu_birch.host.backends.records import IndexedRows, Lists, Matrix

MIN_K_FOR_NEIGHBORS = 1000  # For a smaller k, a GEMM with all centers is almost as fast.
_N_TRIALS = 4  # The number of candidate points per cluster for the second center of a split.
_CELL_SIZE = 128
_BEAM_WIDTHS, _MAX_K_FOR_NARROW_BEAM = (8, 16), 32_768  # Parameters of the neighbor search.
_MAX_K_FOR_EXACT_NEIGHBORS = 8192  # Above it, a beam search is faster than comparing all pairs.
_N_OFFSET_NEIGHBORS = 16  # Balancing repeats its assignment often, so short lists suffice.


class CpuKMeansSteps(KMeansSteps):
    max_exhaustive_work = 1e11

    def __init__(self, problem: WeightedPoints) -> None:
        super().__init__(problem.points, problem.is_spherical)
        self._problem, self._backend, self._weights = problem, problem.backend, problem.weights

    def assign_points(self, centers: Matrix, nearby_labels: np.ndarray | None = None) -> Partition:
        if len(centers) < MIN_K_FOR_NEIGHBORS or self.is_exhaustive:
            nearest = self._backend.distances.create_index(centers).find_nearest_center(self.points)
            bounds = Bounds(
                np.sqrt(nearest.min_distances, dtype=np.float64),
                np.sqrt(nearest.second_distances, dtype=np.float64),
            )
            return Partition(centers, nearest.labels, None, bounds)
        tree = CenterTree(self._backend, centers, _BEAM_WIDTHS[len(centers) > _MAX_K_FOR_NARROW_BEAM])
        labels = tree.find_nearest_center(self.points).labels if nearby_labels is None else nearby_labels
        return self.assign_to_neighbors(centers, labels, tree.find_neighbors())

    def assign_to_neighbors(self, centers: Matrix, labels: np.ndarray, neighbors: Lists) -> Partition:
        return self.refresh_distances(Partition(centers, labels, neighbors, None))

    def assign_with_offsets(self, centers: Matrix, labels: np.ndarray, offsets: np.ndarray) -> Partition:
        neighbors, rows = self._find_offset_neighbors(centers), order_by_group(labels, len(centers))
        list_ids, list_offsets = labels[rows], offsets.astype(centers.dtype)[neighbors.entries]
        labels, distances, points = np.empty_like(labels), np.empty(len(rows)), IndexedRows(self.points, rows)
        for part, table in iterate_distance_tables(self._backend, points, list_ids, centers, neighbors):
            columns = (table + list_offsets[list_ids[part]]).argmin(axis=1)
            labels[rows[part]] = neighbors.entries[list_ids[part], columns]
            distances[rows[part]] = np.sqrt(table[np.arange(len(table)), columns], dtype=np.float64)
        return Partition(centers, labels, neighbors, Bounds(distances, distances))

    def _find_offset_neighbors(self, centers: Matrix) -> Lists:
        k, count, operations = len(centers), min(_N_OFFSET_NEIGHBORS, len(centers)), self._backend.distances
        if k <= _MAX_K_FOR_EXACT_NEIGHBORS:
            entries = operations.create_index(centers).rank_centers(operations, centers, count)[0]
            return Lists(entries, np.full(k, count, np.uint32))
        neighbors = CenterTree(self._backend, centers).find_neighbors()
        return Lists(neighbors.entries[:, :count].copy(), np.minimum(neighbors.lengths, count))

    def refresh_distances(self, partition: Partition) -> Partition:
        bounds = Bounds(*np.empty((2, len(self.points))))
        partition = partition._replace(labels=partition.labels.copy(), state=bounds)
        reassign_rows(self._problem, partition, make_row_indices(len(self.points)))
        return partition

    def take_labels(self, labels: np.ndarray, index: np.ndarray) -> np.ndarray:
        return labels[index]

    def replace_labels(self, labels: np.ndarray, rows: np.ndarray, new_labels: np.ndarray) -> np.ndarray:
        labels = labels.copy()
        labels[rows] = new_labels
        return labels

    def start_lloyd(self, partition: Partition) -> CpuLloydState:
        return CpuLloydState(self._problem, partition)

    def compute_means(self, partition: Partition) -> tuple[Matrix, np.ndarray, np.ndarray]:
        sums = Means(self._backend, partition.centers, self.is_spherical)
        sums.add_rows(self.points, self._weights, make_row_indices(len(self.points)), partition.labels)
        means, costs = sums.compute_centers()
        return means, sums.weights, costs

    def compute_cost(self, partition: Partition) -> float:
        return float(np.einsum("i,i,i->", self._weights, partition.state.upper, partition.state.upper))

    def compute_cluster_weights(self, partition: Partition) -> np.ndarray:
        return np.bincount(partition.labels, self._weights, len(partition.centers))

    def sample_distances(self, partition: Partition, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return partition.state.upper[rows] ** 2, self._weights[rows]

    def split_clusters(
        self, partition: Partition, rng: np.random.Generator, selected: np.ndarray | None = None
    ) -> Splits:
        backend, points, weights, k = self._backend, self.points, self._weights, len(partition.centers)
        if selected is None:
            groups = group_rows(partition.labels, k)
        else:
            rows = np.flatnonzero(np.isin(partition.labels, selected)).astype(np.uint32)
            groups = group_rows(partition.labels[rows], k, rows)
        clusters, ends, rows = groups.targets, groups.ends, groups.members
        labels, distances = partition.labels[rows], np.square(partition.state.upper[rows])
        costs = np.bincount(labels, weights[rows] * distances, k)
        # Normalize by cluster cost, so that the cumulative sum does not round away low-cost clusters.
        fractions = np.append(0, np.cumsum(weights[rows] * distances / np.where(costs > 0, costs, 1)[labels]))
        draws = rng.uniform(fractions[ends[:-1], None], fractions[ends[1:], None], (len(clusters), _N_TRIALS))
        trials = Lists(np.zeros((k, _N_TRIALS), np.uint32), np.full(k, _N_TRIALS, np.uint32))
        trials.entries[clusters] = rows[
            (fractions.searchsorted(draws, "right") - 1).clip(0, ends[1:, None] - 1)
        ]
        savings = np.empty((len(rows), _N_TRIALS))
        for part, table in iterate_distance_tables(
            backend, IndexedRows(points, rows), labels, points, trials
        ):
            savings[part] = weights[rows[part], None] * np.maximum(distances[part, None] - table, 0)
        best_trials = trials.entries[:, 0].copy()
        best_trials[clusters] = trials.entries[clusters, np.add.reduceat(savings, ends[:-1]).argmax(axis=1)]
        halves = stack_matrices(backend, [partition.centers, self._problem.take_centers(best_trials)])
        pairs = Lists(make_row_indices(2 * k).reshape(2, k).T.copy(), np.full(k, 2, np.uint32))
        for _ in range(SPLIT_ITERATIONS):
            halves, half_costs = sum_by_nearest_in_lists(
                self._problem, rows, labels, halves, pairs
            ).compute_centers()
        return Splits(halves, costs - half_costs[:k] - half_costs[k:])

    def find_highest_cost_points(self, partition: Partition, max_count: int) -> np.ndarray:
        gains = self._backend.distances.compute_assigned_distances(
            self.points, partition.centers, partition.labels
        )
        if self.is_spherical:  # No unit vector is nearer to a centroid than its own direction.
            to_sphere = np.abs(1 - np.sqrt(compute_squared_norms(self._backend, self.points)))
            gains -= np.square(to_sphere + self.length_tolerance)
        rows = np.argsort(-self._weights * gains)[:max_count]
        return rows[gains[rows] > 0].astype(np.uint32)

    def compute_removal_costs(self, partition: Partition) -> np.ndarray:
        increases = self._weights * (partition.state.lower**2 - partition.state.upper**2)
        return np.bincount(partition.labels, increases, len(partition.centers))

    def find_nearest_other_centers(self, partition: Partition) -> np.ndarray:
        centers, k = partition.centers, len(partition.centers)
        labels, nearest = make_row_indices(k), np.empty(k, np.uint32)
        list_ids = labels if partition.neighbors else np.zeros(k, np.uint32)
        lists = partition.neighbors or create_consecutive_lists(np.array([k]))
        for part, table in iterate_distance_tables(
            self._backend, select_all_rows(centers), list_ids, centers, lists
        ):
            table[lists.entries[list_ids[part]] == labels[part, None]] = np.inf
            nearest[part] = lists.entries[list_ids[part], table.argmin(axis=1)]
        return nearest

    def match_centers(self, queries: Matrix, centers: Matrix) -> tuple[np.ndarray, np.ndarray]:
        partition = CpuKMeansSteps(
            WeightedPoints(self._backend, queries, np.ones(len(queries)))
        ).assign_points(centers)
        return partition.labels, partition.state.upper

    def merge_points(
        self, n_groups: int, is_one_cell: bool, rng: np.random.Generator
    ) -> tuple["CpuKMeansSteps", np.ndarray]:
        problem = self._problem._replace(is_spherical=False)
        cells = (
            np.zeros(len(self.points), np.uint32)
            if is_one_cell
            else divide_points(problem, _CELL_SIZE, rng).cells
        )
        merged, groups = merge_points(problem, cells, n_groups)
        return CpuKMeansSteps(merged), groups
