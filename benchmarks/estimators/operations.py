"""Measure ingestion, long streams, model files and startup, on inputs that were not used for tuning."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil

from benchmarks.datasets import generate_mixture
from benchmarks.measure import measure_interleaved_medians, measure_min_seconds, time_call
from benchmarks.methods import create_betula, ingest_chunks
from gpu_birch import BICO, limit_threads, load

SEED = 1234


def generate_rows(n_rows, n_features, n_clusters=50, **options):
    proportions = np.random.default_rng(SEED).uniform(0.2, 1, n_clusters)
    return generate_mixture(n_rows, n_features, proportions, 1 + 10 / n_features**0.5, SEED, **options)


def ingest_rows(X, k=20, chunk_rows=10_000, **params):
    model = ingest_chunks(BICO(k, random_state=SEED, device="cpu", **params), X, chunk_rows)
    model.summary()
    return model


def compare_with_betula(label, X, k=20, chunk_rows=10_000, peer_dtype=None):
    bico_seconds, betula_seconds = measure_interleaved_medians(
        lambda: ingest_rows(X, k, chunk_rows),
        lambda: ingest_chunks(create_betula(k, SEED), X, chunk_rows, peer_dtype),
    )
    print(
        f"ingest {label:28}{bico_seconds / len(X) * 1e6:8.3f} µs per row, "
        f"{betula_seconds / bico_seconds:5.2f}x betula-cluster",
        flush=True,
    )


def measure_shapes():
    for n_features in (2, 16, 100, 768, 4096):
        compare_with_betula(
            f"d={n_features}", generate_rows(min(500_000, 100_000_000 // n_features), n_features)
        )
    X = generate_rows(400_000, 100)
    for k in (2, 100, 1000):
        compare_with_betula(f"k={k}", X, k)
    for n_rows in (1000, 10_000, 100_000):
        compare_with_betula(f"rows={n_rows:,}", X[:n_rows])
    for chunk_rows in (1, 100, 1000, 1_000_000):
        compare_with_betula(f"chunk={chunk_rows:,}", X[: 100_000 * chunk_rows], chunk_rows=chunk_rows)
    compare_with_betula("float64", X.astype(float))
    compare_with_betula("float16", X.astype(np.float16), peer_dtype=np.float32)
    compare_with_betula("uint8", (8 * X + 128).astype(np.uint8), peer_dtype=np.float32)
    compare_with_betula("Fortran order", np.asfortranarray(X))
    compare_with_betula("sorted", generate_rows(400_000, 100, ordered=True))
    with limit_threads(1):
        compare_with_betula("one thread", X)


def measure_long_stream():
    """Stream 100 million rows from one buffer, offset on each pass so that no row repeats."""
    X, model, seconds = generate_rows(1_000_000, 16), BICO(20, random_state=SEED, device="cpu"), 0
    for millions in range(1, 101):
        X += np.float32(1e-3)
        seconds += time_call(model.partial_fit, X)[0]
        if millions in (1, 10, 100):
            resident = psutil.Process().memory_info().rss / 1e6
            print(f"{millions} M rows of 16: {seconds / millions:.3f} µs per row, {resident:.0f} MB resident")


def measure_model_operations():
    X = generate_rows(100_000, 768)
    euclidean_seconds, cosine = (
        measure_min_seconds(lambda m=metric: ingest_rows(X, metric=m)) for metric in ("euclidean", "cosine")
    )
    print(f"cosine ingests at {euclidean_seconds / cosine:.0%} of the Euclidean rate")
    model, other = ingest_rows(X[:50_000], 100), ingest_rows(X[50_000:], 100)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model")
        save_seconds, load_seconds = measure_min_seconds(model.save, path), measure_min_seconds(load, path)
        print(
            f"{path.stat().st_size / 1e6:.0f} MB model: save {save_seconds:.2f} s, load {load_seconds:.2f} s",
            end="",
        )
    print(f", merge {time_call(model.merge, other)[0]:.2f} s")


def measure_startup():
    program = (
        "import time; started = time.perf_counter(); import numpy, gpu_birch;"
        "gpu_birch.BICO(8).fit(numpy.random.rand(20_000, 50).astype('f4'));"
        "print(time.perf_counter() - started)"
    )
    with tempfile.TemporaryDirectory() as cache:
        command, environment = [sys.executable, "-c", program], os.environ | {"NUMBA_CACHE_DIR": cache}
        first, *later = (float(subprocess.check_output(command, env=environment)) for _ in range(6))
    print(f"from import to the end of a fit: {first:.1f} s the first time, then {np.median(later):.2f} s")


def main():
    parts = {
        "shapes": measure_shapes,
        "length": measure_long_stream,
        "models": measure_model_operations,
        "start_up": measure_startup,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    ingest_rows(generate_rows(50_000, 20))
    for name in parser.parse_args().only:
        parts[name]()


if __name__ == "__main__":
    main()
