"""The k-means steps on a GPU. Weights, labels, distances and the float16 points stay on the device.

Every assignment is followed by a segmented reduction and one synchronization, which downloads a few scalars.
So a partition always has exact costs and its clusters' means, and Hamerly's bounds are not needed.
"""

from typing import Any, NamedTuple

import numpy as np

from gpu_birch.host.backends.cuda.runtime import Gpu
from gpu_birch.host.backends.cuda.search import PointSearch
from gpu_birch.host.backends.cuda.segments import compute_means, sort_by_label, sum_by_label
from gpu_birch.host.backends.cuda.transfers import download_arrays, start_download, upload_vectors
from gpu_birch.host.backends.cuda.ward import find_ward_groups
from gpu_birch.host.backends.kmeans import SPLIT_ITERATIONS, KMeansSteps, LloydState, Partition, Splits
from gpu_birch.host.backends.matrices import make_row_indices
from gpu_birch.host.backends.records import Lists, Matrix
from gpu_birch.kernels.cuda import kmeans as kernels
from gpu_birch.kernels.cuda.rows import compute_assigned_distances, copy_rows
from gpu_birch.kernels.cuda.segments import COST, MEAN_COST, N_STATISTICS, WEIGHT, Segments, sum_rows


class Clusters(NamedTuple):
    """The GPU's `Partition.state`. Arrays are on the device."""

    segments: Segments
    means: Matrix
    statistics: Any  # float64 [statistic, label]
    cost: float
    mean_cost: float
    n_changed: int  # The number of labels that differ from the previous partition's.
    host_statistics: Any = None  # A copy of `statistics`, after `assign_with_offsets` only.
    neighbors: Any = None  # uint32 [label, neighbor], or None if all centers were searched.
    second_distances: Any = None  # [row], with `neighbors` only.


