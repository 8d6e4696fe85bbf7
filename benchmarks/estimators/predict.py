"""Compare `predict` with the exact searches of scikit-learn, faiss and superkmeans, on held-out rows.

A SET may also be the path of an .npy file. "first call" includes building the index, but not compilation.
The peers' time per row is constant, so they are timed on fewer rows.
"""

from functools import partial

import numpy as np
from sklearn.cluster import KMeans

from benchmarks import datasets
from benchmarks.measure import create_parser, format_case, measure_interleaved_medians, print_table, time_call
from benchmarks.methods import filter_installed_methods
from gpu_birch import BICO

MAX_HELD_OUT_ROWS = 100_000
MIN_PEER_ROWS, PEER_MULTIPLY_ADDS = 8192, 3e10  # Both limits apply to each timed call.


def create_sklearn_predictor(centers):
    model = KMeans(1).fit(centers[:2])
    model.cluster_centers_ = centers
    return model.predict


def create_faiss_predictor(centers):
    import faiss

    index = faiss.IndexFlatL2(centers.shape[1])
    index.add(centers)
    return partial(index.search, k=1)


def create_superkmeans_predictor(centers):
    from superkmeans import SuperKMeans

    return partial(SuperKMeans(*centers.shape, hierarchical=False).assign, centroids=centers)


PEERS = {
    "KMeans": create_sklearn_predictor,
    "faiss": create_faiss_predictor,
    "superkmeans": create_superkmeans_predictor,
}


def measure_prediction(X, k, peers, turns):
    is_held_out = np.random.default_rng(0).permutation(len(X)) < min(len(X) // 2, MAX_HELD_OUT_ROWS)
    fitted = BICO(k, coreset_size=6 * k, device="cpu", random_state=0).partial_fit(X[~is_held_out])
    rows, centers = X[is_held_out], np.array(fitted.cluster_centers_)
    peer_rows = rows[: max(MIN_PEER_ROWS, int(PEER_MULTIPLY_ADDS / centers.size))]
    create_model = partial(BICO.from_centers, centers, device="cpu")
    model = create_model()
    searches = {
        "exact": (model.predict, rows),
        "first call": (lambda rows: create_model().predict(rows), rows),
        "top 3": (partial(model.nearest, n_centers=3), rows),
        "approximate": (partial(model.predict, approximate=True), rows),
    } | {name: (PEERS[name](centers), peer_rows) for name in peers}
    results = {name: search(queries) for name, (search, queries) in searches.items() if name != "first call"}
    seconds = measure_interleaved_medians(*(partial(*search) for search in searches.values()), repeats=turns)
    row_counts = [len(queries) for _, queries in searches.values()]
    microseconds = dict(zip(searches, 1e6 * seconds / row_counts, strict=True))
    fastest_peer = min(microseconds[name] for name in peers)
    return (
        {f"{name} µs per row": value for name, value in microseconds.items()}
        | {
            f"{name} speedup": fastest_peer / microseconds[name]
            for name in ("exact", "first call", "approximate")
        }
        | {
            "approximate same label %": 100 * np.mean(results["approximate"] == results["exact"]),
            "one row, µs": 1e6 * np.median([time_call(model.predict, row[None])[0] for row in rows[:100]]),
        }
    )


def main(arguments=None):
    parser = create_parser(__doc__, ["tokens"], [1024, 4096, 16_384])
    parser.add_argument("--turns", type=int, default=3)
    options, peers = parser.parse_args(arguments), filter_installed_methods(PEERS)
    for name in options.sets:
        sets = (
            [(name, np.load(name))]
            if name.endswith(".npy")
            else datasets.load_available_datasets([name], options.data)
        )
        for _, X in sets:
            table = {
                format_case(name, X, k): measure_prediction(X, k, peers, options.turns) for k in options.ks
            }
            print_table("set", table, ",.2f")


if __name__ == "__main__":
    main()
