import re

import pytest

pytest.importorskip("nbclient")

import nbformat
from nbclient import NotebookClient

from notebooks.build import NOTEBOOKS, TUTORIALS, parse_cells


def list_outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def count_images(notebook):
    return sum("image/png" in output.get("data", {}) for output in list_outputs(notebook))


@pytest.mark.parametrize("tutorial", TUTORIALS, ids=lambda path: path.stem)
def test_tutorial_notebook_matches_its_page(tutorial):
    """test_docs.py executes the tutorial's code."""
    saved = nbformat.read(NOTEBOOKS / f"{tutorial.stem}.ipynb", 4).cells
    expected = parse_cells(tutorial.read_text("utf-8"))
    assert [cell.source for cell in saved] == [cell.source for cell in expected], "python -m notebooks.build"


def test_how_it_works_notebook_reproduces_its_image_count(tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(NOTEBOOKS / "how-it-works.ipynb", 4)
    expected_image_count = count_images(notebook)
    NotebookClient(notebook, timeout=300).execute(cwd=tmp_path)
    assert count_images(notebook) == expected_image_count > 0
    assert not [output.text for output in list_outputs(notebook) if "Warning" in output.get("text", "")]


@pytest.mark.parametrize("path", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.stem)
def test_saved_outputs_are_small_and_contain_no_local_paths(path):
    assert path.stat().st_size < 400_000
    for output in list_outputs(nbformat.read(path, 4)):
        assert output.get("name") != "stderr"
        assert not re.search(r"(?<![\w<])/\w+/", output.get("text") or output.data["text/plain"])
