"""Time superkmeans in its own Python environment: `python superkmeans_worker.py ROWS.npy OUT.npz K OPTIONS`.

OPTIONS is a JSON object of `SuperKMeans` parameters. This script imports only NumPy and superkmeans.
"""

import json
import sys
import time

import numpy as np


def main(rows_path, output_path, k, options):
    from superkmeans import SuperKMeans

    rows, options = np.load(rows_path), json.loads(options)
    SuperKMeans(256, rows.shape[1], **options).train(rows[:20_000])  # Warm up.
    start_time = time.perf_counter()
    model = SuperKMeans(int(k), rows.shape[1], **options)
    centers = model.train(rows)
    fit_time = time.perf_counter()
    model.assign_training_points(rows, centers)
    np.savez(output_path, centers=centers, seconds=[fit_time - start_time, time.perf_counter() - fit_time])


if __name__ == "__main__":
    main(*sys.argv[1:])
