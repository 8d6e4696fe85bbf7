"""`deduplicate` and `sample`, on .npy files of embeddings.

recall  The fraction of an exact search's removed rows that `find_duplicates` removes, and its false
        positives.
speed   The fit and `find_duplicates`, against a faiss IVF range search. faiss uses the smallest nprobe that
        reaches min(gpu-birch's recall, 99%). Recall is measured on sampled rows, and faiss's search
        time is extrapolated from a sample of queries.
memory  The peak memory and the time of both commands, on a tenth of the rows and on all.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.measure import measure_command_peak_megabytes, print_table, time_call
from benchmarks.methods import ingest_chunks
from gpu_birch import BICO, find_duplicates

BATCH_SIZE = 2000
RECALL_SAMPLE_SIZE = 4000
TIMING_SAMPLE_SIZE = 20_000
FAISS_TRAINING_ROWS_PER_LIST = 50  # The default, 256, would make faiss's training five times as slow.


def load_unit_rows(path, row_count):
    X = np.array(np.load(path, mmap_mode="r")[:row_count], np.float32)
    X /= np.sqrt(np.einsum("ij,ij->i", X, X))[:, None]
    return X


def fit_model(X, k):
    model = ingest_chunks(BICO(k, metric="cosine", device="cpu", random_state=0), X)
    model.cluster_centers_  # noqa: B018
    return model


def find_earlier_neighbors(X, rows, similarity):
    """Return (row, earlier row, cosine) for all pairs of at least `similarity`. `rows` is ascending."""
    parts = []
    for start in range(0, len(X), BATCH_SIZE):
        later_rows = rows[np.searchsorted(rows, start) :]
        cosines = X[later_rows] @ X[start : start + BATCH_SIZE].T
        first, second = np.divmod(np.flatnonzero(cosines >= similarity), cosines.shape[1])
        parts.append((later_rows[first], second + start, cosines[first, second]))
    first, second, cosines = map(np.concatenate, zip(*parts, strict=True))
    return first[second < first], second[second < first], cosines[second < first]


def find_exact_removals(row_count, rows, neighbors):
    is_removed, order = np.zeros(row_count, bool), np.argsort(rows)
    for row, neighbor in zip(rows[order].tolist(), neighbors[order].tolist(), strict=True):
        is_removed[row] |= not is_removed[neighbor]
    return is_removed


def count_false_removals(X, duplicates, similarity):
    first, second = (X[rows].astype(float) for rows in duplicates[:2])
    cosines = (first * second).sum(axis=1) / np.linalg.norm(first, axis=1) / np.linalg.norm(second, axis=1)
    is_kept_earlier = ~np.isin(duplicates.duplicate_of, duplicates.row) & (
        duplicates.duplicate_of < duplicates.row
    )
    return np.count_nonzero((cosines < similarity) | ~is_kept_earlier)


def measure_recall(X, options):
    rows, neighbors, cosines = find_earlier_neighbors(X, np.arange(len(X)), min(options.similarities))
    table = {}
    for k in options.ks:
        model = fit_model(X, k)
        for similarity in options.similarities:
            expected = find_exact_removals(
                len(X), rows[cosines >= similarity], neighbors[cosines >= similarity]
            )
            duplicates = find_duplicates(model, X, similarity)
            table[f"k = {k:,}, similarity {similarity}"] = {
                "exact removals": expected.sum(),
                "found %": 100 * expected[duplicates.row].sum() / expected.sum(),
                "wrong removals": count_false_removals(X, duplicates, similarity),
            }
    return table


def build_faiss_index(X, k):
    import faiss

    index = faiss.index_factory(X.shape[1], f"IVF{k},Flat", faiss.METRIC_INNER_PRODUCT)
    index.cp.max_points_per_centroid = FAISS_TRAINING_ROWS_PER_LIST
    index.train(X)
    index.add(X)
    return index


def compute_faiss_recall(index, X, rows, is_kept, similarity):
    """Return the fraction of `rows` for which the range search finds an earlier kept row."""
    offsets, _, neighbors = index.range_search(X[rows], similarity)
    queries = np.repeat(rows, np.diff(offsets.astype(int)))
    return len(np.unique(queries[(neighbors < queries) & is_kept[neighbors]])) / len(rows)


def measure_speed(X, options):
    rng, table = np.random.default_rng(0), {}
    find_duplicates(fit_model(X[:50_000], options.ks[0]), X[:50_000])  # Loads the kernels.
    sample = np.sort(rng.permutation(len(X))[:RECALL_SAMPLE_SIZE])
    rows, neighbors, cosines = find_earlier_neighbors(X, sample, min(options.similarities))
    queries = X[np.sort(rng.permutation(len(X))[:TIMING_SAMPLE_SIZE])]
    for k in options.ks:
        fit_seconds, model = time_call(fit_model, X, k)
        build_seconds, index = time_call(build_faiss_index, X, k)
        for similarity in options.similarities:
            seconds, duplicates = time_call(find_duplicates, model, X, similarity)
            is_kept = ~np.isin(np.arange(len(X)), duplicates.row)
            expected = np.unique(rows[(cosines >= similarity) & is_kept[neighbors]])
            recall = np.mean(~is_kept[expected])
            for index.nprobe in range(1, min(k, 32) + 1):
                faiss_recall = compute_faiss_recall(index, X, expected, is_kept, similarity)
                if faiss_recall >= min(recall, 0.99):
                    break
            search_seconds = time_call(index.range_search, queries, similarity)[0] * len(X) / len(queries)
            table[f"k = {k:,}, similarity {similarity}"] = {
                "recall %": 100 * recall,
                "fit s": fit_seconds,
                "search s": seconds,
                "faiss nprobe": index.nprobe,
                "faiss recall %": 100 * faiss_recall,
                "faiss build s": build_seconds,
                "faiss search s": search_seconds,
                "speedup": (build_seconds + search_seconds) / (fit_seconds + seconds),
            }
    return table


def measure_memory(X, options):
    table = {}
    with tempfile.TemporaryDirectory() as directory:
        model_path, input_path, output_path = (
            f"{directory}/{name}" for name in ("m", "x.npy", "out.parquet")
        )
        fit_model(X[: len(X) // 10], options.ks[0]).save(model_path, centers_only=True)
        for row_count in (len(X) // 10, len(X)):
            np.save(input_path, X[:row_count])
            record = table[f"{row_count:,} rows"] = {}
            for name, extra_arguments in {"deduplicate": [], "sample": ["-n", str(len(X) // 100)]}.items():
                arguments = [
                    name,
                    model_path,
                    input_path,
                    "-o",
                    output_path,
                    "--device",
                    "cpu",
                    *extra_arguments,
                ]
                record[f"{name} s"], record[f"{name} MB"] = time_call(
                    measure_command_peak_megabytes, arguments
                )
    return table


def main(arguments=None):
    measurements = {"recall": measure_recall, "speed": measure_speed, "memory": measure_memory}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("measurement", choices=measurements)
    parser.add_argument("paths", nargs="+", type=Path, metavar="FILE")
    parser.add_argument("--rows", type=int, help="use only the first rows")
    parser.add_argument("-k", type=int, nargs="+", default=[2048], dest="ks", metavar="K")
    parser.add_argument("--similarities", type=float, nargs="+", default=[0.9, 0.95, 0.99])
    options = parser.parse_args(arguments)
    for path in options.paths:
        X = load_unit_rows(path, options.rows)
        print_table(
            f"{path.stem}, {len(X):,} x {X.shape[1]:,}", measurements[options.measurement](X, options)
        )


if __name__ == "__main__":
    main()
