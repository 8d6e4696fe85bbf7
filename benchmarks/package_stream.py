"""Debian's package descriptions as sentence embeddings, with their sections as topics, split into days."""

import re
import subprocess
from typing import NamedTuple

import numpy as np
from sklearn.preprocessing import normalize

DAY_COUNT, START_DAY, TRIPLING_DAY = 14, 5, 7  # Days count from 0.


class Drift(NamedTuple):
    stopping: str  # The topic whose last day precedes `START_DAY`.
    starting: tuple[str, ...]
    tripling: str


def embed_texts(texts, batch_size=64):
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    repository = "Xenova/all-MiniLM-L6-v2"
    session = onnxruntime.InferenceSession(hf_hub_download(repository, "onnx/model_quantized.onnx"))
    tokenizer, rows = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json")), []
    tokenizer.enable_padding()
    for start in range(0, len(texts), batch_size):
        encodings = tokenizer.encode_batch(texts[start : start + batch_size])
        ids, mask = (
            np.array([encoding.ids for encoding in encodings]),
            np.array([encoding.attention_mask for encoding in encodings]),
        )
        states = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})[0]
        rows.append(np.einsum("ijk,ij->ik", states, mask))
    return normalize(np.concatenate(rows)).astype(np.float32)


def load_descriptions(directory):
    """Return the embeddings, sections and texts, cached on disk. Requires `apt-cache`."""
    if not (cache := directory / "package-descriptions.npz").exists():
        paragraphs = subprocess.check_output(["apt-cache", "dumpavail"], text=True).split("\n\n")
        records = [
            dict(re.findall(r"^(Description|Section): (.*)", text, re.MULTILINE)) for text in paragraphs
        ]
        pairs = [(record["Description"], record["Section"]) for record in records if len(record) == 2]
        texts, topics = map(list, zip(*pairs, strict=True))
        np.savez(cache, rows=embed_texts(texts), topics=topics, texts=texts)
    with np.load(cache) as arrays:
        return arrays["rows"], arrays["topics"], arrays["texts"]


def split_into_days(topics, drift, seed):
    """Return each day's row indices in random order. If `drift` is None, all days have one distribution."""
    rng = np.random.default_rng(seed)
    days, day_indices = rng.integers(DAY_COUNT, size=len(topics)), np.arange(DAY_COUNT)
    if drift:
        for names, rates in (
            (drift.stopping, day_indices < START_DAY),
            (drift.starting, day_indices >= START_DAY),
            (drift.tripling, np.where(day_indices >= TRIPLING_DAY, 3, 1)),
        ):
            mask = np.isin(topics, names)
            days[mask] = rng.choice(DAY_COUNT, mask.sum(), p=rates / rates.sum())
    return [rng.permutation(np.flatnonzero(days == day)) for day in day_indices]
