"""The theoretical properties of BIRCH and BICO, and the comparison benchmark."""

import json

import numpy as np
import pytest

from benchmarks import datasets, methods
from benchmarks.coreset import compare
from benchmarks.coreset.quality import (
    compute_distortion,
    generate_birch_counterexample,
    generate_trial_solutions,
)
from benchmarks.scoring import compute_cost
from gpu_birch import BICO, Birch

SMALL, LARGE = 40_000, 160_000


@pytest.fixture(scope="module")
def counterexamples():
    return [generate_birch_counterexample(n_rows) for n_rows in (SMALL, LARGE)]


def compute_sizes_and_cost_ratios(model, counterexamples):
    return np.transpose(
        [
            (
                len(model.fit(X).coreset_),
                compute_cost(X, model.cluster_centers_) / compute_cost(X, planted_centers),
            )
            for X, planted_centers in counterexamples
        ]
    )


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("criterion", ["distance", "variance"])
def test_birch_has_linear_size_or_high_cost_at_every_threshold(counterexamples, criterion):
    outcomes = set()
    for threshold in (0.01, 0.1, 0.3, 0.45, 0.49, 0.5, 0.51, 0.6, 0.75, 1, 1.5, 3, 30, 1000):
        model = Birch(threshold=threshold, criterion=criterion, global_step="kmeans", random_state=0)
        (small, large), ratios = compute_sizes_and_cost_ratios(
            model.set_params(compute_labels=False), counterexamples
        )
        grows, has_high_cost = large >= LARGE / 400 and large >= 3 * small, ratios.min() > 5
        assert grows or has_high_cost, threshold
        outcomes.add((grows, has_high_cost))
    assert {(True, False), (False, True)} <= outcomes


@pytest.mark.parametrize("branching_factor", [None, 32])
def test_bico_has_bounded_size_and_low_cost_on_the_birch_counterexample(counterexamples, branching_factor):
    model = BICO(3, coreset_size=60, branching_factor=branching_factor, random_state=0)
    sizes, ratios = compute_sizes_and_cost_ratios(model, counterexamples)
    assert sizes.max() <= 60
    assert ratios.max() < 1.1


def fit_bico_with_known_optimum(n_rows, threshold_fraction):
    """Fit four well-separated unit Gaussians, whose means are optimal, at a constant threshold."""
    X = np.random.default_rng(0).normal(size=(n_rows, 2))
    X[:, 0] += np.arange(n_rows) % 4 * 20
    opt = compute_cost(X, [X[cluster::4].mean(axis=0) for cluster in range(4)])
    model = BICO(
        4, coreset_size=n_rows, branching_factor=None, initial_threshold=threshold_fraction * opt / 4
    )
    assert model.partial_fit(X).summary()["n_rebuilds"] == 0
    return X, model.coreset_


def test_bico_distortion_decreases_with_the_threshold():
    errors = []
    for threshold_fraction in (1, 0.1, 0.01, 0.001):
        X, coreset = fit_bico_with_known_optimum(40_000, threshold_fraction)
        # With several centers per cluster, Voronoi boundaries cross CFs, which causes the error.
        errors.append(compute_distortion(coreset, generate_trial_solutions(X, 12)) - 1)
    assert all(later < earlier / 2 for earlier, later in zip(errors, errors[1:], strict=False)), errors
    assert errors[-1] < 0.05


def test_bico_size_grows_at_most_logarithmically():
    lengths = (4_000, 16_000, 64_000, 256_000)
    sizes = [len(fit_bico_with_known_optimum(n_rows, 0.1)[1]) for n_rows in lengths]
    per_log = np.divide(sizes, np.log(lengths))
    assert per_log.max() < 1.1 * per_log[0], sizes


def test_comparison_reports_missing_libraries_and_datasets(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(methods.METHODS, "faiss", methods.Method(None, "no_such_module"))
    monkeypatch.setitem(
        datasets.DATASETS, "drift", datasets.Dataset(lambda _: datasets.generate_noise(3000, 2), (3,), False)
    )
    results = tmp_path / "results.json"
    compare.main(
        ["--parts", "sets", "--sets", "drift", "spambase", "--seeds", "1", "--results", str(results)]
        + ["--data", str(tmp_path), "--plots", str(tmp_path), "--methods", "Birch", "faiss", "KMeans"]
    )
    output = " ".join("".join(capsys.readouterr()).split())
    assert "not installed: faiss" in output
    assert "skipped sets = spambase" in output
    assert "| KMeans | 1.000 |" in output
    assert 1 <= json.loads(results.read_text())["sets"]["drift"]["Birch"]["distortion"] < 1.1
