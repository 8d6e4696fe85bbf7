"""The records that the host and the back ends exchange.

A matrix is on the device, and zero-padded to a multiple of 8 columns. A vector, with one entry for each row
or node, is on the host. Indices are uint32.
"""

from typing import Any, NamedTuple

import numpy as np

Matrix = Any


class Batch(NamedTuple):
    """Weighted points, or CFs, to insert."""

    points: Matrix
    weights: np.ndarray
    sse: np.ndarray

    def slice_rows(self, start: int, stop: int) -> "Batch":
        return Batch(self.points[start:stop], self.weights[start:stop], self.sse[start:stop])


class IndexedRows(NamedTuple):
    """The rows `matrix[rows]`, without a copy."""

    matrix: Matrix
    rows: np.ndarray


class Lists(NamedTuple):
    """Lists of row indices. List i is `entries[i, :lengths[i]]`."""

    entries: np.ndarray
    lengths: np.ndarray


class AffineMaps(NamedTuple):
    """One affine map for each group g of rows: p becomes `ends[g] + scales[g] * (p - starts[g])`."""

    starts: Matrix
    ends: Matrix
    scales: np.ndarray


class Nearest(NamedTuple):
    """Each row's nearest center, and its squared distances to the two nearest."""

    labels: np.ndarray
    min_distances: np.ndarray
    second_distances: np.ndarray  # May be underestimated by a rounding error.

    def merge_with(self, other: "Nearest", first_label: int) -> "Nearest":
        """Combine with the result for further centers, whose labels start at `first_label`."""
        second = np.minimum(
            np.maximum(self.min_distances, other.min_distances),
            np.minimum(self.second_distances, other.second_distances),
        )
        labels = np.where(
            other.min_distances < self.min_distances, other.labels + np.uint32(first_label), self.labels
        )
        return Nearest(labels, np.minimum(self.min_distances, other.min_distances), second)
