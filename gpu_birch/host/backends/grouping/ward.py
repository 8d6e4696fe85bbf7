"""Ward's method: repeatedly merge the two groups whose union adds the least cost.

Ward, "Hierarchical grouping to optimize an objective function", 1963. Only points of one cell are compared,
so the work is linear in the number of points.
"""

import numpy as np

from gpu_birch.host import tuning
from gpu_birch.host.backends.grouping.lists import create_consecutive_lists
from gpu_birch.host.backends.grouping.means import Means, WeightedPoints
from gpu_birch.host.backends.groups import group_rows
from gpu_birch.host.backends.matrices import make_row_indices
from gpu_birch.host.backends.records import IndexedRows, Lists
from gpu_birch.host.runtime import threads
from gpu_birch.kernels.cpu.selection import merge_cells


def find_ward_groups(
    problem: WeightedPoints, cells: np.ndarray, n_groups: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each point's group, and one point of each group. There is at least one group for each cell."""
    by_cell = group_rows(cells, int(cells.max()) + 1)
    ends, rows, sizes = by_cell.ends, by_cell.members, np.diff(by_cell.ends)
    targets, heights = np.zeros(len(rows), np.uint32), np.full(len(rows), np.inf)
    cells_per_batch = max(tuning.TABLE_ENTRIES * len(sizes) // (int(sizes.max()) * len(rows)), 1)
    for first in range(0, len(sizes), cells_per_batch):
        bounds = ends[first : first + cells_per_batch + 1]
        part = slice(bounds[0], bounds[-1])
        _merge_cell_batch(problem, rows[part], bounds - bounds[0], (targets[part], heights[part]))
    n_merges = len(rows) - min(max(n_groups, len(sizes)), len(rows))
    applied = np.argpartition(heights, n_merges)[:n_merges]
    roots = make_row_indices(len(rows))
    roots[rows[applied]] = rows[(targets + np.repeat(ends[:-1], sizes))[applied]]
    while not np.array_equal(next_roots := roots[roots], roots):
        roots = next_roots
    is_root = roots == make_row_indices(len(rows))
    labels = np.cumsum(is_root, dtype=np.uint32) - np.uint32(1)
    return labels[roots], np.flatnonzero(is_root).astype(np.uint32)


def _merge_cell_batch(
    problem: WeightedPoints, rows: np.ndarray, bounds: np.ndarray, out: tuple[np.ndarray, np.ndarray]
) -> None:
    """Write the target and the cost of each row's merge. Cell c is `rows[bounds[c] : bounds[c + 1]]`."""
    positions, n_cells = create_consecutive_lists(np.diff(bounds)), len(bounds) - 1
    lists = Lists(rows.take(positions.entries, mode="clip"), positions.lengths)
    cells = np.repeat(make_row_indices(n_cells), positions.lengths)
    table = problem.backend.distances.compute_list_table(
        IndexedRows(problem.points, rows), cells, problem.points, lists
    )
    n_threads = min(threads.choose_thread_count(4 * tuning.SELECTION_COST * table.size), n_cells)
    shape = n_threads, table.shape[1] + 16  # The padding prevents false sharing.
    workspace = np.empty((*shape, table.shape[1])), np.empty(shape), np.empty(shape, np.uint32)
    threads.run_kernel(merge_cells, n_threads, table, problem.weights[rows], bounds, workspace, out)


def merge_points(
    problem: WeightedPoints, cells: np.ndarray, n_groups: int
) -> tuple[WeightedPoints, np.ndarray]:
    """Return the groups of `find_ward_groups` as weighted points, and each original point's group."""
    labels, roots = find_ward_groups(problem, cells, n_groups)
    means = Means(problem.backend, problem.backend.take_rows(problem.points, roots))
    means.add_rows(problem.points, problem.weights, make_row_indices(len(labels)), labels)
    return problem._replace(points=means.compute_centers()[0], weights=means.weights), labels
