import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from gpu_birch import BICO
from gpu_birch.coreset.elbow import sample_cost_curve
from tests.estimators.factories import PARTITIONING_FACTORIES
from tests.oracles import compute_true_cost, make_blobs


@pytest.mark.parametrize("create_model", PARTITIONING_FACTORIES)
@given(
    seed=st.integers(0, 10**6),
    k=st.integers(1, 9),
    size=st.sampled_from([10, 60, 2000]),
    dtype_and_offset=st.sampled_from(
        [(np.float32, 0), (np.float32, 1e5), (np.float64, 0), (np.float64, 1e9)]
    ),
)
@example(seed=45, k=5, size=10, dtype_and_offset=(np.float64, 1e9))
def test_bounds_enclose_the_true_cost(create_model, seed, k, size, dtype_and_offset):
    rng, (dtype, offset) = np.random.default_rng(seed), dtype_and_offset
    X, weights = (
        (make_blobs(1000, rng.integers(1, 20), seed=seed) + offset).astype(dtype),
        rng.lognormal(0, 3, 1000),
    )
    coreset = create_model(2, size).partial_fit(X, sample_weight=weights).coreset_
    for centers in (
        X[rng.choice(len(X), k)],
        coreset.cluster(min(k, coreset.description["max_clusters"] or len(coreset)), 0),
        rng.normal(size=X[:k].shape),
    ):
        lower, upper = coreset.cost_bounds(centers)
        assert lower <= compute_true_cost(X, centers, weights) <= upper
        assert coreset.cost(centers) == pytest.approx(upper, rel=1e-4)


def test_bounds_hold_when_a_reference_is_far_from_its_centroid():
    X = np.full((200_000, 1), 0.7, np.float32)
    X[0] = 0.1
    coreset = BICO(1, initial_threshold=1e9).partial_fit(X).coreset_
    lower, upper = coreset.cost_bounds(coreset.points)
    assert len(coreset) == 1
    assert lower <= compute_true_cost(X, coreset.points) <= upper * (1 + 1e-5) <= 0.361


def test_cluster_accepts_another_k_and_is_deterministic():
    X = make_blobs(20_000, 8, k=7)
    coreset = BICO(3, random_state=0).partial_fit(X).coreset_
    assert compute_true_cost(X, coreset.cluster(7, 0)) <= 1.01 * X.size
    np.testing.assert_array_equal(coreset.cluster(4, 1), coreset.cluster(4, 1))


def test_k_above_max_clusters_is_rejected_and_the_default_curve_is_clipped():
    model = BICO(2, random_state=0).partial_fit(make_blobs(20_000, 8, k=60))
    coreset = model.coreset_
    assert len(coreset.cluster(25, 0)) == 25
    for call in (
        lambda: coreset.cluster(26),
        lambda: coreset.finer.cluster(26),
        lambda: coreset.cost_curve([26]),
    ):
        with pytest.raises(ValueError, match="k=26 is too large.*at most 25"):
            call()
    assert sample_cost_curve(coreset, 30, random_state=0)[0].max() == 25
    assert "at most 25" in model.set_params(n_clusters=26)._repr_html_()


@pytest.mark.parametrize(("centers", "message"), [([[0, 0, 0]], "3 features"), ([[0, np.nan]], "NaN")])
def test_cost_rejects_invalid_centers(centers, message):
    with pytest.raises(ValueError, match=message):
        BICO(1).partial_fit(np.eye(2)).coreset_.cost(centers)


def test_centers_with_permuted_columns_are_rejected():
    frame = pd.DataFrame(make_blobs(100, 3), columns=list("abc"))
    coreset, centers = BICO(2).fit(frame).coreset_, frame[:2]
    for equivalent_centers in (centers, centers.set_axis(list("xyz"), axis=1)):
        assert coreset.cost(equivalent_centers) == coreset.cost(centers.to_numpy())
    with pytest.raises(ValueError, match="columns of centers are not in the order"):
        coreset.cost_bounds(centers[list("acb")])
    with pytest.raises(ValueError, match="columns of init are not in the order"):
        BICO(2, init=centers[list("acb")]).fit(frame)
