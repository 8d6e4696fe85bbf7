"""Measure the ingestion time of rows with a timestamp column, sorted and shuffled."""

import argparse
from functools import partial

import numpy as np

from benchmarks.datasets import generate_noise
from benchmarks.measure import measure_interleaved_medians, print_table
from benchmarks.methods import ingest_chunks
from gpu_birch import BICO


def ingest_rows(X, k):
    return ingest_chunks(BICO(k, device="cpu", random_state=0), X).summary()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[300_000, 1_000_000])
    parser.add_argument("-k", type=int, nargs="+", default=[3000, 5000], dest="ks", metavar="K")
    parser.add_argument("--turns", type=int, default=3)
    options, table = parser.parse_args(arguments), {}
    ingest_rows(generate_noise(20_000, 8).astype(float), 2)  # Warm up.
    for n_rows in options.rows:
        X = np.column_stack([1.7e9 + np.arange(n_rows), generate_noise(n_rows, 7)])
        orders = X, np.random.default_rng(0).permutation(X)
        for k in options.ks:
            ordered, shuffled = measure_interleaved_medians(
                *(partial(ingest_rows, rows, k) for rows in orders), repeats=options.turns
            )
            table[f"{n_rows:,}, {k:,}"] = {
                "in order s": ordered,
                "shuffled s": shuffled,
                "ratio": ordered / shuffled,
            }
    print_table("rows, k", table, ".2f")


if __name__ == "__main__":
    main()
