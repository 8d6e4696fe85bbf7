"""Measure the time to render each plot of a fitted model as PNG, and the report's time and size."""

import io

from matplotlib import pyplot

from benchmarks import datasets
from benchmarks.measure import create_parser, format_case, print_table, time_call
from benchmarks.methods import ingest_chunks
from gpu_birch import BICO, plot

PLOT_FUNCTIONS = [plot.coreset, plot.clusters, plot.history]


def render_plot(plot_function, model):
    plot_function(model)
    pyplot.savefig(io.BytesIO(), format="png")
    pyplot.close()


def measure_rendering(X, k):
    model = ingest_chunks(BICO(k, random_state=0), X)
    model.predict(X[:1])
    row = {
        f"{plot_function.__name__} s": time_call(render_plot, plot_function, model)[0]
        for plot_function in PLOT_FUNCTIONS
    }
    texts = [f"Row {index} has a text of some length. " * 10 for index in range(len(X))]
    row["report s"] = time_call(model.report)[0]
    row["with examples s"], report = time_call(lambda: model.report(X=X, ids=texts))
    return row | {"with examples MB": len(report.html.encode()) / 1e6}


if __name__ == "__main__":
    options = create_parser(__doc__, ["gpt2"], [50, 1000]).parse_args()
    pyplot.switch_backend("agg")
    measure_rendering(datasets.generate_noise(100, 50), 2)  # Loading code and fonts is not timed.
    sets = datasets.load_available_datasets(options.sets, options.data)
    print_table(
        "set",
        {format_case(name, X, k): measure_rendering(X, k) for name, X in sets for k in options.ks},
        ".1f",
    )
