"""Measure a small update of a fitted model: the fraction of labels that change, the cost and the time.

The cost is divided by that of a new model on the same rows.
"""

import numpy as np

from benchmarks import datasets, scoring
from benchmarks.measure import (
    aggregate_runs,
    create_parser,
    format_case,
    print_table,
    time_call,
    wait_for_idle_threads,
)
from benchmarks.methods import ingest_chunks
from gpu_birch import BICO

BATCH_ROWS = 256
N_UPDATES = 5


def measure_updates(X, k, seed):
    def fit_model(rows):
        return ingest_chunks(BICO(k, device="cpu", random_state=seed), rows)

    def update_model(batch):
        return model.partial_fit(batch).cluster_centers_

    initial_rows, update_rows = np.split(X, [-N_UPDATES * BATCH_ROWS])
    model, updates = fit_model(initial_rows), []
    previous_labels = scoring.find_nearest_centers(initial_rows, model.cluster_centers_)[0]
    for batch in np.split(update_rows, N_UPDATES):
        wait_for_idle_threads()
        seconds, centers = time_call(update_model, batch)
        labels = scoring.find_nearest_centers(initial_rows, centers)[0]
        updates.append(
            {"relabeled %": 100 * np.mean(previous_labels != labels), "update and solve ms": 1e3 * seconds}
        )
        previous_labels = labels
    return aggregate_runs(updates) | {
        "cost": scoring.compute_cost(X, centers) / scoring.compute_cost(X, fit_model(X).cluster_centers_)
    }


def main(arguments=None):
    parser = create_parser(__doc__, ["tokens", "xlmr", "overlap128"], [50])
    parser.add_argument("--rows", type=int, default=100_000, help="before the updates")
    options, table = parser.parse_args(arguments), {}
    for name, X in datasets.load_available_datasets(options.sets, options.data):
        X = X[: options.rows + N_UPDATES * BATCH_ROWS]
        for k in options.ks:
            table[format_case(name, X, k)] = aggregate_runs(
                [measure_updates(X, k, seed) for seed in range(options.seeds)]
            )
    print_table(f"each of {N_UPDATES} updates of {BATCH_ROWS} rows", table)


if __name__ == "__main__":
    main()
