"""Random numbers that depend only on a seed and an index, not on threads or batches."""

from typing import Any

import numpy as np

from gpu_birch.kernels.compile import jitable


@jitable
def hash_to_uniform(seed: Any, index: Any) -> float:
    """Return a uniform number in (0, 1] from the SplitMix64 hash of the uint64 `seed` and `index`."""
    bits = seed + index * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return (np.int64((bits ^ (bits >> np.uint64(31))) >> np.uint64(11)) + 1) * 2.0**-53
