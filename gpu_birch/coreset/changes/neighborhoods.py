"""A scan for small regions in which the added rows are over- or underrepresented.

It detects a topic that appears or disappears inside a much larger cluster, or that spans several clusters.
"""

import numpy as np
from scipy import special

from gpu_birch.host.scaling import apply_scale

_FAMILY_WISE_ERROR_RATE = 0.04  # An upper bound for each direction; the regions overlap.
_MIN_ODDS_RATIO = 2
_JITTER_FRACTION = 1e-3
_NEIGHBOR_COUNTS = np.array([16, 32, 64, 128, 256])
_MAX_ADDED_ROWS, _MAX_EARLIER_ROWS = 4096, 12_288
# Regions that lost rows are larger, so they need fewer seeds.
_ADDED_SEED_COUNT, _EARLIER_SEED_COUNT = 384, 128


def scan_neighborhoods(
    rows: np.ndarray, is_added: np.ndarray, clusters: np.ndarray, scale: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the clusters that contain a region that gained rows, and those with one that lost rows.

    `rows` (n_rows, n_features) is a sample of one stream. `is_added` and `clusters` have shape (n_rows,).
    Without a change, the number of added rows among the nearest neighbors of a seed row is binomial.
    """
    rng = np.random.default_rng(0)
    added = rng.permutation(np.flatnonzero(is_added))[:_MAX_ADDED_ROWS]
    earlier = rng.permutation(np.flatnonzero(~is_added))[:_MAX_EARLIER_ROWS]
    pool = np.append(added, earlier)
    sizes = _NEIGHBOR_COUNTS[: _NEIGHBOR_COUNTS.searchsorted(len(pool) // 4)]
    if not (len(sizes) and len(added) and len(earlier)):
        return np.empty(0, int), np.empty(0, int)
    seeds = np.flatnonzero(np.isin(pool, np.append(added[:_ADDED_SEED_COUNT], earlier[:_EARLIER_SEED_COUNT])))
    neighbors = pool[_find_neighbors(apply_scale(rows[pool], scale), seeds, sizes[-1], rng)]
    counts, probability = is_added[neighbors].cumsum(axis=1)[:, sizes - 1], len(added) / len(pool)
    is_gain = counts > probability * sizes
    p_values = np.where(
        is_gain, special.bdtrc(counts - 1, sizes, probability), special.bdtr(counts, sizes, probability)
    )
    odds_ratios = (counts + 1e-9) / (sizes - counts + 1e-9) * len(earlier) / len(added)
    p_values[np.abs(np.log(odds_ratios)) < np.log(_MIN_ODDS_RATIO)] = 1

    affected: dict[bool, list[int]] = {True: [], False: []}
    for seed in np.flatnonzero(p_values.min(axis=1) <= _FAMILY_WISE_ERROR_RATE / p_values.size):
        size_index = p_values[seed].argmin()
        region, has_gained = neighbors[seed, : sizes[size_index]], bool(is_gain[seed, size_index])
        affected[has_gained].append(
            int(np.bincount(clusters[region[is_added[region] == has_gained]]).argmax())
        )
    return np.array(affected[True], int), np.array(affected[False], int)


def _find_neighbors(
    points: np.ndarray, seeds: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return the indices (n_seeds, count) of the other points nearest each seed. Overwrites `points`."""
    # Center the points to avoid cancellation in dot products.
    points -= np.median(points[:: len(points) // 64 + 1], axis=0)
    costs = (-2 * points[seeds]) @ points.T
    norms = np.vecdot(points, points)
    # Break ties randomly. Rounding errors of equal rows depend on their age, so must not order them.
    jitter = _JITTER_FRACTION * (np.median(norms) + _JITTER_FRACTION * norms.mean() or 1)
    costs += norms + jitter * rng.random(len(points))
    costs[np.arange(len(seeds)), seeds] = np.inf
    nearest = costs.argpartition(count - 1)[:, :count]
    return np.take_along_axis(nearest, np.take_along_axis(costs, nearest, axis=1).argsort(), axis=1)