class CudaKMeansSteps(KMeansSteps):
    max_exhaustive_work = 2e13

    def __init__(self, gpu: Gpu, search: PointSearch, weights: Any, is_spherical: bool) -> None:
        """`weights` is float64 [row], on the host or the device."""
        super().__init__(search.points, is_spherical)
        self._gpu, self._search = gpu, search
        self._weights = self._to_device(weights, np.float64)

    def _to_device(self, vector: Any, dtype: Any = np.uint32) -> Any:
        if not isinstance(vector, np.ndarray):
            return vector
        return upload_vectors(self._gpu, vector.astype(dtype, copy=False).ravel())[0].reshape(vector.shape)

    def assign_points(self, centers: Matrix, nearby_labels: Any = None) -> Partition:
        if len(centers) < self._gpu.min_k_for_neighbors or self.is_exhaustive:
            return self._reduce_clusters(centers, self._search.find_labels(centers))
        labels = self._search.find_labels(centers) if nearby_labels is None else nearby_labels
        return self.assign_with_offsets(centers, labels, np.zeros(len(centers)))

    def assign_with_offsets(self, centers: Matrix, labels: Any, offsets: np.ndarray) -> Partition:
        entries = self._search.find_neighbors(centers, min(self._gpu.n_neighbors, len(centers)))
        wait_for_entries = start_download(self._gpu, entries)
        segments = sort_by_label(self._gpu, self._to_device(labels), len(centers))
        partition = self._search_neighbors(centers, segments, entries, offsets)
        lengths = np.full(len(centers), entries.shape[1], np.uint32)
        return partition._replace(neighbors=Lists(wait_for_entries()[0], lengths))

    def assign_to_neighbors(self, centers: Matrix, labels: Any, neighbors: Lists) -> Partition:
        segments = sort_by_label(self._gpu, self._to_device(labels), len(centers))
        partition = self._search_neighbors(centers, segments, self._to_device(neighbors.entries))
        return partition._replace(neighbors=neighbors)

    def reassign_points(self, partition: Partition, centers: Matrix) -> Partition:
        """Assign the points to `centers`, which have moved from those of `partition`."""
        if partition.neighbors is None:
            return self._reduce_clusters(centers, self._search.find_labels(centers), partition.labels)
        state = partition.state
        return self._search_neighbors(centers, state.segments, state.neighbors)._replace(
            neighbors=partition.neighbors
        )

    def _search_neighbors(
        self, centers: Matrix, segments: Segments, entries: Any, offsets: np.ndarray | None = None
    ) -> Partition:
        """Search the device neighbor lists `entries`. The caller adds the host lists to the result."""
        gpu, shape = self._gpu, (len(self.points),)
        labels, second_distances = (
            gpu.allocate_array(shape, np.uint32),
            gpu.allocate_array(shape, centers.dtype),
        )
        device_offsets = self._weights[:0] if offsets is None else self._to_device(offsets, np.float64)
        arguments = self.points, segments, centers, entries, device_offsets, (labels, second_distances)
        gpu.launch_kernel(kernels.assign_to_neighbors, len(centers), *arguments)
        partition = self._reduce_clusters(centers, labels, segments.labels, offsets is not None)
        return partition._replace(
            state=partition.state._replace(neighbors=entries, second_distances=second_distances)
        )

    def _reduce_clusters(
        self, centers: Matrix, labels: Any, previous_labels: Any = None, downloads_statistics: bool = False
    ) -> Partition:
        gpu, segments = self._gpu, sort_by_label(self._gpu, labels, len(centers))
        means, statistics = compute_means(
            gpu, self.points, self._weights, segments, centers, self.is_spherical
        )
        totals = gpu.allocate_zeros((N_STATISTICS + 1,), np.float64)
        gpu.launch_kernel(sum_rows, N_STATISTICS, statistics, totals)
        if previous_labels is not None:
            gpu.launch_per_item(kernels.count_differences, len(labels), labels, previous_labels, totals[-1:])
        # Balancing needs the statistics in every iteration, so they share its synchronization.
        totals, *host_statistics = download_arrays(gpu, totals, *[statistics] * downloads_statistics)
        cost, mean_cost, n_changed = totals[[COST, MEAN_COST, -1]].tolist()
        state = Clusters(segments, means, statistics, cost, mean_cost, int(n_changed), *host_statistics)
        return Partition(centers, labels, None, state)

    def refresh_distances(self, partition: Partition) -> Partition:
        return partition

    def take_labels(self, labels: Any, index: Any) -> Any:
        return self._gather_values(self._to_device(labels), self._to_device(index))

    def _gather_values(self, values: Any, index: Any) -> Any:
        result = self._gpu.allocate_array(index.shape, values.dtype)
        self._gpu.launch_per_item(kernels.gather_values, len(index), values, index, result)
        return result

    def replace_labels(self, labels: Any, rows: np.ndarray, new_labels: np.ndarray) -> Any:
        result = self._gpu.allocate_array((len(labels), 1), np.uint32)
        self._gpu.copy_array(result, labels)
        values, sources, targets = upload_vectors(self._gpu, new_labels, make_row_indices(len(rows)), rows)
        self._gpu.launch_kernel(copy_rows, len(rows), values.reshape(-1, 1), sources, result, targets)
        return result.reshape(-1)

    def start_lloyd(self, partition: Partition) -> LloydState:
        return _CudaLloydState(self._gpu, self, partition)

    def compute_means(self, partition: Partition) -> tuple[Matrix, np.ndarray, np.ndarray]:
        statistics = partition.state.host_statistics
        return partition.state.means, statistics[WEIGHT], statistics[MEAN_COST]

    def compute_cost(self, partition: Partition) -> float:
        return float(partition.state.cost)

    def compute_cluster_weights(self, partition: Partition) -> np.ndarray:
        return download_arrays(self._gpu, partition.state.statistics[WEIGHT])[0]

    def _compute_distances(self, partition: Partition) -> Any:
        """Return float64 [row]: the squared distance to each point's own center."""
        distances = self._gpu.allocate_array((len(self.points),), np.float64)
        self._gpu.launch_kernel(
            compute_assigned_distances,
            len(distances),
            self.points,
            partition.centers,
            partition.labels,
            distances,
        )
        return distances

    def sample_distances(self, partition: Partition, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        index, vectors = self._to_device(rows), (self._compute_distances(partition), self._weights)
        distances, weights = download_arrays(
            self._gpu, *(self._gather_values(vector, index) for vector in vectors)
        )
        return distances, weights

    def split_clusters(
        self, partition: Partition, rng: np.random.Generator, selected: np.ndarray | None = None
    ) -> Splits:
        gpu, points, weights, segments = self._gpu, self.points, self._weights, partition.state.segments
        (k, width), n_points = partition.centers.shape, len(points)
        distances, trials = (
            self._compute_distances(partition),
            gpu.allocate_zeros((k, kernels.N_TRIALS), np.int64),
        )
        savings, seed = (
            gpu.allocate_array((n_points, kernels.N_TRIALS), points.dtype),
            int(rng.integers(2**63)),
        )
        gpu.launch_per_item(
            kernels.draw_trials, savings.size, partition.labels, weights, distances, seed, trials
        )
        gpu.launch_per_item(
            kernels.compute_trial_savings, n_points, points, segments, distances, trials, savings
        )
        halves, total_savings = (
            gpu.allocate_array((2 * k, width), points.dtype),
            sum_by_label(gpu, savings, weights, segments),
        )
        gpu.copy_array(halves[:k], partition.centers)
        gpu.launch_kernel(
            kernels.copy_best_trials, k, points, trials, total_savings, int(self.is_spherical), halves[k:]
        )
        for _ in range(SPLIT_ITERATIONS):
            labels = gpu.allocate_array((n_points,), np.uint32)
            gpu.launch_per_item(kernels.assign_to_halves, n_points, points, segments, halves, labels)
            by_half = sort_by_label(gpu, labels, 2 * k)
            halves, statistics = compute_means(gpu, points, weights, by_half, halves, self.is_spherical)
        costs, half_costs = download_arrays(gpu, partition.state.statistics[COST], statistics[MEAN_COST])
        return Splits(halves, costs - half_costs[:k] - half_costs[k:])

    def find_highest_cost_points(self, partition: Partition, max_count: int) -> np.ndarray:
        gpu, distances = self._gpu, self._compute_distances(partition)
        negated_gains, tolerance = (
            gpu.allocate_array(distances.shape, np.float64),
            self.length_tolerance * self.is_spherical,
        )
        arguments = self.points, self._weights, distances, tolerance, negated_gains
        gpu.launch_kernel(kernels.compute_relocation_gains, len(distances), *arguments)
        order = gpu.argsort(negated_gains)[:max_count]
        rows, row_gains = download_arrays(gpu, order, self._gather_values(negated_gains, order))
        return rows[row_gains < 0].astype(np.uint32)

    def compute_removal_costs(self, partition: Partition) -> np.ndarray:
        state = partition.state
        distances = state.second_distances
        if distances is None:
            distances = self._search.find_second_distances(partition.centers, partition.labels)
        sums = sum_by_label(self._gpu, distances.reshape(-1, 1), self._weights, state.segments)
        second_costs, costs = download_arrays(self._gpu, sums, state.statistics[COST])
        return second_costs[:, 0] - costs

    def find_nearest_other_centers(self, partition: Partition) -> np.ndarray:
        first, second = download_arrays(self._gpu, self._search.find_neighbors(partition.centers, 2))[0].T
        return np.where(first == make_row_indices(len(first)), second, first)

    def match_centers(self, queries: Matrix, centers: Matrix) -> tuple[np.ndarray, np.ndarray]:
        nearest = self._search.create_index(centers).find_nearest_center(queries)
        return nearest.labels, nearest.min_distances

    def merge_points(
        self, n_groups: int, is_one_cell: bool, rng: np.random.Generator
    ) -> tuple["CudaKMeansSteps", Any]:
        """Merge into `n_groups`, within Voronoi cells of random points, which take one tensor-core pass."""
        gpu, search, n_points = self._gpu, self._search, len(self.points)
        if is_one_cell:
            max_cell_size, cells = n_points, sort_by_label(gpu, gpu.allocate_zeros((n_points,), np.uint32), 1)
        else:
            n_cells, max_cell_size = n_points // gpu.mean_cell_size, gpu.max_cell_size
            pivots = search.take_points(self._to_device(rng.choice(n_points, n_cells, replace=False)))
            cells = sort_by_label(gpu, search.find_labels(pivots), n_cells)
        sizes = n_groups, max_cell_size, search.max_table_bytes
        groups, roots = find_ward_groups(gpu, self.points, self._weights, cells, sizes)
        by_group = sort_by_label(gpu, groups, n_groups)
        means, statistics = compute_means(
            gpu, self.points, self._weights, by_group, search.take_points(roots), False
        )
        return CudaKMeansSteps(gpu, search.with_points(means), statistics[WEIGHT], False), groups


class _CudaLloydState(LloydState):
    def __init__(self, gpu: Gpu, steps: CudaKMeansSteps, start: Partition) -> None:
        self._gpu, self._steps, self._partition, self._previous_means = gpu, steps, start, start.centers

    def update_centers(self) -> float:
        return float(self._partition.state.mean_cost)

    def compute_first_saving(self) -> float:
        return float(self._partition.state.cost - self._partition.state.mean_cost)

    def reassign_points(self, momentum: float) -> int:
        centers = means = self._partition.state.means
        if momentum:
            centers, is_spherical = (
                self._gpu.allocate_array(means.shape, means.dtype),
                int(self._steps.is_spherical),
            )
            arguments = self._previous_means, means, momentum, is_spherical, centers
            self._gpu.launch_kernel(kernels.extrapolate_centers, len(means), *arguments)
        self._partition, self._previous_means = self._steps.reassign_points(self._partition, centers), means
        return int(self._partition.state.n_changed)

    def get_partition(self, needs_cost: bool) -> Partition:
        return self._partition
