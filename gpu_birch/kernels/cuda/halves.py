"""Bit-level 16-bit float conversions. As in `lanes.py`, each has a NumPy definition and a PTX lowering."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from gpu_birch.kernels.lanes import register_lowering


def _emit_conversion(builder: Any, result: Any, value: Any, instruction: str, registers: str) -> Any:
    return builder.asm(
        ir.FunctionType(result, [value.type]), f"{instruction} $0, $1;", registers, [value], False
    )


def to_half(value: Any) -> Any:
    """Return the uint16 bits of the float16 nearest to `float32(value)`."""
    return np.float16(np.float32(value)).view(np.uint16)


@register_lowering(to_half, lambda value: types.uint16)
def _emit_to_half(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    value = context.cast(builder, args[0], signature.args[0], types.float32)
    return _emit_conversion(builder, ir.IntType(16), value, "cvt.rn.f16.f32", "=h,f")


def from_half(bits: Any) -> Any:
    """Return the float32 value of the float16 in the low 16 of `bits`."""
    return np.float32(np.uint16(bits & 0xFFFF).view(np.float16))


@register_lowering(from_half, lambda bits: types.float32)
def _emit_from_half(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    bits = context.cast(builder, args[0], signature.args[0], types.uint16)
    return _emit_conversion(builder, ir.FloatType(), bits, "cvt.f32.f16", "=f,h")


def from_bfloat(bits: Any) -> Any:
    """Return the float32 value of bfloat16 `bits`, which are the upper half of a float32."""
    return np.uint32(int(bits) << 16).view(np.float32)


@register_lowering(from_bfloat, lambda bits: types.float32)
def _emit_from_bfloat(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    bits = context.cast(builder, args[0], signature.args[0], types.uint32)
    return builder.bitcast(builder.shl(bits, bits.type(16)), ir.FloatType())
