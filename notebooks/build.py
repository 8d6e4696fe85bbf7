"""Execute the manual's pages that show outputs, and update those outputs: `python -m notebooks.build`.

A `text` block or an image directly after a Python block is its output. If the block writes a report, the
image is a screenshot, for which Chromium must be installed. Each tutorial also becomes a notebook.
"""

import base64
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

NOTEBOOKS = Path(__file__).parent
DOCS = NOTEBOOKS.parent / "docs"
TUTORIALS = sorted(DOCS.glob("tutorial-*.md"))
_EXAMPLE = re.compile(
    r"^```python\n(?P<code>.*?)\n```\n(?:-->\n)?"
    r"(?:\n```text\n(?P<text>.*?)^```\n|\n!\[[^]]*]\((?P<image>[^)]*)\)\n)?",
    re.MULTILINE | re.DOTALL,
)


def find_report_name(example):
    """Return the name of the report that the code block writes, or None."""
    return next(iter(re.findall(r'\.report\("(.*?)"', example["code"])), None)


def parse_cells(page):
    cells, start = [], 0
    for example in _EXAMPLE.finditer(page):
        cells += [
            _create_markdown_cell(page[start : example.start()]),
            nbformat.v4.new_code_cell(example["code"]),
        ]
        start = example.end("code") + len("\n```") if find_report_name(example) else example.end()
    cells = [cell for cell in [*cells, _create_markdown_cell(page[start:])] if cell.source]
    for index, cell in enumerate(cells):
        cell.id = str(index)
    return cells


def _create_markdown_cell(text):
    return nbformat.v4.new_markdown_cell(re.sub(r"]\((?!http|#)", "](../docs/", text.strip()))


def take_screenshot(report, image_path):
    options = [
        "--headless",
        "--disable-background-networking",
        "--hide-scrollbars",
        "--virtual-time-budget=9000",
    ]
    if hasattr(os, "geteuid") and os.geteuid() == 0:  # Chromium does not start its sandbox as root.
        options.append("--no-sandbox")
    command = ["chromium", *options, "--window-size=1180,860", f"--screenshot={image_path}", report.as_uri()]
    subprocess.run(command, check=True, capture_output=True)


def execute_notebook(notebook, directory):
    NotebookClient(notebook, record_timing=False).execute(cwd=directory)
    for cell in notebook.cells:
        if cell.cell_type == "code":  # The compilation notice appears only on a machine's first run.
            cell.outputs = [
                output for output in cell.outputs if "compiling kernels" not in output.get("text", "")
            ]


def build_page(path, directory):
    page = path.read_text("utf-8")
    notebook = nbformat.v4.new_notebook(cells=parse_cells(page))
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3", "language": "python"}
    execute_notebook(notebook, directory)
    if path in TUTORIALS:
        nbformat.write(notebook, NOTEBOOKS / f"{path.stem}.ipynb")
    outputs = (cell.outputs for cell in notebook.cells if cell.cell_type == "code")

    def insert_output(example):
        cell_outputs = next(outputs)
        if example["image"] and find_report_name(example):
            take_screenshot(directory / find_report_name(example), DOCS / example["image"])
        elif example["image"]:
            (DOCS / example["image"]).write_bytes(base64.b64decode(cell_outputs[-1].data["image/png"]))
        if example["text"] is None:
            return example[0]
        text = re.sub(
            r" +\n", "\n", "".join(output.text for output in cell_outputs if output.name == "stdout")
        )
        return f"```python\n{example['code']}\n```\n\n```text\n{text}```\n"

    path.write_text(_EXAMPLE.sub(insert_output, page), "utf-8")


def update_notebook(path, directory):
    notebook = nbformat.read(path, 4)
    execute_notebook(notebook, directory)
    nbformat.write(notebook, path)


if __name__ == "__main__":
    default_sources = [DOCS / "index.md", DOCS / "exploring.md", *TUTORIALS, NOTEBOOKS / "how-it-works.ipynb"]
    for source in [Path(name).resolve() for name in sys.argv[1:]] or default_sources:
        with tempfile.TemporaryDirectory() as temporary_directory:
            (update_notebook if source.suffix == ".ipynb" else build_page)(source, Path(temporary_directory))
