"""Compare BICO with faiss's spherical k-means by the mean cosine of each row to its nearest center."""

from functools import partial
from statistics import mean

from sklearn.preprocessing import normalize

from benchmarks import datasets, scoring
from benchmarks.measure import create_parser, format_case, get_cached_score, print_table
from benchmarks.methods import ingest_chunks
from gpu_birch import BICO


def compute_mean_cosine(X, centers):
    return 1 - scoring.compute_cost(X, normalize(centers)) / len(X) / 2


def score_bico(X, k, seed):
    return compute_mean_cosine(
        X, ingest_chunks(BICO(k, metric="cosine", device="cpu", random_state=seed), X).cluster_centers_
    )


def score_faiss(X, k, seed):
    import faiss

    peer = faiss.Kmeans(X.shape[1], k, spherical=True, seed=seed)
    peer.train(X)
    return compute_mean_cosine(X, peer.centroids)


def main(arguments=None):
    options = create_parser(__doc__, ["gpt2", "minilm", "xlmr", "tokens"], datasets.EMBEDDING_KS).parse_args(
        arguments
    )
    seeds = range(options.seeds)
    for name, X in datasets.load_available_datasets(options.sets, options.data):
        X, table = normalize(X, copy=False), {}
        for k in options.ks:
            key = f"faiss cosine, {format_case(name, X, k)}"
            table[f"k = {k}"] = {
                "BICO": mean(score_bico(X, k, seed) for seed in seeds),
                "faiss": mean(
                    get_cached_score(options.data, f"{key}, seed {seed}", partial(score_faiss, X, k, seed))
                    for seed in seeds
                ),
            }
        print_table(name, table, ".4f")


if __name__ == "__main__":
    main()
