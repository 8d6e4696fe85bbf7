"""Nearest-center search that measures only the centers that a lower bound from int8 codes cannot exclude.

For 16 rows at a time, it scores all centers by |â(y) - â(z)|² - |â(y)|² (see encoding.py). The centers with
the lowest scores are measured first, which gives each row a search radius. All distances come from the tile
kernel, so labels and distances are bit-identical to an exhaustive search.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from gpu_birch.kernels.arrays import Counters, Indices, Matrix, Reals, Table
from gpu_birch.kernels.compile import cpu_kernel, jitable
from gpu_birch.kernels.cpu.code_products import CENTERS_PER_TILE, LANE_COUNT, compute_tile_scores
from gpu_birch.kernels.cpu.encoding import CODE_NORM, ERROR, RADIUS, ROW_NORM, SCORE_ERROR
from gpu_birch.kernels.cpu.gemm import UNDECIDED
from gpu_birch.kernels.cpu.rows import get_row_block
from gpu_birch.kernels.cpu.simd import broadcast_vector, load_vector, store_vector
from gpu_birch.kernels.cpu.thread_pool import claim_tasks, claim_thread_index, dispatch_to_workers
from gpu_birch.kernels.cpu.vector_math import count_trailing_zeros, get_less_mask, minimum
from gpu_birch.kernels.lanes import ROWS_PER_BLOCK, get_lane, select_where_less
from gpu_birch.kernels.tile import compute_distances_to_reference

GROUP_SIZE = 24  # Consecutive centers that share a minimum score and an error bound.
_TILES_PER_GROUP = GROUP_SIZE // CENTERS_PER_TILE
_EXTRA_SEED_COUNT = 1  # The lowest score is often not the nearest center's, which gives too large a radius.
_MAX_ROW_NORM = 1e30  # A row with a smaller |y|² has finite scores.


class EncodedCenters(NamedTuple):
    """Encoded centers, padded to a multiple of GROUP_SIZE. The padding has infinite scores."""

    words: Table  # int32 [tile, chunk, word, center]
    terms: Table  # float32 [center, 3]: -2·scale, -2·residual, and the lower bound on |â|²
    group_bounds: Table  # float32 [group, 2]: upper bounds on its centers' error and on their 2·|â|
    underflow: float  # bounds the absolute error of a squared distance from the tile kernel
    radius_factor: float  # radius_factor * √(tile distance) bounds the true distance in the encoder's scale
    # An approximate search shrinks a radius r by this fraction of 1 - (r/|y|)⁸. A row that is as far from
    # its nearest center as from the origin has many nearly equal distances, and keeps its radius.
    radius_reduction: float


class SearchWorkspace(NamedTuple):
    """Buffers with a leading axis [thread]. A **pass** is the set of centers that are scored together."""

    scores: Matrix  # block [center of a pass]
    group_minima: Matrix  # block [group of a pass]
    candidates: Table  # int32 [lane, slot]: center indices within the pass
    candidate_counts: Table  # int32 [lane]


@jitable
def _compute_thresholds(terms: Matrix, group_bounds: Table, group: int) -> Any:
    """Return the scores at or above which a center of `group` is outside each lane's radius."""
    radii, errors = load_vector(terms, RADIUS) + group_bounds[group, 0], load_vector(terms, ERROR)
    by_triangle = (radii + errors) * (radii + errors) * (1 + SCORE_ERROR) - load_vector(terms, CODE_NORM)
    by_product = (radii * radii + errors * group_bounds[group, 1]) * (1 + SCORE_ERROR) - load_vector(
        terms, ROW_NORM
    )
    return minimum(by_triangle, by_product)


@jitable
def _select_seeds(scores: Matrix, group_minima: Matrix, candidates: Table, counts: Table) -> None:
    """Make each lane's lowest score its only candidate, and remove that score from `group_minima`."""
    lowest, groups = load_vector(group_minima, 0), broadcast_vector(scores, 0)
    for group in range(1, len(group_minima)):
        minima = load_vector(group_minima, group)
        groups = select_where_less(minima, lowest, broadcast_vector(scores, group), groups)
        lowest = minimum(minima, lowest)
    for lane in range(LANE_COUNT):
        group = int(get_lane(groups, lane))
        best_center, best_score, second_score = 0, np.float32(math.inf), np.float32(math.inf)
        for center in range(group * GROUP_SIZE, group * GROUP_SIZE + GROUP_SIZE):
            score = scores[np.uintp(center), lane]
            second_score = min(second_score, max(best_score, score))
            best_center = center if score < best_score else best_center
            best_score = min(best_score, score)
        group_minima[group, lane] = second_score
        candidates[lane, 0], counts[lane] = best_center, 1


@jitable
def _select_candidates(
    scores: Matrix, group_minima: Matrix, group_bounds: Table, terms: Matrix, candidates: Table, counts: Table
) -> None:
    """List each lane's centers whose scores are below the threshold. A count may exceed the list's size."""
    for lane in range(LANE_COUNT):
        counts[lane] = 0
    for group in range(len(group_minima)):
        thresholds = _compute_thresholds(terms, group_bounds, group)
        if get_less_mask(load_vector(group_minima, group), thresholds):
            for center in range(group * GROUP_SIZE, group * GROUP_SIZE + GROUP_SIZE):
                mask = get_less_mask(load_vector(scores, center), thresholds)
                while mask:
                    set_lane, mask = np.uintp(count_trailing_zeros(mask)), mask & (mask - 1)
                    candidates[set_lane, np.uintp(min(counts[set_lane], candidates.shape[1] - 1))] = center
                    counts[set_lane] += 1


