"""Measure how well `outlier_score` detects a held-out topic, against a nearest-neighbor baseline.

Each topic is held out in turn. The model is fitted on 80% of the other rows, and the remaining 20% are scored
against the held-out topic. The baseline's uniform sample has as many rows as the model's.
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks import datasets
from benchmarks.measure import aggregate_runs, print_table, time_call
from benchmarks.methods import ingest_chunks
from benchmarks.package_stream import load_descriptions
from benchmarks.scoring import find_nearest_centers
from gpu_birch import BICO

SCORED_ROW_COUNT = 4000
HELD_OUT_SECTIONS = ["haskell", "rust", "golang", "javascript", "ruby", "gnu-r", "games", "ocaml"]


def load_sections(directory):
    return *load_descriptions(directory)[:2], HELD_OUT_SECTIONS


def load_fashion_mnist(directory):
    with gzip.open("/usr/share/datasets/fashion-mnist/train-labels-idx1-ubyte.gz") as file:
        classes = np.frombuffer(file.read(), np.uint8, offset=8)
    return datasets.load_dataset("fashion", directory), classes, range(8)


def measure_topic(X, is_held_out, k, metric):
    order = np.random.default_rng(0).permutation(len(X))
    known_indices, novel_indices = order[~is_held_out[order]], order[is_held_out[order]][:SCORED_ROW_COUNT]
    test_indices, training_indices = np.split(known_indices, [len(known_indices) // 5])
    indices = np.append(novel_indices, test_indices[:SCORED_ROW_COUNT])
    rows, is_novel = X[indices], is_held_out[indices]
    model = ingest_chunks(BICO(k, metric=metric, random_state=0), X[training_indices])
    model.predict(rows[:1])
    first_call_seconds = time_call(model.outlier_score, rows[:1])[0]
    seconds, scores = time_call(model.outlier_score, rows)
    sample = X[training_indices[: model.summary()["n_sampled_rows"]]]
    result = {"known rows above 2": np.mean(scores[~is_novel] > 2)}
    for name, values in ("score", scores), ("baseline", find_nearest_centers(rows, sample)[1]):
        result[f"{name} AUC"] = roc_auc_score(is_novel, values)
        result[f"{name} recall at 1%"] = np.mean(values[is_novel] > np.quantile(values[~is_novel], 0.99))
    return result | {"first score s": first_call_seconds, "then 1,000 rows s": 1000 * seconds / len(rows)}


if __name__ == "__main__":
    loaders = {"descriptions": (load_sections, "cosine"), "fashion": (load_fashion_mnist, "euclidean")}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=list(loaders), metavar="SET", help=" ".join(loaders))
    parser.add_argument("--data", type=Path, default=Path(), help="the cache directory for embeddings")
    parser.add_argument("-k", type=int, nargs="+", default=[30], dest="ks")
    options, table = parser.parse_args(), {}
    for name in options.sets:
        load_set, metric = loaders[name]
        X, topics, held_out_topics = load_set(options.data)
        for k in options.ks:
            runs = [measure_topic(X, topics == topic, k, metric) for topic in held_out_topics]
            table[f"{name}, {len(X):,} x {X.shape[1]}, k = {k}"] = aggregate_runs(runs)
    print_table("set", table, ".3f")
