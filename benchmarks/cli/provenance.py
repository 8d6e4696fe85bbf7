"""The CPU time that `fit` spends on detecting repeated rows, as a fraction of the whole command.

python -m benchmarks.cli.provenance [--scale 1] [--repeats 5]

Each case has four files. `fit` reads two, and `fit --update` the other two. The baseline is the same command
with row hashing disabled, which also skips reading the non-feature columns.
"""

import argparse
import filecmp
import resource
import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from benchmarks.measure import print_table

EMBEDDING_ROWS, EMBEDDING_WIDTH, TABLE_ROWS = 100_000, 384, 1_000_000
RUN_COMMAND = "from gpu_birch.cli import main; main()"
IMPORT_MODULES = "from gpu_birch.cli.fitting import initial_state, job;"
DISABLE_CHECK = IMPORT_MODULES + (
    "job.Dataset.hash_rows = property(lambda self: False, lambda self, value: None);"
    "initial_state.count_ingested_rows = lambda sources, *_: [0] * len(sources);"
)


def write_inputs(scale):
    """Write the files of every case, and return their names as format strings."""
    rng = np.random.default_rng(0)
    topics = rng.standard_normal((300, EMBEDDING_WIDTH), np.float32)
    words = np.array(["".join(rng.choice(list("etaoinshrdlu"), 5)) for _ in range(5000)])
    for shard in range(4):
        count = int(EMBEDDING_ROWS * scale)
        X = rng.choice(topics, count) + rng.standard_normal((count, EMBEDDING_WIDTH), np.float32)
        np.save(f"float32-{shard}.npy", X)
        np.save(f"float16-{shard}.npy", X.astype(np.float16))
        documents = {
            "id": shard * count + np.arange(count),
            "text": [" ".join(row) for row in rng.choice(words, (count, 40)).tolist()],
            "embedding": pa.FixedSizeListArray.from_arrays(X.ravel(), EMBEDDING_WIDTH),
        }
        pq.write_table(pa.table(documents), f"id-text-embedding-{shard}.parquet", use_dictionary=False)
        count = int(TABLE_ROWS * scale)
        features = {name: rng.normal(size=count).round(4) for name in "abcd"}
        pyarrow.csv.write_csv(pa.table(features), f"4-features-{shard}.csv")
        other = {"id": shard * count + np.arange(count), "city": rng.choice(words, count)}
        pyarrow.csv.write_csv(pa.table(other | features), f"id-city-4-features-{shard}.csv")
    names = ["float32-{}.npy", "float16-{}.npy", "id-text-embedding-{}.parquet"]
    return [*names, "4-features-{}.csv", "id-city-4-features-{}.csv"]


def measure_cpu_seconds(setup_code, arguments):
    shutil.copy("base.model", "model")
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(
        [sys.executable, "-c", setup_code + RUN_COMMAND, *arguments], check=True, capture_output=True
    )
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    assert not filecmp.cmp("base.model", "model", shallow=False), "the command added no rows"
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def measure_case(name, repeats):
    fit = ["fit", name.format(0), name.format(1), "-k", "100", "--seed", "0", "--device", "cpu", "-o"]
    subprocess.run([sys.executable, "-c", RUN_COMMAND, *fit, "base.model"], check=True, capture_output=True)
    update = ["fit", name.format(2), name.format(3), "--update", "--device", "cpu", "-o"]
    results = {}
    for title, arguments in [("fit", fit), ("update", update)]:
        runs = [
            [measure_cpu_seconds(code, [*arguments, "model"]) for code in (DISABLE_CHECK, IMPORT_MODULES)]
            for _ in range(repeats)
        ]
        baseline, checked = np.min(runs, axis=0)
        results |= {f"{title}, CPU s": checked, f"{title}, check %": 100 * (1 - baseline / checked)}
    return results


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of rows")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        names = write_inputs(arguments.scale)
        table = {name.format("*"): measure_case(name, arguments.repeats) for name in names}
    print_table("k = 100", table, ".1f")


if __name__ == "__main__":
    main()
