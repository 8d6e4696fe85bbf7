"""Rows grouped by the node or cluster that they belong to."""

from typing import Any, NamedTuple

import numpy as np

from gpu_birch.kernels.arrays import Indices
from gpu_birch.kernels.compile import cpu_kernel

_NO_ROWS = np.empty(0, np.uint32)


class Groups(NamedTuple):
    targets: np.ndarray  # the node or cluster of each group, in order of first appearance
    ends: np.ndarray  # group i is members[ends[i]:ends[i + 1]]
    members: np.ndarray  # row indices, ascending within a group
    first_new: int  # the first target whose sums are initialized to zero


def make_single_group(target: int, rows: np.ndarray) -> Groups:
    return Groups(np.array([target], np.uint32), np.array([0, len(rows)], np.uint32), rows, 0)


def group_rows(labels: np.ndarray, n_labels: int, rows: np.ndarray = _NO_ROWS, first_new: int = 0) -> Groups:
    """Group by uint32 `labels`. `rows` has the row index of each label, and defaults to 0, 1, 2..."""
    size = min(len(labels), n_labels)
    targets, ends = np.empty((2, size + 1), np.uint32)
    members = np.empty(len(labels), np.uint32)
    n_groups = _sort_by_counting(labels, rows, np.empty(n_labels, np.uint32), targets, ends, members)
    return Groups(targets[:n_groups], ends[: n_groups + 1], members, first_new)


@cpu_kernel
def _sort_by_counting(
    labels: Indices, rows: Indices, counts: Indices, targets: Indices, ends: Indices, members: Indices
) -> Any:
    """Write the fields of `Groups` and return their count. The time does not depend on `len(counts)`."""
    if len(counts) < len(labels):
        for label in range(len(counts)):
            counts[label] = 0
    else:
        for label in labels:
            counts[label] = 0
    n_groups = np.uintp(0)
    for row in range(len(labels)):  # Branch-free, because the branch would be unpredictable.
        label = targets[n_groups] = labels[row]
        n_groups += np.uintp(counts[label] == 0)
        counts[label] += 1
    ends[0] = 0
    for group in range(np.intp(n_groups)):
        ends[group + 1] = ends[group] + counts[targets[group]]
        counts[targets[group]] = ends[group]
    for i in range(len(labels)):
        label = labels[i]
        position = counts[label]
        members[position], counts[label] = rows[i] if len(rows) else np.uint32(i), position + 1
    return n_groups
