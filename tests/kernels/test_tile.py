import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from gpu_birch.host.backends.cpu import CpuBackend
from tests.oracles import compute_squared_distances, make_blobs

BACKEND = CpuBackend()
DTYPES = st.sampled_from([np.float32, np.float64])


@given(st.integers(1, 23), st.integers(1, 11), st.integers(1, 70), DTYPES)
@example(50, 101, 1500, np.float32)
def test_distances_and_nearest_equal_brute_force(n_rows, k, n_features, dtype):
    points, centers = (
        make_blobs(n_rows, n_features, dtype=dtype),
        make_blobs(k, n_features, seed=1, dtype=dtype),
    )
    matrices = BACKEND.to_device(points, dtype), BACKEND.to_device(centers, dtype)
    table = BACKEND.distances.compute_table(*matrices)
    np.testing.assert_allclose(
        table, compute_squared_distances(points, centers), rtol=20 * np.finfo(dtype).eps
    )
    labels, min_distances, second_distances = BACKEND.distances.create_index(matrices[1]).find_nearest_center(
        matrices[0]
    )
    ordered = np.sort(np.column_stack([table, np.full(n_rows, np.inf)]))
    np.testing.assert_array_equal(
        [labels, min_distances, second_distances], [table.argmin(axis=1), ordered[:, 0], ordered[:, 1]]
    )


@given(st.integers(1, 300), DTYPES)
def test_distance_is_bit_identical_at_every_tile_position(n_features, dtype):
    rows = BACKEND.to_device(make_blobs(9, n_features), dtype)
    table = BACKEND.distances.compute_table(rows, rows)
    np.testing.assert_array_equal(table, table.T)


@pytest.mark.parametrize("k", [2, 3, 8])
def test_tie_selects_the_lowest_index(k):
    rows = BACKEND.to_device(np.ones((k, 3)), np.float32)
    assert not BACKEND.distances.create_index(rows).find_nearest_center(rows).labels.any()
