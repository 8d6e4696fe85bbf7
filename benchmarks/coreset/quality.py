"""Coreset distortion, and an input on which BIRCH fails at every threshold."""

import numpy as np
from sklearn.cluster import kmeans_plusplus

from benchmarks.scoring import compute_cost

_N_SOLUTIONS = 5  # The solution count for each method of generating centers.
_SEEDING_ROWS = 20_000


def generate_trial_solutions(X, k):
    """Return (centers, exact cost) pairs for k-means++ seedings and random centers in the bounding box."""
    rng = np.random.default_rng(0)
    sample = X[rng.permutation(len(X))[:_SEEDING_ROWS]]
    solutions = [kmeans_plusplus(sample, k, random_state=seed)[0] for seed in range(_N_SOLUTIONS)]
    solutions += list(rng.uniform(X.min(axis=0), X.max(axis=0), (_N_SOLUTIONS, k, X.shape[1])))
    return [(centers, compute_cost(X, centers)) for centers in solutions]


def compute_distortion(coreset, solutions):
    """Return the maximum over `solutions` of coreset cost / exact cost and its reciprocal."""
    ratios = np.array([coreset.cost(centers) / true_cost for centers, true_cost in solutions])
    return float(np.maximum(ratios, 1 / ratios).max())


def generate_birch_counterexample(n_rows, seed=0):
    """Return float64 rows of shape (n_rows, d) for k = 3, and their planted centers, of shape (3, d).

    Two high-weight clusters are 1 apart. One row in 400 is a corner of a distant cube with edges of 1.5.
    A radius ignores weight, so a threshold that merges any two corners merges those clusters too.
    """
    rng = np.random.default_rng(seed)
    n_light = n_rows // 400
    n_features = max(n_light.bit_length(), 12)
    rows = rng.normal(0, 0.001, (n_rows, n_features))
    rows[::2, 0] += 1
    corners = rng.choice(2**n_features, n_light, replace=False)
    rows[:n_light] = 100 + 1.5 * (corners[:, None] >> np.arange(n_features) & 1)
    planted = np.array([np.zeros(n_features), np.eye(n_features)[0], rows[:n_light].mean(axis=0)])
    return rng.permutation(rows), planted
