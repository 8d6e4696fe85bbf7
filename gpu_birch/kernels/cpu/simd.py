"""SIMD intrinsics that only CPU kernels use.

A **block** is an aligned matrix whose rows are one cache line, and one vector, each. **Doubles** are vectors
of ROW_MULTIPLE features in float64. Numba's auto-vectorizer is slow on short rows, and skips loops whose
arrays may alias.
"""

from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gpu_birch.kernels.cpu.memory import CACHE_LINE_BYTES, emit_element_pointer
from gpu_birch.kernels.lanes import (
    ROW_MULTIPLE,
    ROWS_PER_BLOCK,
    Lanes,
    emit_broadcast,
    emit_fma,
    emit_shuffle,
)

_DOUBLES = Lanes(types.float64, ROW_MULTIPLE)


def _get_vector_type(block: Any) -> Lanes:
    return Lanes(block.dtype, 8 * CACHE_LINE_BYTES // block.dtype.bitwidth)


def emit_vector_pointer(
    context: Any, builder: Any, matrix: Any, value: Any, position: Any, count: int
) -> Any:
    """Return a pointer to `count` values of `matrix`, starting at `position` (row, column)."""
    n_columns = builder.extract_value(context.make_array(matrix)(context, builder, value).shape, 1)
    first = emit_element_pointer(
        context, builder, matrix, value, builder.add(builder.mul(position[0], n_columns), position[1])
    )
    return builder.bitcast(first, ir.VectorType(context.get_value_type(matrix.dtype), count).as_pointer())


def _emit_block_row_pointer(context: Any, builder: Any, block: Any, value: Any, row: Any) -> Any:
    data = context.make_array(block)(context, builder, value).data
    return builder.gep(
        builder.bitcast(data, context.get_value_type(_get_vector_type(block)).as_pointer()), [row]
    )


def _load_vector(typing_context: Any, block: Any, row: Any) -> Any:
    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_emit_block_row_pointer(context, builder, block, *args), align=CACHE_LINE_BYTES)

    return _get_vector_type(block)(block, types.intp), emit_ir


def _store_vector(typing_context: Any, block: Any, row: Any, values: Any) -> Any:
    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(
            args[2], _emit_block_row_pointer(context, builder, block, *args[:2]), align=CACHE_LINE_BYTES
        )
        return context.get_dummy_value()

    return types.none(block, types.intp, values), emit_ir


def _broadcast_vector(typing_context: Any, block: Any, value: Any) -> Any:
    return _get_vector_type(block)(block, value), emit_broadcast


def _multiply_add(typing_context: Any, total: Any, first: Any, second: Any) -> Any:
    """Return total + first * second, as a fused multiply-add."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_fma(builder, args[1], args[2], args[0])

    return total(total, total, total), emit_ir


def _emit_transpose(builder: Any, a: Any, b: Any, c: Any, d: Any) -> Iterator[Any]:
    for i in range(ROWS_PER_BLOCK):
        low = i // 2 * 2
        ab, cd = (emit_shuffle(builder, x, y, [low, low + 4, low + 1, low + 5]) for x, y in ((a, b), (c, d)))
        yield emit_shuffle(builder, ab, cd, [i % 2 * 2 + j for j in (0, 1, 4, 5)])


def _store_transposed_block(typing_context: Any, table: Any, rows: Any, column: Any, vectors: Any) -> Any:
    """Set `table[rows[i], column + j] = vectors[j][i]` for i, j in range(4)."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        row_vectors = _emit_transpose(builder, *cgutils.unpack_tuple(builder, args[3]))
        for row, row_vector in zip(cgutils.unpack_tuple(builder, args[1]), row_vectors, strict=True):
            builder.store(
                row_vector,
                emit_vector_pointer(context, builder, table, args[0], (row, args[2]), ROWS_PER_BLOCK),
                align=1,
            )
        return context.get_dummy_value()

    return types.none(table, types.UniTuple(types.intp, ROWS_PER_BLOCK), types.intp, vectors), emit_ir


