import inspect
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import gpu_birch
from gpu_birch.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def extract_examples(page):
    """Return (language, code) of the executable blocks. Blocks marked `py` or `bash` are excluded."""
    return re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def run_shell_script(script):
    """Run `script`. A gpu-birch command without shell syntax runs in-process, to save import time."""
    commands = script.replace("\\\n", " ").splitlines()
    if not all(re.match(r"gpu-birch |#|$", command) for command in commands):
        commands = [script]
    for command in commands:
        arguments = shlex.split(command, comments=True) if command is not script else []
        if command is script or re.search(r"[|&;<>$*?`]", " ".join(arguments)):
            prelude = f'gpu-birch() {{ {shlex.quote(sys.executable)} -m gpu_birch "$@"; }}\n'
            environment = os.environ | {"PYTHONPATH": str(ROOT)}
            subprocess.run(["bash", "-eo", "pipefail", "-c", prelude + command], check=True, env=environment)
        elif arguments:
            result = CliRunner().invoke(main, arguments[1:], catch_exceptions=False)
            assert result.exit_code == 0, f"{command}\n{result.output}"


@pytest.mark.parametrize("page", list(filter(extract_examples, PAGES)), ids=lambda page: page.stem)
def test_documentation_examples_run_without_errors(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    namespace = {"__name__": "__main__"}
    for language, example in extract_examples(page):
        if language == "sh":
            run_shell_script(example)
        else:
            exec(compile(example, page.name, "exec"), namespace)
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_link_targets_exist(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


@pytest.mark.parametrize("name", gpu_birch.__all__)
def test_public_names_are_documented(name):
    value = getattr(gpu_birch, name)
    assert re.search(r"(Parameters|Attributes)\n *---", value.__doc__)
    members = inspect.getmembers(value) if inspect.isclass(value) else []
    assert not [
        key for key, member in members if key[0] != "_" and callable(member) and not inspect.getdoc(member)
    ]
