import numpy as np
import pytest
from sklearn.datasets import make_blobs

from gpu_birch import Coreset
from tests.estimators.factories import create_bico


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_cost_curve_approximates_the_solved_cost_of_each_k(metric):
    X, _ = make_blobs(5000, 5, centers=9, random_state=0)
    coreset, ks = create_bico(size=600, metric=metric).fit(X).coreset_, [9, 1, 30, 12, 9, 10]
    solved = [coreset.cost(coreset.cluster(k, 0)) for k in ks]
    np.testing.assert_allclose(coreset.cost_curve(ks, 0), solved, rtol=0.05)
    assert (np.diff(coreset.cost_curve(range(1, 25), 0)) < 0).all()


def test_k_above_the_point_count_costs_only_the_sse():
    coreset = Coreset(np.array([[0.0], [0.0], [3.0]]), np.ones(3), np.array([0.5, 0, 0]))
    np.testing.assert_allclose(coreset.cost_curve([1, 2, 50]), [6.5, 0.5, 0.5])


def test_uint8_ks_equal_python_integers():
    coreset = Coreset(np.arange(300.0)[:, None], np.ones(300), np.zeros(300))
    np.testing.assert_array_equal(coreset.cost_curve(np.uint8([1, 3]), 0), coreset.cost_curve([1, 3], 0))


@pytest.mark.parametrize("ks", [[], [0], [1.5], [10**6], 3])
def test_invalid_ks_are_rejected(ks):
    with pytest.raises(ValueError, match="ks must be"):
        Coreset(np.ones((1, 1)), np.ones(1), np.zeros(1)).cost_curve(ks)
