"""Queues one round of Ward's method on a GPU. All sizes are known in advance, so it is asynchronous."""

from typing import Any

import numpy as np

from gpu_birch.host.backends.cuda.runtime import Gpu
from gpu_birch.host.backends.records import Matrix
from gpu_birch.kernels.cuda import ward as kernels
from gpu_birch.kernels.cuda.segments import Segments


def find_ward_groups(
    gpu: Gpu, points: Matrix, weights: Any, cells: Segments, sizes: tuple[int, int, int]
) -> tuple[Any, Any]:
    """Return each point's group and one point of each group, as uint32 vectors on the device.

    `sizes` is the number of groups, the maximum size of a cell, and the bytes of workspace.
    """
    n_points, (n_groups, max_cell_size, workspace_bytes) = len(points), sizes
    rows_per_block, n_windows = max_cell_size + 2, -(-n_points // kernels.WINDOW_SIZE)
    n_blocks = max(min(workspace_bytes // (8 * rows_per_block * max_cell_size), n_windows), 1)
    workspace = gpu.allocate_array((n_blocks * rows_per_block, max_cell_size), np.float64)
    targets, is_root, ranks, groups = gpu.allocate_array((4, n_points), np.uint32)
    heights, roots = gpu.allocate_array((n_points,), np.float64), gpu.allocate_array((n_groups,), np.uint32)
    gpu.launch_kernel(kernels.merge_cells, n_blocks, points, weights, cells, workspace, (targets, heights))
    gpu.launch_per_item(kernels.mark_roots, n_points, gpu.argsort(heights), n_points - n_groups, is_root)
    # Groups are numbered in the order of their roots, as on the CPU.
    gpu.launch_per_item(kernels.invert_order, n_points, gpu.argsort(is_root), ranks, roots)
    gpu.launch_per_item(kernels.apply_merges, n_points, targets, ranks, n_points - n_groups, groups)
    return groups, roots
