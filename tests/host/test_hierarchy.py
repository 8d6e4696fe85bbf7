import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import adjusted_rand_score

from gpu_birch.host.assignment import Assigner
from gpu_birch.host.assignment.hierarchy import build_hierarchy, choose_levels, compute_ancestors


def make_nested_centers():
    """Return 60 shuffled centers in 12 groups, which form 3 supergroups, and both assignments."""
    rng = np.random.default_rng(0)
    groups = rng.permutation(60) // 5
    offsets = 100 * rng.normal(size=(3, 20))[groups // 4] + 10 * rng.normal(size=(12, 20))[groups]
    return offsets + rng.normal(size=(60, 20)), groups, groups // 4


@pytest.mark.parametrize("variant", ["euclidean", "cosine", "scaled"])
def test_levels_recover_nested_groups(variant):
    centers, groups, supergroups = make_nested_centers()
    scale = np.geomspace(1, 1e12, 20) if variant == "scaled" else None
    if variant == "cosine":
        centers /= np.linalg.norm(centers, axis=1, keepdims=True)
    assigner = Assigner(centers if scale is None else centers * scale, variant == "cosine", scale)
    hierarchy = build_hierarchy(assigner, [12, 3])
    assert [(parents.shape, parents.dtype) for parents in hierarchy] == [((60,), np.int32), ((12,), np.int32)]
    assert [np.unique(parents).tolist() for parents in hierarchy] == [list(range(12)), list(range(3))]
    for ancestors, expected in zip(compute_ancestors(hierarchy), [groups, supergroups], strict=True):
        assert adjusted_rand_score(ancestors, expected) == 1


def test_hierarchy_is_reproducible_and_has_no_empty_group():
    assigner = Assigner(np.random.default_rng(0).normal(size=(700, 12)).astype(np.float32), cosine=False)
    levels = [699, 350, 20, 1]
    first, second = build_hierarchy(assigner, levels), build_hierarchy(assigner, np.array(levels))
    assert [len(np.unique(parents)) for parents in first] == levels
    assert all(map(np.array_equal, first, second))


def test_equal_centers_share_a_parent():
    with pytest.warns(ConvergenceWarning, match="Only 2 distinct"):
        [parents] = build_hierarchy(Assigner(np.repeat(np.eye(2), 3, axis=0), cosine=False), [4])
    assert adjusted_rand_score(parents, [0, 0, 0, 1, 1, 1]) == 1


@pytest.mark.parametrize("levels", [[60], [8, 8], [3, 12], [0], [-1], [2.5], [True], "8"])
def test_invalid_levels_are_rejected(levels):
    with pytest.raises(ValueError, match="levels must be strictly decreasing .* 60 clusters"):
        build_hierarchy(Assigner(make_nested_centers()[0], cosine=False), levels)


def test_scalar_levels_are_rejected():
    with pytest.raises(TypeError, match="levels must be a sequence"):
        build_hierarchy(Assigner(np.eye(9), cosine=False), 8)


def test_default_levels_divide_by_eight():
    assert [choose_levels(k) for k in (1, 63, 64, 512, 5000)] == [[], [], [8], [64, 8], [625, 78, 9]]
