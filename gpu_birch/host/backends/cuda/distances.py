"""The distance interface on a GPU."""

from typing import Any

import numpy as np

from gpu_birch.host.backends.cuda.context import GpuContext
from gpu_birch.host.backends.cuda.index import CudaIndex, allocate_nearest_arrays
from gpu_birch.host.backends.cuda.transfers import download_arrays, upload_vectors
from gpu_birch.host.backends.distances import DistanceOperations
from gpu_birch.host.backends.records import IndexedRows, Lists, Matrix, Nearest
from gpu_birch.kernels.cuda.rows import compute_assigned_distances
from gpu_birch.kernels.cuda.tiles import (
    TILE_REFERENCES,
    TILE_ROWS,
    compute_list_distances,
    find_nearest_in_lists,
)


class CudaDistanceOperations(DistanceOperations):
    def __init__(self, context: GpuContext) -> None:
        self._context, self._gpu = context, context.gpu

    def create_index(self, centers: Matrix, n_features: int | None = None) -> CudaIndex:
        return CudaIndex(self._context, centers)

    def compute_list_table(
        self, points: IndexedRows, list_ids: np.ndarray, references: Matrix, lists: Lists
    ) -> np.ndarray:
        return download_arrays(self._gpu, self._compute_device_table(points, list_ids, references, lists))[0]

    def _compute_device_table(
        self, points: IndexedRows, list_ids: np.ndarray, references: Matrix, lists: Lists
    ) -> Matrix:
        rows, tiles, device_lists = self._upload_tiles(points, list_ids, lists)
        table = self._gpu.allocate_array((len(list_ids), lists.entries.shape[1]), references.dtype)
        n_tasks = len(tiles[1]) * -(-table.shape[1] // TILE_REFERENCES)
        arguments = points.matrix, rows, tiles, references, device_lists, table
        self._gpu.launch_kernel(compute_list_distances, n_tasks, *arguments)
        return table

    def find_nearest_in_lists(
        self, points: IndexedRows, list_ids: np.ndarray, references: Matrix, lists: Lists
    ) -> Nearest:
        gpu, (rows, tiles, device_lists) = self._gpu, self._upload_tiles(points, list_ids, lists)
        out = allocate_nearest_arrays(gpu, len(list_ids), references.dtype)
        gpu.launch_kernel(
            find_nearest_in_lists, len(tiles[1]), points.matrix, rows, tiles, references, device_lists, out
        )
        return Nearest(*download_arrays(gpu, *out))

    def _upload_tiles(
        self, points: IndexedRows, list_ids: np.ndarray, lists: Lists
    ) -> tuple[Any, tuple[Any, Any], tuple[Any, Any]]:
        """Return on the device: the row indices, their tiles of one list each, and the lists in use."""
        segment_starts = np.flatnonzero(np.append(len(list_ids) > 0, list_ids[1:] != list_ids[:-1]))
        n_tiles = -(-np.diff(segment_starts, append=len(list_ids)) // TILE_ROWS)
        starts = np.repeat(segment_starts - TILE_ROWS * (n_tiles.cumsum() - n_tiles), n_tiles)
        starts += TILE_ROWS * np.arange(len(starts))
        used, segment_lists = np.unique(list_ids[segment_starts], return_inverse=True)
        tiles = (
            np.append(starts, len(list_ids)).astype(np.uint32),
            np.repeat(segment_lists.astype(np.uint32), n_tiles),
        )
        rows, starts, tile_lists, entries, lengths = upload_vectors(
            self._gpu, points.rows, *tiles, lists.entries[used].ravel(), lists.lengths[used]
        )
        return rows, (starts, tile_lists), (entries.reshape(len(used), lists.entries.shape[1]), lengths)

    def compute_assigned_distances(self, points: Matrix, centers: Matrix, labels: np.ndarray) -> np.ndarray:
        gpu, distances = self._gpu, self._gpu.allocate_array(labels.shape, np.float64)
        gpu.launch_kernel(
            compute_assigned_distances, len(labels), points, centers, *upload_vectors(gpu, labels), distances
        )
        return download_arrays(gpu, distances)[0]
