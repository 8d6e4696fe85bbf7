"""Compares points with short lists of centers, since an exhaustive search is too slow for large k."""

from collections.abc import Iterator

import numpy as np

from gpu_birch.host import tuning
from gpu_birch.host.backends.base import Backend
from gpu_birch.host.backends.groups import group_rows
from gpu_birch.host.backends.records import IndexedRows, Lists, Matrix, Nearest
from gpu_birch.host.runtime import threads
from gpu_birch.kernels.cpu import selection


def create_consecutive_lists(lengths: np.ndarray) -> Lists:
    """Return lists of the given `lengths` whose concatenation is 0, 1, 2, ..."""
    starts = np.cumsum(lengths) - lengths
    return Lists((starts[:, None] + np.arange(lengths.max())).astype(np.uint32), lengths.astype(np.uint32))


def list_members(group_ids: np.ndarray, n_groups: int) -> Lists:
    """For each group, list its positions in `group_ids`."""
    lists = create_consecutive_lists(np.bincount(group_ids, minlength=n_groups))
    order = np.argsort(group_ids, kind="stable").astype(np.uint32)
    return lists._replace(entries=order.take(lists.entries, mode="clip"))


def order_by_group(group_ids: np.ndarray, n_groups: int) -> np.ndarray:
    """Return a uint32 permutation that makes equal `group_ids` adjacent."""
    return group_rows(group_ids, n_groups).members


def iterate_distance_tables(
    backend: Backend, points: IndexedRows, list_ids: np.ndarray, centers: Matrix, lists: Lists
) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield the table of distances from each point to its list, a batch of points at a time."""
    batch_size = max(tuning.TABLE_ENTRIES // lists.entries.shape[1], 1)
    for start in range(0, len(list_ids), batch_size):
        part = slice(start, start + batch_size)
        batch = IndexedRows(points.matrix, points.rows[part])
        yield part, backend.distances.compute_list_table(batch, list_ids[part], centers, lists)


def find_nearest_in_lists(
    backend: Backend, points: IndexedRows, list_ids: np.ndarray, centers: Matrix, lists: Lists
) -> Nearest:
    """For point i, find the two nearest centers on list `list_ids[i]`. Ties select the earlier entry."""
    if nearest := backend.distances.find_nearest_in_lists(points, list_ids, centers, lists):
        return nearest
    nearest = Nearest(np.empty(len(list_ids), np.uint32), *np.empty((2, len(list_ids)), centers.dtype))
    for part, table in iterate_distance_tables(backend, points, list_ids, centers, lists):
        out = tuple(array[part] for array in nearest)
        threads.run_kernel(
            selection.select_two_nearest_entries,
            count_selection_threads(table),
            table,
            list_ids[part],
            lists.entries,
            out,
        )
    return nearest


def count_selection_threads(table: np.ndarray) -> int:
    return threads.choose_thread_count(tuning.SELECTION_COST * table.size)
