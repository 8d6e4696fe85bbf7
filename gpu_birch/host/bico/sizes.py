"""The number of CFs and sampled rows of a BICO model, and their memory use."""

import bisect
from typing import NamedTuple

import numpy as np

from gpu_birch.host.bico.sample import compute_sample_capacity

# The default sizes, interpolated as powers of k. A sampled row takes a sixth of a CF's memory and needs no
# search, but improves the centers only with about ten rows per center. Otherwise, CFs are more effective.
_DEFAULT_KS, _DEFAULT_CFS, _DEFAULT_SAMPLED_ROWS = np.log(
    [
        (1, 50, 450),
        (300, 15_000, 135_000),
        (1024, 15_000, 135_000),
        (4096, 25_000, 220_000),
        (16_384, 105_000, 400_000),
        (65_536, 490_000, 550_000),
        (262_144, 1_620_000, 600_000),
        (1_048_576, 4_380_000, 600_000),
    ]
).T
_MIN_CFS_PER_CLUSTER = 2


def _interpolate_size(x: int, log_xs: np.ndarray, log_sizes: np.ndarray) -> int:
    return round(np.exp(np.interp(np.log(x), log_xs, log_sizes)))


class Sizes(NamedTuple):
    n_cfs: int
    n_sampled: int

    @classmethod
    def from_budget(cls, n_cfs: int) -> "Sizes":
        """Return the sizes for `n_cfs` CFs, with the sample size of the default model that has as many."""
        if n_cfs < np.exp(_DEFAULT_CFS[0]):
            return cls(n_cfs, n_cfs * round(np.exp(_DEFAULT_SAMPLED_ROWS[0] - _DEFAULT_CFS[0])))
        return cls(n_cfs, _interpolate_size(n_cfs, _DEFAULT_CFS, _DEFAULT_SAMPLED_ROWS))

    def with_cf_count(self, n_cfs: int) -> "Sizes":
        """Return the sizes for `n_cfs` CFs, with the same ratio of sampled rows to CFs."""
        return Sizes(n_cfs, max(n_cfs * self.n_sampled // self.n_cfs, 1))

    def estimate_resident_bytes(self, n_columns: int, dtype: np.dtype) -> int:
        """Return the bytes of a reference, a float64 sum and scalars per CF, plus the sample."""
        sample_bytes = compute_sample_capacity(self.n_sampled, n_columns) * (2 * n_columns + 30)
        return self.n_cfs * (n_columns * (dtype.itemsize + 8) + 160) + sample_bytes

    def estimate_peak_bytes(self, n_columns: int, dtype: np.dtype, k: int) -> int:
        """Return the resident bytes plus the solver's points, labels, bounds and `k` centers."""
        row_bytes = n_columns * dtype.itemsize
        workspace_bytes = self.n_cfs * (row_bytes + 8 * n_columns) // 3
        point_bytes = (self.n_cfs + self.n_sampled) * (row_bytes + 128)
        center_bytes = k * (8 * row_bytes + 16 * n_columns + 1024)
        return self.estimate_resident_bytes(n_columns, dtype) + workspace_bytes + point_bytes + center_bytes


def compute_default_sizes(k: int) -> Sizes:
    return Sizes.from_budget(max(_interpolate_size(k, _DEFAULT_KS, _DEFAULT_CFS), k))


def find_max_sizes(max_bytes: float, max_cfs: int, n_columns: int, dtype: np.dtype, k: int) -> Sizes:
    """Scale the default sizes to at most `max_bytes` at peak and `max_cfs`, but to 2·k CFs at least."""
    default, min_cfs = compute_default_sizes(k), _MIN_CFS_PER_CLUSTER * k
    n_feasible = bisect.bisect_right(
        range(min_cfs + 1, max_cfs + 1),
        max_bytes,
        key=lambda n_cfs: default.with_cf_count(n_cfs).estimate_peak_bytes(n_columns, dtype, k),
    )
    return default.with_cf_count(min_cfs + n_feasible)
