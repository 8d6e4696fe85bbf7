import copy

import numpy as np
import pandas as pd
import pytest
from sklearn.cluster import DBSCAN
from sklearn.exceptions import NotFittedError

from gpu_birch import BICO, Birch, load
from gpu_birch.estimators.comparison import compare_models
from tests.estimators.factories import ESTIMATOR_FACTORIES, PARTITIONING_FACTORIES

CENTERS = 40 * np.eye(5, 8)


def draw_rows(counts, seed, centers=CENTERS):
    rng = np.random.default_rng(seed)
    topics = rng.permutation(np.repeat(np.arange(len(counts)), counts))
    return centers[topics] + rng.normal(size=(len(topics), centers.shape[1]))


def update_model(old, rows, **params):
    return copy.deepcopy(old).partial_fit(rows, **params)


def get_statuses(table, model):
    """Return the status of the cluster at each of `CENTERS`."""
    return table.dropna(subset="label").set_index("label").status[model.predict(CENTERS)].tolist()


@pytest.mark.parametrize("create_model", PARTITIONING_FACTORIES)
def test_weight_fractions_match_the_row_counts(create_model):
    old = create_model(4).fit(draw_rows([1000] * 4, 0))
    new = update_model(old, draw_rows([500, 500, 1000, 0], 1))
    table = compare_models(old, new).set_index("label").loc[new.predict(CENTERS[:4])]
    assert table.status.tolist() == ["stable", "stable", "grown", "shrunk"]
    assert table.previous_label.tolist() == old.predict(CENTERS[:4]).tolist()
    np.testing.assert_allclose(table.previous_share, 0.25)
    np.testing.assert_allclose(table.share, np.array([1500, 1500, 2000, 1000]) / 6000)
    np.testing.assert_allclose(table.added_share, [0.25, 0.25, 0.5, 0], atol=1e-6)
    assert table["shift"].max() < 0.1


@pytest.mark.parametrize("half_life", [None, 300])
def test_reused_label_is_one_removed_and_one_new(half_life):
    old = BICO(3, half_life=half_life, random_state=0).fit(draw_rows([600, 600, 300], 0))
    new = update_model(old, draw_rows([3000, 3000, 0, 3000], 1))
    table = compare_models(old, new)
    added, removed = table.iloc[0], table.iloc[1]
    assert (added.status, removed.status) == ("new", "removed") and len(table) == 4
    assert added.label == removed.previous_label == new.predict(CENTERS[[3]])[0]
    assert added.previous_label is pd.NA and removed.label is pd.NA
    assert added.added_share == pytest.approx(1 / 3, abs=0.05) and added.previous_share == 0


@pytest.mark.parametrize("create_model", PARTITIONING_FACTORIES)
def test_translated_cluster_is_moved(create_model):
    shifted_centers = CENTERS + 2 * np.outer([1, 0, 0, 0, 0], np.eye(8)[7])
    old = create_model(3).fit(draw_rows([1000] * 3, 0))
    new = create_model(3).fit(draw_rows([1000] * 3, 1, shifted_centers))
    table = compare_models(old, new)
    assert get_statuses(table, new)[:3] == ["moved", "stable", "stable"]
    assert table["shift"][0] == pytest.approx(2 / np.sqrt(8), rel=0.1) and table.added_share.isna().all()


def test_unrelated_models_are_matched_by_data():
    old = BICO(4, random_state=0).fit(draw_rows([500, 500, 500, 500], 0))
    # The seed is equal; the row count is higher.
    new = BICO(4, random_state=0).fit(draw_rows([0, 700, 700, 700, 700], 1))
    table = compare_models(old, new)
    assert table.status.tolist() == ["new", "removed", "stable", "stable", "stable"]
    assert table.previous_label[1] == old.predict(CENTERS[:1])[0] and table.added_share.isna().all()
    pairs = set(zip(table.label[2:], table.previous_label[2:], strict=True))
    assert pairs == set(zip(new.predict(CENTERS[1:4]), old.predict(CENTERS[1:4]), strict=True))


@pytest.mark.parametrize("create_model", ESTIMATOR_FACTORIES)
@pytest.mark.parametrize("new_k", [2, 5, 9])
def test_another_k_on_the_same_distribution_is_stable(create_model, new_k):
    old, new = (create_model(k).fit(draw_rows([600] * 5, k)) for k in (4, new_k))
    assert compare_models(old, new).status.tolist() == ["stable"] * new_k


