"""Batches of float16 tensors, as an encoder produces them. In the simulator the tensors are on the host."""

from importlib.util import find_spec

import numpy as np
import torch

from benchmarks.gpu.phases import print_phases
from benchmarks.measure import measure_interleaved_medians, time_call
from gpu_birch.host.backends.current_gpu import SIMULATED

DEVICE = "cpu" if SIMULATED else "cuda"


def to_tensor(rows):
    return torch.from_numpy(rows.get()) if SIMULATED else torch.from_dlpack(rows)


def synchronize_device(result=None):
    if not SIMULATED:
        torch.cuda.synchronize()
    return result


def measure_batches(check):
    rows = to_tensor(check.load_rows(check.select_size(12, 10_000_000), np.float16))

    def measure_rate(k, batch_size):
        """Return millions of rows per second, until all rows are in the tree."""
        model, batches = check.create_model(k=k), synchronize_device(rows.split(batch_size))
        seconds, _ = time_call(lambda: [model.partial_fit(batch) for batch in batches][-1].summary())
        return len(rows) / seconds / 1e6

    for k in check.select_size([100], [100, 1000]):
        check.create_model(k=k).partial_fit(rows[: len(rows) // 8 + 1]).summary()
        with print_phases(f"k={k}"):
            measure_rate(k, len(rows))
        for name, batch_size, target in (
            ("one array", len(rows), 20),
            ("batches of 8,192", check.select_size(6, 8192), None),
            ("batches of 512", check.select_size(4, 512), 5),
        ):
            rate = np.median([measure_rate(k, batch_size) for _ in range(3)])
            title = f"{len(rows):,} x {check.n_features} float16, k={k}, {name}"
            check.report_figure(title, f"{rate:.1f} M rows/s", target, target and rate >= target)


@torch.inference_mode()
def measure_encoder(check):
    """Ingest all tokens of a MiniLM-shaped encoder with random weights, run on Zipf-distributed words."""
    n_layers, n_features, n_heads, n_words = check.select_size((1, 4, 2, 9), (6, 384, 12, 30_522))
    shape = check.select_size((2, 2, 3), (1000, 64, 128))  # batches, texts, tokens
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(
        n_features, n_heads, 4 * n_features, activation="gelu", batch_first=True
    )
    network = torch.nn.Sequential(
        torch.nn.Embedding(n_words, n_features), torch.nn.TransformerEncoder(layer, n_layers)
    )
    network.to(DEVICE, torch.float16).eval()
    words = torch.multinomial(1 / torch.arange(1.0, n_words + 1), int(np.prod(shape)), replacement=True)
    words = words.view(shape).to(DEVICE)

    def run_loop(k=None):
        model = k and check.create_model(k=k)
        for batch in words:
            tokens = network(batch).flatten(0, 1)
            if model:
                model.partial_fit(tokens)
        return synchronize_device(model and model.summary())

    for k in check.select_size([100], [100, 1000]):
        with print_phases(f"k={k}"):
            run_loop(k)
        alone, with_ingest = measure_interleaved_medians(run_loop, lambda k=k: run_loop(k))
        token_rate = words.numel() / alone / 1e6
        figure = f"{with_ingest / alone - 1:.0%} slower than its {token_rate:.1f} M tokens/s alone"
        check.report_figure(f"beside an encoder, k={k}", figure, "10%", with_ingest <= 1.1 * alone)


def measure_predict(check):
    rows = to_tensor(check.load_rows(check.select_size(12, 1_000_000), np.float16))
    for k in check.select_size([4096], [4096, 16_384]):
        model = check.create_model(k=k).partial_fit(rows)
        centers = torch.tensor(model.cluster_centers_).to(DEVICE, torch.float16)
        for name, assign_rows in _list_peers(rows, centers).items():
            agreement = (assign_rows() == model.predict(rows)).float().mean().item()
            seconds, peer_seconds = measure_interleaved_medians(
                lambda model=model: synchronize_device(model.predict(rows)),
                lambda assign=assign_rows: synchronize_device(assign()),
            )
            figure = f"{1e3 * seconds:.1f} ms, {peer_seconds / seconds:.2f}x {name} ({agreement:.2%} right)"
            title = f"predict, {len(rows):,} rows, k={len(centers):,}"
            check.report_figure(title, figure, "1x", seconds <= peer_seconds)
        n_calls, batch = check.select_size(2, 1000), rows[:512]
        seconds = np.median(
            [time_call(lambda m=model, b=batch: synchronize_device(m.predict(b)))[0] for _ in range(n_calls)]
        )
        check.report_figure("predict, 512 rows", f"{1e6 * seconds:,.0f} µs")


def _list_peers(rows, centers):
    """Return functions that label `rows` by float16 products, without checking near-ties."""
    offsets = -centers.square().sum(1) / 2
    peers = {
        "PyTorch": lambda: torch.cat(
            [torch.addmm(offsets, batch, centers.T).argmax(1) for batch in rows.split(65_536)]
        )
    }
    if not SIMULATED and find_spec("flash_kmeans"):
        from flash_kmeans.assign_euclid_triton import euclid_assign_triton

        squared_norms = rows.float().square().sum(1)[None]  # Computed once, outside the timed call.
        peers["flash-kmeans"] = lambda: euclid_assign_triton(rows[None], centers[None], squared_norms)[0]
    return peers
