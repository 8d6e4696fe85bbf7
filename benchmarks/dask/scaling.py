"""Merging and Dask: `python -m benchmarks.dask.scaling {merge,dask} [SET...]`.

merge: the cost of 64 merged shards, divided by that of one stream of the same rows in the same order.
dask: seconds to centers on one and two workers, and without Dask.
"""

import argparse
import pickle
import tempfile
from functools import partial, reduce
from pathlib import Path
from statistics import median

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster

import gpu_birch.dask
from benchmarks import datasets
from benchmarks.measure import print_table, time_call
from benchmarks.scoring import compute_cost
from gpu_birch import BICO, limit_threads

N_SHARDS = 64
MERGE_SETS = ["fashion", "covertype", "gpt2", "patches", "pixels", "zipf", "rare", "birch2"]
PARTITION_BYTES = 64 << 20


def compute_merge_cost_ratios(X, k, n_seeds):
    """Yield the cost ratio of a sequential merge and of Dask's tree reduction, for each row order."""
    orders = {
        "shuffled": np.random.default_rng(0).permutation(len(X)),
        "sorted": np.argsort(BICO(k, random_state=n_seeds).fit_predict(X), kind="stable"),
    }
    for name, order in orders.items():
        shards, costs = np.array_split(X[order], N_SHARDS), []
        sources = [lambda shard=shard: [shard] for shard in shards]
        for seed in range(n_seeds):
            single = BICO(k, random_state=seed).fit(iter(shards))
            chain = reduce(BICO.merge, (BICO(k, random_state=seed).partial_fit(shard) for shard in shards))
            tree = gpu_birch.dask.fit_sources(BICO(k, random_state=seed), sources)
            costs.append([compute_cost(X, model.cluster_centers_) for model in (single, chain, tree)])
        single, chain, tree = np.mean(costs, axis=0)
        yield f"{name}, chain", chain / single
        yield f"{name}, tree", tree / single


def measure_merging(options):
    table = {}
    for name, X in datasets.load_available_datasets(options.sets or MERGE_SETS, options.data):
        k = datasets.DATASETS[name].ks[0]
        table[f"{name}, {k}"] = dict(compute_merge_cost_ratios(X, k, options.seeds))
    print_table("set, k", table, ".3f")


def create_cyclic_array(path, n_rows):
    """Return a Dask array of `n_rows` that cycles through a cached file, and its partition reader."""
    rows = np.load(path, mmap_mode="r")
    n_partitions = -(-n_rows * rows[0].nbytes // PARTITION_BYTES)
    size = min(n_rows // n_partitions, len(rows))

    def read_partition(block_id):
        rows = np.load(path, mmap_mode="r")
        start = block_id[0] * size % (len(rows) - size + 1)
        return np.array(rows[start : start + size])

    chunks = (size,) * n_partitions, rows.shape[1:]
    return da.map_blocks(read_partition, chunks=chunks, meta=np.array(rows[:0])), read_partition


def measure_median_seconds(function, repeats=3):
    return median(time_call(function)[0] for _ in range(repeats))


def measure_dask(name, path, n_rows, clients, repeats):
    measure_seconds = partial(measure_median_seconds, repeats=repeats)
    k, (data, read_partition) = datasets.DATASETS[name].ks[0], create_cyclic_array(path, n_rows)

    def fit_without_dask():
        return BICO(k, random_state=0).fit(read_partition((i,)) for i in range(data.numblocks[0]))

    def fit_on_cluster(client):
        with client.as_current():
            return gpu_birch.dask.fit(BICO(k, random_state=0), data)

    def get_transferred_bytes():
        return sum(clients[1].run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total).values())

    with limit_threads(1):
        one_thread = measure_seconds(fit_without_dask)
    with limit_threads(2):  # A LocalCluster sets OMP_NUM_THREADS=1 in this process too.
        two_threads = measure_seconds(fit_without_dask)
    one_worker, before = measure_seconds(lambda: fit_on_cluster(clients[0])), get_transferred_bytes()
    two_workers = measure_seconds(lambda: fit_on_cluster(clients[1]))
    return {
        "MB": data.nbytes / 1e6,
        "plain, 1 thread": one_thread,
        "plain, 2 threads": two_threads,
        "1 worker": one_worker,
        "2 workers": two_workers,
        "MB transferred": (get_transferred_bytes() - before) / repeats / 1e6,
    }


def measure_steps(name, X):
    """Print the coreset size, merge time and solve time, which bound the scaling to many workers."""
    k = datasets.DATASETS[name].ks[0]
    first, second = (pickle.dumps(BICO(k, random_state=0).partial_fit(half)) for half in np.array_split(X, 2))
    with limit_threads(1):
        merge_seconds = measure_median_seconds(
            lambda: pickle.dumps(pickle.loads(first).merge(pickle.loads(second)))
        )
    solve_seconds = measure_median_seconds(lambda: pickle.loads(first).cluster_centers_)
    print(
        f"{name}: coreset {len(first) / 1e6:.1f} MB, merge {merge_seconds:.3f} s, solve {solve_seconds:.3f} s"
    )


def measure_parallel_speedup(client, path, repeats):
    """Return the upper bound on the speedup with two workers: two concurrent fits against a single fit."""

    def fit_file():
        BICO(20, random_state=0).partial_fit(np.load(path, mmap_mode="r"))

    workers = list(client.nthreads())
    alone, both = (
        measure_median_seconds(partial(client.run, fit_file, workers=workers[:n]), repeats) for n in (1, 2)
    )
    return 2 * alone / both


def load_kernels(rows):
    """Run a small fit, so that imports and compilation are excluded from the timings."""
    gpu_birch.dask.fit_sources(BICO(2), [lambda: [rows]] * 2, "synchronous")


def measure_workers(options):
    settings = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    settings["scheduler_kwargs"] = {"dashboard": False}
    with (
        tempfile.TemporaryDirectory() as directory,
        LocalCluster(n_workers=1, **settings) as one,
        LocalCluster(n_workers=2, **settings) as two,
        Client(one, set_as_default=False) as first,
        Client(two, set_as_default=False) as second,
    ):
        for name, X in datasets.load_available_datasets(options.sets or ["patches", "zipf"], options.data):
            path = Path(directory, f"{name}.npy")
            np.save(path, X)
            measure_steps(name, X)
            for client in first, second:
                client.run(load_kernels, X[:5000])
            speedup = measure_parallel_speedup(second, path, options.repeats)
            print(f"speedup of two independent concurrent fits: {speedup:.2f}")
            rows = {
                f"{n:,}": measure_dask(name, path, n, (first, second), options.repeats) for n in options.rows
            }
            print_table(f"rows of {name}", rows, ",.2f")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("measurement", choices=["merge", "dask"])
    parser.add_argument("sets", nargs="*", metavar="SET", help=", ".join(datasets.DATASETS))
    parser.add_argument("--data", type=Path, default=Path(), help="the directory of the dataset files")
    parser.add_argument("--seeds", type=int, default=3, help="for merge")
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 400_000, 4_000_000], help="for dask")
    parser.add_argument("--repeats", type=int, default=3, help="for dask")
    options = parser.parse_args()
    (measure_merging if options.measurement == "merge" else measure_workers)(options)
