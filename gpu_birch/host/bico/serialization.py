"""Converts a BICO tree to and from the arrays of a model file, which list the nodes in creation order."""

import numpy as np

from gpu_birch.host.bico.tree import Tree
from gpu_birch.host.runtime.interrupts import split_row_range
from gpu_birch.host.summary import check_cfs, get_validated_array
from gpu_birch.kernels.rules import ROOT


def serialize_tree(tree: Tree, stored_ids: np.ndarray, n_features: int) -> dict[str, np.ndarray]:
    """Copy the tree's arrays. `stored_ids` (uint32, [slot]) gives each node's id in the file; ROOT's is 0."""
    nodes, host_nodes, routers = tree.committed_nodes, tree.host_nodes, slice(tree.n_routers)
    sums = tree.backend.to_host(tree.sums, nodes)
    node_costs = tree.nodes.node_cost[nodes]
    nodes_with_root = np.append(ROOT, nodes)
    sums[routers] = node_costs[routers] = 0
    return {
        "references": tree.host_references[nodes, :n_features],
        "sums": sums[:, :n_features],
        "spreads": sums[:, tree.n_columns].copy(),
        "parents": stored_ids[host_nodes.parent[nodes]],
        "weights": host_nodes.weight[nodes],
        "inherited_sse": host_nodes.inherited_sse[nodes],
        "loads": node_costs,
        "radii2": np.minimum(tree.nodes.squared_radius[nodes_with_root], np.finfo(float).max),
        "widest": tree.nodes.max_sibling_distance[nodes_with_root],
    }


def deserialize_tree(tree: Tree, arrays: dict[str, np.ndarray], n_features: int) -> Tree:
    """Validate `arrays`, copy them into the empty `tree`, and return it."""
    size, backend = len(arrays["parents"]), tree.backend
    parents = get_validated_array(arrays, "parents", "u", size)
    references, sums = (
        get_validated_array(arrays, name, "f", size, n_features) for name in ("references", "sums")
    )
    weights, squared_sums, inherited_sse, node_costs = (
        get_validated_array(arrays, name, "f", size)
        for name in ("weights", "spreads", "inherited_sse", "loads")
    )
    n_routers = int(np.count_nonzero(weights == 0))
    _check_structure(tree, parents)
    check_cfs(references[n_routers:], weights[n_routers:], inherited_sse, tree.dtype)
    tree.reserve_rows(size)
    tree.link_nodes(parents.astype(np.uint32), n_routers)
    for span in split_row_range(size, tree.n_columns):
        slots = slice(span.start + 1, span.stop + 1)
        tree.references[slots] = backend.to_device(references[span], tree.dtype)
        tree.sums[slots, : tree.n_columns] = backend.to_device(sums[span], np.float64)
        tree.sums[slots, tree.n_columns :] = backend.to_device(squared_sums[span, None], np.float64)
    tree.copy_references_to_host()
    tree.host_nodes.weight[tree.committed_nodes] = weights
    tree.host_nodes.inherited_sse[tree.committed_nodes] = inherited_sse
    tree.nodes.node_cost[tree.cfs] = node_costs[n_routers:]
    for name, vector in ("radii2", tree.nodes.squared_radius), ("widest", tree.nodes.max_sibling_distance):
        vector[: size + 1] = get_validated_array(arrays, name, "f", size + 1)
    return tree


def _check_structure(tree: Tree, parents: np.ndarray) -> None:
    if len(parents) > tree.max_size:
        raise ValueError(f"the tree has {len(parents):,} nodes, expected at most budget={tree.max_size:,}")
    if (is_invalid := parents > np.arange(len(parents))).any():
        index = is_invalid.argmax()
        raise ValueError(
            f"the nodes do not form a tree: parents[{index}] must be <= {index}, got {parents[index]}"
        )
    if (n_children := np.bincount(parents).max(initial=0)) > tree.max_children:
        raise ValueError(
            f"a node has {n_children} children, expected at most max_children={tree.max_children}"
        )
