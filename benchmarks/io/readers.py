"""Measure the time and memory with which the command line reads each format.

python -m benchmarks.io.readers rates [--directory DIR]     pipelined against sequential processing
python -m benchmarks.io.readers memory [--directory DIR]    peak memory on 1 GB and on 10 GB
"""

import argparse
import json
import shutil
import statistics
import tempfile
from collections.abc import Iterator
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from benchmarks.measure import measure_command_peak_megabytes, time_call
from gpu_birch import BICO
from gpu_birch.cli import main as gpu_birch_main

CLUSTERS = 100
# Maps a file name to (row count, feature count).
RATE_CASES = {
    "768.npy": (500_000, 768),
    "64.npy": (4_000_000, 64),
    "768-list.parquet": (200_000, 768),
    "64.parquet": (1_500_000, 64),
    "768.csv": (40_000, 768),
    "64.csv": (500_000, 64),
}
MEMORY_SUFFIXES = [".npy", "-list.parquet", ".csv"]
MEMORY_FEATURES = 768


def generate_mixture_batches(n_rows: int, n_features: int, batch_rows: int = 50_000) -> Iterator[np.ndarray]:
    """Yield float32 batches of a mixture of 100 unit Gaussians, the i-th with weight proportional to 1/i."""
    rng = np.random.default_rng(0)
    centers = 1.5 * rng.standard_normal((CLUSTERS, n_features), np.float32)
    proportions = 1 / np.arange(1, CLUSTERS + 1)
    for start in range(0, n_rows, batch_rows):
        size = min(batch_rows, n_rows - start)
        noise = rng.standard_normal((size, n_features), np.float32)
        yield noise + centers[rng.choice(CLUSTERS, size, p=proportions / proportions.sum())]


def to_table(X: np.ndarray, as_list: bool) -> pa.Table:
    if as_list:
        return pa.table({"embedding": pa.FixedSizeListArray.from_arrays(X.ravel(), X.shape[1])})
    return pa.table({f"x{index}": column for index, column in enumerate(X.T)})


def write_dataset(path: Path, n_rows: int, n_features: int) -> None:
    if path.exists():
        return
    temporary_path = path.with_suffix(".tmp")
    with temporary_path.open("wb") as file:
        if path.suffix == ".npy":
            header = {"descr": "<f4", "fortran_order": False, "shape": (n_rows, n_features)}
            np.lib.format.write_array_header_1_0(file, header)
            for X in generate_mixture_batches(n_rows, n_features):
                file.write(X.data)
        else:
            as_list = "list" in path.name
            schema = to_table(next(generate_mixture_batches(1, n_features)), as_list).schema
            with (pq.ParquetWriter if path.suffix == ".parquet" else pyarrow.csv.CSVWriter)(
                file, schema
            ) as writer:
                for X in generate_mixture_batches(n_rows, n_features):
                    writer.write_table(to_table(X, as_list))
    temporary_path.rename(path)


def time_read_and_ingest(path: Path) -> tuple[float, float]:
    """Return the seconds for the library's own read, and for ingesting the rows from memory in one call."""
    if path.suffix == ".npy":
        read_seconds, X = 0.0, np.load(path)
    else:
        read_seconds, table = time_call(
            pq.read_table if path.suffix == ".parquet" else pyarrow.csv.read_csv, path
        )
        if "list" in path.name:
            X = table[0].combine_chunks().flatten().to_numpy().reshape(len(table), -1)
        else:
            X = np.concatenate([batch.to_tensor().to_numpy() for batch in table.to_batches()])
    return read_seconds, time_call(BICO(CLUSTERS, device="cpu", random_state=0).partial_fit, X)[0]


def build_fit_arguments(path: Path) -> list[str]:
    options = f"-k {CLUSTERS} --seed 0 --device cpu --json --quiet"
    return ["fit", str(path), *options.split(), "-o", str(path.with_name("benchmark.model"))]


def time_fit_command(path: Path) -> float:
    """Return the seconds from the start of `gpu-birch fit` until its last row is ingested."""
    with redirect_stdout(StringIO()) as output:
        gpu_birch_main(build_fit_arguments(path), standalone_mode=False)
    return json.loads(output.getvalue())["reading_seconds"]


def measure_rates(directory: Path, only: str, repeats: int) -> None:
    print(f"{'file':<18}{'MB':>6}{'read only':>11}{'ingest':>9}{'fit':>9}{'rate':>7}   (target: 80%)")
    for dtype in (np.float32, np.float64):  # Load the kernels.
        BICO(2, device="cpu").partial_fit(next(generate_mixture_batches(5000, 64)).astype(dtype))
    for name, shape in RATE_CASES.items():
        if only in name:
            write_dataset(path := directory / name, *shape)
            runs = [(*time_read_and_ingest(path), time_fit_command(path)) for _ in range(repeats)]
            read_seconds, ingest_seconds, fit_seconds = map(statistics.median, zip(*runs, strict=True))
            megabytes, rate = path.stat().st_size / 1e6, (read_seconds + ingest_seconds) / fit_seconds
            timings = f"{read_seconds:>9.2f} s{ingest_seconds:>7.2f} s{fit_seconds:>7.2f} s"
            print(f"{name:<18}{megabytes:>6.0f}{timings}{rate:>7.0%}")


def measure_memory(directory: Path, only: str, repeats: int) -> None:
    print(f"{'file':<24}{'GB':>6}{'peak MB':>9}   (target: the same at both sizes, under 1,000)")
    for suffix in filter(lambda suffix: only in suffix, MEMORY_SUFFIXES):
        small, large = (directory / f"memory-{gigabytes}{suffix}" for gigabytes in (1, 10))
        n_rows = round(1e9 / (10.6 if suffix == ".csv" else 4) / MEMORY_FEATURES)
        write_dataset(small, n_rows, MEMORY_FEATURES)
        if suffix == ".csv":  # Formatting numbers takes longer than the measurement.
            repeat_lines(small, large, 10)
        else:
            write_dataset(large, 10 * n_rows, MEMORY_FEATURES)
        for path in (small, large):
            peak = measure_command_peak_megabytes(build_fit_arguments(path))
            print(f"{path.name:<24}{path.stat().st_size / 1e9:>6.1f}{peak:>9.0f}", flush=True)
            path.unlink()


def repeat_lines(source: Path, target: Path, repeat_count: int) -> None:
    with source.open("rb") as lines, target.open("wb") as file:
        file.write(header := lines.readline())
        for _ in range(repeat_count):
            lines.seek(len(header))
            shutil.copyfileobj(lines, file)


def main() -> None:
    measurements = {"rates": measure_rates, "memory": measure_memory}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("measurement", choices=measurements)
    parser.add_argument(
        "--directory", type=Path, help="the directory for generated files; default: temporary"
    )
    parser.add_argument("--only", default="", help="only the files whose names contain this")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        measurements[options.measurement](options.directory or Path(temporary), options.only, options.repeats)


if __name__ == "__main__":
    main()
