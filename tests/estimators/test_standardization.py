import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import clone

from gpu_birch import BICO, load, read_chunks
from gpu_birch.errors import InvalidRowError

X = np.random.default_rng(0).normal(size=(600, 3)) * [1, 1000, 0] + [0, 5, 0.1]
EXPECTED_SCALE = [*X[:, :2].std(axis=0), 1]


@pytest.mark.parametrize(
    "convert", [np.asarray, sparse.csr_array, pd.DataFrame, lambda rows: np.split(rows, 3)]
)
def test_scale_true_equals_explicit_standard_deviations(convert):
    model = BICO(3, scale=True, random_state=0).fit(convert(X))
    np.testing.assert_allclose(model.coreset_.scale, EXPECTED_SCALE)
    expected = BICO(3, scale=model.coreset_.scale, random_state=0).fit(X)
    np.testing.assert_array_equal(model.cluster_centers_, expected.cluster_centers_)
    assert clone(model).scale is True


def test_scale_true_uses_sample_weights():
    weights = np.arange(len(X)) % 3
    model = BICO(3, scale=True).fit(X, sample_weight=weights)
    np.testing.assert_allclose(model.coreset_.scale[:2], X.repeat(weights, axis=0).std(axis=0)[:2])


def test_scale_true_reads_files_twice_and_persists(tmp_path):
    np.save(tmp_path / "x.npy", X)
    model = BICO(3, scale=True).fit(read_chunks(tmp_path / "x.npy", chunk_bytes=2400))
    assert model.n_samples_seen_ == len(X)
    model.save(tmp_path / "model")
    merged = BICO(3, scale=True).merge(model)
    for restored in load(tmp_path / "model"), pickle.loads(pickle.dumps(model)), merged:
        assert restored.scale is True
        np.testing.assert_allclose(restored.partial_fit(X * 9).coreset_.scale, EXPECTED_SCALE)


def test_scale_true_rejects_input_that_can_be_read_only_once():
    model = BICO(3, scale=True)
    with pytest.raises(ValueError, match="only once"):
        model.fit(iter([X]))
    with pytest.raises(ValueError, match="requires fit"):
        model.partial_fit(X)
    with pytest.raises(InvalidRowError) as error:
        model.fit(np.vstack([X, [[np.inf, 0, 0]]]))
    assert error.value.row == len(X) and not hasattr(model, "n_features_in_")


def test_scale_false_leaves_the_columns_unscaled():
    assert BICO(3, scale=False, metric="cosine").fit(X).coreset_.scale is None


@pytest.mark.parametrize("library", ["numpy", "pandas", "polars"])
def test_std_of_a_table_with_a_constant_column_is_a_valid_scale(library, tmp_path):
    columns = dict(zip("abc", X.T, strict=True))
    table = X if library == "numpy" else pytest.importorskip(library).DataFrame(columns)
    BICO(3, scale=X.std(axis=0) if library == "numpy" else table.std()).fit(table).save(tmp_path / "model")
    np.testing.assert_allclose(load(tmp_path / "model").coreset_.scale, EXPECTED_SCALE, rtol=0.01)
