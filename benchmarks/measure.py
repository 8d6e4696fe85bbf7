"""Shared benchmark utilities: timing, memory sampling, options, a score cache and table output."""

import argparse
import ctypes
import json
import platform
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil

from benchmarks.datasets import DATASETS

COMMAND = [sys.executable, "-m", "gpu_birch"]


def time_call(function, *args, **kwargs):
    """Call `function`, and return the elapsed seconds and its result."""
    start_time = time.perf_counter()
    result = function(*args, **kwargs)
    return time.perf_counter() - start_time, result


def measure_min_seconds(function, *args, repeats=3):
    return min(time_call(function, *args)[0] for _ in range(repeats))


def wait_for_idle_threads():
    """Sleep until the thread pools of the previous run have stopped spinning."""
    time.sleep(0.2)


def measure_interleaved_medians(*functions, repeats=3):
    """Return each function's median seconds. Runs are interleaved, so that load affects all equally."""

    def time_after_pause(function):
        wait_for_idle_threads()
        return time_call(function)[0]

    return np.median([[time_after_pause(function) for function in functions] for _ in range(repeats)], axis=0)


@contextmanager
def record_peak_memory(record, interval=0.005):
    """Set record["peak MB"] to the peak increase in RSS. A short `interval` distorts timings."""
    if platform.libc_ver()[0] == "glibc":  # Otherwise reuse of freed pages would not increase RSS.
        ctypes.CDLL(None).malloc_trim(0)
    process, stop_event = psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]

    def sample_rss():
        while not stop_event.wait(interval):
            samples.append(process.memory_info().rss)

    sampler = threading.Thread(target=sample_rss)
    sampler.start()
    try:
        yield
    finally:
        stop_event.set()
        sampler.join()
    record["peak MB"] = round((max(samples) - samples[0]) / 1e6)


def measure_command_peak_megabytes(arguments):
    """Return the peak RSS of `gpu-birch`, via a small launcher: a child inherits its parent's peak."""
    script = (
        "import resource, subprocess, sys;"
        "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    peak = int(subprocess.check_output([sys.executable, "-c", script, *COMMAND, *arguments]))
    return peak * (1 if sys.platform == "darwin" else 1024) / 1e6


def create_parser(description, sets, ks=None, seeds=3):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sets", nargs="*", default=sets, metavar="SET", help=" ".join(DATASETS))
    parser.add_argument("--data", type=Path, default=Path(), help="the directory of the dataset files")
    parser.add_argument("-k", type=int, nargs="+", default=ks, dest="ks", metavar="K")
    parser.add_argument("--seeds", type=int, default=seeds)
    return parser


def get_cached_score(directory, key, compute):
    """Return the score for `key` from a cache in `directory`, calling `compute` on a miss."""
    path = directory / "reference-scores.jsonl"
    scores = dict(map(json.loads, path.read_text().splitlines())) if path.exists() else {}
    if key not in scores:
        scores[key] = compute()
        with path.open("a") as file:
            print(json.dumps([key, scores[key]]), file=file)
    return scores[key]


def format_case(name, X, k):
    return f"{name}, {X.shape[0]:,} x {X.shape[1]:,}, k = {k:,}"


def aggregate_runs(runs):
    """Return the median of each timing and the mean of each other metric."""
    return {
        key: float((np.median if key.endswith((" s", " ms")) else np.mean)([run[key] for run in runs]))
        for key in runs[0]
    }


def print_table(title, table, style=",.5g"):
    """Print {row: {column: number}} as a Markdown table with aligned columns."""
    columns = list(dict.fromkeys(column for row in table.values() for column in row))
    lines = [[title, *columns], ["---", *["---:"] * len(columns)]]
    for name, row in table.items():
        lines.append([name, *(format(row[column], style) if column in row else "" for column in columns)])
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    print()
    for first, *rest in lines:
        print("|", " | ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]), "|", flush=True)
