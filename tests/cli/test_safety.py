"""Commands neither destroy rows that cannot be read again nor expose them to other users."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from gpu_birch import BICO, load, read_chunks


def test_model_from_a_pipe_or_from_arrays_is_not_replaced(cli, X):
    command = [
        sys.executable,
        "-m",
        "gpu_birch",
        *["fit", "-", "--dim", "4", "--dtype", "float64", "-k", "3", "-o", "piped"],
    ]
    subprocess.run(command, input=X.tobytes(), check=True, capture_output=True)
    BICO(3).fit(X).save("arrays")
    cli("fit x.npy -k 3 -o a")
    np.save("y.npy", X + 1)
    cli("fit y.npy -k 3 -o b")
    for name in ["piped", "arrays"]:
        for command in ["fit x.npy -k 3", "merge a b", "export a --what model"]:
            cli(f"{command} -o {name}", error="cannot be read again")
        cli(f"fit x.npy -k 3 --overwrite -o {name}")


def test_unreadable_model_and_model_with_a_table_suffix_are_not_replaced(cli, X):
    cli("fit x.npy -k 3 -o m.csv")
    cli("fit x.npy -k 3 -o m")
    cli("predict m x.npy -o m.csv", error="m.csv is a model")
    content = Path("m").read_bytes()
    Path("newer").write_bytes(content[:8] + b"\x63" + content[9:])
    cli("fit x.npy -k 3 -o newer", error="format version 99")


@pytest.fixture
def default_umask():
    previous = os.umask(0o022)
    yield
    os.umask(previous)


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o644])
def test_outputs_have_no_wider_permissions_than_inputs(cli, default_umask, X, mode):
    Path("x.csv").chmod(mode)
    np.save("public.npy", X + 1)
    cli("fit public.npy -k 3 -o updated")
    commands = {
        "m": "fit x.csv -k 3",
        "updated": "fit x.csv --update",
        "labels.csv": "predict m x.csv --all-columns",
        "nearest.parquet": "predict m x.csv --per-cluster 2",
        "parts": "predict m x.csv --partition",
        "coreset.npz": "export m --what coreset",
        "centers.csv": "export m",
        "small": "export m --what model",
        "report.html": "report m x.csv",
        "merged": "merge m m --allow-repeats",
    }
    for name, command in commands.items():
        cli(f"{command} -o {name}")
    BICO(3).fit(read_chunks("x.csv")).save("python")
    load("m").save("copy")
    paths = [*map(Path, [*commands.keys() - {"parts"}, "python", "copy"]), *Path("parts").iterdir()]
    assert {str(path): path.stat().st_mode & 0o777 for path in paths} == dict.fromkeys(map(str, paths), mode)


def test_export_counts_the_centers_that_are_input_rows(cli, X):
    X[7], X[8] = 1e4, -1e4
    pd.DataFrame(X).to_csv("outliers.csv", index=False, header=False)
    cli("fit outliers.csv -k 5 --seed 0 -o m")
    result = cli("export m --what model -o small --json")
    assert result.json["single_row_clusters"] == 2 and "2 of the 5 centers" in result.stderr
    assert cli("export m --what model -k 1 -o small --json").json["single_row_clusters"] == 0


def test_k_above_the_coreset_limit_is_rejected(cli, X):
    cli("fit x.npy -k 3 --coreset-size 40 -o m")
    for command in ["export m", "export m --seed 0", "predict m x.npy", "fit x.npy --update -o m"]:
        cli(f"{command} -k 11", error="supports at most 10 clusters")
    cli("export m -k 10")
