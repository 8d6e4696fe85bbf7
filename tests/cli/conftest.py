import json
import shlex

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from gpu_birch.cli import main


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Run a command in an empty directory. It must succeed, or fail cleanly with `error` in its message."""
    monkeypatch.chdir(tmp_path)

    def run_command(command, error=None):
        result = CliRunner().invoke(main, shlex.split(command), catch_exceptions=False)
        assert (result.exit_code != 0) == (error is not None), result.output
        assert (error or "") in result.stderr
        if "--json" in command and "-o" in command or command.startswith("info") and "--json" in command:
            result.json = json.loads(result.stdout)
        return result

    return run_command


@pytest.fixture
def X(cli):
    """Three well-separated clusters, also saved as x.npy and, with names and ids, as x.csv."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 4)) + 20 * rng.normal(size=(3, 4))[rng.integers(3, size=3000)]
    np.save("x.npy", X)
    frame = pd.DataFrame(X, columns=list("abcd")).assign(name=[f"n{row}" for row in range(len(X))])
    frame.to_csv("x.csv", index=False)
    return X