@pytest.mark.parametrize("half_life", [None, 3000])
@pytest.mark.parametrize("distribution", ["normal", "lognormal", "poisson", "weighted"])
def test_stationary_stream_has_few_false_positives(distribution, half_life):
    rng, alarm_count = np.random.default_rng(0), 0
    model = BICO(10, half_life=half_life, random_state=0)
    for day in range(11):
        rows = getattr(rng, distribution, rng.normal)(size=(1000, 6)).astype(float)
        weights = rng.lognormal(size=1000) if distribution == "weighted" else None
        old, model = model, update_model(model, rows, sample_weight=weights)
        alarm_count += day and (compare_models(old, model).status != "stable").any()
    assert alarm_count <= 1


def test_small_topic_inside_a_large_cluster_is_reported():
    rng = np.random.default_rng(0)
    old = BICO(2, coreset_size=1000, random_state=0).fit(rng.normal(size=(6000, 16)))
    topic = rng.normal(size=16) + 0.2 * rng.normal(size=(30, 16))
    new = update_model(old, np.vstack([rng.normal(size=(2000, 16)), topic]))
    table = compare_models(old, new)
    assert table.status.tolist() == ["moved", "stable"] and table.label[0] == new.predict(topic)[0]


def test_far_cluster_outside_the_sample_is_new():
    old = BICO(3, random_state=0).fit(draw_rows([40_000, 40_000], 0))
    new = update_model(old, np.vstack([draw_rows([500, 500], 1), 100 * draw_rows([0, 0, 8], 2)]))
    change = compare_models(old, new).iloc[0]
    assert change.status == "new" and change.added_share == pytest.approx(8 / 1008)


def test_fork_is_not_a_later_snapshot():
    base = BICO(2, random_state=0).fit(draw_rows([200, 200], 0))
    old, new = update_model(base, draw_rows([100, 0], 1)), update_model(base, draw_rows([0, 300], 2))
    assert compare_models(old, new).added_share.isna().all()
    assert compare_models(base, new).added_share.max() == pytest.approx(1)


def test_scale_applies_and_models_are_unchanged(tmp_path):
    scale = np.geomspace(1e-3, 1e3, 8)
    old = BICO(3, scale=scale, random_state=0).fit(draw_rows([500] * 3, 0) * scale)
    old.save(tmp_path / "old")
    new = update_model(old, draw_rows([400, 400, 0], 1) * scale)
    expected_centers = copy.deepcopy(new).cluster_centers_
    table = compare_models(load(tmp_path / "old"), new)
    assert table.status.tolist() == ["grown", "grown", "shrunk"] and table["shift"].max() < 0.1
    np.testing.assert_array_equal(new.cluster_centers_, expected_centers)


def test_birch_noise_is_not_a_cluster():
    old = Birch(threshold=2, n_clusters=DBSCAN(eps=8, min_samples=3)).fit(draw_rows([300, 300, 1], 0))
    table = compare_models(old, update_model(old, draw_rows([300, 300, 0, 300], 1)))
    assert table.status[0] == "new" and sorted(table.label.dropna()) == [0, 1, 2]


@pytest.mark.parametrize("rows", [np.zeros((300, 2)), np.eye(2)])
def test_degenerate_models_are_stable(rows):
    old = BICO(1).fit(rows)
    for new in old, update_model(old, rows), update_model(old, rows, sample_weight=np.zeros(len(rows))):
        assert compare_models(old, new).status.tolist() == ["stable"]


def test_keywords_of_a_removed_cluster_come_from_the_old_model():
    old, new = (BICO(2).fit(draw_rows(counts, 0)) for counts in ([300, 300], [300, 0, 300]))
    table = compare_models(
        old, new, CENTERS[:3].repeat(9, axis=0), texts=np.repeat(["perl", "go lang", "game"], 9)
    )
    assert table.status.tolist() == ["new", "removed", "stable"]
    assert "game" in table.keywords[0] and "lang" in table.keywords[1] and "perl" in table.keywords[2]


def test_incompatible_models_are_rejected(tmp_path):
    frame = pd.DataFrame(draw_rows([50, 50], 0)).add_prefix("x")
    model = BICO(2).fit(frame)
    model.save(tmp_path / "centers", centers_only=True)
    for other, error_type, message in [
        ("path", TypeError, "new must be a fitted"),
        (BICO(2), NotFittedError, "not fitted yet"),
        (load(tmp_path / "centers"), NotFittedError, "centers_only"),
        (BICO(2).fit(frame.iloc[:, :3]), ValueError, "n_features: 8 and 3"),
        (BICO(2, metric="cosine").fit(frame), ValueError, "metric"),
        (BICO(2).fit(frame.iloc[:, ::-1]), ValueError, "order"),
    ]:
        with pytest.raises(error_type, match=message):
            compare_models(model, other)
    with pytest.raises(ValueError, match="it requires texts"):
        compare_models(model, model, frame)
