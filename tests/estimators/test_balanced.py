import pickle

import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning

from gpu_birch import BICO, load
from gpu_birch.host.backends.cpu import CpuBackend
from tests.oracles import compute_squared_distances

K = 40


def make_skewed_rows(n_rows=8000, seed=0):
    """Return rows of which half are in one dense group, to which unbalanced k-means assigns one center."""
    rng = np.random.default_rng(seed)
    rows = rng.standard_normal((n_rows, 12))
    rows[::2] = 3 + 0.05 * rows[::2]
    return rows.astype(np.float32)


def compute_size_ratios(model, rows, weights=None):
    sizes = np.bincount(model.predict(rows), weights, model.n_clusters)
    return sizes / sizes.mean()


def assert_balanced_sizes(model, rows, weights=None):
    ratios = compute_size_ratios(model, rows, weights)
    assert ratios.std() <= 0.3 and ratios.max() <= 2


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("seed", range(3))
def test_nearest_center_assignment_gives_balanced_sizes(metric, seed):
    rows = make_skewed_rows(seed=seed)
    assert compute_size_ratios(BICO(K, metric=metric, random_state=seed).fit(rows), rows).max() > 10
    model = BICO(K, metric=metric, balanced=True, random_state=seed).fit(rows)
    assert_balanced_sizes(model, rows)
    if metric == "cosine":
        np.testing.assert_allclose(np.linalg.norm(model.cluster_centers_, axis=1), 1, rtol=1e-6)
    else:
        nearest = compute_squared_distances(rows, model.cluster_centers_).argmin(axis=1)
        np.testing.assert_array_equal(model.labels_, nearest)


def test_weights_are_balanced_instead_of_row_counts():
    rows = make_skewed_rows()
    weights = np.where(rows[:, 0] < 0, 10.0, 1.0)
    model = BICO(K, balanced=True, random_state=0).fit(rows, sample_weight=weights)
    assert_balanced_sizes(model, rows, weights)
    assert compute_size_ratios(model, rows).std() > 0.5


def test_a_stored_model_can_be_balanced_and_unbalanced(tmp_path):
    rows = make_skewed_rows()
    plain = BICO(K, random_state=0).fit(rows)
    plain.save(tmp_path / "model")
    model = load(tmp_path / "model").set_params(balanced=True)
    model.save(tmp_path / "stale")
    assert_balanced_sizes(model, rows)
    assert_balanced_sizes(load(tmp_path / "stale"), rows)
    for is_centers_only in (False, True):
        model.save(tmp_path / "balanced", centers_only=is_centers_only)
        np.testing.assert_array_equal(load(tmp_path / "balanced").cluster_centers_, model.cluster_centers_)
    assert pickle.loads(pickle.dumps(model))._is_solved
    assert -model.set_params(balanced=False).score(rows) < 1.02 * plain.inertia_


def test_an_update_keeps_labels_until_the_sizes_become_uneven():
    rows, more_rows = make_skewed_rows(), make_skewed_rows(400, seed=1)
    model = BICO(K, balanced=True, random_state=0).fit(rows)
    labels = model.predict(rows)
    assert np.mean(model.partial_fit(more_rows).predict(rows) != labels) <= 0.03
    new_topic = make_skewed_rows(8000, seed=2)[1::2] - 20
    assert_balanced_sizes(model.partial_fit(new_topic), np.vstack([rows, more_rows, new_topic]))
    assert_balanced_sizes(model.set_params(n_clusters=K + 10), np.vstack([rows, more_rows, new_topic]))


def test_merged_shards_are_balanced():
    rows = make_skewed_rows()
    first, second = (BICO(K, balanced=True, random_state=0).fit(shard) for shard in np.split(rows, 2))
    assert_balanced_sizes(first.merge(second), rows)


@pytest.mark.parametrize("location", [0.5, 30.0])
def test_identical_rows_are_assigned_to_one_center(location):
    rows = make_skewed_rows()
    rows[::2] = location
    model = BICO(K, balanced=True, random_state=0).fit(rows)
    sizes = np.delete(np.bincount(model.labels_, minlength=K), model.labels_[0])
    assert sizes.min() > 0.3 * sizes.mean() and sizes.std() <= 0.3 * sizes.mean()


@pytest.mark.parametrize(("n_distinct", "k"), [(1, 1), (2, 2), (50, 1), (1, 3), (4, 6)])
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_balancing_terminates_with_few_distinct_rows(n_distinct, k, recwarn):
    rows = np.arange(n_distinct, dtype=float).repeat(1 + np.arange(n_distinct) * 9)[:, None].repeat(7, axis=0)
    model = BICO(k, balanced=True, random_state=0).fit(rows)
    assert len(set(model.labels_)) == len(set(model.partial_fit(rows).predict(rows))) == min(k, n_distinct)
    assert any(warning.category is ConvergenceWarning for warning in recwarn) == (n_distinct < k)


def test_refine_is_rejected():
    rows = make_skewed_rows(400)
    with pytest.raises(ValueError, match="refine requires balanced=False"):
        BICO(4, balanced=True).fit(rows).refine([rows])


def test_offsets_are_added_to_the_distances():
    rows, backend, offsets = make_skewed_rows(300), CpuBackend(), np.linspace(-4, 4, 7)
    points = backend.to_device(rows, rows.dtype)
    steps = backend.create_kmeans_steps(points, np.ones(300), is_spherical=False)
    partition = steps.assign_with_offsets(points[1:15:2].copy(), np.zeros(300, np.uint32), offsets)
    table = compute_squared_distances(rows, rows[1:15:2])
    np.testing.assert_array_equal(partition.labels, (table + offsets).argmin(axis=1))
    assert steps.compute_cost(partition) == pytest.approx(table[np.arange(300), partition.labels].sum())
