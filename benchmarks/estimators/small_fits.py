"""Compare `fit` with scikit-learn's KMeans on samples of 1,000 to 10,000 rows of each dataset."""

from statistics import geometric_mean

import numpy as np
from sklearn.cluster import KMeans

from benchmarks import datasets, scoring
from benchmarks.measure import (
    aggregate_runs,
    create_parser,
    format_case,
    print_table,
    time_call,
    wait_for_idle_threads,
)
from gpu_birch import BICO

SETS = ["spambase", "covertype", "pixels", "patches", "fashion", "minilm", "birch1", "overlap32"]


def measure_fits(estimator_class, X, k, n_seeds):
    estimator_class(k, random_state=n_seeds).fit(X)
    wait_for_idle_threads()
    runs = [time_call(estimator_class(k, random_state=seed).fit, X) for seed in range(n_seeds)]
    return aggregate_runs(
        [
            {"fit ms": 1e3 * seconds, "cost": scoring.compute_cost(X, model.cluster_centers_)}
            for seconds, model in runs
        ]
    )


def main():
    parser = create_parser(__doc__, SETS, ks=[8, 50], seeds=9)
    parser.add_argument("--rows", type=int, nargs="+", default=[1000, 10_000])
    options, table = parser.parse_args(), {}
    for name, rows in datasets.load_available_datasets(options.sets, options.data):
        for n_rows in options.rows:
            X = rows[np.sort(np.random.default_rng(0).permutation(len(rows))[:n_rows])]
            for k in options.ks:
                bico_metrics, kmeans_metrics = (
                    measure_fits(estimator_class, X, k, options.seeds) for estimator_class in (BICO, KMeans)
                )
                table[format_case(name, X, k)] = {
                    "fit ms": bico_metrics["fit ms"],
                    "x KMeans": kmeans_metrics["fit ms"] / bico_metrics["fit ms"],
                    "cost": bico_metrics["cost"] / kmeans_metrics["cost"],
                }
    means = {column: geometric_mean(row[column] for row in table.values()) for column in ("x KMeans", "cost")}
    print_table("BICO", table | {"geometric mean": means}, ",.3f")


if __name__ == "__main__":
    main()
