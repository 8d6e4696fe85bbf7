"""Files and pickles of every released format version must load completely. Never regenerate them."""

import io
import pickle
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import pytest

from gpu_birch import load
from gpu_birch.io.model_file import read_model
from gpu_birch.io.model_file.migrations import PICKLED_NAMES
from tests.oracles import assert_conserves_moments, compute_squared_distances

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")

STEPS = np.arange(600)
# Each model was fitted on the first 400 rows, with these column names.
X = np.column_stack([STEPS % 3 * 100 + STEPS % 7, STEPS * 37 % 11]).astype(float)

each_format = pytest.mark.parametrize("directory", ["format_1", "format_2", "format_3"])


def load_golden_file(name):
    path = Path(__file__).parent / name
    return load(path) if path.suffix == ".model" else pickle.loads(path.read_bytes())


@pytest.mark.parametrize(
    "name",
    [
        *(
            f"format_{version}/{estimator_type}.{extension}"
            for version in (1, 2, 3)
            for estimator_type in ("BICO", "Birch", "StreamKMPlusPlus")
            for extension in ("model", "pickle")
        ),
        "format_1/Birch-kmeans.pickle",
        "format_2/Birch-kmeans.pickle",
        "format_2/BICO-trained.model",  # This model has routing-only nodes.
        "format_3/BICO-balanced.model",
        "format_3/BICO-balanced.pickle",
    ],
)
def test_fitted_model_loads_and_continues(name):
    model = load_golden_file(name)
    assert Path(name).name.startswith(type(model).__name__) and model.n_samples_seen_ == 400
    assert list(model.feature_names_in_) == ["a", "b"]
    table = compute_squared_distances(X[:400], model.cluster_centers_)
    np.testing.assert_array_equal(model.labels_, table.argmin(axis=1))
    np.testing.assert_array_equal(model.predict(X[:400]), model.labels_)
    assert model.inertia_ == pytest.approx(table.min(axis=1).sum())
    assert_conserves_moments(model.coreset_, X[:400])
    assert_conserves_moments(model.partial_fit(X[400:]).coreset_, X)
    np.testing.assert_array_equal(model.predict(X[:400]), table.argmin(axis=1))


@each_format
def test_pickled_pipeline_predicts_its_labels(directory):
    pipeline = load_golden_file(f"{directory}/Pipeline.pickle")
    np.testing.assert_array_equal(pipeline.predict(X[:400]), pipeline[-1].labels_)
    assert isinstance(pipeline[-1].random_state, np.random.RandomState)


def test_a_pickled_birch_labels_its_last_chunk():
    model = load_golden_file("format_1/Birch-partial.pickle")
    np.testing.assert_array_equal(model.labels_, model.predict(X[300:400]))
    assert len(set(model.labels_)) == 3


@each_format
def test_pickled_model_with_stale_centers_and_half_life_solves(directory):
    model = load_golden_file(f"{directory}/BICO-stale.pickle")
    weights = 2.0 ** (-np.arange(400)[::-1] / 100)
    assert_conserves_moments(model.coreset_, X[:400], weights)
    means = [np.average(X[i:400:3], 0, weights[i::3]) for i in range(3)]
    np.testing.assert_allclose(model.cluster_centers_[model.predict(X[:3])], means)


@each_format
def test_pickled_unfitted_model_keeps_its_parameters(directory):
    assert load_golden_file(f"{directory}/BICO-unfitted.pickle").fit(X).summary()["budget"] == 40


@each_format
def test_pickled_coreset_loads_and_clusters(directory):
    coreset = load_golden_file(f"{directory}/Coreset.pickle")
    assert_conserves_moments(coreset, X[:400])
    centers = coreset.cluster(3, random_state=0)
    assert coreset.cost(centers) == pytest.approx(
        compute_squared_distances(X[:400], centers).min(axis=1).sum()
    )


@pytest.mark.parametrize(
    "name",
    [
        *(f"format_{version}/BICO.{extension}" for version in (2, 3) for extension in ("model", "pickle")),
        "format_2/BICO-scaled.model",
    ],
)
def test_row_sample_is_restored(name):
    model = load_golden_file(name)
    assert model.summary()["n_sampled_rows"] == 108
    assert len(model.coreset_.finer.points) > len(model.coreset_.points)


@pytest.mark.parametrize("name", ["BICO.model", "BICO-scaled.model"])
def test_format_2_sample_is_migrated_to_16_bits(name, tmp_path):
    stored = read_model(Path(__file__).parent / "format_2" / name)[1]
    load_golden_file(f"format_2/{name}").save(tmp_path / "model")
    migrated = read_model(tmp_path / "model")[1]
    for key in ("references", "sample_keys", "sample_weights", "sample_nodes"):
        np.testing.assert_array_equal(migrated[key], stored[key])
    offsets = stored["sample_rows"] - stored["references"][stored["sample_nodes"] - 1]
    decoded = np.ldexp(migrated["sample_codes"].astype(float), migrated["sample_exponents"][:, None])
    assert offsets.any() and (abs(decoded - offsets).max(axis=1) <= 2**-15 * abs(offsets).max(axis=1)).all()


@pytest.mark.parametrize("name", ["BICO-scaled.model", "BICO-centers.model", "BICO-centers.pickle"])
def test_scale_and_init_labels_are_restored(name):
    model = load_golden_file(f"format_2/{name}")
    labels, distances = model.nearest(X)
    np.testing.assert_array_equal(labels, 2 - STEPS % 3)
    means = np.array([X[i:400:3].mean(axis=0) for i in range(3)])
    np.testing.assert_allclose(distances, np.linalg.norm((X - means[STEPS % 3]) / [2, 0.5], axis=1))


@pytest.mark.parametrize("extension", ["model", "pickle"])
def test_balanced_parameter_is_restored(extension):
    assert load_golden_file(f"format_3/BICO-balanced.{extension}").balanced is True


def test_pickled_names_are_listed_and_importable():
    for module, names in PICKLED_NAMES.items():
        assert all(callable(resolve_name(f"{module}:{name}")) for name in names)

    class CheckingUnpickler(pickle.Unpickler):
        def find_class(self, module, name):
            assert not module.startswith("gpu_birch") or name in PICKLED_NAMES[module]
            return super().find_class(module, name)

    for path in Path(__file__).parent.glob("format_*/*.pickle"):
        CheckingUnpickler(io.BytesIO(path.read_bytes())).load()


@pytest.mark.parametrize("name", ["format_1/BICO.pickle", "format_2/BICO.model"])
def test_merge_rejects_two_copies_of_a_migrated_model(name):
    with pytest.raises(ValueError, match="counted twice"):
        load_golden_file(name).merge(load_golden_file(name))


def test_pickled_solution_matches_the_model():
    labels = load_golden_file("format_2/Solution.pickle").predict_labels(X, "cpu")
    np.testing.assert_array_equal(labels, load_golden_file("format_2/BICO.model").predict(X))
