"""Runs a kernel on several threads without returning to Python.

Waking a thread that must then acquire the GIL takes about 100 µs, which is comparable to several steps of a
batch. Worker threads therefore spin in `run_worker_loop` for a few milliseconds after each job, and poll the
**job descriptors**: one int64 array per calling thread. A kernel that starts with `dispatch_to_workers(job)`
publishes its own address and arguments in its descriptor, along with a number of free worker slots.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gpu_birch.kernels.arrays import Counters, Table
from gpu_birch.kernels.compile import cpu_kernel, jitable
from gpu_birch.kernels.cpu.memory import emit_element_pointer, fetch_add

# Indices into a job descriptor. `claim_thread_index` counts in RESULT; other kernels store a flag there.
NEXT_TASK, RESULT, N_REQUESTED_WORKERS, YIELD_ADDRESS = range(4)
# The entries that workers poll are in a separate cache line, to avoid false sharing.
_N_FREE_SLOTS, _N_FINISHED_WORKERS, _ENTRY_ADDRESS, _ARGUMENTS_ADDRESS = range(16, 20)
JOB_DESCRIPTOR_SIZE = 32

_INT64 = ir.IntType(64)
_ENTRY_TYPE = ir.FunctionType(ir.VoidType(), [_INT64])


def _load_acquire(typing_context: Any, job: Any, index: Any) -> Any:
    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(
            emit_element_pointer(context, builder, job, *args), "acquire", 8, typ=_INT64
        )

    return types.int64(job, types.intp), emit_ir


def _compare_and_swap(typing_context: Any, job: Any, index: Any, expected: Any, new: Any) -> Any:
    """Set `job[index]` to `new` if it equals `expected`, and return whether it did (seq_cst)."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = emit_element_pointer(context, builder, job, *args[:2])
        return builder.extract_value(builder.cmpxchg(pointer, *args[2:], "seq_cst"), 1)

    return types.boolean(job, types.intp, types.int64, types.int64), emit_ir


def _call_address(typing_context: Any, address: Any, argument: Any) -> Any:
    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.call(builder.inttoptr(args[0], _ENTRY_TYPE.as_pointer()), args[1:])
        return context.get_dummy_value()

    return types.none(types.int64, types.int64), emit_ir


load_acquire: Any = intrinsic(_load_acquire)
compare_and_swap: Any = intrinsic(_compare_and_swap)
call_address: Any = intrinsic(_call_address)


@jitable
def claim_tasks(job: Counters, n_tasks: int) -> Any:
    """Reserve the next `n_tasks` task indices for this thread, and return the first."""
    return fetch_add(job, NEXT_TASK, n_tasks)


@jitable
def claim_thread_index(job: Counters) -> Any:
    """Return an index that is unique among the threads of this job. Call it once per thread."""
    return fetch_add(job, RESULT, 1)


@jitable
def _dispatch_job(job: Counters, entry_address: int, arguments_address: int) -> None:
    """Publish the job, run it on this thread, and wait only for the workers that joined in the meantime."""
    n_requested = job[N_REQUESTED_WORKERS]
    job[N_REQUESTED_WORKERS], job[_N_FINISHED_WORKERS] = 0, 0
    job[_ENTRY_ADDRESS], job[_ARGUMENTS_ADDRESS] = entry_address, arguments_address
    compare_and_swap(job, _N_FREE_SLOTS, 0, n_requested)
    call_address(entry_address, arguments_address)
    n_free = n_requested
    while not compare_and_swap(job, _N_FREE_SLOTS, n_free, 0):
        n_free = load_acquire(job, _N_FREE_SLOTS)
    while load_acquire(job, _N_FINISHED_WORKERS) < n_requested - n_free:
        call_address(job[YIELD_ADDRESS], 0)


def _emit_entry_function(kernel: Any, struct_type: Any) -> Any:
    """Emit a function that takes the address of an argument struct and calls `kernel` with its fields."""
    entry = ir.Function(kernel.module, _ENTRY_TYPE, f"{kernel.name}.entry")
    entry.linkage, builder = "internal", ir.IRBuilder(entry.append_basic_block())
    arguments = builder.load(builder.inttoptr(entry.args[0], struct_type.as_pointer()), typ=struct_type)
    # Numba's calling convention starts with output pointers for the return value and the exception.
    outputs = [builder.bitcast(builder.alloca(cgutils.voidptr_t), output.type) for output in kernel.args[:2]]
    builder.call(kernel, [*outputs, *cgutils.unpack_tuple(builder, arguments)])
    builder.ret_void()
    return entry


def _dispatch_to_workers(typing_context: Any, job: Any) -> Any:
    """If `job` requests workers, run the calling kernel from its start on all threads and return True."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kernel = builder.function
        kernel.attributes.discard("alwaysinline")
        kernel.attributes.add("noinline")
        pointer = emit_element_pointer(context, builder, job, args[0], _INT64(N_REQUESTED_WORKERS))
        with builder.if_then(is_parallel := cgutils.is_true(builder, builder.load(pointer))):
            struct = cgutils.make_anonymous_struct(builder, kernel.args[2:])
            pointers = _emit_entry_function(kernel, struct.type), cgutils.alloca_once_value(builder, struct)
            addresses = [builder.ptrtoint(pointer, _INT64) for pointer in pointers]
            function_type = context.typing_context.resolve_value_type(_dispatch_job)
            call_type = function_type.get_call_type(
                context.typing_context, (job, types.int64, types.int64), {}
            )
            context.get_function(function_type, call_type)(builder, [args[0], *addresses])
        return is_parallel

    return types.boolean(job), emit_ir


dispatch_to_workers: Any = intrinsic(_dispatch_to_workers)


@cpu_kernel
def run_worker_loop(jobs: Table, max_spin_count: int) -> None:
    """Poll `jobs` (int64, [caller, JOB_DESCRIPTOR_SIZE]) and run each job that has a free worker slot.

    Return after `max_spin_count` consecutive polls without a job.
    """
    spin_count = 0
    while spin_count < max_spin_count:
        spin_count += 1
        for caller in range(len(jobs)):
            job = jobs[caller]
            n_free = load_acquire(job, _N_FREE_SLOTS)
            if n_free and compare_and_swap(job, _N_FREE_SLOTS, n_free, n_free - 1):
                call_address(job[_ENTRY_ADDRESS], job[_ARGUMENTS_ADDRESS])
                n_finished, spin_count = 0, 0
                # `fetch_add` has relaxed ordering, so it would not publish this thread's writes.
                while not compare_and_swap(job, _N_FINISHED_WORKERS, n_finished, n_finished + 1):
                    n_finished = load_acquire(job, _N_FINISHED_WORKERS)
        call_address(jobs[0, YIELD_ADDRESS], 0)