def _load_column(typing_context: Any, table: Any, rows: Any, column: Any) -> Any:
    """Return `table[rows, column]` for four `rows`."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = ir.Constant(context.get_value_type(signature.return_type), None)
        for i, row in enumerate(cgutils.unpack_tuple(builder, args[1])):
            entry = builder.load(emit_vector_pointer(context, builder, table, args[0], (row, args[2]), 1))
            int32 = ir.IntType(32)
            values = builder.insert_element(values, builder.extract_element(entry, int32(0)), int32(i))
        return values

    return Lanes(table.dtype, ROWS_PER_BLOCK)(
        table, types.UniTuple(types.intp, ROWS_PER_BLOCK), types.intp
    ), emit_ir


def _transpose_rows(
    typing_context: Any, source: Any, rows: Any, feature: Any, block: Any, corner: Any
) -> Any:
    """Write the transpose of `source[rows, feature:feature + 4]` to `block`, at `corner` (row, lane)."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        a, b, c, d = (
            builder.load(
                emit_vector_pointer(context, builder, source, args[0], (row, args[2]), ROWS_PER_BLOCK),
                align=1,
            )
            for row in cgutils.unpack_tuple(builder, args[1])
        )
        block_row, lane = cgutils.unpack_tuple(builder, args[4])
        for i, column in enumerate(_emit_transpose(builder, a, b, c, d)):
            position = builder.add(block_row, block_row.type(i)), lane
            builder.store(
                column,
                emit_vector_pointer(context, builder, block, args[3], position, ROWS_PER_BLOCK),
                align=1,
            )
        return context.get_dummy_value()

    index = types.intp
    return types.none(
        source, types.UniTuple(index, ROWS_PER_BLOCK), index, block, types.UniTuple(index, 2)
    ), emit_ir


def _load_doubles(typing_context: Any, matrix: Any, row: Any, feature: Any) -> Any:
    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = builder.load(
            emit_vector_pointer(context, builder, matrix, args[0], args[1:], ROW_MULTIPLE), align=1
        )
        return builder.fpext(values, context.get_value_type(_DOUBLES))

    return _DOUBLES(matrix, types.intp, types.intp), emit_ir


def _store_doubles(typing_context: Any, matrix: Any, row: Any, feature: Any, values: Any) -> Any:
    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = emit_vector_pointer(context, builder, matrix, args[0], args[1:3], ROW_MULTIPLE)
        builder.store(builder.fptrunc(args[3], pointer.type.pointee), pointer, align=1)
        return context.get_dummy_value()

    return types.none(matrix, types.intp, types.intp, _DOUBLES), emit_ir


def _broadcast_doubles(typing_context: Any, value: Any) -> Any:
    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_broadcast(context, builder, _DOUBLES(value, value), [None, *args])

    return _DOUBLES(value), emit_ir


def _subtract_vectors(typing_context: Any, first: Any, second: Any) -> Any:
    return first(first, first), lambda context, builder, signature, args: builder.fsub(*args)


def emit_lane_reduction(builder: Any, vector: Any, combine: Any) -> Any:
    """Reduce `vector` to a scalar by applying `combine` to its two halves repeatedly."""
    while half := vector.type.count // 2:
        vector = combine(*(emit_shuffle(builder, vector, vector, range(i, i + half)) for i in (0, half)))
    return builder.extract_element(vector, ir.IntType(32)(0))


def _sum_lanes(typing_context: Any, values: Any) -> Any:
    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_lane_reduction(builder, args[0], builder.fadd)

    return values.dtype(values), emit_ir


load_doubles: Any = intrinsic(_load_doubles)
store_doubles: Any = intrinsic(_store_doubles)
broadcast_doubles: Any = intrinsic(_broadcast_doubles)
subtract_vectors: Any = intrinsic(_subtract_vectors)
sum_lanes: Any = intrinsic(_sum_lanes)
load_vector: Any = intrinsic(_load_vector)
store_vector: Any = intrinsic(_store_vector)
broadcast_vector: Any = intrinsic(_broadcast_vector)
multiply_add: Any = intrinsic(_multiply_add)
transpose_rows: Any = intrinsic(_transpose_rows)
store_transposed: Any = intrinsic(_store_transposed_block)
load_column: Any = intrinsic(_load_column)
