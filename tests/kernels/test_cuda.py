"""Tests of the CUDA path that need no GPU. Each runs in a separate process."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(
    not find_spec("numba_cuda"), reason="needs the dev extra, on Linux or Windows with Python up to 3.14"
)


def run_module(*args, simulate):
    environment = os.environ | {"NUMBA_ENABLE_CUDASIM": str(int(simulate))}
    command = [sys.executable, "-m", *args]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("target", ["7 5 32", "9 0 32 64"])
def test_every_kernel_compiles_and_assembles(target):
    report = json.loads(run_module("tests.kernels.assemble_cuda", *target.split(), simulate=False))
    assert not {
        name: kernel["spilled"] for name, kernel in report.items() if kernel["spilled"] and "32" in name
    }
    for name in ("route_batch float32", "find_nearest_centers float32"):
        assert {"ld.global.v4.f32", "ld.shared.v4.f32", "fma.rn.f32"} <= set(report[name]["instructions"])
    # The routing kernel shares this kernel's distance loop, and uses float64 only for costs.
    for name in ("find_nearest_centers float32", "select_nearest_centers float32"):
        assert not [each for each in report[name]["instructions"] if "f64" in each]


def test_the_gpu_check_and_its_tests_pass_in_the_simulator():
    output = run_module("benchmarks.gpu", "--tiny", "--data", "overlapping", simulate=True)
    assert " passed" in output and "[target identical: met]" in output and "[target the same: met]" in output


def test_every_cupy_cublas_and_driver_name_exists():
    is_defined = json.loads(run_module("tests.kernels.list_cuda_names", simulate=False))
    assert {"cupy.argsort", "cublas.gemmEx", "driver.cuInit"} <= set(is_defined)
    assert [name for name, exists in is_defined.items() if not exists] == []
