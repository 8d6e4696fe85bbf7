"""Dot products of int8 codes, with the fastest instruction that the CPU has.

A **word** is four consecutive codes in 32 bits. A vector holds one word of each of 16 rows, and a center's
word is broadcast. Integer sums are exact, so every instruction set gives the same result.

Without a dot-product instruction, products accumulate in the two 16-bit halves of a word, which doubles the
throughput. Sums may wrap around, but the final value must fit. The encoder ensures that: within one **chunk**
of words, the codes of each half have a norm of at most MAX_HALF_NORM.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gpu_birch.kernels.compile import CPU_FEATURES, WIDE_REGISTERS
from gpu_birch.kernels.cpu.memory import CACHE_LINE_BYTES
from gpu_birch.kernels.cpu.vector_math import emit_call, emit_minimum
from gpu_birch.kernels.lanes import Lanes, emit_fma, emit_shuffle

LANE_COUNT = 16
CODES_PER_WORD = 4
MAX_WORDS_PER_CHUNK = 32
MAX_CODE = 90  # vpmaddubsw saturates unless 2 * (2 * MAX_CODE) * MAX_CODE < 2**15.
MAX_HALF_NORM = 181  # MAX_HALF_NORM**2 < 2**15
CENTERS_PER_TILE = 12 if WIDE_REGISTERS else 6  # The accumulators occupy 12 x86 or 24 Arm registers.

_I8, _I16, _I32 = ir.IntType(8), ir.IntType(16), ir.IntType(32)
_WORDS, _FLOATS = ir.VectorType(_I32, LANE_COUNT), ir.VectorType(ir.FloatType(), LANE_COUNT)


def _emit_cast(builder: Any, words: Any, element: Any) -> Any:
    return builder.bitcast(words, ir.VectorType(element, words.type.count * 32 // element.width))


def _emit_add_halves(builder: Any, sums: Any, products: Any) -> Any:
    return builder.bitcast(builder.add(_emit_cast(builder, sums, _I16), products), sums.type)


def _emit_portable_products(builder: Any, sums: Any, centers: Any, rows: Any) -> Any:
    centers, rows = _emit_cast(builder, centers, _I16), _emit_cast(builder, rows, _I16)
    eight = rows.type([8] * rows.type.count)
    odd = builder.mul(builder.ashr(centers, eight), builder.ashr(rows, eight))
    even = builder.mul(*(builder.ashr(builder.shl(codes, eight), eight) for codes in (centers, rows)))
    return _emit_add_halves(builder, sums, builder.add(odd, even))


def _emit_pmaddubsw(builder: Any, sums: Any, centers: Any, rows: Any) -> Any:
    name = "llvm.x86.avx2.pmadd.ub.sw" if sums.type.count == 8 else "llvm.x86.avx512.pmaddubs.w.512"
    operands = _emit_cast(builder, centers, _I8), _emit_cast(builder, rows, _I8)
    return _emit_add_halves(
        builder, sums, emit_call(builder, name, ir.VectorType(_I16, 2 * sums.type.count), *operands)
    )


def _emit_portable_widening(builder: Any, sums: Any) -> Any:
    sixteen = sums.type([16] * sums.type.count)
    return builder.add(builder.ashr(sums, sixteen), builder.ashr(builder.shl(sums, sixteen), sixteen))


def _emit_pmaddwd(builder: Any, sums: Any) -> Any:
    name = "llvm.x86.avx2.pmadd.wd" if sums.type.count == 8 else "llvm.x86.avx512.pmaddw.d.512"
    halves = _emit_cast(builder, sums, _I16)
    return emit_call(builder, name, sums.type, halves, halves.type([1] * halves.type.count))


def _emit_vpdpbusd(builder: Any, sums: Any, centers: Any, rows: Any) -> Any:
    # LLVM 22 changed the operands to byte vectors, and upgrades this older declaration when it parses it.
    return emit_call(
        builder, f"llvm.x86.avx512.vpdpbusd.{32 * sums.type.count}", sums.type, sums, centers, rows
    )


def _emit_sdot(builder: Any, sums: Any, centers: Any, rows: Any) -> Any:
    operands = _emit_cast(builder, centers, _I8), _emit_cast(builder, rows, _I8)
    return emit_call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", sums.type, sums, *operands)


class InstructionSet(NamedTuple):
    cpu_feature: str
    emit_multiply_add: Callable[..., Any]  # (builder, sums, centers, rows), all vectors of words
    emit_widening: Callable[..., Any] | None  # adds the two 16-bit sums of each word, if they are 16-bit
    words_per_register: int
    center_offset: int  # added to the centers' codes where the instruction takes them as unsigned


# The instruction sets, in order of preference.
INSTRUCTION_SETS = (
    InstructionSet("+avx512vnni", _emit_vpdpbusd, None, 16, MAX_CODE),
    InstructionSet("+avx512bw", _emit_pmaddubsw, _emit_pmaddwd, 16, MAX_CODE),
    InstructionSet("+avxvnni", _emit_vpdpbusd, None, 8, MAX_CODE),
    InstructionSet("+avx2", _emit_pmaddubsw, _emit_pmaddwd, 8, MAX_CODE),
    InstructionSet("+dotprod", _emit_sdot, None, 4, 0),
    InstructionSet("", _emit_portable_products, _emit_portable_widening, 4, 0),
)
SUPPORTED_INSTRUCTION_SETS = [each for each in INSTRUCTION_SETS if each.cpu_feature in {*CPU_FEATURES, ""}]
INSTRUCTION_SET = SUPPORTED_INSTRUCTION_SETS[0]


def _emit_splat(builder: Any, value: Any, count: int) -> Any:
    vector = builder.insert_element(ir.VectorType(value.type, count)(None), value, _I32(0))
    return emit_shuffle(builder, vector, vector, [0] * count)


def _emit_concatenation(builder: Any, vectors: list[Any]) -> Any:
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [emit_shuffle(builder, a, b, range(2 * a.type.count)) for a, b in pairs]
    return vectors[0]


def _emit_pointer(builder: Any, array: Any, index: Any, value_type: Any, offset: int = 0) -> Any:
    """Return a pointer to entry `index + offset` of `array`, viewed as a flat array of `value_type`."""
    first = builder.gep(builder.bitcast(array.data, value_type.as_pointer()), [index])
    return builder.gep(first, [cgutils.intp_t(offset)])


def _emit_chunk_products(
    builder: Any, isa: InstructionSet, rows: Any, centers: Any, tile: Any, chunk: Any
) -> list[Any]:
    """Return one int32 vector per center of `tile`: its dot products with the 16 rows, over one chunk."""
    register_type = ir.VectorType(_I32, isa.words_per_register)
    register_count = LANE_COUNT // isa.words_per_register
    _, chunk_count, word_count, _ = cgutils.unpack_tuple(builder, centers.shape)

    def emit_row_registers(block_row: Any) -> list[Any]:
        first = builder.mul(block_row, block_row.type(register_count))
        pointers = (_emit_pointer(builder, rows, first, register_type, i) for i in range(register_count))
        return [builder.load(pointer, align=4 * isa.words_per_register) for pointer in pointers]

    initial_row = builder.mul(chunk, builder.add(word_count, chunk.type(1)))
    first_word = builder.mul(builder.add(builder.mul(tile, chunk_count), chunk), word_count)
    initial_sums = emit_row_registers(initial_row)
    sums = [
        [cgutils.alloca_once_value(builder, each) for each in initial_sums] for _ in range(CENTERS_PER_TILE)
    ]
    builder.assume(builder.icmp_signed(">", word_count, chunk.type(0)))
    with cgutils.for_range(builder, word_count) as loop:
        row_words = emit_row_registers(builder.add(builder.add(initial_row, chunk.type(1)), loop.index))
        first = builder.mul(builder.add(first_word, loop.index), chunk.type(CENTERS_PER_TILE))
        for center, pointers in enumerate(sums):
            word = builder.load(_emit_pointer(builder, centers, first, _I32, center))
            center_words = _emit_splat(builder, word, isa.words_per_register)
            for pointer, words in zip(pointers, row_words, strict=True):
                builder.store(
                    isa.emit_multiply_add(builder, builder.load(pointer), center_words, words), pointer
                )
    results = [[builder.load(pointer) for pointer in pointers] for pointers in sums]
    if isa.emit_widening:
        results = [[isa.emit_widening(builder, each) for each in registers] for registers in results]
    return [_emit_concatenation(builder, registers) for registers in results]


def create_tile_scorer(isa: InstructionSet) -> Any:
    """Return the intrinsic `compute_tile_scores` for `isa`."""

    def compute_tile_scores(typing_context: Any, row_data: Any, center_data: Any, tile: Any, out: Any) -> Any:
        """Write the scores of the centers of `tile` to the first rows of `out`, and return their minimum.

        `row_data` is two blocks: the codes, and the terms (scale, residual). Each chunk of codes starts with
        the row from `compute_initial_sums`. `center_data` is the words, int32 [tile, chunk, word, center],
        and the terms, float32 [center, (scale, residual, constant)]. A score is
        constant + residual·residual + scale·scale·(dot product).
        """

        def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            values = *cgutils.unpack_tuple(builder, args[0]), *cgutils.unpack_tuple(builder, args[1]), args[3]
            rows, row_terms, centers, center_terms, scores = (
                context.make_array(array_type)(context, builder, value)
                for array_type, value in zip((*row_data, *center_data, out), values, strict=True)
            )
            zero, first_term = cgutils.intp_t(0), builder.mul(args[2], cgutils.intp_t(3 * CENTERS_PER_TILE))

            def emit_score_pointer(center: int, value_type: Any) -> Any:
                return _emit_pointer(builder, scores, zero, value_type, center)

            # `out` holds the integer sums of the earlier chunks. The last chunk's stay in registers.
            last_chunk = builder.sub(builder.extract_value(centers.shape, 1), cgutils.intp_t(1))
            has_earlier_chunks = cgutils.is_true(builder, last_chunk)
            with builder.if_then(has_earlier_chunks):
                for center in range(CENTERS_PER_TILE):
                    builder.store(_WORDS(None), emit_score_pointer(center, _WORDS), align=CACHE_LINE_BYTES)
            with cgutils.for_range(builder, last_chunk) as loop:
                for center, dot in enumerate(
                    _emit_chunk_products(builder, isa, rows, centers, args[2], loop.index)
                ):
                    pointer = emit_score_pointer(center, _WORDS)
                    total = builder.add(builder.load(pointer, align=CACHE_LINE_BYTES), dot)
                    builder.store(total, pointer, align=CACHE_LINE_BYTES)
            dots = _emit_chunk_products(builder, isa, rows, centers, args[2], last_chunk)
            dots = [cgutils.alloca_once_value(builder, dot) for dot in dots]
            with builder.if_then(has_earlier_chunks):
                for center, pointer in enumerate(dots):
                    earlier = builder.load(emit_score_pointer(center, _WORDS), align=CACHE_LINE_BYTES)
                    builder.store(builder.add(builder.load(pointer), earlier), pointer)
            min_scores = None
            for center, dot in enumerate(dots):
                row_scales, row_residuals = (
                    builder.load(_emit_pointer(builder, row_terms, zero, _FLOATS, i), align=CACHE_LINE_BYTES)
                    for i in range(2)
                )
                scale, residual, constant = (
                    _emit_splat(builder, builder.load(pointer), LANE_COUNT)
                    for i in range(3)
                    for pointer in [
                        _emit_pointer(builder, center_terms, first_term, _FLOATS.element, 3 * center + i)
                    ]
                )
                product = builder.fmul(builder.sitofp(builder.load(dot), _FLOATS), scale)
                score = emit_fma(
                    builder, product, row_scales, emit_fma(builder, residual, row_residuals, constant)
                )
                builder.store(score, emit_score_pointer(center, _FLOATS), align=CACHE_LINE_BYTES)
                min_scores = emit_minimum(builder, score, min_scores) if center else score
            return min_scores

        return Lanes(types.float32, LANE_COUNT)(row_data, center_data, types.intp, out), emit_ir

    return intrinsic(compute_tile_scores)


def create_initial_sums(isa: InstructionSet) -> Any:
    """Return the intrinsic `compute_initial_sums` for `isa`."""

    def compute_initial_sums(typing_context: Any, low_sums: Any, high_sums: Any) -> Any:
        """Return the words that cancel `center_offset`, from the sums of a chunk's codes in each half."""

        def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            factor = _WORDS([-isa.center_offset] * LANE_COUNT)
            low, high = (builder.mul(builder.fptosi(sums, _WORDS), factor) for sums in args)
            words = _emit_packed_words(builder, [low, high]) if isa.emit_widening else builder.add(low, high)
            return builder.bitcast(words, _FLOATS)

        return low_sums(low_sums, high_sums), emit_ir

    return intrinsic(compute_initial_sums)


def _emit_packed_words(builder: Any, fields: list[Any]) -> Any:
    """Return words that hold the low bits of each int32 vector in `fields`, the first at bit 0."""
    bit_count, words = 32 // len(fields), _WORDS(None)
    for i, field in enumerate(fields):
        low_bits = builder.and_(field, _WORDS([(1 << bit_count) - 1] * LANE_COUNT))
        words = builder.or_(words, builder.shl(low_bits, _WORDS([i * bit_count] * LANE_COUNT)))
    return words


def _pack_codes(typing_context: Any, codes: Any) -> Any:
    """Pack four vectors of integer-valued floats into words, typed as float32 to be stored in a block."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        fields = [builder.fptosi(vector, _WORDS) for vector in cgutils.unpack_tuple(builder, args[0])]
        return builder.bitcast(_emit_packed_words(builder, fields), _FLOATS)

    return codes.dtype(codes), emit_ir


pack_codes: Any = intrinsic(_pack_codes)
compute_initial_sums: Any = create_initial_sums(INSTRUCTION_SET)
compute_tile_scores: Any = create_tile_scorer(INSTRUCTION_SET)
