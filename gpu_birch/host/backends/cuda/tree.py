"""The tree interface on a GPU. It routes all levels, and the host searches only the deferred rows."""

from collections.abc import Callable
from contextlib import nullcontext

import numpy as np

from gpu_birch.host.backends.cuda.context import GpuContext
from gpu_birch.host.backends.cuda.nodes import DeviceNodes, list_top_levels
from gpu_birch.host.backends.cuda.transfers import (
    copy_device_rows,
    download_rows,
    start_download,
    upload_or_map_vectors,
    upload_vectors,
)
from gpu_birch.host.backends.groups import Groups
from gpu_birch.host.backends.matrices import allocate_host_matrix, is_constant, make_row_indices
from gpu_birch.host.backends.records import Batch, IndexedRows, Matrix
from gpu_birch.host.backends.tree import Route, RoutingTree, TreeOperations
from gpu_birch.host.runtime.background import start_task
from gpu_birch.kernels.cuda import rows as kernels
from gpu_birch.kernels.cuda.route import Queue, TopLevels, route_batch
from gpu_birch.kernels.cuda.sample import encode_rows, expand_groups
from gpu_birch.kernels.cuda.tiles import TILE_ROWS
from gpu_birch.kernels.rules import MAX_CANDIDATE_NODES, UNLIMITED, CandidateNodes


class CudaTreeOperations(TreeOperations):
    can_route_ahead, max_stale_rows, max_batch_work = True, 512, UNLIMITED

    def __init__(self, context: GpuContext) -> None:
        self._context, self._gpu, self._nodes = context, context.gpu, DeviceNodes(context.gpu)
        self.min_rebuild_values = context.gpu.min_rebuild_values

    def start_task(self, function: Callable[[], None]) -> Callable[[], None]:
        return start_task(self._gpu.bind_to_stream(function)).run_or_join

    def route_batch(self, tree: RoutingTree, batch: Batch) -> Callable[[], Route]:
        gpu, n_rows, n_slots = self._gpu, len(batch.weights), len(tree.parents)
        nodes, vectors = (
            self._nodes.update_from_host(tree),
            (_compress_constant(batch.weights), _compress_constant(batch.sse)),
        )
        weights, sse, *top_levels = upload_vectors(gpu, *vectors, *list_top_levels(tree.nodes))
        candidates = CandidateNodes(
            gpu.allocate_array((MAX_CANDIDATE_NODES, n_rows), np.uint32),
            gpu.allocate_array((MAX_CANDIDATE_NODES, n_rows), batch.points.dtype),
            gpu.allocate_array((n_rows,), np.uint8),
        )
        max_tiles = n_rows // TILE_ROWS + min(n_rows, n_slots)
        queue = Queue(
            *gpu.allocate_array((2, n_rows), np.uint32),
            *gpu.allocate_zeros((2, n_slots), np.uint32),
            *(gpu.allocate_array((size,), np.uint32) for size in (max_tiles * TILE_ROWS, max_tiles, 2)),
        )
        routing, rows = (
            (nodes, tree.limits, (weights, sse), candidates),
            self._context.get_row_indices(n_rows),
        )
        gpu.launch_kernel(
            route_batch, None, batch.points, rows, tree.references, routing, TopLevels(*top_levels), queue
        )
        wait_for_candidates = start_download(gpu, *candidates)
        return lambda: Route(CandidateNodes(*wait_for_candidates()), np.ones(n_slots, np.bool_), n_slots)

    def get_search_rows(self, batch: Batch, rows: np.ndarray, is_routed: bool) -> tuple[Batch, np.ndarray]:
        # The main stream may be routing the next batch. Only a finished route proves that this one is staged.
        with self._gpu.use_side_stream("search") if is_routed else nullcontext():
            points = download_rows(self._gpu, batch.points, rows)
        return Batch(points, batch.weights.take(rows), batch.sse.take(rows)), make_row_indices(len(rows))

    def mirror_references(self, references: Matrix, n_rows: int, out: np.ndarray | None = None) -> np.ndarray:
        mirror = (
            allocate_host_matrix(len(references), references.shape[1], references.dtype)
            if out is None
            else out
        )
        self._gpu.copy_array(mirror[:n_rows], references[:n_rows])
        self._gpu.synchronize()
        return mirror

    def add_references(self, references: IndexedRows, points: IndexedRows) -> None:
        copy_device_rows(self._gpu, points, references)

    def accumulate_sums(
        self, points: Matrix, weights: np.ndarray, groups: Groups, references: Matrix, sums: Matrix
    ) -> None:
        vectors = _compress_constant(weights), groups.targets, groups.ends, groups.members
        with upload_or_map_vectors(self._gpu, *vectors) as (weights, *lists):
            arguments = points, weights, (*lists, int(groups.first_new)), references, sums
            self._gpu.launch_kernel(kernels.accumulate_sums, len(groups.targets), *arguments)

    def compute_centroids(
        self, references: Matrix, sums: Matrix, nodes: np.ndarray, weights: np.ndarray, out: IndexedRows
    ) -> np.ndarray:
        gpu, sse = self._gpu, self._gpu.allocate_pinned(nodes.shape, np.float64)
        with upload_or_map_vectors(gpu, nodes, weights, out.rows) as (nodes, weights, rows):
            arguments = references, sums, nodes, weights, (out.matrix, rows, sse)
            gpu.launch_kernel(kernels.compute_centroids, len(nodes), *arguments)
        gpu.synchronize()
        return sse

    def encode_rows(
        self, source: IndexedRows, references: IndexedRows, codes: IndexedRows, adds_codes: bool
    ) -> None:
        if len(codes.rows):
            operands = source, references, codes
            with upload_or_map_vectors(self._gpu, *(operand.rows for operand in operands)) as indices:
                arguments = [(operand.matrix, rows) for operand, rows in zip(operands, indices, strict=True)]
                self._gpu.launch_kernel(encode_rows, len(codes.rows), *arguments, int(adds_codes))

    def expand_groups(
        self, codes: Matrix, groups: tuple[np.ndarray, ...], cfs: tuple[Matrix, np.ndarray], out: Matrix
    ) -> np.ndarray:
        gpu, (centroids, variances) = self._gpu, cfs
        scaled_variances = gpu.allocate_pinned(variances.shape, np.float64)
        device_variances, *device_groups = upload_vectors(gpu, variances, *groups)
        arguments = codes, tuple(device_groups), (centroids, device_variances), (out, scaled_variances)
        gpu.launch_kernel(expand_groups, len(variances), *arguments)
        gpu.synchronize()
        return scaled_variances


def _compress_constant(vector: np.ndarray) -> np.ndarray:
    """Return one entry of a constant vector. Kernels apply a single entry to every row."""
    return vector[:1] if is_constant(vector) else vector
