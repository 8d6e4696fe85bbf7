import json
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from benchmarks import datasets, measure, methods, scoring
from benchmarks.estimators import large_k, long_stream, predict, small_k, sorted_stream, updates
from benchmarks.io import inputs


@pytest.fixture(autouse=True)
def no_idle_waits(monkeypatch):
    for module in (measure, small_k, large_k):
        monkeypatch.setattr(module, "wait_for_idle_threads", lambda: None)


@pytest.fixture
def data_directory(tmp_path):
    np.savetxt(tmp_path / "spambase.data", datasets.generate_mixture(3000, 6, np.ones(10), 9), delimiter=",")
    return tmp_path


@pytest.mark.parametrize(("k", "offset"), [(3, 0), (50, 1e4), (2500, 0)])
def test_scoring_matches_all_distances(k, offset):
    X, centers = (
        datasets.generate_noise(3000, 5) + np.float32(offset),
        datasets.generate_noise(k, 5, 1) + np.float32(offset),
    )
    labels, squared_distances = scoring.find_nearest_centers(X, centers)
    all_distances = cdist(X, centers, "sqeuclidean")
    np.testing.assert_allclose(squared_distances, all_distances[np.arange(len(X)), labels], rtol=1e-12)
    np.testing.assert_allclose(squared_distances, all_distances.min(axis=1), atol=1e-5)


def test_every_cpu_benchmark_module_imports():
    root = Path(datasets.__file__).parent
    paths = [path for path in root.glob("*/[a-z]*.py") if path.parent.name != "gpu"]
    assert paths
    for path in paths:
        assert import_module(f"benchmarks.{path.parent.name}.{path.stem}").__doc__


def test_main_benchmark_reports_skipped_datasets_and_caches_the_reference_cost(
    data_directory, monkeypatch, capsys
):
    def run_benchmark():
        arguments = [
            "spambase",
            "birch1",
            "--data",
            data_directory,
            "--json",
            data_directory / "out",
            "--seeds",
            1,
        ]
        small_k.main([*map(str, arguments), "--peers", "uniform sample"])
        return json.loads((data_directory / "out").read_text())["spambase, 10"]["BICO"]["cost"]

    first = run_benchmark()
    assert first == pytest.approx(1, abs=0.01)
    assert "skipped birch1" in capsys.readouterr().err
    monkeypatch.delitem(methods.METHODS, methods.REFERENCE)
    assert run_benchmark() == first


@pytest.mark.parametrize(
    ("runner", "arguments", "column"),
    [
        (updates, "spambase -k 10 --seeds 1", "relabeled %"),
        (large_k, "spambase -k 10 --sample --labels --inertia", "model MB"),
        (long_stream, "--rows 2000 --features 4 -k 10", "cost of the means"),
        (sorted_stream, "--rows 2000 -k 10 --turns 1", "shuffled s"),
        (inputs, "rates --rows 2000 --features 4 --only pandas", "rate %"),
        (predict, "spambase -k 10 --turns 1", "KMeans µs per row"),
    ],
)
def test_each_runner_prints_its_metrics(runner, arguments, column, data_directory, monkeypatch, capsys):
    monkeypatch.chdir(data_directory)
    monkeypatch.setattr(predict, "PEERS", {"KMeans": predict.create_sklearn_predictor})
    runner.main(arguments.split())
    header, _, row, *_ = (
        [cell.strip() for cell in line.split("|")] for line in capsys.readouterr().out.strip().splitlines()
    )
    assert float(row[header.index(column)]) >= 0
