import numpy as np
import pytest

from gpu_birch import BICO, load
from tests.oracles import compute_squared_distances, compute_true_cost, make_blobs

X = make_blobs(21_000, 16, k=12, spread=0.5, dtype=np.float32)


@pytest.mark.parametrize("params", [{}, {"half_life": 20_000}, {"metric": "cosine"}, {"n_clusters": 400}])
def test_small_update_changes_few_labels_and_persists(params, tmp_path):
    model = BICO(**{"n_clusters": 20, "random_state": 0} | params).partial_fit(X[:20_900])
    before = model.predict(X)
    model.partial_fit(X[20_900:]).save(tmp_path / "model")
    assert np.mean(model.predict(X) != before) < 0.04
    np.testing.assert_array_equal(load(tmp_path / "model").cluster_centers_, model.cluster_centers_)


@pytest.mark.parametrize("k", [20, 400])
def test_new_cluster_gets_a_center_and_most_labels_are_stable(k):
    model = BICO(k, random_state=0).partial_fit(X)
    before, new = model.predict(X), make_blobs(60, 16, k=1, spread=30, seed=3, dtype=np.float32)
    assert model.partial_fit(new).nearest(new)[1].max() < 7
    assert np.mean(model.predict(X) == before) > 0.7


def test_early_solves_do_not_degrade_the_final_cost():
    ordered = make_blobs(20_000, 2, k=30, spread=20)
    ordered = ordered[np.argsort(ordered[:, 0])]
    model, refitted_model = BICO(30, random_state=0), BICO(30, random_state=0).fit(ordered)
    for chunk in np.array_split(ordered, 20):
        centers = model.partial_fit(chunk).cluster_centers_
    assert compute_true_cost(ordered, centers) < 1.05 * refitted_model.inertia_


@pytest.mark.parametrize("k", [18, 19, 21, 24])
def test_a_change_of_k_keeps_most_labels(k):
    model = BICO(20, random_state=0).partial_fit(X)
    before = model.predict(X)
    after = model.set_params(n_clusters=k).predict(X)
    assert set(after) == set(range(k)) and np.mean(after == before) > 0.6
    assert -model.score(X) < 1.01 * BICO(k, random_state=0).fit(X).inertia_


def test_init_centers_keep_their_labels(tmp_path):
    means = 20.0 * np.eye(16)[::-1]
    rows = X + means[np.arange(len(X)) % 16]
    BICO(16, init=means + 1).partial_fit(rows).save(tmp_path / "model")
    for model in (load(tmp_path / "model"), BICO(16, init=means + 1).fit(rows)):
        assert compute_squared_distances(model.cluster_centers_, means).argmin(axis=1).tolist() == list(
            range(16)
        )


@pytest.mark.parametrize(
    ("init", "message"),
    [(X[:2], "shape"), (X[:3, :2], "shape"), (X[:3] * np.nan, "NaN"), (X[:3] * 1e30, "large")],
)
def test_invalid_init_is_rejected_before_ingest(init, message):
    model = BICO(3, init=init)
    with pytest.raises(ValueError, match=message):
        model.partial_fit(X)
    assert not hasattr(model, "n_samples_seen_")


@pytest.mark.parametrize("k", [30, 300])
def test_centers_track_a_drifting_stream(k):
    model = BICO(k, half_life=500, random_state=0)
    for step in range(3):
        centers = model.partial_fit(X[:3000] + 4 * step).cluster_centers_
    finest = model.coreset_.finest
    assert finest.cost(centers) < 1.02 * finest.cost(model.coreset_.cluster(k, 1))


def test_cold_start_centers_reuse_the_previous_labels(monkeypatch):
    rows = make_blobs(4000, 16, k=9, spread=9)
    model = BICO(9, random_state=0).partial_fit(rows[:1000])
    before = model.predict(rows)
    monkeypatch.setattr("gpu_birch.host.kmeans.solver._MIN_COLD_START_GAIN", -1)
    np.testing.assert_array_equal(model.partial_fit(rows[1000:]).predict(rows), before)


def test_k_may_change_before_the_first_solve_with_init():
    assert len(BICO(6, init=X[:6]).partial_fit(X).set_params(n_clusters=7).cluster_centers_) == 7
