"""Compiles and assembles every CUDA kernel, which needs no GPU, and prints the results as JSON.

It runs in a subprocess: `python -m tests.kernels.assemble_cuda 9 0 32 64`, for sm_90 in both precisions.
"""

import json
import re
import sys
from importlib import import_module
from pkgutil import iter_modules
from types import SimpleNamespace

import numba.cuda.dispatcher
import numpy as np
from cuda.core import Linker, LinkerOptions, ObjectCode
from numba import cuda, float32, float64, int16, int64, types, uint8, uint16, uint32, uint64
from numba.cuda.cudadrv.libs import get_cudalib

from gpu_birch.kernels.rules import CandidateNodes, Limits, Nodes

INDEX, REALS, FLAG, EXACT = uint32[::1], float64[::1], uint8[::1], float64[:, ::1]


def make_tuple_type(*members, kind=None):
    return types.BaseTuple.from_types(members, kind)


def list_signatures(real):
    from gpu_birch.kernels.cuda.products import NormalizedHalfRows, Rounding
    from gpu_birch.kernels.cuda.route import Queue, TopLevels
    from gpu_birch.kernels.cuda.segments import Segments

    rows, vector, pair = real[:, ::1], real[::1], make_tuple_type(INDEX, INDEX)
    nodes = make_tuple_type(INDEX, INDEX, INDEX, REALS, REALS, REALS, kind=Nodes)
    stops, queue = (
        make_tuple_type(uint32[:, ::1], rows, FLAG, kind=CandidateNodes),
        make_tuple_type(*[INDEX] * 7, kind=Queue),
    )
    tree = make_tuple_type(
        nodes, make_tuple_type(float64, int64, kind=Limits), make_tuple_type(REALS, REALS), stops
    )
    out, rounding = make_tuple_type(INDEX, vector, vector), make_tuple_type(real, real, real, kind=Rounding)
    lists = make_tuple_type(uint32[:, ::1], INDEX)
    segments, halves, counters = (
        make_tuple_type(INDEX, INDEX, INDEX, kind=Segments),
        uint16[:, ::1],
        int64[:, ::1],
    )
    return {
        "exclude_centers": (INDEX, halves),
        "find_neighbors": (rows, int64, vector, halves, rounding, uint32[:, ::1]),
        "find_segments": (int64[::1], segments),
        "sum_chunks": (rows, REALS, rows, segments, int64, make_tuple_type(EXACT, EXACT)),
        "select_smallest_entries": (rows, uint32[:, ::1], rows),
        "sum_segments": (EXACT, INDEX, int64, EXACT),
        "compute_means": (rows, EXACT, int64, rows, EXACT),
        "sum_rows": (EXACT, REALS),
        "gather_values": (INDEX, INDEX, INDEX),
        "count_differences": (INDEX, INDEX, REALS),
        "assign_to_neighbors": (rows, segments, rows, uint32[:, ::1], REALS, make_tuple_type(INDEX, vector)),
        "extrapolate_centers": (rows, rows, float64, int64, rows),
        "draw_trials": (INDEX, REALS, REALS, int64, counters),
        "compute_trial_savings": (rows, segments, REALS, counters, rows),
        "copy_best_trials": (rows, counters, EXACT, int64, rows),
        "assign_to_halves": (rows, segments, rows, INDEX),
        "compute_relocation_gains": (rows, REALS, REALS, float64, REALS),
        "merge_cells": (rows, REALS, segments, EXACT, make_tuple_type(INDEX, REALS)),
        "mark_roots": (int64[::1], int64, INDEX),
        "invert_order": (int64[::1], INDEX, INDEX),
        "apply_merges": (INDEX, INDEX, int64, INDEX),
        "route_batch": (rows, INDEX, rows, tree, make_tuple_type(INDEX, INDEX, kind=TopLevels), queue),
        "find_nearest_centers": (rows, INDEX, rows, INDEX, out),
        "compute_list_distances": (rows, INDEX, pair, rows, lists, rows),
        "find_nearest_in_lists": (rows, INDEX, pair, rows, lists, out),
        "update_nodes": (make_tuple_type(INDEX, INDEX, INDEX), nodes, nodes),
        "find_origin": (rows, vector),
        "normalize_to_half": (
            rows,
            INDEX,
            vector,
            rounding,
            make_tuple_type(uint16[:, ::1], vector, kind=NormalizedHalfRows),
        ),
        "select_nearest_centers": (
            rows,
            INDEX,
            rows,
            make_tuple_type(vector, vector),
            int64[:, ::1],
            rounding,
            out,
        ),
        "stage_rows": ((uint16 if real == float32 else real)[:, ::1], int64, real, int64, rows, FLAG),
        "compute_assigned_distances": (rows, rows, INDEX, REALS),
        "accumulate_sums": (rows, REALS, make_tuple_type(INDEX, INDEX, INDEX, int64), rows, EXACT),
        "compute_centroids": (rows, EXACT, INDEX, REALS, make_tuple_type(rows, INDEX, REALS)),
        "transform_rows": (rows, INDEX, INDEX, make_tuple_type(rows, rows, REALS), rows),
        "copy_rows": (rows, INDEX, rows, INDEX),
        "encode_rows": (*(make_tuple_type(matrix, INDEX) for matrix in (rows, rows, int16[:, ::1])), int64),
        "expand_groups": (
            int16[:, ::1],
            make_tuple_type(INDEX, INDEX, REALS),
            *[make_tuple_type(rows, REALS)] * 2,
        ),
        "copy_words": (uint64[::1], uint64[::1]),
    }


def import_kernels():
    """Import the kernels without `np.row_stack`, as under NumPy 2.5, and check that it remains undefined."""
    import_module("scipy.linalg")  # This import reads every attribute that NumPy lists.
    vars(np).pop("row_stack", None)
    package = import_module("gpu_birch.kernels.cuda")
    modules = [import_module(f"{package.__name__}.{each.name}") for each in iter_modules(package.__path__)]
    assert not hasattr(np, "row_stack")
    return {
        name: each for module in modules for name, each in vars(module).items() if hasattr(each, "n_threads")
    }


def assemble_ptx(ptx, major, minor):
    options = LinkerOptions(arch=f"sm_{major}{minor}", ptxas_options=["-v"], verbose=True, no_cache=True)
    runtime = ObjectCode.from_library(get_cudalib("cudadevrt", static=True))
    linker = Linker(ObjectCode.from_ptx(ptx.encode()), *[runtime] * ("cudaCG" in ptx), options=options)
    linker.link("cubin")
    return linker.get_info_log()


def main(major, minor, *bits):
    numba.cuda.dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=(major, minor))
    kernels, report = import_kernels(), {}
    for real in ({32: float32, 64: float64}[each] for each in bits):
        for name, kernel in sorted(kernels.items()):
            ptx, _ = cuda.compile_ptx(kernel.py_func, list_signatures(real)[name], cc=(major, minor))
            log = assemble_ptx(ptx, major, minor)
            report[f"{name} {real}"] = {
                "registers": int(re.search(r"[Uu]sed (\d+) registers", log)[1]),
                "spilled": sum(map(int, re.findall(r"(\d+) bytes (?:spill|stack frame)", log))),
                "instructions": sorted(
                    set(re.findall(r"^\s+(?:@!?%p\d+ )?([a-z][\w.]+)", ptx, re.MULTILINE))
                ),
            }
    print(json.dumps(report))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
