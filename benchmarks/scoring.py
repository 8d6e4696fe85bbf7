"""Evaluate centers in NumPy, independently of the methods under test."""

import numpy as np

_BLOCK_VALUES = 1 << 22
_BLOCK_CENTERS = 2048


def find_nearest_centers(X, centers):
    """Return int64 labels and float64 squared distances, both (n,), for X (n, d) and centers (k, d).

    Dot products in X's dtype select the center, relative to the centers' mean to minimize rounding
    error. A near-tie may resolve either way, but the distance to the selected center is exact.
    """
    centers = np.asarray(centers, np.float64)
    origin = centers.mean(axis=0).astype(X.dtype)
    shifted = (centers - origin).astype(X.dtype)
    # With a last column of ones in the rows, one product gives x·c - |c|² / 2.
    extended = np.column_stack([shifted, -np.square(shifted).sum(axis=1) / 2])
    labels, squared_distances = np.empty(len(X), np.int64), np.full(len(X), np.inf)
    step = _BLOCK_VALUES // max(min(len(centers), _BLOCK_CENTERS), X.shape[1])
    for start in range(0, len(X), step):
        rows = X[start : start + step]
        block = np.ones((len(rows), X.shape[1] + 1), X.dtype)
        np.subtract(rows, origin, out=block[:, :-1])
        best_scores, best_labels = np.full(len(rows), -np.inf), np.zeros(len(rows), np.int64)
        for center_offset in range(0, len(centers), _BLOCK_CENTERS):
            scores = block @ extended[center_offset : center_offset + _BLOCK_CENTERS].T
            block_labels = scores.argmax(axis=1)
            block_scores = scores[np.arange(len(rows)), block_labels]
            best_labels, best_scores = (
                np.where(block_scores > best_scores, center_offset + block_labels, best_labels),
                np.maximum(block_scores, best_scores),
            )
        differences = centers[best_labels] - rows
        labels[start : start + step] = best_labels
        squared_distances[start : start + step] = np.einsum("ij,ij->i", differences, differences)
    return labels, squared_distances


def compute_cost(X, centers):
    return float(find_nearest_centers(X, centers)[1].sum())
