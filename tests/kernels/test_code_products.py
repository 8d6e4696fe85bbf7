"""Every instruction set must give the exact dot products of the codes, up to the encoder's limits."""

import llvmlite.binding as llvm
import numba
import numpy as np
import pytest
from llvmlite import ir

from gpu_birch.host.backends.matrices import allocate_host_matrix
from gpu_birch.kernels.cpu import code_products
from gpu_birch.kernels.cpu.code_products import (
    CENTERS_PER_TILE,
    LANE_COUNT,
    MAX_CODE,
    MAX_HALF_NORM,
    pack_codes,
)
from gpu_birch.kernels.cpu.simd import load_vector, store_vector

EXPECTED_INSTRUCTIONS = {
    "+avx512vnni": ("x86_64", "vpdpbusd"),
    "+avx512bw": ("x86_64", "vpmaddubsw"),
    "+avxvnni": ("x86_64", "vpdpbusd"),
    "+avx2": ("x86_64", "vpmaddubsw"),
    "+dotprod": ("aarch64", "sdot"),
    "": ("aarch64", "mla"),
}


def compile_scorer(isa):
    compute_initial_sums = code_products.create_initial_sums(isa)
    compute_tile_scores = code_products.create_tile_scorer(isa)

    @numba.njit(_nrt=False)
    def compute_scores(values, half_sums, row_data, center_data, scores):
        word_count = center_data[0].shape[2]
        for chunk in range(center_data[0].shape[1]):
            sums = compute_initial_sums(
                load_vector(half_sums, 2 * chunk), load_vector(half_sums, 2 * chunk + 1)
            )
            store_vector(row_data[0], chunk * (1 + word_count), sums)
            for word in range(chunk * word_count, (chunk + 1) * word_count):
                a, b = load_vector(values, 4 * word), load_vector(values, 4 * word + 1)
                c, d = load_vector(values, 4 * word + 2), load_vector(values, 4 * word + 3)
                store_vector(row_data[0], chunk + 1 + word, pack_codes((a, b, c, d)))
        store_vector(scores, CENTERS_PER_TILE, compute_tile_scores(row_data, center_data, 1, scores))

    return compute_scores


def to_block(values):
    block = allocate_host_matrix(len(values), LANE_COUNT, np.float32)
    block[:] = values
    return block


def generate_codes(rng, count, chunk_count, word_count):
    """Return codes [row, chunk, word, half, 2] at the limits. The first rows are parallel or opposite."""
    codes = rng.normal(size=(count, chunk_count, word_count, 2, 2))
    codes[0], codes[1], codes[2:4] = 1, -1, 0
    codes[2, :, 0], codes[3, :, 0] = 1, -1
    codes *= MAX_HALF_NORM / np.sqrt(np.square(codes).sum(axis=(2, 4), keepdims=True))
    return codes.clip(-MAX_CODE, MAX_CODE).astype(np.int8)


@pytest.mark.parametrize("isa", code_products.SUPPORTED_INSTRUCTION_SETS, ids=lambda isa: isa.cpu_feature)
def test_tile_scores_equal_integer_arithmetic(isa):
    compute_scores, rng = compile_scorer(isa), np.random.default_rng(0)
    for layout in (1, 1), (1, 7), (1, 32), (2, 17), (5, 32):
        rows, centers = (generate_codes(rng, count, *layout) for count in (LANE_COUNT, CENTERS_PER_TILE))
        words = np.zeros((2, *layout, CENTERS_PER_TILE), np.int32)
        unsigned = centers.view(np.uint8) + np.uint8(isa.center_offset)
        words[1] = unsigned.reshape(-1).view(np.int32).reshape(-1, *layout).transpose(1, 2, 0)
        row_terms, center_terms = (
            rng.integers(1, 3, (2, LANE_COUNT)),
            rng.integers(-2, 3, (2, CENTERS_PER_TILE, 3)),
        )
        scores = to_block(np.full((CENTERS_PER_TILE + 1, 1), np.nan))
        compute_scores(
            to_block(rows.reshape(LANE_COUNT, -1).T),
            to_block(rows.sum(axis=(2, 4)).reshape(LANE_COUNT, -1).T),
            (to_block(np.zeros((layout[0] * (1 + layout[1]), 1))), to_block(row_terms)),
            (words, center_terms.reshape(-1, 3).astype(np.float32)),
            scores,
        )
        products = centers.reshape(CENTERS_PER_TILE, -1).astype(int) @ rows.reshape(LANE_COUNT, -1).T
        scales, residuals, constants = center_terms[1].T[:, :, None]
        expected = products * scales * row_terms[0] + residuals * row_terms[1] + constants
        np.testing.assert_array_equal(scores, [*expected, expected.min(axis=0)])


@pytest.mark.parametrize("isa", code_products.INSTRUCTION_SETS, ids=lambda isa: isa.cpu_feature)
def test_each_instruction_set_cross_compiles_to_its_instruction(isa):
    architecture, instruction = EXPECTED_INSTRUCTIONS[isa.cpu_feature]
    words, module = ir.VectorType(ir.IntType(32), isa.words_per_register), ir.Module()
    function = ir.Function(module, ir.FunctionType(words, [words] * 3), "multiply_add")
    builder = ir.IRBuilder(function.append_basic_block())
    sums = isa.emit_multiply_add(builder, *function.args)
    builder.ret(isa.emit_widening(builder, sums) if isa.emit_widening else sums)
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    try:
        target = llvm.Target.from_triple(f"{architecture}-unknown-linux-gnu")
    except RuntimeError:
        pytest.skip(f"This build of llvmlite has no {architecture} target.")
    parsed = llvm.parse_assembly(str(module))
    parsed.verify()
    assert instruction in target.create_target_machine(features=isa.cpu_feature).emit_assembly(parsed)
