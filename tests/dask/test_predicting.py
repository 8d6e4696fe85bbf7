import pytest

pytest.importorskip("dask")

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.exceptions import NotFittedError

import gpu_birch.dask as birch_dask
from gpu_birch.errors import InvalidRowError
from tests.estimators.factories import ESTIMATOR_FACTORIES, create_bico
from tests.oracles import assert_same_coreset


@pytest.mark.parametrize("create_model", ESTIMATOR_FACTORIES)
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_labels_equal_model_predict(create_model, metric, X):
    model = create_model(metric=metric).fit(X)
    labels = birch_dask.predict(model, da.from_array(X, chunks=((0, 2500, 0, 3500), 3)))
    assert labels.chunks == ((0, 2500, 0, 3500),)
    np.testing.assert_array_equal(labels.compute(), model.predict(X), strict=True)


def test_predict_is_lazy_and_snapshots_the_centers(X):
    model, loaded = create_bico().fit(X), []
    expected = model.predict(X)
    data = da.from_array(X, chunks=(3000, 4)).map_blocks(lambda block: loaded.append(1) or block, meta=X[:0])
    labels = birch_dask.predict(model, data)
    assert not loaded
    model.partial_fit(X + 500)
    np.testing.assert_array_equal(labels.compute(), expected)


def test_predict_accepts_unknown_sizes_and_sparse_blocks(X):
    model, data = create_bico().fit(X), da.from_array(X, chunks=(1000, 4))
    labels = birch_dask.predict(model, data[data[:, 0] > 0])
    np.testing.assert_array_equal(labels.compute(), model.predict(X[X[:, 0] > 0]))
    sparse_data = data.map_blocks(sparse.csr_array)
    np.testing.assert_array_equal(
        birch_dask.predict(birch_dask.fit(create_bico(), sparse_data), sparse_data), model.predict(X)
    )


def test_frame_input_returns_a_series_with_its_index(X):
    frame = pd.DataFrame(X, columns=list("abcd"), index=np.arange(len(X)) * 2)
    model, data = create_bico().fit(frame), dd.from_pandas(frame, npartitions=5)
    expected = pd.Series(model.predict(frame), frame.index, name="label")
    pd.testing.assert_series_equal(birch_dask.predict(model, data).compute(), expected)
    pd.testing.assert_series_equal(birch_dask.predict(model, data[data.a > 1e9]).compute(), expected[:0])
    assert data.assign(label=birch_dask.predict(model, data)).label.sum().compute() == expected.sum()
    with pytest.raises(ValueError, match="feature names"):
        birch_dask.predict(model, data[list("dcba")])


def test_invalid_input_is_rejected(X):
    model, invalid_rows = create_bico().fit(X), X.copy()
    invalid_rows[4321, 0] = np.inf
    with pytest.raises(NotFittedError):
        birch_dask.predict(create_bico(), da.from_array(X))
    with pytest.raises(ValueError, match="3 features"):
        birch_dask.predict(model, da.from_array(X[:, :3]))
    with pytest.raises(InvalidRowError, match="row 4321 contains infinity"):
        birch_dask.predict(model, da.from_array(invalid_rows, chunks=(1000, 4))).compute()


def test_list_column_is_used_as_features(X, tmp_path):
    frame = pd.DataFrame({"text": "word", "w": 2, "embedding": list(X)})
    frame.to_parquet(tmp_path / "a.parquet", row_group_size=2000)
    data = dd.read_parquet(tmp_path / "a.parquet", split_row_groups=True)
    model = birch_dask.fit(create_bico(), data, "w", n_runs=1)
    assert_same_coreset(model.coreset_, create_bico().fit(X, sample_weight=2).coreset_)
    assert birch_dask.fit(create_bico(), data.embedding).n_features_in_ == X.shape[1]
    # `from_pandas` turns the arrays into text.
    for rows in (data, data.embedding, dd.from_pandas(frame[:300], npartitions=2)):
        np.testing.assert_array_equal(
            birch_dask.predict(model, rows).compute(), model.predict(X[: len(rows)])
        )
    with pytest.raises(ValueError, match="4 features, but the model has 3"):
        birch_dask.predict(create_bico().fit(X[:, :3]), data).compute()
