"""Measure the time and memory to ingest the same rows from each library.

The rate is the time of the slower of two jobs, the library's own read and ingesting one NumPy array, divided
by the time to ingest from the library (target: 80%). Memory is the RSS increase while ingesting a tenth
of the rows, and all of them (target: equal).
"""

import argparse
import sys
import tempfile
from collections import deque
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from ml_dtypes import bfloat16

from benchmarks.io.readers import CLUSTERS, generate_mixture_batches
from benchmarks.measure import measure_interleaved_medians, print_table, record_peak_memory
from gpu_birch import BICO, read_chunks
from gpu_birch.estimators.inputs import is_stream, iterate_weighted_chunks

BATCH_ROWS = 10_000


def create_model():
    return BICO(CLUSTERS, device="cpu", random_state=0)


def ingest_rows(rows):
    """Call `partial_fit` on each chunk, without the solve, whose time would dominate."""
    model = create_model()
    for chunk, _ in iterate_weighted_chunks(rows) if is_stream(rows) else [(rows, None)]:
        model.partial_fit(chunk)
    return model.summary()


def exhaust_iterator(items):
    deque(items, maxlen=0)


def create_table(X):
    """Return a chunked table with id, text and list columns, as a file reader would."""
    offsets = np.arange(len(X) + 1) * X.shape[1]
    ids, lists = np.arange(len(X)), pa.ListArray.from_arrays(offsets, X.ravel())
    table = pa.table({"id": ids, "text": ids.astype(str), "embedding": lists})
    return pa.Table.from_batches(table.to_batches(BATCH_ROWS))


# Each case returns three callables: the library's own read, array ingestion, and library ingestion.


def prepare_arrow(X, directory):
    table = create_table(X)
    return None, partial(ingest_rows, X), partial(ingest_rows, table)


def prepare_pandas(X, directory):
    frame = create_table(X).to_pandas()
    return (
        partial(np.stack, frame["embedding"].to_numpy()),
        partial(ingest_rows, X),
        partial(ingest_rows, frame),
    )


def prepare_polars(X, directory):
    import polars as pl

    return None, partial(ingest_rows, X), partial(ingest_rows, pl.from_arrow(create_table(X), rechunk=False))


def prepare_hugging_face(X, directory):
    import datasets

    datasets.disable_progress_bars()
    datasets.Dataset(create_table(X)).save_to_disk(directory / "dataset")
    dataset = datasets.load_from_disk(directory / "dataset")
    return (
        lambda: exhaust_iterator(dataset.with_format("arrow").iter(1000)),
        partial(ingest_rows, X),
        partial(ingest_rows, dataset),
    )


def prepare_dask(X, directory):
    """Prepare the Dask case. Dask's fit cannot skip the solver, so both measurements include it."""
    import dask.dataframe as dd

    from gpu_birch.dask import fit

    pq.write_table(create_table(X), directory / "a.parquet", row_group_size=BATCH_ROWS)
    frame = dd.read_parquet(directory / "a.parquet", columns=["embedding"], split_row_groups=True)
    return frame.compute, lambda: create_model().fit([X]), lambda: fit(create_model(), frame)


def prepare_data_loader(X, directory):
    import torch

    loader = torch.utils.data.DataLoader(torch.from_numpy(X), batch_size=1024)
    return partial(exhaust_iterator, loader), partial(ingest_rows, X), partial(ingest_rows, loader)


def prepare_jax_bfloat16(X, directory):
    import jax.numpy as jnp

    return None, partial(ingest_rows, X.astype(bfloat16)), partial(ingest_rows, jnp.asarray(X, bfloat16))


def prepare_safetensors(X, directory):
    from safetensors.numpy import load_file, save_file

    save_file({"embedding": X}, path := directory / "a.safetensors")
    return partial(load_file, path), partial(ingest_rows, X), lambda: ingest_rows(read_chunks(path))


def prepare_parquet_with_ids(X, directory):
    pq.write_table(create_table(X), path := directory / "a.parquet")
    read = partial(pq.read_table, path, columns=["text", "embedding"])
    return read, partial(ingest_rows, X), lambda: ingest_rows(read_chunks(path, id_column="text"))


CASES = {
    case.__name__.removeprefix("prepare_"): case
    for case in (
        prepare_arrow,
        prepare_pandas,
        prepare_polars,
        prepare_hugging_face,
        prepare_dask,
        prepare_data_loader,
        prepare_jax_bfloat16,
        prepare_safetensors,
        prepare_parquet_with_ids,
    )
}


def measure_peak_megabytes(case, X):
    with tempfile.TemporaryDirectory() as directory:
        *_, job = case(X, Path(directory))
        job()  # The pages of a mapped file count as memory when they are first read.
        pa.default_memory_pool().release_unused()
        with record_peak_memory(record := {}):
            job()
    return record["peak MB"]


def measure_rates(case, X):
    with tempfile.TemporaryDirectory() as directory:
        read, from_array, from_library = case(X, Path(directory))
        from_library()  # Loads the kernels.
        times = measure_interleaved_medians(read or (lambda: None), from_array, from_library)
    return dict(zip(["read only s", "array s", "library s"], times.round(2), strict=True)) | {
        "rate %": round(100 * max(times[:2]) / times[2])
    }


def main(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("measurement", choices=["rates", "memory"])
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--rows", type=int, default=500_000)
    parser.add_argument("--features", type=int, default=384)
    options = parser.parse_args(arguments)
    X, table = np.concatenate(list(generate_mixture_batches(options.rows, options.features))), {}
    for name in options.only:
        try:
            if options.measurement == "rates":
                table[name] = measure_rates(CASES[name], X)
            else:
                table[name] = {
                    f"MB at {n:,}": measure_peak_megabytes(CASES[name], X[:n]) for n in (len(X) // 10, len(X))
                }
        except ModuleNotFoundError as error:
            print(f"skipped {name}: {error}", file=sys.stderr)
    print_table(f"{len(X):,} x {X.shape[1]}, k = {CLUSTERS}", table)


if __name__ == "__main__":
    main()
