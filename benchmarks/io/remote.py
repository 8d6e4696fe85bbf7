"""Measure the time and memory with which `gpu-birch fit` reads URLs and zstd.

The HTTP server and the S3 mock run on loopback, and compete for the same cores.

python -m benchmarks.io.remote rates      against the slower of the library's own read and ingest from memory
python -m benchmarks.io.remote memory     peak memory at two sizes
"""

import argparse
import io
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import zipfile
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from compression import zstd

from benchmarks.measure import measure_command_peak_megabytes, measure_interleaved_medians, print_table
from gpu_birch import BICO
from gpu_birch.cli import main as gpu_birch_main

FEATURES, CLUSTERS, SHARD_ROWS = 768, 100, 20_000
WEB_SERVER = (
    "import sys; from aiohttp import web; app = web.Application();"
    "app.router.add_static('/', sys.argv[1], show_index=True);"
    "web.run_app(app, host='127.0.0.1', port=int(sys.argv[2]))"
)


@contextmanager
def run_server(*arguments):
    """Run Python with `arguments` and a free port, and yield the server's URL."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, *map(str, arguments), str(port)], **quiet) as process:
        try:
            while process.poll() is None:
                with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


def configure_s3_mock(endpoint):
    os.environ.update(
        dict.fromkeys(["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "FSSPEC_S3_ENDPOINT_URL"], endpoint),
        AWS_ACCESS_KEY_ID="testing",
        AWS_SECRET_ACCESS_KEY="testing",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        no_proxy="127.0.0.1",
    )
    fsspec.config.conf["s3"] = {"endpoint_url": endpoint}
    fsspec.filesystem("s3").mkdir("bucket")


def generate_shard(index):
    """Return (SHARD_ROWS, FEATURES) rows of a float32 mixture of 100 unit Gaussians."""
    centers = 1.5 * np.random.default_rng(0).standard_normal((CLUSTERS, FEATURES), np.float32)
    rng = np.random.default_rng(index + 1)
    return rng.standard_normal((SHARD_ROWS, FEATURES), np.float32) + rng.choice(centers, SHARD_ROWS)


def write_shard(X, path):
    if path.suffix == ".parquet":
        vectors = pa.FixedSizeListArray.from_arrays(X.ravel(), FEATURES)
        pq.write_table(pa.table({"embedding": vectors}), path, use_dictionary=False)
    else:
        with (zstd.open if path.suffix == ".zst" else open)(path, "wb") as file:
            np.save(file, X)


def prepare_shard_urls(case, n_shards, directory, http_url):
    """Write the missing shards of a `case` such as "s3 .parquet", and return the URLs of all shards."""
    protocol, suffix = case.split()
    names = [f"{index}{suffix}" for index in range(n_shards)]
    for index, name in enumerate(names):
        if not (directory / name).exists():
            write_shard(generate_shard(index), directory / name)
        if protocol == "s3":
            fsspec.filesystem("s3").put_file(str(directory / name), f"bucket/{name}")
    if protocol == "zip":
        with zipfile.ZipFile(directory / "all.zip", "w") as archive:
            for name in names:
                archive.write(directory / name, name)
    url_templates = {
        "file": f"{directory}/%s",
        "http": f"{http_url}/%s",
        "s3": "s3://bucket/%s",
        "zip": f"zip://%s::{directory}/all.zip",
    }
    return [url_templates[protocol] % name for name in names]


def read_with_fsspec(urls):
    for url in urls:
        with fsspec.open(url) as file:
            if url.endswith(".parquet"):
                pq.read_table(file)
            else:
                (zstd.open(file) if url.endswith(".zst") else file).read()


def build_fit_arguments(urls, directory):
    return [
        "fit",
        *urls,
        *f"-k {CLUSTERS} --seed 0 --device cpu --json -q -o".split(),
        str(directory / "model"),
    ]


def measure_rates(urls, directory, turns):
    X, fit_seconds = np.concatenate([generate_shard(index) for index in range(len(urls))]), []

    def run_fit_command():
        with redirect_stdout(io.StringIO()) as output:
            gpu_birch_main(build_fit_arguments(urls, directory), standalone_mode=False)
        fit_seconds.append(json.loads(output.getvalue())["reading_seconds"])

    def ingest_rows():
        BICO(CLUSTERS, device="cpu", random_state=0).partial_fit(X)

    ingest_rows()  # Loads the kernels.
    read_seconds, ingest_seconds, _ = measure_interleaved_medians(
        lambda: read_with_fsspec(urls), ingest_rows, run_fit_command, repeats=turns
    )
    seconds = np.median(fit_seconds)
    return {
        "read only s": read_seconds,
        "ingest s": ingest_seconds,
        "fit s": seconds,
        "rate %": 100 * max(read_seconds, ingest_seconds) / seconds,
    }


def measure_memory(urls, directory):
    return {
        f"peak MB, {len(url_subset) * SHARD_ROWS:,} rows": measure_command_peak_megabytes(
            build_fit_arguments(url_subset, directory)
        )
        for url_subset in [urls[: len(urls) // 10], urls]
    }


def main():
    cases = ["file .npy", "file .npy.zst", "zip .npy", "http .npy", "http .parquet", "s3 .npy", "s3 .parquet"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("measurement", choices=["rates", "memory"])
    parser.add_argument(
        "--cases", nargs="+", default=cases, help="a protocol and a suffix each, as in 's3 .npy'"
    )
    parser.add_argument("--directory", type=Path, help="the directory for generated files")
    parser.add_argument(
        "--shards", type=int, help=f"of {SHARD_ROWS:,} rows; default: 10 for rates, 50 for memory"
    )
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    is_rates, table = options.measurement == "rates", {}
    with (
        tempfile.TemporaryDirectory() as temporary,
        run_server("-c", WEB_SERVER, directory := options.directory or Path(temporary)) as http_url,
        run_server("-m", "moto.server", "-H", "127.0.0.1", "-p") as endpoint,
    ):
        configure_s3_mock(endpoint)
        for case in options.cases:
            urls = prepare_shard_urls(case, options.shards or (10 if is_rates else 50), directory, http_url)
            table[case] = (
                measure_rates(urls, directory, options.turns) if is_rates else measure_memory(urls, directory)
            )
    print_table(f"{FEATURES} features, k = {CLUSTERS}", table, ".2f" if is_rates else ",.0f")


if __name__ == "__main__":
    main()
