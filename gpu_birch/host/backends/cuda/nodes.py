"""A tree's node arrays on a GPU. They stay there, and only the entries that a batch changed are uploaded."""

import numpy as np

from gpu_birch.host.backends.cuda.runtime import Gpu
from gpu_birch.host.backends.cuda.transfers import upload_vectors
from gpu_birch.host.backends.matrices import make_row_indices
from gpu_birch.host.backends.tree import RoutingTree
from gpu_birch.kernels.cpu.route import get_child_span
from gpu_birch.kernels.cuda.route import update_nodes
from gpu_birch.kernels.cuda.tiles import TILE_REFERENCES
from gpu_birch.kernels.lanes import ROWS_PER_BLOCK
from gpu_birch.kernels.rules import ROOT, Nodes


class DeviceNodes:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._nodes: Nodes | None = None
        self._revision_id: int | None = None
        self._n_slots = 0

    def update_from_host(self, tree: RoutingTree) -> Nodes:
        """Queue the changes since the last call, and return the device's arrays."""
        gpu, revision, capacity, host = self._gpu, tree.revision, len(tree.references), tree.nodes
        if self._nodes is None or len(self._nodes.n_children) != capacity:
            sizes = ROWS_PER_BLOCK * capacity, *[capacity] * (len(host) - 1)
            self._nodes = self._revision_id = None
            self._nodes = Nodes(
                *(gpu.allocate_array((n,), array.dtype) for n, array in zip(sizes, host, strict=True))
            )
        if revision.id != self._revision_id:
            child_entries, linked, absorbing = indices = _list_changes(
                tree, self._n_slots, revision.list_changed_nodes(self._revision_id)
            )
            values = Nodes(
                *(array[linked if array is not host.children else child_entries] for array in host)
            )
            uploaded = upload_vectors(gpu, *indices, *values._replace(node_cost=host.node_cost[absorbing]))
            self._revision_id = None  # If the launch fails, the next call uploads everything.
            gpu.launch_per_item(
                update_nodes, max(map(len, indices)), tuple(uploaded[:3]), Nodes(*uploaded[3:]), self._nodes
            )
            self._revision_id, self._n_slots = revision.id, len(tree.parents)
        return self._nodes


def _list_changes(
    tree: RoutingTree, first_new_slot: int, absorbing: np.ndarray | None
) -> tuple[np.ndarray, ...]:
    """Return the changed indices into `children`, the nodes with new links, and the nodes with a new cost.

    `absorbing` are the nodes that absorbed rows. None means that everything may have changed.
    """
    nodes, n_slots = tree.nodes, len(tree.parents)
    if absorbing is None:
        return make_row_indices(len(nodes.children)), make_row_indices(n_slots), make_row_indices(n_slots)
    parents = np.unique(tree.parents[first_new_slot:])
    counts = nodes.n_children[parents].astype(np.intp)
    offsets = np.repeat(nodes.first_child[parents] + counts - counts.cumsum(), counts)
    linked = np.append(parents, np.arange(first_new_slot, n_slots, dtype=np.uint32))
    child_entries = (offsets + np.arange(counts.sum())).astype(np.uint32)
    return child_entries, linked, absorbing if len(absorbing) < n_slots else make_row_indices(n_slots)


def list_top_levels(nodes: Nodes) -> tuple[np.ndarray, np.ndarray]:
    """Return the fields of `TopLevels`."""
    members, child_offsets = [ROOT], []
    for node in members:
        count = int(nodes.n_children[node])
        fits_tile = count and len(members) - 1 + count <= TILE_REFERENCES
        child_offsets.append(len(members) - 1 if fits_tile else 0)
        if fits_tile:
            members += nodes.children[get_child_span(nodes, node)].tolist()
    return np.array(members[1:], np.uint32), np.array(child_offsets[1:], np.uint32)
