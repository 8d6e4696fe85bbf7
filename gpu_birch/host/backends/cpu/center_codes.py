"""Centers as int8 codes: prepares the arguments of the pruned search kernel, and runs it."""

import math
from typing import Any, NamedTuple

import numpy as np

from gpu_birch.host.backends.matrices import allocate_host_matrix, estimate_work, make_row_indices
from gpu_birch.host.runtime import threads
from gpu_birch.kernels.cpu.code_products import (
    CENTERS_PER_TILE,
    CODES_PER_WORD,
    INSTRUCTION_SET,
    LANE_COUNT,
    MAX_WORDS_PER_CHUNK,
)
from gpu_birch.kernels.cpu.encoding import (
    AXES_PER_PANEL,
    CODE_NORM,
    ERROR,
    RESIDUAL,
    ROW_NORM,
    SCALE,
    TERM_COUNT,
    Encoder,
    encode_blocks,
)
from gpu_birch.kernels.cpu.gemm import UNDECIDED
from gpu_birch.kernels.cpu.pruned_search import GROUP_SIZE, EncodedCenters, SearchWorkspace, search_centers

MAX_GROUPS_PER_PASS = 2731  # 65,544 centers, whose scores take 4 MB per thread.
_PRODUCTS_PER_CALL = 1 << 33  # Per-thread limit (about 60 ms); bounds the latency of Ctrl-C.
_ROW_CODE_BYTES = 1 << 18  # The size of the row codes per thread and call; fits in the L2 cache.
_ORIGIN_SAMPLE_SIZE = 64
_ROUNDING = 2.0**-24  # The unit roundoff of float32.
_PAGE_ROWS = 64  # Pads a small block to 4 KB, so that no core prefetches the block of another.


class Relaxation(NamedTuple):
    """Assumptions that make the search approximate. With the defaults, it is exact."""

    residual_cosine: float = 1.0  # The maximum cosine between a row and a center outside the subspace.
    radius_reduction: float = 0.0  # See `EncodedCenters`.


EXACT = Relaxation()


