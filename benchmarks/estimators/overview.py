"""Draw the README's plot: `python -m benchmarks.estimators.overview RESULTS.json PLOT.png`.

The results come from `python -m benchmarks fashion patches zipf rare --peers all --json RESULTS.json`.
"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from benchmarks.datasets import DATASETS

TITLES = {
    "fashion": "Fashion-MNIST",
    "patches": "photo patches",
    "zipf": "Zipf mixture",
    "rare": "rare clusters",
}
STYLES = {
    "BICO": ("*", "#D55E00", 260),
    "betula-cluster": ("o", "#0072B2", 60),
    "KMeans": ("s", "#000000", 50),
    "MiniBatchKMeans": ("^", "#009E73", 60),
    "faiss": ("D", "#CC79A7", 45),
    "superkmeans": ("v", "#E69F00", 60),
    "uniform sample": ("X", "#777777", 60),
}


def plot_overview(results, path):
    figure = Figure((11, 3.3), layout="constrained")
    for axes, (name, title) in zip(figure.subplots(1, len(TITLES)), TITLES.items(), strict=True):
        records = results[f"{name}, {DATASETS[name].ks[0]}"]
        for method, (marker, color, size) in STYLES.items():
            ratio = records[method]["cost"] / records["KMeans"]["cost"]
            label = "gpu_birch" if method == "BICO" else method
            axes.scatter(records[method]["centers s"], ratio, size, color, marker=marker, label=label)
        axes.axhline(1, color="#bbbbbb", linewidth=1, zorder=0)
        axes.set(title=title, xscale="log", xlabel="seconds to centers")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.margins(0.12)
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("cost ÷ that of KMeans")
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(STYLES), frameon=False
    )
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    plot_overview(json.loads(Path(sys.argv[1]).read_text()), sys.argv[2])
