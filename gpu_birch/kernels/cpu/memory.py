"""Atomic, prefetch and non-temporal memory operations that Numba lacks."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gpu_birch.kernels.compile import jitable

CACHE_LINE_BYTES = 64
_PREFETCHED_BYTES = 4096  # Per row. The hardware prefetcher handles the remainder.


def emit_element_pointer(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    return builder.gep(context.make_array(array_type)(context, builder, array).data, [index])


def _fetch_add(typing_context: Any, counters: Any, index: Any, amount: Any) -> Any:
    """Atomically add `amount` to the int64 `counters[index]`, and return its previous value."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw(
            "add", emit_element_pointer(context, builder, counters, *args[:2]), args[2], "monotonic"
        )

    return types.int64(counters, types.intp, types.int64), emit_ir


def _stream_cache_line(typing_context: Any, source: Any, target: Any, start: Any) -> Any:
    """Copy the cache line at byte offset `start` to the aligned `target`, with a non-temporal store."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer_type = ir.VectorType(ir.IntType(64), CACHE_LINE_BYTES // 8).as_pointer()
        source_pointer, target_pointer = (
            builder.bitcast(
                emit_element_pointer(context, builder, signature.args[i], args[i], args[2]), pointer_type
            )
            for i in (0, 1)
        )
        store = builder.store(builder.load(source_pointer, align=1), target_pointer, align=CACHE_LINE_BYTES)
        store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))
        return context.get_dummy_value()

    return types.none(source, target, types.intp), emit_ir


def _prefetch_cache_line(typing_context: Any, matrix: Any, index: Any) -> Any:
    """Prefetch the cache line that holds `matrix.flat[index]`."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = builder.bitcast(emit_element_pointer(context, builder, matrix, *args), cgutils.voidptr_t)
        int32 = ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [address.type, int32, int32, int32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [address, int32(0), int32(2), int32(1)])
        return context.get_dummy_value()

    return types.none(matrix, types.intp), emit_ir


@jitable
def prefetch_row(matrix: Any, row: int) -> None:
    """Prefetch the start of `row`. The hardware prefetcher cannot predict a jump to another row."""
    first = np.intp(row) * matrix.shape[1]
    for index in range(
        first,
        first + min(matrix.shape[1], _PREFETCHED_BYTES // matrix.itemsize),
        CACHE_LINE_BYTES // matrix.itemsize,
    ):
        prefetch_cache_line(matrix, index)


prefetch_cache_line: Any = intrinsic(_prefetch_cache_line)
fetch_add: Any = intrinsic(_fetch_add)
stream_cache_line: Any = intrinsic(_stream_cache_line)
