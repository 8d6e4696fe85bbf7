"""Naive reference implementations of the package's algorithms, and test data."""

import math
import statistics

import numpy as np


def make_blobs(n_rows, n_features, k=5, seed=0, spread=6.0, dtype=np.float64):
    rng = np.random.default_rng(seed)
    centers = rng.normal(0, spread, (k, n_features))
    return (centers[rng.integers(k, size=n_rows)] + rng.normal(size=(n_rows, n_features))).astype(dtype)


def compute_squared_distances(X, centers):
    X, centers = np.asarray(X, float), np.asarray(centers, float)
    return np.stack([np.square(X - center).sum(axis=1) for center in centers], axis=1)


def compute_true_cost(X, centers, weights=1.0):
    return (weights * compute_squared_distances(X, centers).min(axis=1)).sum()


def compute_moments(points, weights=None, sse=0.0):
    """Return the total weight, the mean and the SSE."""
    points = np.asarray(points, float)
    weights = np.ones(len(points)) if weights is None else weights
    mean = points[0] + np.average(points - points[0], axis=0, weights=weights)
    return weights.sum(), mean, compute_true_cost(points, [mean], weights) + np.sum(sse)


def assert_conserves_moments(coreset, X, weights=None, rtol=1e-9):
    for actual, expected in zip(
        compute_moments(coreset.points, coreset.weights, coreset.sse),
        compute_moments(X, weights),
        strict=True,
    ):
        np.testing.assert_allclose(
            actual, expected, rtol=rtol, atol=rtol * np.std(X, dtype=float) * (np.ndim(actual) > 0)
        )


def assert_same_coreset(first, second):
    for name in ("points", "weights", "sse"):
        np.testing.assert_array_equal(getattr(first, name), getattr(second, name))


class NaiveNode:
    def __init__(self, reference, parent):
        self.reference, self.parent, self.children, self.members = reference, parent, [], []
        self.depth = parent.depth + 1 if parent else 0
        self.cost = self.max_sibling_distance = 0.0

    def compute_cf(self):
        points, weights, sse = map(np.array, zip(*self.members, strict=True))
        weight, mean, sse = compute_moments(points, weights, sse)
        return mean, weight, sse


class NaiveBico:
    """BICO one point at a time, as specified in docs/algorithm.md. It shares no code with the package."""

    def __init__(self, budget, max_children, seed, threshold=0.0):
        self.budget, self.max_children, self.seed = budget, max_children, seed
        self.multiplier, self.n_rebuilds, self.n_depth_rebuilds = math.e**2, 0, 0
        self.clear_tree(threshold)
        self.expected_depth, self.unit_weight = 16, 1.0

    def clear_tree(self, threshold):
        self.threshold, self.root, self.nodes, self.excess_depth = threshold, NaiveNode(None, None), [], 0

    def insert_cf(self, point, weight, sse):
        """Return the node that receives the CF, or None if a new node would exceed the budget."""
        parent = self.root
        while True:
            creates_node = not parent.children
            if not creates_node:
                distances = [np.square(point - child.reference).sum() for child in parent.children]
                node, distance = parent.children[np.argmin(distances)], min(distances)
                cost = weight * distance + sse
                squared_radius = self.threshold / self.unit_weight / 2 ** (node.depth + 3)
                creates_node = distance > squared_radius
                if self.max_children:
                    is_separated = 0 < self.threshold / 8 < cost and distance > 2 / 3 * max(distances)
                    is_outlier = distance > 4 * parent.max_sibling_distance
                    limit = self.max_children if is_separated or is_outlier else min(self.max_children, 4)
                    creates_node = cost / weight > squared_radius and len(parent.children) < limit
            if creates_node:
                if len(self.nodes) == self.budget:
                    return None
                if parent.children:
                    parent.max_sibling_distance = max(parent.max_sibling_distance, distance)
                node, cost = NaiveNode(point, parent), sse
                parent.children.append(node)
                self.nodes.append(node)
            if creates_node or node.cost + cost <= self.threshold:
                node.cost += cost
                node.members.append((point, weight, sse))
                return node
            parent = node

    def add_point(self, point, weight):
        while weight:
            if self.max_children and self.excess_depth > 4 * self.expected_depth * self.budget:
                self.n_depth_rebuilds += 1
                self.rebuild_tree(is_full=False)
            elif node := self.insert_cf(point, weight, 0.0):
                self.excess_depth += max(node.depth - self.expected_depth, 0)
                return
            else:
                self.rebuild_tree(is_full=True)

    def rebuild_tree(self, is_full):
        cfs = [node.compute_cf() for node in self.nodes]
        weights = [weight for _, weight, _ in cfs]
        neighbors = [node.parent if node.depth > 1 else self.nodes[0] for node in self.nodes]
        merge_costs = [
            weight * np.square(node.reference - neighbor.reference).sum()
            for weight, node, neighbor in zip(weights, self.nodes, neighbors, strict=True)
        ]
        median_cost = statistics.median_high(merge_costs)
        noise = np.random.default_rng([self.seed, self.n_rebuilds]).exponential(size=len(cfs))
        order = sorted(range(len(cfs)), key=lambda i: noise[i] / weights[i] ** 8)
        if self.max_children and not self.threshold:
            self.unit_weight = statistics.median(weights)
        initial = max(1.5 * self.threshold, self.multiplier * median_cost) if is_full else self.threshold
        self.search_threshold([cfs[i] for i in order], initial)
        if is_full and median_cost:
            self.multiplier = min(self.extrapolate_threshold() / median_cost, 4 * math.e**2)
        self.expected_depth = sorted(node.depth for node in self.nodes)[-len(self.nodes) // 10] + 1
        self.n_rebuilds += 1

    def try_threshold(self, cfs, threshold):
        """Build a tree from `cfs`, and return whether it uses at most 90% of the budget."""
        self.clear_tree(threshold)
        return all(self.insert_cf(*cf) for cf in cfs) and len(self.nodes) <= max(0.9 * self.budget, 1)

    def extrapolate_threshold(self):
        """Return the threshold that would fill half of the budget, if size ∝ 1 / √threshold."""
        target_size = min(max(self.budget / 2, 2), max(0.9 * self.budget, 1))
        return self.threshold * (len(self.nodes) / target_size) ** 2

    def search_threshold(self, cfs, initial):
        """Increase the threshold until the tree fits, then decrease it while size < 25% of the budget."""
        lower, upper, growth_factors = self.threshold, initial, iter([2, 4, 16, 256, 65_536])
        while not self.try_threshold(cfs, upper):
            lower, upper = upper, upper * next(growth_factors)
        for _ in range(16):
            if len(self.nodes) >= self.budget / 4 or upper <= 1.2 * lower:
                return
            trial = self.extrapolate_threshold()
            trial = trial if trial > 1.1 * lower else math.sqrt(lower * upper)
            if self.try_threshold(cfs, trial):
                upper = trial
            else:
                lower = trial
                self.try_threshold(cfs, upper)
