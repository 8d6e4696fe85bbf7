import math

import numpy as np
import pytest

import gpu_birch
from benchmarks.coreset.quality import compute_distortion, generate_trial_solutions
from gpu_birch import StreamKMPlusPlus
from gpu_birch.host.merge_reduce import reducers
from gpu_birch.io.model_file import ModelFileError, read_model, write_model
from tests.estimators.factories import create_sensitivity_sampler, create_streamkm
from tests.oracles import assert_conserves_moments, assert_same_coreset, compute_true_cost, make_blobs

both_reducers = pytest.mark.parametrize("create_model", [create_streamkm, create_sensitivity_sampler])


def test_coreset_includes_buffered_rows():
    X, weights = make_blobs(13_000, 3), np.random.default_rng(0).random(13_000)
    model, start = create_streamkm(size=50), 0
    for stop in (1, 50, 51, 2048, 2049, 4097, 8193, 13_000):
        coreset = model.partial_fit(X[start:stop], sample_weight=weights[start:stop]).coreset_
        assert len(coreset) == min(stop, 50)
        assert_conserves_moments(coreset, X[:stop], weights[:stop])
        start = stop


@both_reducers
def test_final_outlier_becomes_a_center(create_model):
    model = create_model(6).partial_fit(make_blobs(9000, 2)).partial_fit([[1e4, 1e4]])
    assert [1e4, 1e4] in model.cluster_centers_.tolist()


@both_reducers
def test_bucket_count_follows_a_binary_counter(create_model):
    model, X = create_model(size=20), make_blobs(2048, 2)
    for n_reduced in range(12):
        description = model.partial_fit(X).summary()
        assert description["n_buckets"] == n_reduced.bit_count() <= math.log2(n_reduced + 1)
        assert description["n_cfs_in_buckets"] == 2048 + 20 * description["n_buckets"]


@both_reducers
def test_zero_weight_rows_do_not_affect_the_coreset(create_model):
    X, weights = make_blobs(9000, 2), np.arange(9000) % 3
    model = create_model().partial_fit(X, sample_weight=weights)
    assert model.n_samples_seen_ == 9000
    assert_same_coreset(
        model.coreset_, create_model().fit(X[weights > 0], None, weights[weights > 0]).coreset_
    )


def test_cost_bounds_require_the_tree_reducer():
    X = make_blobs(9000, 3)
    lower, upper = create_streamkm().fit(X).coreset_.cost_bounds(X[:5])
    assert lower <= compute_true_cost(X, X[:5]) <= upper
    with pytest.raises(ValueError, match="guarantees no bounds"):
        create_sensitivity_sampler().fit(X).coreset_.cost_bounds(X[:5])


def test_sensitivity_distortion_at_the_default_size():
    X = np.exp(make_blobs(60_000, 6, spread=1.0))
    model = StreamKMPlusPlus(10, reducer="sensitivity", random_state=0).fit(X)
    solutions = [*generate_trial_solutions(X, 10), (model.cluster_centers_, model.inertia_)]
    assert compute_distortion(model.coreset_, solutions) <= 1.05
    assert model.coreset_.weights.sum() == pytest.approx(len(X), rel=0.02)


def test_merge_accepts_another_size_and_rejects_another_reducer():
    X = make_blobs(30_000, 2)
    model = (
        create_streamkm(size=30).partial_fit(X[:7000]).merge(create_streamkm(size=3000).partial_fit(X[7000:]))
    )
    assert_conserves_moments(model.coreset_, X)
    assert model.summary()["n_cfs_in_buckets"] <= 2048 + 30 * model.summary()["n_buckets"]
    with pytest.raises(ValueError, match="differ in reducer"):
        model.merge(create_sensitivity_sampler().partial_fit(X))
    assert model.n_samples_seen_ == len(X)


def test_interrupted_reduction_loses_no_rows(monkeypatch):
    X, model, by_tree, calls = (
        make_blobs(9000, 2),
        create_streamkm(),
        reducers.reduce_by_tree,
        iter(range(100)),
    )

    def reduce_batch_or_interrupt(*args):
        if next(calls) == 2:
            raise KeyboardInterrupt
        return by_tree(*args)

    monkeypatch.setattr(reducers, "reduce_by_tree", reduce_batch_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.partial_fit(X)
    assert model.n_samples_seen_ == 4096
    assert_same_coreset(model.partial_fit(X[4096:]).coreset_, create_streamkm().partial_fit(X).coreset_)


@pytest.mark.parametrize(
    "corrupt_state",
    [
        lambda stream, arrays: stream["summary"].update(ranks=[0, 1]),
        lambda stream, arrays: stream["summary"].update(ranks=[2, 0]),
        lambda stream, arrays: stream["summary"].update(n_rows=3),
        lambda stream, arrays: stream["settings"].update(budget=10),
        lambda stream, arrays: stream["settings"].update(k=0),
        lambda stream, arrays: stream["settings"].update(reducer="other"),
        lambda stream, arrays: arrays["rank0_weights"].fill(0),
        lambda stream, arrays: arrays["rank1_points"].fill(1e300),
        lambda stream, arrays: arrays.update(waiting_points=arrays["waiting_points"][1:]),
    ],
)
def test_invalid_model_file_is_rejected(tmp_path, corrupt_state):
    path = tmp_path / "model"
    create_streamkm().partial_fit(make_blobs(7000, 2)).save(path)
    header, arrays = read_model(path)
    corrupt_state(header["stream"], arrays)
    write_model(path, header, arrays)
    with pytest.raises(ModelFileError, match="sound model"):
        gpu_birch.load(path)
