"""Models that the command line of version 0.3.0 wrote. Never regenerate them.

`base.model` is `fit plain.csv dated.csv -k 3 --seed 0 --coreset-size 20`.
`checkpoint.model` is `fit new.csv --update` on that, interrupted after its first chunk.
"""

import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from gpu_birch import load
from gpu_birch.cli.fitting.updates import compute_fingerprints
from gpu_birch.io.model_file import read_header
from gpu_birch.io.sources.source import Source

GOLDEN = Path(__file__).parent / "format_2"
STEPS = np.arange(1000)
TABLE = pd.DataFrame({"a": STEPS % 3 * 100 + STEPS % 7, "b": STEPS / 8})
FILES = {"plain.csv": TABLE[:200], "dated.csv": TABLE[200:400].assign(day="mon"), "new.csv": TABLE[400:900]}


@pytest.fixture(autouse=True)
def base_model(cli):
    for name, rows in FILES.items():
        rows.to_csv(name, index=False)
    shutil.copy(GOLDEN / "base.model", "m")


def test_update_skips_copies_and_ingests_appended_rows(cli):
    assert read_header("m")["format_version"] == 2
    pd.concat([TABLE[:200], TABLE[900:]]).to_parquet("grown.parquet", index=False)
    for _ in range(2):
        cli("fit plain.csv grown.parquet new.csv --update -o m")
        coreset = load("m").coreset_
        np.testing.assert_allclose(coreset.weights @ coreset.points, TABLE.sum())
    assert read_header("m")["format_version"] == 3


@pytest.mark.parametrize(
    "rows",
    [TABLE[200:400].assign(day="tue"), TABLE[:100], TABLE[150:200]],
    ids=["unrecorded-column", "head", "tail"],
)
def test_update_rejects_possibly_ingested_rows(cli, rows):
    rows.to_csv("other.csv", index=False)
    cli("fit other.csv --update -o m", error="--allow-repeats")
    cli("fit other.csv --update --allow-repeats -o m")
    assert load("m").n_samples_seen_ == 400 + len(rows)


def test_merge_rejects_a_new_model_of_the_same_file(cli):
    cli("fit dated.csv -k 3 -o other")
    cli("merge m other -o both", error="share about 200 rows")


def test_resume_continues_only_onto_the_original_model(cli):
    content = (GOLDEN / "checkpoint.model").read_bytes()
    end = 24 + struct.unpack_from("<Q", content, 16)[0]
    [stored] = read_header(GOLDEN / "checkpoint.model")["notes"]["cli"]["run"]["inputs"]
    [current] = compute_fingerprints([Source(Path("new.csv"))], None)
    index = content[24:end].replace(stored.encode(), current.encode())
    index = index.replace(b'"chunk_bytes": 2000', b'"chunk_bytes": 8388608')
    preamble = content[:12] + struct.pack("<IQ", zlib.crc32(index), len(index))
    Path("m.checkpoint").write_bytes(preamble + index + content[end:])

    load("m").partial_fit(TABLE[900:]).save("m")
    cli("fit new.csv --update --resume -o m", error="was saved after this run began")
    shutil.copy(GOLDEN / "base.model", "m")
    assert "continuing after" in cli("fit new.csv --update --resume -o m").stderr
    coreset = load("m").coreset_
    np.testing.assert_allclose(coreset.weights @ coreset.points, TABLE[:900].sum())
