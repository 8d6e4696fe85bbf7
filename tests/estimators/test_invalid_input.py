import numpy as np
import pytest
from scipy import sparse

from gpu_birch import BICO, load
from gpu_birch.errors import InvalidRowError
from gpu_birch.host import tuning
from gpu_birch.io.model_file import ModelFileError, read_model, write_model
from tests.estimators.factories import ESTIMATOR_FACTORIES
from tests.oracles import assert_same_coreset, make_blobs

X = make_blobs(5000, 4, dtype=np.float32)


def inject_value(rows, value, dtype=np.float32):
    rows = rows.astype(dtype)
    rows[-2, 3] = value
    return rows


@pytest.mark.parametrize("create_model", ESTIMATOR_FACTORIES)
@pytest.mark.parametrize("n_rows", [3, 100, 5000], ids=["buffered", "checked first", "rolled back"])
def test_invalid_chunk_raises_and_leaves_the_model_unchanged(create_model, n_rows, monkeypatch):
    monkeypatch.setattr(tuning, "MAX_BATCH_ROWS", 64)
    model, rows, row = (
        create_model().partial_fit(X[:1000]).partial_fit(X[1000:1002]),
        X[:n_rows],
        f"row {n_rows - 2}",
    )
    is_invalid = np.arange(n_rows) == n_rows - 2
    for chunk, weights, message in [
        (inject_value(rows, np.nan), None, f"{row} contains NaN in column 3"),
        (inject_value(rows, -np.inf, np.float16), None, f"{row} contains infinity"),
        (inject_value(rows, 1e20), None, f"{row} .* overflow float32"),
        (inject_value(rows, 1e200, np.float64), None, f"{row} .* overflow float64"),
        (sparse.csr_array(inject_value(rows, np.nan)), None, f"{row} contains NaN"),
        (np.ma.masked_invalid(inject_value(rows, np.nan)), None, f"{row} has a masked value"),
        (rows, np.where(is_invalid, -1, 1), f"{row} has a negative sample_weight"),
        (rows, np.where(is_invalid, np.nan, 1), f"{row} has a sample_weight of NaN"),
        (rows, np.where(is_invalid, 1e200, 1), f"{row} has a sample_weight of 1e"),
        (rows, np.ones(2), "sample_weight has shape"),
        (rows[:, :3], None, "3 features, but .* expecting 4"),
        (rows[0], None, "2D array"),
        (rows.astype(complex), None, "Complex"),
        (rows.astype(str), None, "string"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.partial_fit(chunk, sample_weight=weights)
        assert model.n_samples_seen_ == 1002
    assert_same_coreset(model.partial_fit(X[1002:]).coreset_, create_model().partial_fit(X).coreset_)
    assert model.cluster_centers_.dtype == np.float32


@pytest.mark.parametrize("create_model", ESTIMATOR_FACTORIES)
def test_failed_fit_restores_the_previous_state(create_model):
    model = create_model().fit(X)
    with pytest.raises(InvalidRowError):
        model.fit(np.full((9, 7), np.nan))
    np.testing.assert_array_equal(model.predict(X), model.labels_)
    with pytest.raises(InvalidRowError, match="row 5001 "):
        model.fit(iter([X, inject_value(X[:3], np.nan)]))
    with pytest.raises(InvalidRowError, match="row 4998 "):
        model.predict(inject_value(X, np.nan))


def test_the_largest_values_allowed_do_not_overflow():
    for dtype, value in ((np.float32, 3e18), (np.float64, 1e100)):
        rows = (value * np.random.default_rng(0).uniform(-1, 1, (3000, 4))).astype(dtype)
        assert 0 < BICO(3, random_state=0).fit(rows, sample_weight=np.full(3000, 1e90)).inertia_ < np.inf


def test_values_whose_squares_underflow_are_rejected():
    with pytest.raises(ValueError, match="underflow float32"):
        BICO(3).fit(X * np.float32(1e-25))


def test_centers_require_at_least_k_rows():
    model = BICO(5).partial_fit(X[:3])
    assert not hasattr(model, "cluster_centers_")
    with pytest.raises(ValueError, match="n_samples=3 should be >= n_clusters=5"):
        model.predict(X)


def test_inputs_above_the_limits_are_rejected_early():
    with pytest.raises(ValueError, match="limit is 1,048,576.*project"):
        BICO().fit(sparse.csr_array((10, 2**21)))
    with pytest.raises(MemoryError, match=r"require [\d,.]+ GB.*project"):
        BICO(5000).fit(sparse.csr_array((10**6, 10**6)))
    with pytest.raises(ValueError, match="n_clusters"):
        BICO(10**6).fit(X)
    with pytest.raises(ValueError, match="coreset_size=3 must be at least"):
        BICO(4, coreset_size=3).fit(X)


@pytest.mark.parametrize("create_model", ESTIMATOR_FACTORIES)
def test_model_file_with_wrong_array_shapes_is_rejected(create_model, tmp_path):
    path = tmp_path / "model"
    create_model().fit(X).save(path)
    header, arrays = read_model(path)
    for name in set(arrays) - {"labels", "history", "centers", "row_hashes", "boundary_hashes"}:
        write_model(path, header, arrays | {name: np.concatenate([arrays[name]] * 2 + [arrays[name][:1]])})
        with pytest.raises(ModelFileError, match="sound model"):
            load(path)


def test_model_file_with_a_cycle_is_rejected(tmp_path):
    BICO().fit(X).save(tmp_path / "model")
    header, arrays = read_model(tmp_path / "model")
    arrays["parents"][5] = 6
    write_model(tmp_path / "model", header, arrays)
    with pytest.raises(ModelFileError, match="do not form a tree"):
        load(tmp_path / "model")


@pytest.mark.parametrize("create_model", ESTIMATOR_FACTORIES)
def test_invalid_calls_leave_no_stale_state_or_invalid_file(create_model, tmp_path):
    model = create_model().fit(X)
    with pytest.raises(ValueError, match="read-only"):
        model.cluster_centers_[0] = 0
    with pytest.raises(ValueError, match="at least one row"):
        model.refine(iter([]))
    with pytest.raises(InvalidRowError, match="row 5001 "):
        model.refine([X, inject_value(X[:3], np.nan)])
    with pytest.raises(ValueError, match="read only once"):
        model.fit_predict(iter([X]))
    assert len(model.set_params(n_clusters=2).cluster_centers_) == 2
    assert getattr(model, "labels_", np.zeros(1)).max() < 2
    with pytest.raises(ValueError, match="metric"):
        model.set_params(metric="manhattan").save(tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_tab_completion_does_not_solve():
    assert "cluster_centers_" in dir(BICO(1).partial_fit(X, sample_weight=0))


@pytest.mark.parametrize("borrowed_bytes", [0, 10**9])
def test_zero_copy_input_is_validated_and_not_modified(borrowed_bytes, monkeypatch):
    monkeypatch.setattr(tuning, "BATCH_BYTES", 0)
    monkeypatch.setattr(tuning, "MAX_IN_PLACE_BYTES", borrowed_bytes)
    rows = make_blobs(3000, 8, dtype=np.float32)
    model = BICO(2, random_state=0).partial_fit(rows[:1000])
    with pytest.raises(InvalidRowError, match="row 1998 "):
        model.partial_fit(inject_value(rows[1000:], np.nan))
    expected = BICO(2, random_state=0).partial_fit(np.asfortranarray(rows)).coreset_
    assert_same_coreset(model.partial_fit(rows[1000:]).coreset_, expected)
    np.testing.assert_array_equal(rows, make_blobs(3000, 8, dtype=np.float32))
