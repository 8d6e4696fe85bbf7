"""The distance interface on the CPU."""

import numpy as np

from gpu_birch.host import tuning
from gpu_birch.host.backends.cpu.index import CpuIndex
from gpu_birch.host.backends.distances import DistanceOperations
from gpu_birch.host.backends.matrices import estimate_work
from gpu_birch.host.backends.records import IndexedRows, Lists
from gpu_birch.host.runtime import threads
from gpu_birch.kernels.cpu import rows as cpu
from gpu_birch.kernels.cpu import sums as cpu_sums


class CpuDistanceOperations(DistanceOperations):
    def create_index(self, centers: np.ndarray, n_features: int | None = None) -> CpuIndex:
        return CpuIndex(centers, n_features)

    def _compute_device_table(
        self, points: IndexedRows, list_ids: np.ndarray, references: np.ndarray, lists: Lists
    ) -> np.ndarray:
        table = np.empty((len(list_ids), lists.entries.shape[1]), references.dtype)
        n_threads = threads.choose_thread_count(
            estimate_work(len(list_ids), references.shape[1], table.shape[1] + tuning.MEMORY_COST)
        )
        threads.run_kernel(
            cpu.compute_list_distances, n_threads, *points, list_ids, references, tuple(lists), table
        )
        return table

    def compute_assigned_distances(
        self, points: np.ndarray, centers: np.ndarray, labels: np.ndarray
    ) -> np.ndarray:
        distances = np.empty(len(labels))
        n_threads = threads.choose_thread_count(
            estimate_work(len(labels), points.shape[1], tuning.MEMORY_COST)
        )
        threads.run_kernel(cpu_sums.compute_assigned_distances, n_threads, points, centers, labels, distances)
        return distances
