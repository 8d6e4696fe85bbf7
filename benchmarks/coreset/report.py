"""Convert the results of `benchmarks.coreset.compare` to Markdown tables and plots."""

from importlib.util import find_spec

import numpy as np

from benchmarks.coreset.cases import PARTS
from benchmarks.measure import print_table
from benchmarks.methods import METHODS, REFERENCE

_AXES = {"k": "k", "d": "features", "size": "coreset size", "order": "order of the rows"}
_TITLES = {
    "seconds": "Seconds to centers",
    "cost": "Cost above KMeans, %",
    "distortion": "Distortion above 1, %",
}
_PERCENTS = [-30, -10, -3, -1, 0, 1, 2, 5, 10, 30, 100, 300, 1000]
STYLES = {
    "BICO": ("#0072b2", "o-"),
    "BICO, uncapped": ("#0072b2", "s--"),
    "Birch": ("#009e73", "o-"),
    "Birch, variance": ("#009e73", "s--"),
    "StreamKM++, tree": ("#d55e00", "o-"),
    "StreamKM++, sensitivity": ("#d55e00", "s--"),
    "uniform sample": ("#000000", "o-"),
    "betula-cluster": ("#cc79a7", "^-"),
    "bico package": ("#56b4e9", "^-"),
    "clusopt-core": ("#e69f00", "^-"),
    "MiniBatchKMeans": ("#999999", "x:"),
    "faiss": ("#999999", "+:"),
    "superkmeans": ("#999999", "1:"),
    REFERENCE: ("#999999", "d-"),
}


def write_report(results, directory):
    if "sets" in results:
        for measure in ("seconds", "cost", "distortion", "n_cfs"):
            print_table(
                measure, group_by_method(results["sets"], measure), ",.0f" if measure == "n_cfs" else ".3f"
            )
    for part in PARTS:
        if results.get(part):
            print_table(part, results[part], ",.5g")
    if not find_spec("matplotlib"):
        print("skipped the plots, as matplotlib is not installed")
        return
    directory.mkdir(parents=True, exist_ok=True)
    for part in _AXES.keys() & results.keys():
        plot_sweep(part, results[part]).savefig(directory / f"comparison-{part}.png", dpi=80)


def group_by_method(sweep, measure):
    """Return {method: {setting: value}}. Costs are divided by that of `REFERENCE`."""
    table = {name: {} for name in METHODS}
    for setting, entries in sweep.items():
        reference_value = entries.get(REFERENCE, {}).get("cost") if measure == "cost" else 1
        for name, entry in entries.items():
            if reference_value and measure in entry:
                table[name][setting] = entry[measure] / reference_value
    return {name: row for name, row in table.items() if row}


def plot_sweep(part, sweep):
    from matplotlib.figure import Figure
    from matplotlib.ticker import FixedLocator

    figure = Figure((12, 4.8), layout="constrained")
    x_positions, lines = {setting: index for index, setting in enumerate(sweep)}, {}
    for axes, (measure, title) in zip(figure.subplots(1, 3), _TITLES.items(), strict=True):
        for name, row in group_by_method(sweep, measure).items():
            values = np.array(list(row.values()))
            color, style = STYLES[name]
            (lines[name],) = axes.plot(
                [x_positions[setting] for setting in row],
                values if measure == "seconds" else 100 * (values - 1),
                style,
                color=color,
                markersize=5,
                linewidth=2.5 if name == "BICO" else 1.2,
            )
        if measure == "seconds":
            axes.set_yscale("log")
        else:
            axes.set_yscale("symlog", linthresh=1)
            axes.yaxis.set_major_locator(FixedLocator(_PERCENTS))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.set_xticks(range(len(x_positions)), list(x_positions))
        axes.set(title=title, xlabel=_AXES[part])
        axes.grid(alpha=0.3)
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=5, frameon=False)
    return figure
