"""Compare BICO with other libraries in time, cost and memory, and check the model's own estimates."""

import json
from functools import partial
from pathlib import Path
from statistics import geometric_mean, mean

import numpy as np

from benchmarks import datasets, scoring
from benchmarks.measure import (
    aggregate_runs,
    create_parser,
    format_case,
    get_cached_score,
    print_table,
    record_peak_memory,
    time_call,
    wait_for_idle_threads,
)
from benchmarks.methods import METHODS, REFERENCE, create_betula, filter_installed_methods, ingest_chunks
from gpu_birch import BICO

BETULA, SAMPLE = "betula-cluster", "uniform sample"
PEERS = [BETULA, SAMPLE, "MiniBatchKMeans", "faiss", "superkmeans", REFERENCE]


def run_bico(X, k, seed):
    model = BICO(k, random_state=seed, device="cpu")
    ingest_seconds, _ = time_call(lambda: ingest_chunks(model, X).summary())
    solve_seconds, centers = time_call(lambda: model.cluster_centers_)
    return centers, {"ingest s": ingest_seconds, "centers s": ingest_seconds + solve_seconds}, model


def run_betula(X, k, seed):
    model = create_betula(k, seed)
    ingest_seconds, _ = time_call(ingest_chunks, model, X)
    solve_seconds, _ = time_call(model.partial_fit)
    return (
        model.cluster_centers_,
        {"ingest s": ingest_seconds, "centers s": ingest_seconds + solve_seconds},
        None,
    )


def run_peer(name, size, X, k, seed):
    seconds, result = time_call(METHODS[name].run, X, k, size, seed)
    return result.centers, {"centers s": seconds}, None


def create_runners(peers, X, k):
    """Return {name: runner}. The uniform sample gets the same memory as the BICO model."""
    runners = {"BICO": run_bico}
    for name in peers:
        size = run_bico(X, k, 0)[2].summary()["memory_bytes"] // X[0].nbytes if name == SAMPLE else None
        runners[name] = run_betula if name == BETULA else partial(run_peer, name, size and max(size, k))
    return runners


def compute_estimate_errors(model, labels, cost):
    sizes = np.bincount(labels, minlength=model.n_clusters)
    errors = np.abs(model.cluster_table()["weight"].to_numpy() - sizes) / np.maximum(sizes, 1)
    return {"inertia_ / cost": model.inertia_ / cost, "size error %": 100 * np.median(errors)}


def measure_methods(runners, X, k, options):
    """Warm up each method, then interleave the runs, so that system load affects all equally."""
    runs, memory = {name: [] for name in runners}, {name: {} for name in runners}
    for name, run in runners.items():
        run(X[:: len(X) // 10_000 + 1].copy(), 10, 0)
        if options.memory:
            with record_peak_memory(memory[name]):
                run(X, k, 0)
    for seed in range(options.seeds):
        for name, run in runners.items():
            wait_for_idle_threads()
            centers, metrics, model = run(X, k, seed)
            labels, squared_distances = scoring.find_nearest_centers(X, centers)
            metrics["cost"] = squared_distances.sum()
            runs[name].append(
                metrics | (compute_estimate_errors(model, labels, metrics["cost"]) if model else {})
            )
    return {name: aggregate_runs(runs[name]) | memory[name] for name in runners}


def compute_reference_cost(name, X, k, options):
    def compute_seed_cost(seed):
        return scoring.compute_cost(X, METHODS[REFERENCE].run(X, k, None, seed).centers)

    return mean(
        get_cached_score(
            options.data,
            f"{REFERENCE} cost, {format_case(name, X, k)}, seed {seed}",
            partial(compute_seed_cost, seed),
        )
        for seed in range(options.seeds)
    )


def summarize_records(records):
    row = dict(records["BICO"])
    if BETULA in records:
        row |= {
            f"{part} x betula": records[BETULA][f"{part} s"] / row[f"{part} s"]
            for part in ("ingest", "centers")
        }
    if SAMPLE in records:
        row["sample's cost"] = records[SAMPLE]["cost"]
    return row


def main(arguments=None):
    parser = create_parser(__doc__, list(datasets.DATASETS))
    parser.add_argument(
        "--peers", nargs="*", choices=[*PEERS, "all"], default=[BETULA, SAMPLE], help="the methods to time"
    )
    parser.add_argument(
        "--memory", action="store_true", help="run each method once more, for its peak memory"
    )
    parser.add_argument("--json", type=Path, help="also save the results to this file")
    options = parser.parse_args(arguments)
    peers, results, real_costs = (
        filter_installed_methods(PEERS if "all" in options.peers else options.peers),
        {},
        [],
    )
    for name, X in datasets.load_available_datasets(options.sets, options.data):
        for k in options.ks or datasets.DATASETS[name].ks:
            records = results[f"{name}, {k}"] = measure_methods(create_runners(peers, X, k), X, k, options)
            reference_cost = (
                records[REFERENCE]["cost"]
                if REFERENCE in records
                else compute_reference_cost(name, X, k, options)
            )
            for record in records.values():
                record["cost"] /= reference_cost
            if datasets.DATASETS[name].real:
                real_costs.append(records["BICO"]["cost"])
            print_table(format_case(name, X, k), records)
            if options.json:
                options.json.write_text(json.dumps(results, indent=1))
    print_table("BICO: set, k", {case: summarize_records(records) for case, records in results.items()})
    print(f"\nCosts are divided by that of {REFERENCE}.")
    if real_costs:
        print(f"Real sets: at most {max(real_costs):.4f}, geometric mean {geometric_mean(real_costs):.4f}.")
