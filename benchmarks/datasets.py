"""The benchmark datasets. `python -m benchmarks.datasets NAME FILE.npy` saves one.

docs/benchmarks.md cites the real datasets. A loader raises FileNotFoundError if its file is missing.
"""

import gzip
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.preprocessing import normalize

from benchmarks.package_stream import load_descriptions

N_GENERATED = 400_000
N_TOKENS = 1_050_000
EMBEDDING_KS = (20, 100, 256)


class Dataset(NamedTuple):
    load: Callable[[Path], np.ndarray]
    ks: tuple[int, ...]
    real: bool


def load_fashion_mnist(directory):
    name = "train-images-idx3-ubyte.gz"
    path = (
        directory / name if (directory / name).exists() else Path("/usr/share/datasets/fashion-mnist") / name
    )
    with gzip.open(path) as file:
        return np.frombuffer(file.read(), np.uint8, offset=16).reshape(-1, 784)


def make_embedding_loader(repository, tensor):
    def load_tensor(directory):
        from huggingface_hub import hf_hub_download
        from safetensors import safe_open

        with safe_open(hf_hub_download(repository, "model.safetensors"), "numpy") as weights:
            return weights.get_tensor(tensor)

    return load_tensor


def load_tokens(directory):
    """Return MiniLM's contextual embeddings of the tokens in Python's standard library, cached on disk."""
    path = directory / "tokens.npy"
    if not path.exists():
        np.save(path, embed_standard_library())
    return np.load(path)


