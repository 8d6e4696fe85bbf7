"""The parts of the comparison that are not sweeps. Each returns a table: {row: {column: value}}."""

import warnings
from functools import partial
from statistics import mean

import sklearn.cluster
from sklearn.exceptions import ConvergenceWarning

from benchmarks import datasets
from benchmarks.coreset.quality import (
    compute_distortion,
    generate_birch_counterexample,
    generate_trial_solutions,
)
from benchmarks.measure import measure_interleaved_medians
from benchmarks.methods import METHODS, REFERENCE, ingest_chunks
from benchmarks.scoring import compute_cost
from gpu_birch import BICO, Birch, StreamKMPlusPlus


def load_selected_datasets(names, options):
    return datasets.load_available_datasets(
        [name for name in names if not options.sets or name in options.sets], options.data
    )


def measure_birch_ingestion(options):
    def ingest_rows(estimator, X, threshold):
        model = estimator(threshold=threshold, n_clusters=None, compute_labels=False)
        return model.partial_fit(X).subcluster_centers_

    thresholds, table = {"birch1": 15_000, "covertype": 250, "fashion": 1200}, {}
    for name, X in load_selected_datasets(thresholds, options):
        functions = [
            partial(ingest_rows, estimator, threshold=thresholds[name])
            for estimator in (Birch, sklearn.cluster.Birch)
        ]
        gpu_birch_seconds, sklearn_seconds = measure_after_warmup(functions, X, options.seeds)
        table[name] = {
            "threshold": thresholds[name],
            "gpu_birch, s": gpu_birch_seconds,
            "scikit-learn, s": sklearn_seconds,
        }
        table[name]["speedup"] = sklearn_seconds / gpu_birch_seconds
    return table


def measure_streamkm_ingestion(options):
    def ingest_rows(X, reducer):
        return ingest_chunks(
            StreamKMPlusPlus(20, coreset_size=4000, reducer=reducer, random_state=0), X
        ).coreset_

    functions = {
        f"{reducer}, s": partial(ingest_rows, reducer=reducer) for reducer in ("tree", "sensitivity")
    }
    if METHODS["clusopt-core"].is_installed:
        functions["clusopt-core, s"] = partial(METHODS["clusopt-core"].run, k=20, size=4000, seed=0)
    table = {}
    for name, X in load_selected_datasets(["covertype", "fashion"], options):
        row = table[name] = dict(
            zip(functions, measure_after_warmup(functions.values(), X, options.seeds), strict=True)
        )
        if "clusopt-core, s" in row:
            row["speedup of the tree"] = row["clusopt-core, s"] / row["tree, s"]
    return table


def measure_after_warmup(functions, X, turns):
    for function in functions:
        function(X[:10_000])
    return measure_interleaved_medians(
        *(partial(function, X) for function in functions), repeats=turns
    ).tolist()


def compute_spambase_costs(options):
    return {
        f"k = {k}": {
            name: mean(compute_cost(X, METHODS[name].run(X, k, 200 * k, seed).centers) for seed in range(10))
            for name in ("BICO", "StreamKM++, tree", "StreamKM++, sensitivity", REFERENCE)
        }
        for _, X in load_selected_datasets(["spambase"], options)
        for k in range(10, 51, 10)
    }


def measure_sensitivity_distortion(options):
    table = {}
    for name, X in load_selected_datasets(
        [name for name, dataset in datasets.DATASETS.items() if dataset.real and name != "tokens"], options
    ):
        k, distortions = datasets.DATASETS[name].ks[0], []
        solutions = generate_trial_solutions(X, k)
        for seed in range(options.seeds):
            centers, coreset = METHODS["StreamKM++, sensitivity"].run(X, k, 200 * k, seed)
            distortions.append(compute_distortion(coreset, [*solutions, (centers, compute_cost(X, centers))]))
        table[name] = {"mean": mean(distortions), "worst seed": max(distortions)}
    return table


def evaluate_birch_counterexample(options):
    models = {
        f"Birch, threshold {threshold:g}": Birch(
            threshold=threshold, global_step="kmeans", compute_labels=False
        )
        for threshold in (0.1, 0.45, 0.55, 1, 3)
    }
    table = {name: {} for name in [*models, "BICO"]}
    for n_rows in (100_000, 400_000):
        X, planted = generate_birch_counterexample(n_rows)
        for name, model in (models | {"BICO": BICO(3, coreset_size=60)}).items():
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                model.set_params(random_state=0).fit(X)
            table[name][f"CFs, n = {n_rows:,}"] = len(model.coreset_)
            table[name][f"cost ratio, n = {n_rows:,}"] = compute_cost(
                X, model.cluster_centers_
            ) / compute_cost(X, planted)
    return table


PARTS = {
    "birch-ingest": measure_birch_ingestion,
    "streamkm-ingest": measure_streamkm_ingestion,
    "spambase": compute_spambase_costs,
    "sensitivity": measure_sensitivity_distortion,
    "trap": evaluate_birch_counterexample,
}
