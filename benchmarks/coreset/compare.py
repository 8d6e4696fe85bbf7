"""Compare BICO with BIRCH, StreamKM++, sampling and the peers: `python -m benchmarks.coreset.compare`.

Results are added to a JSON file, so the experiment can run incrementally. docs/comparison.md describes it.
"""

import argparse
import json
from functools import partial
from pathlib import Path
from statistics import mean

import numpy as np

from benchmarks import datasets
from benchmarks.coreset import cases, report
from benchmarks.coreset.quality import compute_distortion, generate_trial_solutions
from benchmarks.measure import measure_interleaved_medians
from benchmarks.methods import METHODS, REFERENCE, filter_installed_methods
from benchmarks.scoring import compute_cost

SETS = [
    "fashion",
    "gpt2",
    "covertype",
    "patches",
    "pixels",
    "spambase",
    "zipf",
    "overlap32",
    "rare",
    "birch2",
    "drift",
]
_MAX_ROWS = 120_000
_CFS_PER_CLUSTER = 200
_K = 20


def load_subsampled_dataset(name, directory):
    """Return every n-th row, in order. "rare" is not subsampled, since it would lose its small clusters."""
    rows = datasets.load_dataset(name, directory)
    return rows if name == "rare" else np.ascontiguousarray(rows[:: -(-len(rows) // _MAX_ROWS)])


def sweep_datasets(load, selected_names):
    for name in SETS:
        if not selected_names or name in selected_names:
            yield name, partial(load, name), datasets.DATASETS[name].ks[0], None


def sweep_k(load, selected_names):
    for k in (5, 10, 20, 50, 100):
        yield k, partial(load, "covertype"), k, None


def sweep_feature_count(load, selected_names):
    for n_features in (2, 8, 32, 128, 512):
        # The expected distance between centers is the same for every n_features.
        yield (
            n_features,
            partial(
                datasets.generate_mixture, 50_000, n_features, 1 / np.arange(1, 41), 10 / n_features**0.5
            ),
            _K,
            None,
        )


def sweep_coreset_size(load, selected_names):
    for size in (200, 500, 1500, 4000, 10_000):
        yield size, partial(load, "patches"), _K, size


def sweep_row_order(load, selected_names):
    def load_sorted_rows(key):
        rows = load("covertype")
        return rows[np.argsort(key(rows - rows.mean(axis=0)), kind="stable")]

    keys = {
        "shuffled": lambda rows: np.random.default_rng(0).random(len(rows)),
        "published": lambda rows: np.arange(len(rows)),
        "sorted": lambda rows: rows[:, rows.var(axis=0).argmax()],
        "inside out": lambda rows: np.square(rows).sum(axis=1),
        "outside in": lambda rows: -np.square(rows).sum(axis=1),
    }
    for name, key in keys.items():
        yield name, partial(load_sorted_rows, key), _K, None


SWEEPS = {
    "sets": sweep_datasets,
    "k": sweep_k,
    "d": sweep_feature_count,
    "size": sweep_coreset_size,
    "order": sweep_row_order,
}


def measure_runtime(method, X, k, size, n_seeds):
    method.run(X[:2000], 2, 100, 0)  # Warm up the imports and the kernel cache.
    return {
        "seconds": float(measure_interleaved_medians(partial(method.run, X, k, size, 0), repeats=n_seeds)[0])
    }


def measure_quality(method, X, k, size, solutions, n_seeds):
    runs = []
    for seed in range(n_seeds):
        centers, coreset = method.run(X, k, size, seed)
        if centers is None:
            return {}
        runs.append({"cost": compute_cost(X, centers)})
        if coreset is not None:
            max_distortion = compute_distortion(coreset, [*solutions, (centers, runs[-1]["cost"])])
            runs[-1] |= {"distortion": max_distortion, "n_cfs": len(coreset)}
    return {name: mean(run[name] for run in runs) for name in runs[0]}


def run_sweep(part, methods, options, results):
    loaded = {}

    def load_cached_dataset(name):
        if name not in loaded:
            loaded.clear()
            loaded[name] = load_subsampled_dataset(name, options.data)
        return loaded[name]

    for setting, rows, k, size in SWEEPS[part](load_cached_dataset, options.sets):
        try:
            X = rows()
        except (OSError, ImportError) as error:
            print(f"skipped {part} = {setting}: {error}")
            continue
        solutions = generate_trial_solutions(X, k) if "quality" in options.measure else []
        for name, method in methods.items():
            if not method.accepts_input(X) or (size and not method.builds_coreset and name != REFERENCE):
                continue
            entry = results.setdefault(part, {}).setdefault(str(setting), {}).setdefault(name, {})
            arguments = method, X, k, size or (None if name == "BICO" else _CFS_PER_CLUSTER * k)
            if "time" in options.measure:
                entry |= measure_runtime(*arguments, options.seeds)
            if "quality" in options.measure:
                entry |= measure_quality(*arguments, solutions, options.seeds)
            print(
                part, setting, name, {key: float(f"{value:.5g}") for key, value in entry.items()}, flush=True
            )


def parse_arguments(arguments):
    parts, measures = [*SWEEPS, *cases.PARTS], ["time", "quality"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path(), help="the directory of the dataset files")
    parser.add_argument("--parts", nargs="*", choices=parts, default=parts, help="none: only report")
    parser.add_argument(
        "--sets", nargs="+", choices=SETS + ["birch1"], help="the datasets of the per-dataset parts"
    )
    parser.add_argument(
        "--methods", nargs="+", choices=report.STYLES, default=list(report.STYLES), metavar="METHOD"
    )
    parser.add_argument("--measure", nargs="+", choices=measures, default=measures, help="in the sweeps")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--results", type=Path, default=Path("build/compare/results.json"))
    parser.add_argument("--plots", type=Path, default=Path("build/compare"), help="the directory for plots")
    parser.add_argument("--no-report", action="store_true", help="only measure")
    return parser.parse_args(arguments)


def main(arguments=None):
    options = parse_arguments(arguments)
    methods = {name: METHODS[name] for name in filter_installed_methods(options.methods)}
    results = json.loads(options.results.read_text()) if options.results.exists() else {}
    options.results.parent.mkdir(parents=True, exist_ok=True)
    for part in options.parts:
        if part in SWEEPS:
            run_sweep(part, methods, options, results)
        else:
            results[part] = results.get(part, {}) | cases.PARTS[part](options)
        options.results.write_text(json.dumps(results, indent=1))
    if not options.no_report:
        report.write_report(results, options.plots)


if __name__ == "__main__":
    main()
