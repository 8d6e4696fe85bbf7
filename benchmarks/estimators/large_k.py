"""Large k on rows in memory: BICO against superkmeans' fastest modes and a uniform sample of equal memory.

Every 21st block of 500 rows is held out, and the cost is the mean squared distance on those rows. Times
include ingest. BICO's labels are exact, and superkmeans' are approximate.
"""

import json
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import datasets, scoring, superkmeans_worker
from benchmarks.measure import (
    aggregate_runs,
    create_parser,
    format_case,
    print_table,
    record_peak_memory,
    time_call,
    wait_for_idle_threads,
)
from benchmarks.methods import run_uniform_sample
from gpu_birch import BICO

SAMPLE = "uniform sample"
_RABITQ = {"quantizer": "rabitq", "full_precision_final_centroids": True}
SUPERKMEANS_MODES = {
    "flat": _RABITQ | {"hierarchical": False},
    "hierarchical": _RABITQ | {"hierarchical": True},
    "sq8": _RABITQ | {"quantizer": "sq8", "hierarchical": True},
}
_BLOCK_ROWS, _HELD_OUT_PERIOD, _MAX_SCORED_ROWS = 500, 21, 20_000


def run_bico(cfs_per_center, X, k, seed):
    return _fit_bico(X, k, seed, coreset_size=cfs_per_center * k or None)[1:]


def _fit_bico(X, k, seed, **params):
    model = BICO(k, device="cpu", random_state=seed, **params)
    ingest_seconds, summary = time_call(lambda: model.partial_fit(X).summary())
    metrics = {"ingest s": ingest_seconds, "model MB": summary["memory_bytes"] / 1e6}
    return model, model.cluster_centers_, metrics


def measure_bico(X, k, seed, options, **params):
    memory = {}
    with record_peak_memory(memory, interval=0.05):
        seconds, (model, centers, metrics) = time_call(_fit_bico, X, k, seed, **params)
    metrics = {"fit s": seconds} | metrics | memory
    if options.labels:
        metrics["fit and labels s"] = seconds + time_call(model.predict, X)[0]
    if options.inertia:
        metrics["inertia_ / true"] = model.inertia_ / -model.score(X)
    return centers, metrics


def measure_superkmeans(python, rows_path, mode, k, seed):
    output_path = rows_path.with_name("result.npz")
    parameters = json.dumps(SUPERKMEANS_MODES[mode] | {"seed": seed})
    command = [python, "-P", superkmeans_worker.__file__, rows_path, output_path, str(k), parameters]
    subprocess.run(command, check=True)
    with np.load(output_path) as result:
        return result["centers"], {"fit s": result["seconds"][0], "fit and labels s": result["seconds"].sum()}


def measure_methods(X, held_out, rows_path, k, options):
    def measure_sample(k, seed):
        size = max(k, int(runs["BICO"][-1]["model MB"] * 1e6 / X[0].nbytes))
        seconds, result = time_call(run_uniform_sample, X, k, size, seed)
        return result.centers, {"fit s": seconds}

    run = partial(measure_bico, X, options=options)
    runners = {"BICO": run}
    runners |= {f"BICO, {n} k CFs": partial(run, coreset_size=n * k) for n in options.budgets}
    runners |= {f"BICO, {size}": partial(run, max_memory=size) for size in options.max_memory}
    for mode in options.modes if options.superkmeans else []:
        runners[f"superkmeans, {mode}"] = partial(measure_superkmeans, options.superkmeans, rows_path, mode)
    runners |= {SAMPLE: measure_sample} if options.sample else {}
    runs = {name: [] for name in runners}
    for seed in range(options.seeds):
        for name, runner in runners.items():
            wait_for_idle_threads()
            centers, metrics = runner(k, seed)
            runs[name].append({"cost": scoring.compute_cost(held_out, centers) / len(held_out)} | metrics)
    return {name: aggregate_runs(runs[name]) for name in runs}


def add_ratios(table):
    """Compare the default BICO model with each other row."""
    default, *others = table.values()
    for row in others:
        row["BICO's cost ratio"] = default["cost"] / row["cost"]
        row["BICO's speedup"] = row["fit s"] / default["fit s"]
        if "fit and labels s" in row and "fit and labels s" in default:
            row["with labels"] = row["fit and labels s"] / default["fit and labels s"]
    return table


def split_rows(X):
    """Return the training rows, and at most `_MAX_SCORED_ROWS` held-out rows."""
    is_held_out = np.arange(len(X)) // _BLOCK_ROWS % _HELD_OUT_PERIOD == 1
    held_out = X[is_held_out]
    return X[~is_held_out], held_out[:: -(-len(held_out) // _MAX_SCORED_ROWS)]


def main(arguments=None):
    parser = create_parser(__doc__, ["tokens"], [1024, 4096, 16_384], seeds=1)
    parser.add_argument("--budgets", type=int, nargs="+", default=[], help="further runs, in CFs per center")
    parser.add_argument("--max-memory", nargs="+", default=[], help="further runs, such as 1GB")
    parser.add_argument("--superkmeans", metavar="PYTHON", help="an interpreter that has superkmeans")
    parser.add_argument("--modes", nargs="+", choices=SUPERKMEANS_MODES, default=["flat", "hierarchical"])
    parser.add_argument("--sample", action="store_true", help="also cluster a uniform sample")
    parser.add_argument("--labels", action="store_true", help="also time labeling all rows")
    parser.add_argument("--inertia", action="store_true", help="compare inertia_ with the true cost")
    options = parser.parse_args(arguments)
    for name, X in datasets.load_available_datasets(options.sets, options.data):
        X, held_out = split_rows(X)
        _fit_bico(X[:40_000], min(max(options.ks), 1024), 0)[0].predict(X[:20_000])  # Warm up.
        with tempfile.TemporaryDirectory() as directory:
            rows_path = Path(directory, "rows.npy")
            if options.superkmeans:
                np.save(rows_path, X)
            for k in options.ks:
                table = measure_methods(X, held_out, rows_path, k, options)
                print_table(format_case(name, X, k), add_ratios(table), ",.4g")


if __name__ == "__main__":
    main()
