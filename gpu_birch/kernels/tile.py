"""Squared distances and nearest-candidate selection, compiled for both the CPU and the GPU.

A tile compares four rows of one matrix with two rows of another. It subtracts before squaring, so data far
from the origin loses no precision.
"""

import math
from typing import Any

from gpu_birch.kernels.arrays import Matrix, RowBlock, Vector
from gpu_birch.kernels.compile import jitable
from gpu_birch.kernels.lanes import (
    add_squared_difference,
    broadcast_lanes,
    get_step_size,
    load_step,
    make_accumulators,
    reduce_accumulators,
    select_where_less,
)


@jitable
def add_step(
    sums: tuple[Vector, Vector], values: Vector, references: Matrix, pair: tuple[int, int], feature: int
) -> Any:
    """Add the squared differences between `values` [4, step] and a `pair` of references to `sums`."""
    first, second = pair
    return (
        add_squared_difference(sums[0], values, load_step(references, (first, first, first, first), feature)),
        add_squared_difference(
            sums[1], values, load_step(references, (second, second, second, second), feature)
        ),
    )


@jitable
def add_tile(
    sums: tuple[Vector, Vector],
    points: Matrix,
    rows: RowBlock,
    references: Matrix,
    pair: tuple[int, int],
    n_features: int,
) -> Any:
    """Add the first `n_features` features to the accumulators of four `rows` and a `pair` of references."""
    for feature in range(0, n_features, get_step_size(points)):
        sums = add_step(sums, load_step(points, rows, feature), references, pair, feature)
    return sums


@jitable
def make_tile_accumulators(points: Matrix) -> Any:
    return make_accumulators(points), make_accumulators(points)


@jitable
def compute_pair_distances(points: Matrix, rows: RowBlock, references: Matrix, pair: tuple[int, int]) -> Any:
    sums = add_tile(make_tile_accumulators(points), points, rows, references, pair, points.shape[1])
    return reduce_accumulators(sums[0]), reduce_accumulators(sums[1])


@jitable
def compute_distances_to_reference(points: Matrix, rows: RowBlock, references: Matrix, reference: int) -> Any:
    # The compiler eliminates the unused half of the tile.
    return compute_pair_distances(points, rows, references, (reference, reference))[0]


@jitable
def compute_rowwise_distances(
    points: Matrix, rows: RowBlock, references: Matrix, reference_rows: RowBlock
) -> Any:
    """Return the squared distance from `rows[i]` to `reference_rows[i]`, for four rows."""
    sums = make_accumulators(points)
    for feature in range(0, points.shape[1], get_step_size(points)):
        sums = add_squared_difference(
            sums, load_step(points, rows, feature), load_step(references, reference_rows, feature)
        )
    return reduce_accumulators(sums)


@jitable
def init_nearest_state(points: Matrix) -> Any:
    """Return the initial state for four rows: minimum distance, its position, second smallest, maximum."""
    return (
        broadcast_lanes(points, math.inf),
        broadcast_lanes(points, 0),
        broadcast_lanes(points, math.inf),
        broadcast_lanes(points, 0),
    )


@jitable
def update_nearest_state(nearest: tuple[Vector, ...], distances: Vector, positions: Vector) -> Any:
    """Update `nearest` with one candidate per row. Ties keep the earlier one."""
    min_distance, position, second_distance, max_distance = nearest
    larger = select_where_less(distances, min_distance, min_distance, distances)
    return (
        select_where_less(distances, min_distance, distances, min_distance),
        select_where_less(distances, min_distance, positions, position),
        select_where_less(larger, second_distance, larger, second_distance),
        select_where_less(max_distance, distances, distances, max_distance),
    )
