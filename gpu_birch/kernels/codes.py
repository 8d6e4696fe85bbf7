"""The 16-bit encoding of a sampled row. `cpu/code_vectors.py` has SIMD forms of the per-feature arithmetic.

A row is stored as its offset from the reference of its CF. A **code matrix** is int16 [row, n_columns + 1]:
the last column holds an exponent e, and the offset is the other columns times 2^e. The error is thus relative
to the row's own offset, whatever the magnitude of the data or of other rows. Products with 2^e are exact, so
codes are identical with and without fused multiply-add.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from gpu_birch.kernels.arrays import Matrix
from gpu_birch.kernels.compile import jitable
from gpu_birch.kernels.lanes import register_lowering

CODE_BITS = 15  # The bits per code, excluding the sign.
_MAX_SCALE_FACTOR = 1.5  # Sampled rows with a much lower variance than their CF do not represent it.


def get_exponent(value: Any) -> Any:
    """Return floor(log2(|value|)) as int32; for zero or a subnormal, the minimum normal exponent minus 1."""
    limits = np.finfo(value.dtype)
    return np.int32(np.frexp(value)[1] - 1 if abs(value) >= limits.tiny else limits.minexp - 1)


@register_lowering(get_exponent, lambda value: types.int32)
def _emit_get_exponent(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    limits, int32 = np.finfo(signature.args[0].name), ir.IntType(32)
    bits = builder.bitcast(args[0], ir.IntType(limits.bits))
    biased = builder.trunc(builder.lshr(bits, bits.type(limits.nmant)), int32)
    return builder.add(builder.and_(biased, int32(2 * limits.maxexp - 1)), int32(limits.minexp - 1))


def compute_power_of_two(matrix: Any, exponent: Any) -> Any:
    """Return 2^exponent in the dtype of `matrix`, in which it must be a normal number."""
    return matrix.dtype.type(math.ldexp(1.0, int(exponent)))


@register_lowering(compute_power_of_two, lambda matrix, exponent: matrix.dtype)
def _emit_power_of_two(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    limits = np.finfo(signature.return_type.name)
    exponent = context.cast(builder, args[1], signature.args[1], types.Integer.from_bitwidth(limits.bits))
    biased = builder.sub(exponent, exponent.type(limits.minexp - 1))
    bits = builder.shl(biased, biased.type(limits.nmant))
    return builder.bitcast(bits, context.get_value_type(signature.return_type))


@jitable
def get_step(matrix: Matrix, codes: Matrix, row: int) -> Any:
    """Return the quantization step of `codes[row]`, in the dtype of `matrix`."""
    return compute_power_of_two(matrix, codes[row, codes.shape[1] - 1])


@jitable
def compute_offset(code: Any, step: Any, old_reference: Any, new_reference: Any) -> Any:
    """Return one feature's offset from `new_reference`, given its `code` relative to `old_reference`."""
    return np.float32(code) * step + (old_reference - new_reference)


@jitable
def choose_exponent(max_exponent: Any, zero: Any) -> Any:
    """Return the exponent of a row whose largest offset has `max_exponent`. `zero` has the working dtype."""
    return max(max_exponent + 1 - CODE_BITS, get_exponent(zero) + 1)


@jitable
def round_to_code(value: Any) -> Any:
    """Return the int16 nearest to `value`, which must be within ±2^CODE_BITS."""
    bias = 1 << CODE_BITS  # Truncation rounds down only for positive values.
    return np.int16(np.int32(min(value + np.float32(bias + 0.5), np.float32(2 * bias - 1))) - bias)


@jitable
def compute_expansion(cf_sse: float, sample_sse: float) -> tuple[float, float]:
    """Return the factor that scales sampled rows about their mean towards `cf_sse`, and the resulting SSE."""
    scaled_sse = min(cf_sse, _MAX_SCALE_FACTOR**2 * sample_sse)
    return (math.sqrt(scaled_sse / sample_sse), scaled_sse) if sample_sse > 0 else (0.0, 0.0)
