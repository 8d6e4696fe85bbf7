"""SIMD forms of the arithmetic in `kernels/codes.py`, on ROW_MULTIPLE features and with the same results.

Numba's auto-vectorizer takes three times as long on short rows.
"""

from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gpu_birch.kernels.codes import CODE_BITS
from gpu_birch.kernels.cpu.simd import emit_lane_reduction, emit_vector_pointer
from gpu_birch.kernels.lanes import ROW_MULTIPLE, Lanes, emit_broadcast


def _load_features(typing_context: Any, matrix: Any, row: Any, feature: Any, zero: Any) -> Any:
    """Load ROW_MULTIPLE features of `row` from a matrix or code matrix, converted to the type of `zero`."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = emit_vector_pointer(context, builder, matrix, args[0], args[1:3], ROW_MULTIPLE)
        values, vector_type = builder.load(pointer, align=1), context.get_value_type(signature.return_type)
        return builder.sitofp(values, vector_type) if matrix.dtype == types.int16 else values

    return Lanes(zero, ROW_MULTIPLE)(matrix, types.intp, types.intp, zero), emit_ir


def _store_features(typing_context: Any, matrix: Any, row: Any, feature: Any, values: Any) -> Any:
    """Store `values` in `matrix[row]` at `feature`. For a code matrix, round like `round_to_code`."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = emit_vector_pointer(context, builder, matrix, args[0], args[1:3], ROW_MULTIPLE)
        vector, bias = args[3], 1 << CODE_BITS
        if matrix.dtype == types.int16:
            vector = builder.fadd(vector, vector.type([bias + 0.5] * ROW_MULTIPLE))
            limit = vector.type([2.0 * bias - 1] * ROW_MULTIPLE)
            vector = builder.select(builder.fcmp_ordered("<", vector, limit), vector, limit)
            vector = builder.fptosi(vector, ir.VectorType(ir.IntType(32), ROW_MULTIPLE))
            vector = builder.sub(vector, vector.type([bias] * ROW_MULTIPLE))
            vector = builder.trunc(vector, pointer.type.pointee)
        builder.store(vector, pointer, align=1)
        return context.get_dummy_value()

    return types.none(matrix, types.intp, types.intp, values), emit_ir


def _broadcast_value(typing_context: Any, value: Any) -> Any:
    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_broadcast(context, builder, signature.return_type(value, value), [None, *args])

    return Lanes(value, ROW_MULTIPLE)(value), emit_ir


def _multiply_vectors(typing_context: Any, first: Any, second: Any) -> Any:
    return first(first, first), lambda context, builder, signature, args: builder.fmul(*args)


def _emit_maximum(builder: Any, first: Any, second: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", first, second), first, second)


def _update_magnitudes(typing_context: Any, magnitudes: Any, values: Any) -> Any:
    """Return max(magnitudes, |values|)."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector_type = args[1].type
        name = f"llvm.fabs.v{ROW_MULTIPLE}{vector_type.element.intrinsic_name}"
        fabs = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(vector_type, [vector_type]), name
        )
        return _emit_maximum(builder, args[0], builder.call(fabs, [args[1]]))

    return values(values, values), emit_ir


def _find_max_lane(typing_context: Any, values: Any) -> Any:
    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_lane_reduction(builder, args[0], partial(_emit_maximum, builder))

    return values.dtype(values), emit_ir


load_features: Any = intrinsic(_load_features)
store_features: Any = intrinsic(_store_features)
broadcast_value: Any = intrinsic(_broadcast_value)
multiply_vectors: Any = intrinsic(_multiply_vectors)
update_magnitudes: Any = intrinsic(_update_magnitudes)
find_max_lane: Any = intrinsic(_find_max_lane)
