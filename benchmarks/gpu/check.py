"""Shared utilities of the GPU check: sizes, data and the report."""

import sys
from contextlib import contextmanager
from functools import cached_property

import numpy as np

from benchmarks.datasets import generate_mixture
from gpu_birch import BICO
from gpu_birch.host.assignment.assigner import Assigner
from gpu_birch.host.backends.arrays import to_host_array
from gpu_birch.host.backends.cuda.gpus import open_gpu
from gpu_birch.host.backends.current_gpu import SIMULATED

if SIMULATED:
    from gpu_birch.host.backends.cuda.simulator import arrays as cupy
else:
    import cupy

ZIPF_WEIGHTS = 1 / np.arange(1, 1001)
# The standard deviation of the Gaussians' centers in each of 768 features. The centers are about 3 and 20
# standard deviations apart.
CENTER_STDS = {"overlapping": 0.08, "separate": 0.5}
_HELD_OUT_PERIOD = 20  # For real embeddings, one block in every `_HELD_OUT_PERIOD` is held out.


class Check:
    def __init__(self, options, data_name):
        self.is_tiny, self.gpu, self._center_std = options.tiny, open_gpu(0), CENTER_STDS.get(data_name)
        self.stream_bytes, self._host_bytes = self.select_size(
            (120, 120), (options.stream * 1e9, options.host * 1e9)
        )
        self.n_features, self._embeddings = self.select_size(3, 768), None
        if data_name == "embeddings":
            rows = np.load(options.embeddings, mmap_mode="r")
            block_size = min(4096, len(rows) // _HELD_OUT_PERIOD + 1)
            is_held_out = np.arange(len(rows)) // block_size % _HELD_OUT_PERIOD == 0
            self._embeddings, self.held_out_rows = rows[~is_held_out], rows[is_held_out].astype(np.float32)
            self.n_features = rows.shape[1]
        else:
            self.held_out_rows = to_host_array(
                self._generate_rows(self.select_size(5, 200_000), np.float32, seed=2)
            )

    def select_size(self, tiny, full):
        return tiny if self.is_tiny else full

    def report_figure(self, name, figure, target=None, is_met=None):
        verdict = "" if target is None else f"  [target {target}: {'met' if is_met else 'MISSED'}]"
        print(f"{name}: {figure}{verdict}")

    def create_model(self, device="cuda", k=100):
        parameters = self.select_size({"n_clusters": 2, "coreset_size": 8}, {"n_clusters": k})
        return BICO(device=device, random_state=0, **parameters)

    def load_rows(self, n_rows=None, dtype=np.float32):
        """Return up to `n_rows` deterministic rows on the device; by default `stream_bytes` of float32."""
        max_rows = self.gpu.get_free_bytes() / 3 / (self.n_features * np.dtype(dtype).itemsize)
        n_rows = int(min(n_rows or self.stream_bytes / (4 * self.n_features), max_rows))
        if self._embeddings is None:
            return self._generate_rows(n_rows, dtype, seed=1)
        return cupy.asarray(self._embeddings[:n_rows]).astype(dtype, copy=False)

    def _generate_rows(self, n_rows, dtype, seed):
        """Draw from 1,000 unit Gaussians with Zipf weights, on the device."""
        if SIMULATED:
            return cupy.asarray(
                generate_mixture(n_rows, self.n_features, ZIPF_WEIGHTS, self._center_std).astype(dtype)
            )
        shape, rng, batch_size = (len(ZIPF_WEIGHTS), self.n_features), cupy.random.default_rng(seed), 100_000
        centers = self._center_std * cupy.random.default_rng(0).standard_normal(shape, np.float32)
        cumulative = cupy.asarray(ZIPF_WEIGHTS.cumsum()[:-1] / ZIPF_WEIGHTS.sum())
        rows = cupy.empty((n_rows, self.n_features), dtype)
        for start in range(0, n_rows, batch_size):
            count = min(batch_size, n_rows - start)
            noise = rng.standard_normal((count, self.n_features), np.float32)
            rows[start : start + count] = noise + centers[cupy.searchsorted(cumulative, rng.random(count))]
        return rows

    @cached_property
    def host_rows(self):
        rows = to_host_array(self.load_rows(self._host_bytes / (4 * self.n_features)))
        self.free_cached_memory()
        return rows

    def compute_held_out_cost(self, centers):
        """Return the mean squared distance from the held-out rows to the nearest of `centers`."""
        index = Assigner(np.asarray(centers, np.float32), cosine=False)
        return index.find_nearest_center(self.held_out_rows, "cuda")[1].mean()

    def free_cached_memory(self):
        """Free the cached blocks of CuPy's and PyTorch's memory pools."""
        if not SIMULATED:
            cupy.get_default_memory_pool().free_all_blocks()
            if torch := sys.modules.get("torch"):
                torch.cuda.empty_cache()

    @contextmanager
    def pin_memory(self, rows):
        if SIMULATED:
            yield
            return
        cupy.cuda.runtime.hostRegister(rows.ctypes.data, rows.nbytes, 0)
        try:
            yield
        finally:
            cupy.cuda.runtime.hostUnregister(rows.ctypes.data)
