"""Shared helpers of the GPU tests, which run on a GPU or, with sizes below one block, in the simulator."""

import numpy as np
import pytest

from gpu_birch import BICO
from gpu_birch.host.backends.current_gpu import SIMULATED, use_gpu

requires_gpu = pytest.mark.skipif(SIMULATED, reason="The simulator has no CuPy, streams or fork.")
requires_simulator = pytest.mark.skipif(not SIMULATED, reason="Only the simulator counts.")


def select_size(small, large):
    return small if SIMULATED else large


def make_model(device, k=3, **params):
    defaults = {
        "coreset_size": select_size(21, 1500),
        "branching_factor": select_size(9, 32),
        "random_state": 0,
    }
    return BICO(k, device=device, **defaults | params)


def get_gpu(index=0):
    from gpu_birch.host.backends.cuda.gpus import open_gpu

    return open_gpu(index)


def to_gpu(X, index=0):
    """Copy `X` to the GPU `index`, as the array type that a user would pass."""
    get_gpu(index)
    library = pytest.importorskip("gpu_birch.host.backends.cuda.simulator.arrays" if SIMULATED else "cupy")
    with use_gpu(index):
        return library.asarray(X)


def assert_same_tree(actual, expected):
    """Assert equal nodes, references, weights and sample. Float64 sums may differ by summation order."""
    actual, expected = (each._stream.to_state()[1] for each in (actual, expected))
    for name in ("parents", "weights", "sample_keys", "sample_nodes", "sample_codes", "sample_exponents"):
        np.testing.assert_array_equal(actual[name], expected[name])
    for name in ("references", "sums", "spreads", "inherited_sse"):
        np.testing.assert_allclose(actual[name], expected[name], rtol=1e-9, atol=1e-9)