def choose_frame(centers: np.ndarray) -> tuple[np.ndarray, float]:
    """Return an origin near `centers`, and a power of two that scales their offsets into [-1, 1]."""
    sample = np.sort(centers[:: len(centers) // _ORIGIN_SAMPLE_SIZE + 1], axis=0)
    origin = sample[len(sample) // 2].copy()  # The median is robust to outliers.
    max_offset = max((centers.max(axis=0) - origin).max(), (origin - centers.min(axis=0)).max())
    return origin, 2.0 ** -max(math.frexp(max_offset)[1], -1000)


class CenterCodes:
    """The codes of a matrix of centers. `basis` is None, or float64 [axis, feature] with orthonormal rows."""

    def __init__(
        self,
        centers: np.ndarray,
        frame: tuple[np.ndarray, float],
        basis: np.ndarray | None = None,
        relaxation: Relaxation = EXACT,
    ) -> None:
        (center_count, width), precision = centers.shape, np.finfo(centers.dtype)
        self._centers, self._encoder = centers, _create_encoder(frame, basis)
        self.axis_count = width if basis is None else len(basis)
        padded_count = -(-center_count // GROUP_SIZE) * GROUP_SIZE
        layout = self._encoder.chunk_count, self._encoder.words_per_chunk
        thread_count = threads.choose_thread_count(estimate_work(center_count, width, 32))
        # The padding repeats the last center, and gets an infinite score below.
        rows = np.minimum(
            make_row_indices(-(-padded_count // LANE_COUNT) * LANE_COUNT), np.uint32(center_count - 1)
        )
        code_blocks, term_blocks = self._encode_rows(centers, rows, self._allocate_workspace(thread_count))
        words = code_blocks.view(np.int32).reshape(len(code_blocks), layout[0], -1, LANE_COUNT)[:, :, 1:]
        words = np.moveaxis(words, 3, 1).reshape(-1, *layout)[:padded_count]
        words = np.moveaxis(words.reshape(-1, CENTERS_PER_TILE, *layout), 1, 3).copy()
        terms = np.moveaxis(term_blocks, 2, 1).reshape(-1, TERM_COUNT)[:padded_count]
        words.view(np.uint8)[...] += INSTRUCTION_SET.center_offset
        # |â| ≤ |z| + error. ROW_NORM is too small by less than 0.2%.
        norm_bounds = 2.01 * (np.sqrt(terms[:, ROW_NORM]) + terms[:, ERROR])
        group_bounds = [
            bounds.reshape(-1, GROUP_SIZE).max(axis=1) for bounds in (terms[:, ERROR], norm_bounds)
        ]
        terms[center_count:, CODE_NORM] = np.inf
        factors = np.array([-2, -2 * relaxation.residual_cosine, 1], np.float32)
        self._encoded = EncodedCenters(
            words,
            terms.take([SCALE, RESIDUAL, CODE_NORM], axis=1) * factors,
            np.column_stack(group_bounds),
            (width + 20) * float(precision.tiny),
            (1 + (width + 20) * float(precision.eps)) * self._encoder.scale,
            relaxation.radius_reduction,
        )

    def search_rows(
        self, points: np.ndarray, rows: np.ndarray, count: int, max_candidates: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return int32 labels and squared distances [row, count] of the nearest centers of `points[rows]`.

        The first label is UNDECIDED if the bounds leave a row more than `max_candidates` further centers.
        """
        (center_count, width), shape = self._centers.shape, (len(rows), count)
        labels, distances = np.full(shape, UNDECIDED, np.int32), np.full(shape, np.inf, points.dtype)
        work = estimate_work(len(rows), self.axis_count, center_count // 4)
        thread_count = min(threads.choose_thread_count(work), len(rows) // LANE_COUNT + 1)
        group_count = min(len(self._encoded.group_bounds), MAX_GROUPS_PER_PASS)
        search_workspace = SearchWorkspace(
            _allocate_blocks(thread_count, group_count * GROUP_SIZE, np.empty),
            _allocate_blocks(thread_count, group_count, np.empty),
            np.empty(
                (thread_count, LANE_COUNT, min(max(max_candidates, 1), group_count * GROUP_SIZE)), np.int32
            ),
            np.empty((thread_count, _PAGE_ROWS * LANE_COUNT), np.int32),
        )
        encoder_workspace, code_count = (
            self._allocate_workspace(thread_count),
            LANE_COUNT * (self.axis_count + 24),
        )
        max_blocks = min(
            _PRODUCTS_PER_CALL // (code_count * (center_count + width)), _ROW_CODE_BYTES // code_count
        )
        batch_size = LANE_COUNT * (max_blocks + 1) * thread_count
        for part in (slice(start, start + batch_size) for start in range(0, len(rows), batch_size)):
            encoded_rows = self._encode_rows(points, rows[part], encoder_workspace)
            arguments = points, rows[part], encoded_rows, self._centers, self._encoded, search_workspace
            threads.run_kernel(search_centers, thread_count, *arguments, (labels[part], distances[part]))
        return labels, distances

    def _encode_rows(
        self, points: np.ndarray, rows: np.ndarray, workspace: tuple[np.ndarray, ...]
    ) -> tuple[np.ndarray, ...]:
        """Return the codes and the terms of `points[rows]`, as float32 [row // 16, block row, lane]."""
        row_counts = self._encoder.chunk_count * (1 + self._encoder.words_per_chunk), TERM_COUNT
        out = tuple(
            _allocate_blocks(-(-len(rows) // LANE_COUNT), row_count, np.empty) for row_count in row_counts
        )
        threads.run_kernel(encode_blocks, len(workspace[0]), points, rows, self._encoder, workspace, out)
        return out

    def _allocate_workspace(self, thread_count: int) -> tuple[np.ndarray, ...]:
        """Return the `workspace` of `encode_blocks`."""
        width = self._centers.shape[1]
        code_count = CODES_PER_WORD * self._encoder.chunk_count * self._encoder.words_per_chunk
        return (
            _allocate_blocks(thread_count, width, np.zeros).reshape(thread_count, LANE_COUNT, width),
            _allocate_blocks(thread_count, max(width, code_count) + _PAGE_ROWS, np.zeros),
            _allocate_blocks(thread_count, code_count + _PAGE_ROWS, np.zeros),
        )


def _allocate_blocks(block_count: int, row_count: int, allocate: Any) -> np.ndarray:
    blocks = allocate_host_matrix(block_count * row_count, LANE_COUNT, np.float32, allocate)
    return blocks.reshape(block_count, row_count, LANE_COUNT)


def _create_encoder(frame: tuple[np.ndarray, float], basis: np.ndarray | None) -> Encoder:
    width = len(frame[0])
    axis_count, sum_error = width if basis is None else len(basis), 2 * (width + 32) * _ROUNDING
    chunk_count = -(-axis_count // (CODES_PER_WORD * MAX_WORDS_PER_CHUNK))
    layout = chunk_count, -(-axis_count // (CODES_PER_WORD * chunk_count))
    if basis is None:  # Only centering and the quantization error itself are rounded.
        no_panels = np.empty((0, width, AXES_PER_PANEL), np.float32)
        return Encoder(*frame, no_panels, *layout, 4 * _ROUNDING, 0.0, sum_error)
    axes = np.zeros((-(-axis_count // AXES_PER_PANEL) * AXES_PER_PANEL, width), np.float32)
    axes[:axis_count] = basis
    panels = axes.reshape(-1, AXES_PER_PANEL, width).transpose(0, 2, 1).copy()
    # Each coordinate is a sum of `width` products with a unit vector, and both operands were rounded.
    projection_error = (width + 8) * _ROUNDING * math.sqrt(axis_count)
    return Encoder(*frame, panels, *layout, projection_error, 2.1 * projection_error + sum_error, sum_error)
