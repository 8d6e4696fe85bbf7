import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks

from tests.estimators.factories import ESTIMATOR_FACTORIES
from tests.oracles import make_blobs

ORDER_DEPENDENCE_REASON = (
    "The check shuffles the weighted rows, and seeding depends on their order, as in KMeans."
)
EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": ORDER_DEPENDENCE_REASON,
    "check_sample_weight_equivalence_on_sparse_data": ORDER_DEPENDENCE_REASON,
}


@estimator_checks.parametrize_with_checks(
    [create_model(2) for create_model in ESTIMATOR_FACTORIES],
    expected_failed_checks=lambda estimator: EXPECTED_FAILURES,
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("create_model", ESTIMATOR_FACTORIES)
@pytest.mark.parametrize(
    "check",
    [
        estimator_checks.check_dataframe_column_names_consistency,
        estimator_checks.check_transformer_get_feature_names_out_pandas,
        estimator_checks.check_get_feature_names_out_error,
        estimator_checks.check_param_validation,
    ],
)
def test_optional_scikit_learn_checks_pass(create_model, check):
    check(type(create_model()).__name__, create_model(2))


@pytest.mark.parametrize("create_model", ESTIMATOR_FACTORIES)
def test_pipeline_preserves_data_frame_columns(create_model):
    frame = pd.DataFrame(make_blobs(500, 3), columns=["a", "b", "c"])
    pipeline = make_pipeline(StandardScaler(), create_model()).set_output(transform="pandas")
    labels = pipeline.fit_predict(frame)
    assert list(pipeline[-1].feature_names_in_) == ["a", "b", "c"]
    assert list(pipeline.transform(frame).columns) == list(pipeline[-1].get_feature_names_out())
    np.testing.assert_array_equal(clone(pipeline).fit(frame).predict(frame), labels)
