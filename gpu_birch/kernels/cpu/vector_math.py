"""Elementwise arithmetic on SIMD vectors. Importing this module defines +, -, * and / for `Lanes`.

The right operand of an operator, `minimum` or `maximum` may be a scalar, which is broadcast.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic, lower_builtin, type_callable

from gpu_birch.kernels.lanes import Lanes, emit_broadcast

count_trailing_zeros: Any = trailing_zeros


def emit_call(builder: Any, name: str, result_type: Any, *operands: Any) -> Any:
    """Emit a call of the LLVM intrinsic `name`."""
    function_type = ir.FunctionType(result_type, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), operands)


def emit_minimum(builder: Any, first: Any, second: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", first, second), first, second)


def _emit_maximum(builder: Any, first: Any, second: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", first, second), first, second)


def _register_binary_operator(function: Any, emit_operation: Callable[..., Any]) -> None:
    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        is_vector = isinstance(signature.args[1], Lanes)
        return emit_operation(
            builder, args[0], args[1] if is_vector else emit_broadcast(context, builder, signature, args)
        )

    type_callable(function)(lambda context: lambda first, second: first if isinstance(first, Lanes) else None)
    lower_builtin(function, Lanes, types.Any)(emit_ir)


def _create_unary_intrinsic(name: str) -> Any:
    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector_type = args[0].type
        suffix = f"v{vector_type.count}{vector_type.element.intrinsic_name}"
        return emit_call(builder, f"llvm.{name}.{suffix}", vector_type, *args)

    return intrinsic(lambda typing_context, values: (values(values), emit_ir))


def minimum(first: Any, second: Any) -> Any:
    """Return the elementwise minimum, or `second` where either operand is NaN. Compiled code only."""


def maximum(first: Any, second: Any) -> Any:
    """Return the elementwise maximum, or `second` where either operand is NaN. Compiled code only."""


def _get_less_mask(typing_context: Any, left: Any, right: Any) -> Any:
    """Return an integer whose bit i is set if `left[i] < right[i]`."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_ordered("<", *args), ir.IntType(left.count))
        return builder.zext(bits, cgutils.intp_t)

    return types.intp(left, right), emit_ir


_register_binary_operator(operator.add, ir.IRBuilder.fadd)
_register_binary_operator(operator.sub, ir.IRBuilder.fsub)
_register_binary_operator(operator.mul, ir.IRBuilder.fmul)
_register_binary_operator(operator.truediv, ir.IRBuilder.fdiv)
_register_binary_operator(minimum, emit_minimum)
_register_binary_operator(maximum, _emit_maximum)

sqrt: Any = _create_unary_intrinsic("sqrt")
rint: Any = _create_unary_intrinsic("rint")
get_less_mask: Any = intrinsic(_get_less_mask)
