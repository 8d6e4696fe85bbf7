import numpy as np
import pytest
from sklearn.datasets import make_blobs

from gpu_birch import BICO, Coreset

RNG = np.random.default_rng(0)


@pytest.mark.parametrize(("n_blobs", "k"), [(2, 8), (7, 5), (7, 40), (23, 8), (57, 50)])
def test_suggest_k_returns_the_blob_count(n_blobs, k):
    X, _ = make_blobs(4000, 12, centers=n_blobs, random_state=n_blobs)
    assert BICO(k, random_state=0).partial_fit(X).coreset_.suggest_k() == n_blobs


@pytest.mark.parametrize(
    "X",
    [
        RNG.random((4000, 1)),
        RNG.random((4000, 16)),
        RNG.normal(size=(4000, 2)),
        RNG.normal(size=(4000, 50)) / np.arange(1, 51),
        np.exp(RNG.normal(size=(4000, 3))),
        RNG.normal(size=(12, 3)),
        np.ones((50, 2)),
    ],
)
def test_suggest_k_returns_none_without_clusters(X):
    assert BICO(8, random_state=0).partial_fit(X).coreset_.suggest_k() is None


def test_suggest_k_respects_max_k():
    X, _ = make_blobs(2000, 12, centers=45, random_state=0)
    coreset = Coreset(X, np.ones(len(X)), np.zeros(len(X)))
    assert (coreset.suggest_k(), coreset.suggest_k(70), coreset.suggest_k(1)) == (None, 45, None)
    with pytest.raises(ValueError, match="max_k must be"):
        coreset.suggest_k(10**6)