def embed_standard_library(window_size=64, batch_size=125):
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    repository = "Xenova/all-MiniLM-L6-v2"
    session = onnxruntime.InferenceSession(hf_hub_download(repository, "onnx/model_quantized.onnx"))
    tokenizer, ids = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json")), []
    tokenizer.no_padding()
    tokenizer.no_truncation()
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        ids += tokenizer.encode(path.read_text("utf-8"), add_special_tokens=False).ids
    windows, states = (
        np.reshape(ids[: min(len(ids), N_TOKENS) // window_size * window_size], (-1, window_size)),
        [],
    )
    for start in range(0, len(windows), batch_size):
        batch_ids = windows[start : start + batch_size]
        inputs = {
            "input_ids": batch_ids,
            "attention_mask": np.ones_like(batch_ids),
            "token_type_ids": 0 * batch_ids,
        }
        states.append(normalize(np.concatenate(session.run(None, inputs)[0])))
    return np.concatenate(states)


def load_photos():
    from sklearn.datasets import load_sample_images

    return load_sample_images().images


def load_patches(directory):
    windows = [np.lib.stride_tricks.sliding_window_view(photo, (8, 8, 3)) for photo in load_photos()]
    return np.concatenate([view.reshape(-1, 192) for view in windows])


def load_pixels(directory):
    return np.concatenate([photo.reshape(-1, 3) for photo in load_photos()])


def load_covertype(directory):
    with np.load(directory / "covertype.npz") as arrays:
        return next(array for array in arrays.values() if array.ndim == 2)


def generate_mixture(n_rows, n_features, proportions, center_std, seed=0, ordered=False):
    """Return float32 (n_rows, n_features) from unit Gaussians with centers drawn at σ = `center_std`."""
    rng = np.random.default_rng(seed)
    centers = rng.normal(0, center_std, (len(proportions), n_features)).astype(np.float32)
    labels = rng.choice(len(proportions), n_rows, p=np.divide(proportions, np.sum(proportions)))
    return centers[np.sort(labels) if ordered else labels] + generate_noise(n_rows, n_features, seed + 1)


def generate_noise(n_rows, n_features, seed=0):
    return np.random.default_rng(seed).standard_normal((n_rows, n_features), np.float32)


def generate_zipf(directory):
    return generate_mixture(500_000, 128, 1 / np.arange(1, 101), 1.5)


def generate_rare_clusters(directory):
    rows = generate_mixture(N_GENERATED, 64, np.ones(10), 3)
    rng = np.random.default_rng(2)
    rows[rng.choice(len(rows), 80, replace=False)] = np.repeat(
        rng.normal(0, 150, (10, 64)), 8, 0
    ) + generate_noise(80, 64)
    return rows


def generate_drift(directory):
    rows = generate_noise(N_GENERATED, 64)
    rows[:, 0] += np.linspace(0, 1000, len(rows))
    return rows


DATASETS = {
    "fashion": Dataset(load_fashion_mnist, (20,), True),
    "covertype": Dataset(load_covertype, (20,), True),
    "gpt2": Dataset(make_embedding_loader("openai-community/gpt2", "wte.weight"), EMBEDDING_KS, True),
    "minilm": Dataset(
        make_embedding_loader("sentence-transformers/all-MiniLM-L6-v2", "embeddings.word_embeddings.weight"),
        EMBEDDING_KS,
        True,
    ),
    "xlmr": Dataset(
        make_embedding_loader("FacebookAI/xlm-roberta-base", "roberta.embeddings.word_embeddings.weight"),
        EMBEDDING_KS,
        True,
    ),
    "mbert": Dataset(
        make_embedding_loader(
            "google-bert/bert-base-multilingual-cased", "bert.embeddings.word_embeddings.weight"
        ),
        EMBEDDING_KS,
        True,
    ),
    "tokens": Dataset(load_tokens, EMBEDDING_KS, True),
    "descriptions": Dataset(lambda directory: load_descriptions(directory)[0], EMBEDDING_KS, True),
    "patches": Dataset(load_patches, (20,), True),
    "pixels": Dataset(load_pixels, (50,), True),
    "spambase": Dataset(
        lambda directory: np.loadtxt(directory / "spambase.data", delimiter=",")[:, :-1], (10,), True
    ),
    "zipf": Dataset(generate_zipf, (100,), False),
    "overlap32": Dataset(
        lambda directory: generate_mixture(N_GENERATED, 32, np.ones(100), 0.5), (100,), False
    ),
    "overlap128": Dataset(
        lambda directory: generate_mixture(N_GENERATED, 128, np.ones(100), 0.35), (100,), False
    ),
    "overlap64": Dataset(lambda directory: generate_mixture(1_050_000, 64, np.ones(300), 0.5), (300,), False),
    "uniform": Dataset(lambda directory: np.random.default_rng(0).random((N_GENERATED, 16)), (100,), False),
    "birch1": Dataset(lambda directory: np.loadtxt(directory / "birch1.data.gz"), (100,), False),
    "birch2": Dataset(lambda directory: np.loadtxt(directory / "birch2.data.gz"), (100,), False),
    "rare": Dataset(generate_rare_clusters, (20,), False),
    "drift": Dataset(generate_drift, (20,), False),
    "walk": Dataset(lambda directory: generate_noise(N_GENERATED, 64).cumsum(axis=0), (20,), False),
    "sorted": Dataset(
        lambda directory: generate_mixture(N_GENERATED, 64, np.ones(20), 3, ordered=True), (20,), False
    ),
}


def load_dataset(name, directory=Path()):
    """Return the rows of dataset `name` as a C-contiguous float32 array."""
    return np.ascontiguousarray(DATASETS[name].load(directory), np.float32)


def load_available_datasets(names, directory):
    """Yield (name, rows) for each of `names`. Report and skip a dataset that cannot be loaded."""
    for name in names:
        try:
            rows = load_dataset(name, directory)
        except (OSError, ImportError) as error:
            print(f"skipped {name}: {error}", file=sys.stderr)
        else:
            yield name, rows


if __name__ == "__main__":
    target = Path(sys.argv[2])
    target.parent.mkdir(parents=True, exist_ok=True)
    np.save(target, DATASETS[sys.argv[1]].load(Path()))
