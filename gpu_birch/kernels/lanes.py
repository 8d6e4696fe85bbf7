"""SIMD vectors as a Numba type, with the primitives that `tile.py` uses.

Numba's auto-vectorizer chooses a different summation order for every loop. With explicit lanes, a distance is
bit-identical in every tile, on every CPU with fused multiply-add (FMA), and on the GPU. A CPU without FMA
rounds twice, so its results differ. A CPU holds a vector in SIMD registers, a GPU thread in scalar registers.

Each primitive is a NumPy reference implementation, which also runs in the CUDA simulator, followed by its
LLVM lowering. A **step** is the range of features that one load reads from each row.
"""

from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from gpu_birch.kernels.compile import ROWS_PER_REGISTER

ROWS_PER_BLOCK = 4  # The number of rows that a tile processes together.
STEP_BYTES = 32  # The bytes loaded from each row per step.
ALIGNMENT = 16  # The required alignment of a matrix, in bytes.
ROW_MULTIPLE = 8  # Matrices are zero-padded to a multiple of this many columns.

_I32 = ir.IntType(32)


class Lanes(types.Type):
    def __init__(self, dtype: Any, count: int) -> None:
        self.dtype, self.count = dtype, count
        super().__init__(f"Lanes({dtype}, {count})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        element = manager.lookup(lanes.dtype).get_value_type()
        super().__init__(manager, lanes, ir.VectorType(element, lanes.count))


class Steps(types.Type):
    """One step of features from each of four rows, as an array of SIMD registers."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Steps({dtype})")


@register_model(Steps)
class _StepsModel(models.PrimitiveModel):
    def __init__(self, manager: Any, steps: Steps) -> None:
        register = ir.VectorType(
            manager.lookup(steps.dtype).get_value_type(), ROWS_PER_REGISTER * _get_step_size(steps)
        )
        super().__init__(manager, steps, ir.ArrayType(register, ROWS_PER_BLOCK // ROWS_PER_REGISTER))


def register_lowering(function: Any, typer: Callable[..., Any]) -> Callable[[Any], Any]:
    """Decorator: register the LLVM lowering of `function`, whose return type `typer` computes."""
    type_callable(function)(lambda context: typer)
    return lower_builtin(function, types.VarArg(types.Any))


def _get_step_size(matrix: Any) -> int:
    return STEP_BYTES * 8 // matrix.dtype.bitwidth


def emit_shuffle(builder: Any, first: Any, second: Any, positions: Sequence[int]) -> Any:
    mask = ir.Constant(ir.VectorType(_I32, len(positions)), list(positions))
    return builder.shuffle_vector(first, second, mask)


def get_step_size(matrix: Any) -> Any:
    """Return the number of features per load."""
    return STEP_BYTES // matrix.dtype.itemsize


@register_lowering(get_step_size, lambda matrix: types.intp)
def _emit_step_size(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return context.get_constant(types.intp, _get_step_size(signature.args[0]))


def make_accumulators(matrix: Any) -> Any:
    """Return zeroed accumulators of shape [4, step]."""
    return np.zeros((ROWS_PER_BLOCK, get_step_size(matrix)), matrix.dtype)


@register_lowering(make_accumulators, lambda matrix: Steps(matrix.dtype))
def _emit_zero_sums(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return ir.Constant(context.get_value_type(signature.return_type), None)


def load_step(matrix: Any, rows: Any, feature: Any) -> Any:
    """Return `matrix[rows, feature:feature + step]` for four `rows`. The matrix must be aligned."""
    return np.array([[matrix[row, feature + i] for i in range(get_step_size(matrix))] for row in rows])


def _emit_row_addresses(context: Any, builder: Any, signature: Any, args: Any) -> list[Any]:
    """Return a pointer to each row's step, for the arguments (matrix, rows, feature, ...)."""
    matrix_type, rows_type, feature_type = signature.args[:3]
    matrix = context.make_array(matrix_type)(context, builder, args[0])
    feature = context.cast(builder, args[2], feature_type, types.intp)
    n_columns = builder.extract_value(matrix.shape, 1)
    pointer = ir.VectorType(
        context.get_value_type(matrix_type.dtype), _get_step_size(matrix_type)
    ).as_pointer()
    addresses = []
    for row, row_type in zip(cgutils.unpack_tuple(builder, args[1]), rows_type, strict=True):
        start = builder.gep(
            matrix.data, [builder.mul(context.cast(builder, row, row_type, types.intp), n_columns)]
        )
        addresses.append(builder.bitcast(builder.gep(start, [feature]), pointer))
    return addresses


def _emit_row_vectors(builder: Any, values: Any) -> list[Any]:
    registers, size = cgutils.unpack_tuple(builder, values), values.type.element.count // ROWS_PER_REGISTER
    spans = [range(row * size, (row + 1) * size) for row in range(ROWS_PER_REGISTER)]
    return [emit_shuffle(builder, register, register, span) for register in registers for span in spans]


@register_lowering(load_step, lambda matrix, rows, feature: Steps(matrix.dtype))
def _emit_load(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    vectors = [
        builder.load(address, align=ALIGNMENT)
        for address in _emit_row_addresses(context, builder, signature, args)
    ]
    if ROWS_PER_REGISTER == 2:
        vectors = [
            emit_shuffle(builder, a, b, range(2 * a.type.count)) for a, b in (vectors[:2], vectors[2:])
        ]
    return cgutils.pack_array(builder, vectors)


def store_step(matrix: Any, rows: Any, feature: Any, values: Any) -> None:
    """Write `values` [4, step] to `matrix[rows, feature:feature + step]`."""
    matrix[list(rows), feature : feature + get_step_size(matrix)] = values


@register_lowering(store_step, lambda matrix, rows, feature, values: types.none)
def _emit_store(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    addresses = _emit_row_addresses(context, builder, signature, args)
    for vector, address in zip(_emit_row_vectors(builder, args[3]), addresses, strict=True):
        builder.store(vector, address, align=ALIGNMENT)
    return context.get_dummy_value()


def add_squared_difference(sums: Any, first: Any, second: Any) -> Any:
    """Return sums + (first - second)², with a fused multiply-add."""
    return (sums + np.square((first - second).astype(np.longdouble))).astype(sums.dtype)


def emit_fma(builder: Any, *operands: Any) -> Any:
    value_type = operands[0].type
    is_vector = isinstance(value_type, ir.VectorType)
    name = (
        f"v{value_type.count}{value_type.element.intrinsic_name}" if is_vector else value_type.intrinsic_name
    )
    signature = ir.FunctionType(value_type, [value_type] * 3)
    return builder.call(
        cgutils.get_or_insert_function(builder.module, signature, f"llvm.fmuladd.{name}"), operands
    )


@register_lowering(add_squared_difference, lambda sums, first, second: sums)
def _emit_add_squared_difference(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    results = []
    for sums, first, second in zip(
        *(cgutils.unpack_tuple(builder, argument) for argument in args), strict=True
    ):
        difference = builder.fsub(first, second)
        results.append(emit_fma(builder, difference, difference, sums))
    return cgutils.pack_array(builder, results)


def add_product(total: Any, first: Any, second: Any) -> Any:
    """Return total + first * second for float64 scalars, as a fused multiply-add on every device."""
    if not np.isfinite(unfused := total + first * second):
        return unfused
    return float(Fraction(float(total)) + Fraction(float(first)) * Fraction(float(second)))


@register_lowering(add_product, lambda total, first, second: types.float64)
def _emit_add_product(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    total, first, second = (
        context.cast(builder, *pair, types.float64) for pair in zip(args, signature.args, strict=True)
    )
    return emit_fma(builder, first, second, total)


def reduce_accumulators(sums: Any) -> Any:
    """Reduce `sums` [4, step] to [4]: sum each half of a row pairwise, then add the two halves."""
    halves = sums.reshape(ROWS_PER_BLOCK, 2, -1)
    while (count := halves.shape[2] // 2) > 0:
        halves = halves[:, :, :count] + halves[:, :, count:]
    return halves[:, 0, 0] + halves[:, 1, 0]


@register_lowering(reduce_accumulators, lambda sums: Lanes(sums.dtype, ROWS_PER_BLOCK))
def _emit_row_sums(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    def emit_shuffled_sum(a: Any, b: Any, first: list[int], stride: int) -> Any:
        return builder.fadd(
            emit_shuffle(builder, a, b, first), emit_shuffle(builder, a, b, [i + stride for i in first])
        )

    # Transpose within 128-bit halves, where CPU shuffles are fastest.
    a, b, c, d = _emit_row_vectors(builder, args[0])
    if a.type.count == 4:
        ab, cd = (emit_shuffled_sum(x, y, [0, 4, 2, 6], 1) for x, y in ((a, b), (c, d)))
        return emit_shuffled_sum(ab, cd, [0, 1, 4, 5], 2)
    ab, cd = (emit_shuffled_sum(x, y, [0, 8, 1, 9, 4, 12, 5, 13], 2) for x, y in ((a, b), (c, d)))
    abcd = emit_shuffled_sum(ab, cd, [0, 1, 8, 9, 4, 5, 12, 13], 2)
    return emit_shuffled_sum(abcd, abcd, [0, 1, 2, 3], 4)


def broadcast_lanes(matrix: Any, value: Any) -> Any:
    """Return a vector of four copies of `value`, in the dtype of `matrix`."""
    return np.full(ROWS_PER_BLOCK, value, matrix.dtype)


@register_lowering(broadcast_lanes, lambda matrix, value: Lanes(matrix.dtype, ROWS_PER_BLOCK))
def emit_broadcast(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    value = context.cast(builder, args[1], signature.args[1], signature.return_type.dtype)
    zero_vector = ir.Constant(context.get_value_type(signature.return_type), None)
    return emit_shuffle(
        builder,
        builder.insert_element(zero_vector, value, _I32(0)),
        zero_vector,
        [0] * signature.return_type.count,
    )


def select_where_less(left: Any, right: Any, if_less: Any, otherwise: Any) -> Any:
    return np.where(left < right, if_less, otherwise)


@register_lowering(select_where_less, lambda left, right, if_less, otherwise: if_less)
def _emit_select_where_less(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", args[0], args[1]), args[2], args[3])


def get_lane(values: Any, index: Any) -> Any:
    return values[index]


@register_lowering(get_lane, lambda values, index: values.dtype)
def _emit_get_lane(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.extract_element(args[0], context.cast(builder, args[1], signature.args[1], types.int32))
