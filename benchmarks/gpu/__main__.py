"""The GPU check: prints each speed with its target and a profile by phase, and runs the GPU tests.

It needs no installation, network or data files, and continues after a failure. Main results print first.
"""

import argparse
import math
import subprocess
import sys
import time
import traceback
from functools import lru_cache
from importlib import import_module
from pathlib import Path

from benchmarks.gpu.check import CENTER_STDS, Check
from benchmarks.measure import time_call
from gpu_birch.host import devices

# The module of each part, whose function is `measure_<part>`. Some need PyTorch or flash-kmeans.
PART_MODULES = {
    "agreement": "streams",
    **dict.fromkeys(["batches", "predict", "encoder"], "tensors"),
    "from_host": "streams",
    **dict.fromkeys(["flash_on_device", "flash_from_host"], "flash"),
    **dict.fromkeys(["deduplicate", "solver", "cpu_threads", "on_device", "rebuilds"], "streams"),
}
# Each k is a separate step, since one k can be slow.
PARTS_WITH_K = "flash_on_device", "flash_from_host", "solver"
PARTS_WITHOUT_DATA = "encoder", "tests"


def list_steps(options):
    """Return (data name, part, *arguments) for each step."""
    steps = []
    for data_name in options.data:
        for part in options.only:
            if part in PARTS_WITH_K:
                steps += [(data_name, part, k) for k in options.k[: 1 if options.tiny else None]]
            elif part not in PARTS_WITHOUT_DATA or data_name == options.data[0]:
                steps.append((data_name, part))
    return steps


def run_step(check, part, *arguments):
    if part == "tests":
        command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "--tb=short", "tests/gpu"]
        subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
        return
    try:
        module = import_module(f"benchmarks.gpu.{PART_MODULES[part]}")
    except ModuleNotFoundError as error:
        if error.name not in ("torch", "flash_kmeans"):
            raise
        print(f"skipped ({error})")
        return
    getattr(module, f"measure_{part}")(check, *arguments)


def parse_options():
    parser, parts = argparse.ArgumentParser(description=__doc__), [*PART_MODULES, "tests"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--embeddings", type=Path, help="a .npy file of real embeddings, measured first")
    parser.add_argument("--data", nargs="+", choices=["embeddings", *CENTER_STDS])
    parser.add_argument("-k", nargs="+", type=int, default=[1024, 4096, 16_384, 65_536])
    parser.add_argument("--minutes", type=float, default=math.inf, help="after which no step starts")
    parser.add_argument("--first", type=int, default=1, help="the number of the first step to run")
    parser.add_argument("--stream", type=float, default=20, help="GB of float32 in each timed stream")
    parser.add_argument("--host", type=float, default=20, help="GB of host memory to fill; less is repeated")
    parser.add_argument("--tiny", action="store_true", help="a few rows, for the simulator")
    options = parser.parse_args()
    options.data = options.data or ["embeddings"] * bool(options.embeddings) + list(CENTER_STDS)
    if "embeddings" in options.data and not options.embeddings:
        parser.error("--data embeddings needs --embeddings FILE")
    return options


def main():
    options, failed_steps = parse_options(), []
    deadline, steps = time.monotonic() + 60 * options.minutes, list_steps(options)
    get_check = lru_cache(maxsize=1)(lambda data_name: Check(options, data_name))
    sys.stdout.reconfigure(line_buffering=True)  # No output is lost if the process is killed.
    print(*devices.describe_devices(), sep="\n")
    for number, (data_name, *step) in list(enumerate(steps, 1))[options.first - 1 :]:
        if number > options.first and time.monotonic() > deadline:
            print(f"\nStopped after --minutes {options.minutes:g}. Continue with --first {number}.")
            break
        name = f"step {number} of {len(steps)}, {' '.join(map(str, step))}"
        print(f"\n{name}" + f", {data_name}" * (step[0] not in PARTS_WITHOUT_DATA))
        try:
            print(f"({time_call(run_step, get_check(data_name), *step)[0]:.0f} s)")
        except Exception:
            traceback.print_exc()
            failed_steps.append(name)
        get_check(data_name).free_cached_memory()
    sys.exit(f"failed: {'; '.join(failed_steps)}" if failed_steps else 0)


if __name__ == "__main__":
    main()
