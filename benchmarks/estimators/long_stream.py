"""Very large k on a stream that is never stored in memory. Generating the rows is not timed.

The rows come from k Gaussians that lie in groups of 256. The cost is the mean squared distance on held-out
rows. The baselines are the true means, and k random rows as centers.
"""

import argparse

import numpy as np

from benchmarks import scoring
from benchmarks.datasets import generate_mixture
from benchmarks.measure import print_table, record_peak_memory, time_call
from gpu_birch import BICO

CHUNK_ROWS = 50_000
N_SCORED = 10_000


def measure_stream(n_rows, n_features, k):
    def sample_rows(n):
        return means[rng.integers(k, size=n)] + 0.5 * rng.standard_normal((n, n_features), np.float32)

    rng, means = np.random.default_rng(0), generate_mixture(k, n_features, np.ones(k // 256 + 1), 2)
    BICO(min(k, 256), device="cpu").fit(sample_rows(CHUNK_ROWS))  # Warm up.
    model, ingest_seconds, row = BICO(k, device="cpu", random_state=0), 0, {}
    with record_peak_memory(row, interval=0.05):
        for start in range(0, n_rows, CHUNK_ROWS):
            ingest_seconds += time_call(model.partial_fit, sample_rows(min(CHUNK_ROWS, n_rows - start)))[0]
        solve_seconds, centers = time_call(lambda: model.cluster_centers_)
    row |= {
        "model MB": model.summary()["memory_bytes"] / 1e6,
        "ingest s": ingest_seconds,
        "centers s": ingest_seconds + solve_seconds,
    }
    held_out_rows = sample_rows(N_SCORED)
    center_sets = {"cost": centers, "cost of the means": means, "cost of k rows": sample_rows(k)}
    return row | {
        name: scoring.compute_cost(held_out_rows, centers) / N_SCORED for name, centers in center_sets.items()
    }


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--features", type=int, default=128)
    parser.add_argument("-k", type=int, default=65_536)
    options = parser.parse_args(arguments)
    title = f"{options.rows:,} x {options.features}, k = {options.k:,}"
    print_table(title, {"BICO": measure_stream(options.rows, options.features, options.k)})


if __name__ == "__main__":
    main()
