"""`nearest(n_centers=...)` and `BICO.from_centers`, against sorted distance tables."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import NotFittedError

from gpu_birch import BICO, Birch, load
from gpu_birch.host import tuning


def generate_rows(row_count, seed=0):
    """Return small integers, so that many distances are tied."""
    return np.random.default_rng(seed).integers(1, 4, (row_count, 6)).astype(np.float32)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("n_centers", [1, 3, 40])
def test_nearest_centers_are_sorted_by_distance_and_label(metric, n_centers, monkeypatch):
    monkeypatch.setattr(tuning, "TABLE_ENTRIES", 1000)
    model, X = BICO.from_centers(generate_rows(40), metric=metric), generate_rows(300, 1)
    labels, distances = model.nearest(X, n_centers=n_centers)
    table = model.transform(X)
    np.testing.assert_array_equal(labels, table.argsort(axis=1, kind="stable")[:, :n_centers])
    np.testing.assert_allclose(distances, np.sort(table)[:, :n_centers], rtol=1e-6)
    np.testing.assert_array_equal([labels[:, 0], distances[:, 0]], model.nearest(X))
    np.testing.assert_array_equal(
        [labels, distances], model.nearest(iter([X[:7], X[7:]]), n_centers=n_centers)
    )
    assert (labels.dtype, distances.dtype) == (np.int32, np.float64)


@pytest.mark.parametrize("n_centers", [0, 6, 2.0, True, "2"])
def test_invalid_n_centers_is_rejected(n_centers):
    with pytest.raises(ValueError, match=r"n_centers must be an integer in \[1, 5\]"):
        BICO(5).fit(generate_rows(50)).nearest(generate_rows(3), n_centers=n_centers)


def test_birch_maps_the_nearest_subclusters_to_clusters():
    X = generate_rows(100)
    model = Birch(n_clusters=3).fit(X)
    nearest_subclusters = model.transform(X).argsort(axis=1, kind="stable")[:, :4]
    np.testing.assert_array_equal(
        model.nearest(X, n_centers=4)[0], model.subcluster_labels_[nearest_subclusters]
    )


@pytest.mark.parametrize("params", [{}, {"metric": "cosine"}, {"scale": [1, 2, 3, 4, 5, 60]}])
def test_from_centers_equals_the_fitted_model_and_can_be_stored(params, tmp_path):
    X = np.random.default_rng(0).normal(size=(300, 6))
    fitted = BICO(9, random_state=0, **params).fit(X)
    centers = fitted.cluster_centers_ * (7 if "metric" in params else 1)
    model = BICO.from_centers(centers, **params)
    centers[:] = 0
    model.save(tmp_path / "model")
    for restored in model, load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        np.testing.assert_allclose(restored.nearest(X), fitted.nearest(X))
        assert restored.score(X) == pytest.approx(-fitted.inertia_)
        assert not restored.has_summary_
    with pytest.raises(NotFittedError, match="centers-only"):
        model.partial_fit(X)


def test_from_centers_checks_column_names():
    frame = pd.DataFrame(generate_rows(5), columns=list("abcdef"))
    with pytest.raises(ValueError, match="feature names"):
        BICO.from_centers(frame).predict(frame[list("fedcba")])


@pytest.mark.parametrize(
    ("centers", "params", "message"),
    [
        ([[1, 2], [3, np.nan]], {}, "centers: row 1 contains NaN in column 1"),
        ([[1, 2], [0, 0]], {"metric": "cosine"}, "centers: row 1 is zero"),
        ([1, 2], {}, "2D"),
        (np.empty((0, 2)), {}, "0 sample"),
        ([[1, 2]], {"metric": "manhattan"}, "metric"),
        ([[1, 2]], {"scale": [1]}, "scale must contain"),
        ([[1, 2]], {"scale": [1, 1], "metric": "cosine"}, "scale requires"),
    ],
)
def test_invalid_centers_are_rejected(centers, params, message):
    with pytest.raises(ValueError, match=message):
        BICO.from_centers(centers, **params)
