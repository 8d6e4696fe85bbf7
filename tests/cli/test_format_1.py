"""Models that version 0.2.0's command line wrote. Never regenerate them.

`updated.model` is `fit 2.csv empty/2.csv -k 3 --seed 0 --coreset-size 20`, updated with 1.npy and 3.csv.
`checkpoint.model` is `fit 3.csv 4.csv --update` on that, stopped after the first chunk of 4.csv.
"""

import os
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest

from gpu_birch import load
from gpu_birch.io.model_file import read_header

STEPS = np.arange(1000)
X = np.column_stack([STEPS % 3 * 100 + STEPS % 7, STEPS / 8])
FILES = {
    "1.npy": X[:100],
    "2.csv": X[100:200],
    "empty/2.csv": X[:0],
    "3.csv": X[200:300],
    "4.csv": X[300:900],
}


def write_rows(name, rows):
    Path(name).parent.mkdir(exist_ok=True)
    if name.endswith(".npy"):
        np.save(name, rows)
    else:
        Path(name).write_bytes(("a,b\n" + "".join(f"{a},{b}\n" for a, b in rows)).encode())
    os.utime(name, (len(rows), len(rows)))


@pytest.fixture
def copy_golden(cli, monkeypatch):
    """Recreate the inputs, and return a function that copies a golden file with its paths rewritten."""
    for name, rows in FILES.items():
        write_rows(name, rows)

    def copy_golden_file(name, destination):
        content = (Path(__file__).parent / "format_1" / name).read_bytes()
        end = 24 + struct.unpack_from("<Q", content, 16)[0]
        index = content[24:end].replace(b'"/data/', f'"{Path.cwd().resolve()}/'.encode())
        index = index.replace(b'"chunk_bytes": 2000', b'"chunk_bytes": 8388608')
        preamble = content[:12] + struct.pack("<IQ", zlib.crc32(index), len(index))
        Path(destination).write_bytes(preamble + index + content[end:])

    return copy_golden_file


def assert_model_has_rows(path, rows):
    coreset = load(path).coreset_
    assert coreset.weights.sum() == len(rows)
    np.testing.assert_allclose(coreset.weights @ coreset.points, rows.sum(axis=0))


def test_update_migrates_the_model_and_skips_its_files(cli, copy_golden):
    copy_golden("updated.model", "m")
    assert read_header("m")["format_version"] == 1
    cli("fit 1.npy -k 3 -o m", error="extended by --update")
    Path("3.csv").rename("renamed.csv")
    write_rows("later/2.csv", X[900:])
    for _ in range(2):
        cli("fit . --update -o m")
        assert_model_has_rows("m", X)
    assert read_header("m")["format_version"] == 3
    assert not any(name.encode() in Path("m").read_bytes() for name in [*FILES, Path.cwd().name])


@pytest.mark.parametrize(
    ("name", "rows"),
    [("1.npy", X[np.r_[:100, 900:910]]), ("moved/2.csv", X[np.r_[100:200, 900:910]])],
    ids=["rewritten", "moved"],
)
def test_update_rejects_a_file_with_appended_rows(cli, copy_golden, name, rows):
    copy_golden("updated.model", "m")
    write_rows(name, rows)
    cli(f"fit {name} --update -o m", error="counted twice")


def test_resume_continues_a_format_1_checkpoint(cli, copy_golden):
    copy_golden("updated.model", "m")
    copy_golden("checkpoint.model", "m.checkpoint")
    shutil.copy("m.checkpoint", "partial")
    assert 300 < load("partial").n_samples_seen_ < 900
    cli("fit 4.csv --update -o partial", error="counted twice")
    for options in ["--resume", "--resume", ""]:
        cli(f"fit 3.csv 4.csv --update -o m {options}")
        assert_model_has_rows("m", X[:900])
