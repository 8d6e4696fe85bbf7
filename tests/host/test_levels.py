import numpy as np
import pytest
from scipy.spatial.distance import pdist

from gpu_birch import Birch
from tests.estimators.factories import create_bico

X = np.random.default_rng(0).normal(size=(3000, 2))


def test_bico_radii_shrink_per_level_and_separate_the_top_nodes():
    model = create_bico(branching_factor=None).fit(X)
    centers, radii, levels = model._copy_tree_levels()
    np.testing.assert_allclose(radii**2, model.summary()["threshold"] / 2.0 ** (levels + 3))
    assert levels.max() == model.summary()["depth"] > 1
    assert pdist(centers[levels == 1]).min() > radii.max()


@pytest.mark.parametrize("threshold", [0.1, 10])
def test_every_birch_level_preserves_the_sum_of_squares(threshold):
    model = Birch(threshold=threshold, branching_factor=5, n_clusters=None).fit(X)
    centers, radii, levels = model._copy_tree_levels()
    with model._get_stream().open_summary() as summary:
        weights = summary.export_state()[1]["weights"]
    assert levels.max() == model.summary()["depth"]
    costs = weights * (radii**2 + np.square(centers).sum(axis=1))
    np.testing.assert_allclose(np.bincount(levels, costs)[1:], np.square(X).sum())
