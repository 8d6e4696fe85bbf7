import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import gpu_birch

PROGRAM = """
import numpy as np
from gpu_birch.kernels.cpu import sums as cpu
distances = np.zeros(1)
rows, centers, labels = np.ones((1, 8)), np.zeros((1, 8)), np.zeros(1, np.uint32)
cpu.compute_assigned_distances(np.zeros(3, np.int64), rows, centers, labels, distances)
print(distances[0])
"""


def copy_package(directory):
    source = Path(gpu_birch.__file__).parent
    return shutil.copytree(source, directory / "gpu_birch", ignore=shutil.ignore_patterns("__pycache__"))


def run_program(directory, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"} | variables
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM],
        cwd=directory,
        env=environment,
        capture_output=True,
        text=True,
        check=True,
    )
    return float(result.stdout), "compiling" in result.stderr


def test_cache_is_used_until_an_imported_module_changes(tmp_path):
    simd_path = copy_package(tmp_path) / "kernels" / "cpu" / "simd.py"
    assert run_program(tmp_path) == (8, True)
    assert run_program(tmp_path) == (8, False)
    simd_path.write_text(simd_path.read_text().replace("builder.fsub(", "builder.fmul("))
    assert run_program(tmp_path) == (0, True)


def test_kernels_run_without_a_writable_cache_directory(tmp_path):
    # A regular file at the directory's path blocks writes even for root.
    blocked = copy_package(tmp_path) / "kernels" / "cpu" / "__pycache__"
    blocked.touch()
    assert run_program(tmp_path, HOME=str(blocked), XDG_CACHE_HOME=str(blocked)) == (8, True)


def test_corrupt_cache_file_triggers_recompilation(tmp_path):
    package = copy_package(tmp_path)
    run_program(tmp_path)
    (path,) = package.rglob("*.nbc")
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 4
    path.write_bytes(content)
    assert run_program(tmp_path) == (8, True)


def test_disabled_jit_allows_import_and_raises_on_fit():
    program = "import gpu_birch; model = gpu_birch.BICO(1); print('constructed'); model.fit([[1.0]])"
    environment = os.environ | {"NUMBA_DISABLE_JIT": "1"}
    result = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert result.stdout == "constructed\n" and "cannot run under NUMBA_DISABLE_JIT" in result.stderr


def test_cache_file_that_names_a_moved_class_triggers_recompilation(tmp_path):
    package = copy_package(tmp_path)
    run_program(tmp_path)
    (path,) = package.rglob("*.nbc")
    content = b"cgpu_birch.errors\nMovedClass\n."  # A pickle of a class that does not exist.
    path.write_bytes(hashlib.sha256(content).digest() + content)
    assert run_program(tmp_path) == (8, True)
