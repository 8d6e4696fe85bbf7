"""Builds the solver's points: the CFs, and the same with each well-sampled CF replaced by its sampled rows.

The rows are translated, scaled and weighted to preserve the CF's weight, centroid and SSE. Sampling noise
then affects a cluster's mean only where a CF overlaps a cluster boundary.
"""

import numpy as np

from gpu_birch.host.backends.groups import Groups, group_rows
from gpu_birch.host.backends.matrices import make_row_indices, select_all_rows
from gpu_birch.host.backends.records import Batch
from gpu_birch.host.bico.sample import Entries, Sample
from gpu_birch.host.bico.tree import Tree
from gpu_birch.host.summary import PointSets

# With fewer sampled rows, the solver would overfit. Two suffice if they have most of the CF's weight.
_MIN_SAMPLED_ROWS = 4


def expand_cfs(tree: Tree, sample: Sample, decay_factor: float) -> PointSets:
    """Return both point sets, with weights and SSE multiplied by `decay_factor`.

    They are overlapping views of one matrix: the expanded CFs, the other CFs, and the sampled rows.
    """
    backend, entries = tree.backend, sample.evict_excess_rows()
    groups = _select_groups(tree, entries)
    n_expanded, n_cfs = len(groups.targets), len(tree.cfs)
    cf_indices = np.zeros(tree.n_slots, np.intp)
    cf_indices[tree.cfs] = np.arange(n_cfs)
    nodes = np.append(groups.targets, np.delete(tree.cfs, cf_indices[groups.targets]))
    points = backend.allocate_matrix(n_cfs + len(groups.members), tree.n_columns, tree.dtype)
    weights, sse = tree.compute_centroids(nodes, select_all_rows(points[:n_cfs]))
    cfs = Batch(points[:n_cfs], weights * decay_factor, sse * decay_factor)
    if not n_expanded:
        return PointSets(cfs)
    group_ids = np.repeat(make_row_indices(n_expanded), np.diff(groups.ends))
    # the priority sampling estimator
    fractions = np.maximum(entries.weights[groups.members], 1 / sample.key_bound)
    fractions /= np.bincount(group_ids, fractions)[group_ids]
    variances = sse[:n_expanded] / weights[:n_expanded]
    members = groups.ends, entries.indices[groups.members], fractions
    scaled_variances = backend.tree.expand_groups(
        sample.codes, members, (cfs.points, variances), points[n_cfs:]
    )
    row_weights = fractions * cfs.weights[group_ids]
    expanded = Batch(
        points[n_expanded:],
        np.append(cfs.weights[n_expanded:], row_weights),
        np.append(cfs.sse[n_expanded:], (variances - scaled_variances)[group_ids] * row_weights),
    )
    return PointSets(cfs, expanded, np.append(np.arange(n_expanded, n_cfs), group_ids), cf_indices[nodes])


def _select_groups(tree: Tree, entries: Entries) -> Groups:
    """Group the entries of the CFs to expand by node."""
    n_slots = tree.n_slots
    counts = np.bincount(entries.nodes, minlength=n_slots)
    sampled_weights = np.bincount(entries.nodes, entries.weights, n_slots)
    min_counts = np.where(sampled_weights > tree.host_nodes.weight[:n_slots] / 2, 2, _MIN_SAMPLED_ROWS)
    is_expanded = (counts >= min_counts) & (tree.nodes.node_cost[:n_slots] > 0)
    selected = np.flatnonzero(is_expanded[entries.nodes]).astype(np.uint32)
    return group_rows(entries.nodes[selected], n_slots, selected)