@jitable
def _insert_center(labels: Indices, distances: Reals, label: int, distance: float) -> None:
    """Insert `label` and `distance` into the lists, sorted by distance and then label; discard the last."""
    for i in range(len(labels)):
        if distance < distances[i] or (distance == distances[i] and label < labels[i]):
            labels[i], label = label, labels[i]
            distances[i], distance = distance, distances[i]


@jitable
def _measure_candidates(
    row: tuple[Matrix, int],
    lane_state: tuple[Matrix, Matrix, int],
    candidates: Indices,
    first_center: int,
    centers: Matrix,
    encoded: EncodedCenters,
    out: tuple[Indices, Reals],
) -> None:
    """Insert into `out` those of one row's `candidates` that its shrinking radius does not exclude."""
    (points, row_index), (terms, scores, lane), (labels, distances) = row, lane_state, out
    count = 0
    for position in range(len(candidates)):
        slot = np.uintp(candidates[position])
        center = np.uintp(first_center) + slot
        thresholds = _compute_thresholds(terms, encoded.group_bounds, center // np.uintp(GROUP_SIZE))
        if get_less_mask(broadcast_vector(terms, scores[slot, lane]), thresholds) >> lane & 1:
            scores[slot, lane], candidates[count] = math.inf, center
            count += 1
        if count == ROWS_PER_BLOCK or (count > 0 and position == len(candidates) - 1):
            center_block = get_row_block(candidates, 0, count)
            measured = compute_distances_to_reference(centers, center_block, points, row_index)
            for i in range(count):
                _insert_center(labels, distances, candidates[i], get_lane(measured, i))
            radius = math.sqrt(distances[len(distances) - 1] + encoded.underflow) * encoded.radius_factor
            if radius * radius < terms[ROW_NORM, lane]:
                radius *= 1 - encoded.radius_reduction * (1 - (radius * radius / terms[ROW_NORM, lane]) ** 4)
            terms[RADIUS, lane], count = radius, 0


@cpu_kernel
def search_centers(
    job: Counters,
    points: Matrix,
    index: Indices,
    encoded_rows: tuple[Matrix, Matrix],
    centers: Matrix,
    encoded: EncodedCenters,
    workspace: SearchWorkspace,
    out: tuple[Table, Table],
) -> None:
    """Write the nearest centers of row `index[i]` to row i of `out`: int32 labels and squared distances.

    `encoded_rows` is the output of `encode_blocks` for these rows.
    The caller fills `out` with UNDECIDED and infinity. A row's first label is still UNDECIDED afterwards if
    the row is too large for float32 scores, or has more candidates than the workspace has slots.
    """
    if dispatch_to_workers(job):
        return
    (labels, distances), thread = out, claim_thread_index(job)
    scores = workspace.scores[thread]
    candidates, counts = workspace.candidates[thread], workspace.candidate_counts[thread]
    groups_per_pass, seed_count = workspace.group_minima.shape[1], labels.shape[1] + _EXTRA_SEED_COUNT
    while True:
        block = claim_tasks(job, 1)
        start = block * LANE_COUNT
        if start >= len(index):
            return
        row_count = min(LANE_COUNT, len(index) - start)
        codes, terms = encoded_rows[0][block], encoded_rows[1][block]
        for lane in range(LANE_COUNT):
            is_active = lane < row_count and terms[ROW_NORM, lane] < _MAX_ROW_NORM
            terms[RADIUS, lane] = math.inf if is_active else math.nan  # No score is below a NaN threshold.

        for first_group in range(0, len(encoded.group_bounds), groups_per_pass):
            group_bounds = encoded.group_bounds[first_group : first_group + groups_per_pass]
            group_minima = workspace.group_minima[thread][: len(group_bounds)]
            for group in range(len(group_bounds)):
                minima = broadcast_vector(scores, math.inf)
                for tile in range(group * _TILES_PER_GROUP, (group + 1) * _TILES_PER_GROUP):
                    tile_minima = compute_tile_scores(
                        (codes, terms),
                        (encoded.words, encoded.terms),
                        first_group * _TILES_PER_GROUP + tile,
                        scores[tile * CENTERS_PER_TILE :],
                    )
                    minima = minimum(tile_minima, minima)
                store_vector(group_minima, group, minima)

            for step in range(seed_count + 1):
                if step < seed_count:
                    _select_seeds(scores, group_minima, candidates, counts)
                else:
                    _select_candidates(scores, group_minima, group_bounds, terms, candidates, counts)
                for lane in range(row_count):
                    row = start + lane
                    if counts[lane] > candidates.shape[1]:
                        labels[row, 0], terms[RADIUS, lane] = UNDECIDED, math.nan
                    elif counts[lane]:
                        _measure_candidates(
                            (points, index[row]),
                            (terms, scores, lane),
                            candidates[lane][: counts[lane]],
                            first_group * GROUP_SIZE,
                            centers,
                            encoded,
                            (labels[row], distances[row]),
                        )
