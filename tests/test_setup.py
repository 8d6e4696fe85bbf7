"""The test configuration, the Makefile, and the imports that the GPU check depends on."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def run_command(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, **options)


def test_core_runs_without_optional_modules(tmp_path):
    """The GPU check runs from source on Python 3.12, which has no `compression` package."""
    script = """if True:
        import sys
        sys.modules.update(dict.fromkeys(["aiohttp", "compression.zstd", "dask", "distributed", "pandas"]))
        import numpy as np
        import gpu_birch.cli
        from gpu_birch import BICO, read_chunks
        from gpu_birch.host.runtime.memory import check_memory
        check_memory(3e8, "", "")
        np.save("x.npy", np.eye(3))
        print(sum(map(len, read_chunks("x.npy"))))
    """
    result = run_command(
        sys.executable, "-c", script, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)}
    )
    assert result.stdout == "3\n", result.stderr


def test_fail_on_skip_fails_only_matching_skips(tmp_path):
    shutil.copy(ROOT / "tests/conftest.py", tmp_path)
    (tmp_path / "test_module.py").write_text("import pytest\npytest.importorskip('required_library')")
    (tmp_path / "test_functions.py").write_text(
        "import pytest\n"
        "@pytest.mark.skip(reason='required')\ndef test_marked(): ...\n"
        "def test_optional(): pytest.importorskip('optional_library')"
    )
    options = ["--fail-on-skip", "required", "--continue-on-collection-errors"]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": str(ROOT)}
    result = run_command(sys.executable, "-m", "pytest", *options, cwd=tmp_path, env=environment)
    assert "1 skipped, 2 errors" in result.stdout


@pytest.mark.skipif(not shutil.which("make"), reason="make is not installed")
def test_make_reports_a_missing_interpreter_in_one_line(tmp_path):
    result = run_command("make", "-s", "demo", "PYTHON=python0.0", f"VENV={tmp_path}/venv", cwd=ROOT)
    assert result.returncode != 0
    assert result.stdout.count("\n") == 1 and "python0.0 not found" in result.stdout
