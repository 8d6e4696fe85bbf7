"""Time to centers against flash-kmeans, whose rows and iterations increase until it reaches BICO's cost."""

import flash_kmeans
import numpy as np
import torch

from benchmarks.gpu.phases import print_phases
from benchmarks.gpu.tensors import DEVICE, synchronize_device, to_tensor
from benchmarks.measure import time_call

_SAMPLE_ROWS_PER_CENTER = 256, 1024
_MAX_TIME_RATIO = 4  # The peer's iteration count stops increasing at this multiple of BICO's time.


def measure_flash_from_host(check, k):
    with check.pin_memory(check.host_rows):
        _compare_times(check, "from host memory", torch.from_numpy(check.host_rows), k, target=3)


def measure_flash_on_device(check, k):
    _compare_times(check, "on the device, float16", to_tensor(check.load_rows(dtype=np.float16)), k, target=2)


def _run_peer(rows, sample_size, k, n_iterations):
    """Cluster a strided sample on the device. Taking the sample is part of the timed call."""
    torch.manual_seed(0)
    if sample_size == len(rows) and rows.device.type != DEVICE:
        centers = flash_kmeans.kmeans_largeN(rows, k, max_iters=n_iterations, device=torch.device(DEVICE, 0))[
            1
        ]
        return synchronize_device(centers)
    sample = rows[:: len(rows) // sample_size][:sample_size].contiguous().to(DEVICE)
    return synchronize_device(flash_kmeans.batch_kmeans_Euclid(sample[None], k, max_iters=n_iterations)[1][0])


def _compare_times(check, location, rows, k, target):
    k = check.select_size(2, k)
    check.create_model(k=k).fit(rows[: max(400_000, 8 * k)])
    model = check.create_model(k=k)
    with print_phases("ingest"):
        ingest_seconds, _ = time_call(lambda: model.partial_fit(rows).summary())
    with print_phases("solve"):
        solve_seconds, centers = time_call(getattr, model, "cluster_centers_")
    cost, seconds = check.compute_held_out_cost(centers), ingest_seconds + solve_seconds
    print(f"    {len(rows):,} rows; gpu_birch: ingest {ingest_seconds:.2f} s, solve {solve_seconds:.2f} s")
    matching_times, best_run = [], (np.inf, 0.0)
    for sample_size in sorted({len(rows), *(min(n * k, len(rows)) for n in _SAMPLE_ROWS_PER_CENTER)}):
        _run_peer(rows, sample_size, k, 1)
        for n_iterations in (2, 5, 12, 25):
            peer_seconds, centers = time_call(_run_peer, rows, sample_size, k, n_iterations)
            ratio = check.compute_held_out_cost(centers.float().cpu()) / cost
            run_name = f"{n_iterations} x {sample_size:,} rows"
            print(f"    flash-kmeans: {run_name}, {peer_seconds:.3f} s, {ratio:.4f} of our cost")
            best_run = min(best_run, (ratio, peer_seconds))
            matching_times += [peer_seconds] * bool(ratio <= 1)
            if peer_seconds >= min(matching_times, default=_MAX_TIME_RATIO * seconds):
                break
    speedup = min(matching_times, default=best_run[1]) / seconds
    figure = f"{speedup:.2f}x flash-kmeans" + (
        "" if matching_times else f", whose best cost was {best_run[0]:.4f} of our cost"
    )
    check.report_figure(f"centers {location}, k={k:,}", figure, f"{target}x", speedup >= target)
