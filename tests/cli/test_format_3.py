"""The row record in a model of format 3. Never regenerate the file.

`base.model` is `fit plain.csv dated.csv -k 3 --seed 0 --coreset-size 20`.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest

from gpu_birch import load
from tests.cli.test_format_2 import FILES, TABLE


@pytest.fixture(autouse=True)
def base_model(cli):
    for name, rows in FILES.items():
        rows.to_csv(name, index=False)
    shutil.copy(Path(__file__).parent / "format_3" / "base.model", "m")


def test_update_skips_recorded_files(cli):
    cli("fit plain.csv dated.csv new.csv --update -o m")
    coreset = load("m").coreset_
    np.testing.assert_allclose(coreset.weights @ coreset.points, TABLE[:900].sum())


def test_update_rejects_partial_overlap(cli):
    TABLE[50:150].to_csv("other.csv", index=False)
    FILES["new.csv"].to_csv("other.csv", index=False, header=False, mode="a")
    cli("fit other.csv --update -o m", error="--allow-repeats")
    assert load("m").n_samples_seen_ == 400
