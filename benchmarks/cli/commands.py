"""Measure the startup time of the CLI, and the peak memory of `predict` when it groups rows by cluster.

python -m benchmarks.cli.commands start      complete commands on 10,000 x 16 rows, with cached kernels
python -m benchmarks.cli.commands groups     --partition and --per-cluster at k = 100,000, with 32 open files
"""

import argparse
import resource
import subprocess
import tempfile
from contextlib import chdir
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.measure import (
    COMMAND,
    measure_command_peak_megabytes,
    measure_interleaved_medians,
    print_table,
    time_call,
)
from gpu_birch import BICO

GROUPS_K, SHARD_ROWS, PAYLOAD_BYTES = 100_000, 50_000, 1000


def measure_startup():
    X = np.random.default_rng(0).standard_normal((10_000, 16), np.float32)
    np.save("x.npy", X)
    np.savetxt("x.csv", X, "%.5g", ",")
    commands = ["--help"]
    for suffix in [".npy", ".csv"]:
        commands += [f"fit x{suffix} -k 10 -o model", f"predict model x{suffix} -o labels{suffix}"]
    runs = [partial(subprocess.check_output, [*COMMAND, *command.split()]) for command in commands]
    for run in runs:  # Compiles the kernels.
        run()
    table = {
        name: {"s": seconds}
        for name, seconds in zip(commands, measure_interleaved_medians(*runs, repeats=5), strict=True)
    }
    print_table("gpu-birch", table, ".2f")


def measure_grouping():
    rng = np.random.default_rng(0)
    BICO(GROUPS_K, random_state=0).fit(rng.standard_normal((GROUPS_K, 8), np.float32)).save("model")
    shards = [f"{index}.parquet" for index in range(20)]
    for name in shards:
        vectors = pa.FixedSizeListArray.from_arrays(rng.standard_normal(8 * SHARD_ROWS, np.float32), 8)
        payload = [rng.bytes(PAYLOAD_BYTES) for _ in range(SHARD_ROWS)]
        pq.write_table(pa.table({"embedding": vectors, "payload": payload}), name, row_group_size=10_000)
    resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
    table = {}
    for shard_subset in [shards[:2], shards]:
        for options in ["--partition", "--partition --per-cluster 2"]:
            arguments = ["predict", "model", *shard_subset, "--approximate", "-o", "parts", *options.split()]
            seconds, peak = time_call(measure_command_peak_megabytes, arguments)
            files = len(list(Path("parts").iterdir()))
            table[f"{options}, {len(shard_subset) * SHARD_ROWS:,} rows"] = {
                "s": seconds,
                "peak MB": peak,
                "files": files,
            }
    print_table(f"k = {GROUPS_K:,}, rows of 1 kB", table, ",.0f")


def main():
    measurements = {"start": measure_startup, "groups": measure_grouping}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("measurement", choices=measurements)
    measure = measurements[parser.parse_args().measurement]
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        measure()


if __name__ == "__main__":
    main()
