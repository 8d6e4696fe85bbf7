"""Long streams from the device and from the host, the solver, and agreement with the CPU."""

import copy
import math
from contextlib import nullcontext
from unittest import mock

import numpy as np

from benchmarks.gpu.phases import print_phases
from benchmarks.measure import measure_min_seconds, time_call
from gpu_birch import find_duplicates, limit_threads
from gpu_birch.host.backends.arrays import to_host_array
from gpu_birch.host.runtime.threads import get_thread_count


def measure_ingest_rate(check, rows, device="cuda", n_runs=3):
    """Return the median ingest rate of a new model in rows per second. `rows` is repeated if necessary."""
    n_passes = math.ceil(0.99 * check.stream_bytes / (4 * rows.size))

    def ingest_stream():
        model = check.create_model(device)
        for _ in range(n_passes):
            model.partial_fit(rows)
        return model.summary()

    check.create_model(device).partial_fit(rows[: len(rows) // 8 + 1]).summary()
    with print_phases(f"{n_passes} x {len(rows):,} rows"):
        seconds = [time_call(ingest_stream)[0]]
    seconds += [time_call(ingest_stream)[0] for _ in range(n_runs - 1)]
    return n_passes * len(rows) / np.median(seconds)


def measure_copy_rate(check, allocate):
    """Return the bytes per second of a copy to the device, from memory that `allocate` returns."""
    gpu, n_bytes = check.gpu, check.select_size(64, 1 << 30)
    with gpu.activate_device():
        source, target = allocate((n_bytes,), np.uint8), gpu.allocate_array((n_bytes,), np.uint8)
        return n_bytes / measure_min_seconds(
            lambda: (gpu.copy_array(target, source), gpu.synchronize()), repeats=5
        )


def measure_on_device(check):
    copy_rate = 2 * measure_copy_rate(check, check.gpu.allocate_array)
    check.report_figure("device copy, read plus written", f"{copy_rate / 1e9:,.0f} GB/s")
    rate = measure_ingest_rate(check, check.load_rows())
    check.report_figure(
        f"{check.stream_bytes / 1e9:g} GB of float32 on the device", f"{rate / 1e6:.1f} M rows/s"
    )


def measure_rebuilds(check):
    """Time rebuilds on the GPU (for large trees) and on the host (small trees). The trees are equal."""
    rows = check.load_rows(check.select_size(12, 2_000_000))
    for k in check.select_size([20], [20, 100, 1000]):

        def ingest_rows(min_device_values, k=k):
            with mock.patch.object(check.gpu, "min_rebuild_values", min_device_values):
                check.create_model(k=k).partial_fit(rows).summary()

        device_seconds, host_seconds = (
            measure_min_seconds(ingest_rows, min_values) for min_values in (0, math.inf)
        )
        figure = f"{device_seconds:.3f} s with rebuilds on the device, {host_seconds:.3f} s on the host"
        check.report_figure(f"{len(rows):,} rows, k={k:,}", figure)


def measure_from_host(check):
    rows, bus_rate = check.host_rows, measure_copy_rate(check, check.gpu.allocate_pinned)
    check.report_figure("pinned copy to the device", f"{bus_rate / 1e9:.1f} GB/s")
    for kind, memory, target in (("pinned", check.pin_memory(rows), 0.8), ("pageable", nullcontext(), 0.6)):
        with memory:
            rate = measure_ingest_rate(check, rows)
        fraction, name = (
            rate * rows[0].nbytes / bus_rate,
            f"{check.stream_bytes / 1e9:g} GB of {kind} host rows",
        )
        figure = f"{rate / 1e6:.1f} M rows/s, {fraction:.0%} of the bus"
        check.report_figure(name, figure, f"{target:.0%}", fraction >= target)


def measure_cpu_threads(check):
    rows = check.host_rows[:500_000]
    check.create_model("cpu", 1024).fit(rows[:60_000])
    for n_threads in sorted({min(count, get_thread_count()) for count in (1, 2, 4, 8, 16)}):
        with limit_threads(n_threads):
            model = check.create_model("cpu", 1024)
            ingest = time_call(lambda model=model: model.partial_fit(rows).summary())[0]
            solve, predict = (
                time_call(getattr, model, "cluster_centers_")[0],
                time_call(model.predict, rows)[0],
            )
        figure = f"ingest {ingest:.2f} s, solve {solve:.2f} s, predict {predict:.2f} s"
        check.report_figure(
            f"CPU path, {len(rows):,} rows, k={model.n_clusters:,}, {n_threads} threads", figure
        )


def measure_deduplicate(check):
    """Measure deduplication after replacing a tenth of the rows by perturbed copies of earlier rows."""
    rows = to_host_array(check.load_rows(check.select_size(10, 1_000_000))).copy()
    rows[9::10] = rows[: len(rows) // 10] + np.float32(0.01) * rows[9::10]
    model = check.create_model(k=4096).set_params(metric="cosine").partial_fit(rows)
    results = {}
    for device in ("cuda", "cpu"):
        find_duplicates(model.set_params(device=device), rows[:20_000], 0.95)
        results[device] = time_call(find_duplicates, model, rows, 0.95)
    (gpu_seconds, duplicates), (cpu_seconds, expected) = results.values()
    figure = f"{len(duplicates.row):,} found, {gpu_seconds:.2f} s on the GPU, {cpu_seconds:.2f} s on the CPU"
    check.report_figure(
        f"deduplicate, {len(rows):,} rows", figure, "the same rows", np.array_equal(duplicates, expected)
    )


def measure_solver(check, k):
    """Measure the solve of the same coreset for `k` centers on the GPU and on the CPU."""
    model = check.create_model(k=k).partial_fit(
        check.load_rows(check.select_size(10, max(40 * k, 2_000_000)), np.float16)
    )
    results = {}
    for device in ("cuda", "cuda", "cpu"):  # The first run compiles the kernels.
        unsolved = copy.deepcopy(model).set_params(device=device)
        # Move the model to the device.
        unsolved.partial_fit(check.held_out_rows[:1], sample_weight=[0]).summary()
        with print_phases(device) if results else nullcontext():
            seconds, centers = time_call(getattr, unsolved, "cluster_centers_")
        results[device] = seconds, check.compute_held_out_cost(centers)
    (gpu_seconds, gpu_cost), (cpu_seconds, cpu_cost) = results["cuda"], results["cpu"]
    ratio = gpu_cost / cpu_cost
    figure = f"{gpu_seconds:.3f} s on the GPU, {cpu_seconds:.3f} s on the CPU, {ratio:.4f} of its cost"
    check.report_figure(f"solver, k={model.n_clusters:,}", figure, "1.003", ratio <= 1.003)


def measure_agreement(check):
    rows = to_host_array(check.load_rows(check.select_size(10, 300_000)))
    first, second, cpu = (check.create_model(device).fit(rows) for device in ("cuda", "cuda", "cpu"))
    is_same = np.array_equal(first.cluster_centers_, second.cluster_centers_) and all(
        np.array_equal(getattr(first.coreset_, name), getattr(second.coreset_, name))
        for name in ("points", "sse")
    )
    check.report_figure("two GPU runs", "identical" if is_same else "different", "identical", is_same)
    ratio = first.inertia_ / cpu.inertia_
    check.report_figure("cost against the CPU's, float32", f"{ratio:.4f}", "1.003", ratio <= 1.003)
    gpu, cpu = (
        check.create_model(device).partial_fit(rows.astype(float)).coreset_ for device in ("cuda", "cpu")
    )
    is_same = np.array_equal(gpu.weights, cpu.weights) and np.allclose(gpu.points, cpu.points, rtol=1e-12)
    check.report_figure(
        "tree against the CPU's, float64", "the same" if is_same else "different", "the same", is_same
    )
