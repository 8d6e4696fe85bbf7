"""Cluster sizes, and recall at 10 of a faiss IVF index, for the centers of BICO, faiss and Lance.

Queries are held-out rows. Uneven lists make a search scan more rows, so recall is interpolated to equal
numbers of rows scanned: those of 2, 4 and 8 lists of average size. Lance is skipped if it is not installed.
"""

from functools import partial
from importlib.util import find_spec
from tempfile import TemporaryDirectory

import faiss
import numpy as np
import pyarrow as pa
from faiss.contrib.ivf_tools import add_preassigned

from benchmarks import datasets, scoring
from benchmarks.measure import (
    aggregate_runs,
    create_parser,
    format_case,
    get_cached_score,
    print_table,
    time_call,
)
from benchmarks.methods import ingest_chunks
from gpu_birch import BICO

N_QUERIES = 2000
N_NEIGHBORS = 10
AVERAGE_LISTS = (2, 4, 8)


def create_index(n_features, k):
    return faiss.index_factory(n_features, f"IVF{k},Flat")


def compute_squared_distances(X, queries, neighbors):
    exact = np.square(X[neighbors] - queries[:, None].astype(float)).sum(axis=2)
    return np.where(neighbors < 0, np.inf, exact)


def compute_squared_knn_radii(X, queries):
    """Return each query's squared 10-NN distance. Any row within it is a hit, so duplicates tie."""
    return compute_squared_distances(X, queries, faiss.knn(queries, X, N_NEIGHBORS)[1]).max(axis=1).tolist()


def evaluate_centers(X, queries, squared_radii, centers):
    labels, costs = scoring.find_nearest_centers(X, centers)
    index, scanned, recalls = create_index(X.shape[1], len(centers)), [0], [0]
    index.quantizer.add(np.asarray(centers, np.float32))
    index.is_trained = True
    add_preassigned(index, X, labels)
    for index.nprobe in range(1, len(centers) + 1):
        faiss.cvar.indexIVF_stats.reset()
        retrieved = index.search(queries, N_NEIGHBORS)[1]
        scanned.append(faiss.cvar.indexIVF_stats.ndis / len(queries) / (len(X) / len(centers)))
        recalls.append(
            np.mean(compute_squared_distances(X, queries, retrieved) <= np.array(squared_radii)[:, None])
        )
        if scanned[-1] >= max(AVERAGE_LISTS):
            break
    sizes = np.bincount(labels, minlength=len(centers)) * len(centers) / len(X)
    scores = {"cost": costs.mean(), "variation": sizes.std(), "largest / mean": sizes.max()}
    return scores | {f"recall, {n} lists": np.interp(n, scanned, recalls) for n in AVERAGE_LISTS}


def train_bico(X, k, seed, balanced):
    return ingest_chunks(BICO(k, balanced=balanced, device="cpu", random_state=seed), X).cluster_centers_


def train_faiss(X, k, seed):
    index = create_index(X.shape[1], k)
    index.cp.seed = seed
    index.train(X)
    return index.quantizer.reconstruct_n()


def train_lance(X, k, seed):
    """Train Lance's centers on `X`. Lance accepts no seed, and its time includes writing the dataset."""
    import lance
    from lance.indices import IndicesBuilder

    with TemporaryDirectory() as directory:
        vectors = pa.FixedSizeListArray.from_arrays(X.ravel(), X.shape[1])
        builder = IndicesBuilder(lance.write_dataset(pa.table({"vector": vectors}), directory), "vector")
        model = builder.train_ivf(k, sample_rate=min(256, len(X) // k))
    return model.centroids.values.to_numpy().reshape(k, -1)


TRAINERS = {"BICO": partial(train_bico, balanced=False), "BICO, balanced": partial(train_bico, balanced=True)}
PEERS = {"faiss": train_faiss} | ({"Lance": train_lance} if find_spec("lance") else {})


def measure_recall(name, X, queries, k, options):
    def evaluate_trainer(train, seed):
        seconds, centers = time_call(train, X, k, seed)
        return {"fit s": seconds} | evaluate_centers(X, queries, squared_radii, centers)

    squared_radii = get_cached_score(
        options.data, f"neighbors, {name}, {X.shape}", partial(compute_squared_knn_radii, X, queries)
    )
    train_bico(X[:50_000], min(k, 1024), 0, balanced=True)  # Compiles the kernels.
    trainers = TRAINERS | {peer: PEERS[peer] for peer in options.peers}
    return {
        method: aggregate_runs([evaluate_trainer(train, seed) for seed in range(options.seeds)])
        for method, train in trainers.items()
    }


def main(arguments=None):
    parser = create_parser(__doc__, ["tokens"], [1024, 4096, 16_384], seeds=1)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    options = parser.parse_args(arguments)
    for name, X in datasets.load_available_datasets(options.sets, options.data):
        held_out = np.random.default_rng(0).choice(len(X), N_QUERIES, replace=False)
        queries, X = X[held_out], np.delete(X, held_out, axis=0)
        for k in options.ks:
            print_table(format_case(name, X, k), measure_recall(name, X, queries, k, options), ".4f")


if __name__ == "__main__":
    main()
