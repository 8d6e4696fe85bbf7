"""Fixed-size samples of row hashes, which estimate how many rows two sets of inputs share.

A *bottom-k sample* keeps the smallest hashes, so it finds a shared fraction of rows in any order. A *boundary
sample* is densest at both ends of an input, where consecutive exports may overlap by too few rows for that.
"""

import math

import numpy as np

SAMPLE_SIZE = 1 << 14
_MAX_COPIES = 3  # Sufficient to distinguish a pair of equal hashes from a larger group.
_BOUNDARY_ROWS = 32  # A row at distance d from an end is sampled with probability 32 / d.
_DENSE_BOUNDARY_ROWS = 1024
_HASH_RANGE = 2.0**64
_PSEUDO_COUNT = 3  # The 95% upper bound on a Poisson mean after observing 0.
_SAFETY_FACTOR = 2
_MAX_P_VALUE = 1e-5


def add_to_sample(sample: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """Return the sorted bottom-k sample of the union of a bottom-k `sample` and `hashes` (both uint64)."""
    if len(sample) == SAMPLE_SIZE:
        hashes = hashes[hashes <= sample[-1]]
    merged = np.sort(np.concatenate([sample, hashes]))
    is_retained = np.ones(len(merged), bool)
    is_retained[_MAX_COPIES:] = merged[_MAX_COPIES:] != merged[:-_MAX_COPIES]
    return merged[is_retained][:SAMPLE_SIZE].copy()


class BoundarySampler:
    """Samples one input's rows near its start and its current end, independent of how they are chunked."""

    def __init__(self) -> None:
        self.hashes, self._indices, self._row_count = np.empty(0, np.uint64), np.empty(0, np.int64), 0

    def add_hashes(self, hashes: np.ndarray) -> None:
        is_candidate = hashes < np.uint64(_HASH_RANGE * _BOUNDARY_ROWS / _DENSE_BOUNDARY_ROWS)
        is_candidate[:_DENSE_BOUNDARY_ROWS] = is_candidate[-_DENSE_BOUNDARY_ROWS:] = True
        candidates = np.flatnonzero(is_candidate)
        indices = np.append(self._indices, self._row_count + candidates)
        self._row_count += len(hashes)
        hashes = np.append(self.hashes, hashes[candidates])
        distances = np.minimum(indices + 1, self._row_count - indices)
        is_sampled = hashes / _HASH_RANGE * distances < _BOUNDARY_ROWS
        self.hashes, self._indices = hashes[is_sampled], indices[is_sampled]


def estimate_overlap(samples: list[np.ndarray], boundary_samples: list[np.ndarray]) -> int:
    """Estimate the rows that two sets share, from both samples of each. Return 0 if insignificant."""
    limit = min((sample[-1] for sample in samples if len(sample) == SAMPLE_SIZE), default=None)
    first, second = (sample if limit is None else sample[sample < limit] for sample in samples)
    shared, is_significant = _find_shared_hashes(first, second)
    if not is_significant:
        near_boundary, is_significant = _find_shared_hashes(*map(np.sort, boundary_samples))
        if is_significant and limit is not None:
            # The sampled hashes are uniform below the sampling rate, so twice their mean estimates it.
            return round(len(near_boundary) / min(2 * near_boundary.mean() / _HASH_RANGE, 1))
    return round(len(shared) * _HASH_RANGE / float(limit or _HASH_RANGE)) if is_significant else 0


def _find_shared_hashes(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, bool]:
    """Intersect two sorted samples, and test whether they share more than independent data would.

    Inherent duplicates also occur within a single input. Of the hashes that occur exactly twice, let a and
    b have both copies in one sample. For independent rows of any two distributions, the Cauchy-Schwarz
    inequality bounds the expected number with a copy in each sample by 2 * sqrt(a * b).
    """
    if not len(first) or not (first.take(np.searchsorted(first, second), mode="clip") == second).any():
        return first[:0], False
    hashes, totals = np.unique(np.concatenate([first, second]), return_counts=True)
    in_first = np.searchsorted(first, hashes, "right") - np.searchsorted(first, hashes)
    second_pairs, split_pairs, first_pairs = np.bincount(in_first[totals == 2], minlength=3).tolist()
    bound = 2 * math.sqrt((first_pairs + _PSEUDO_COUNT) * (second_pairs + _PSEUDO_COUNT))
    is_significant = split_pairs > _SAFETY_FACTOR * bound
    if len(hashes) + split_pairs == len(first) + len(second):  # Neither sample has a duplicate.
        split_probability = 2 * len(first) * len(second) / (len(first) + len(second)) ** 2
        is_significant |= split_probability**split_pairs < _MAX_P_VALUE
    return np.repeat(hashes, np.minimum(in_first, totals - in_first)), is_significant
