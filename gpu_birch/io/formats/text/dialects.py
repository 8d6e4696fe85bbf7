"""Detect text formats that would be misparsed as a delimited table."""

import re

from gpu_birch.io.errors import InputError
from gpu_birch.io.formats.text.layout import Layout
from gpu_birch.io.options import ReadOptions
from gpu_birch.io.tables.columns import MAX_COLUMNS, Column, Kind, Schema, check_width

_SAMPLE_LINES = 20
_ARFF = re.compile(rb"^\s*@relation\s.*^\s*@attribute\s", re.IGNORECASE | re.MULTILINE | re.DOTALL)
_LIBSVM = re.compile(rb"[-+.,\deE]*+(\s+qid:\d+)?(\s+\d+:[-+.\deE]+){2,}+\s*(#.*)?")


def reject_unsupported_formats(file: str, head: bytes) -> None:
    if head.count(b"\0") > len(head) // 1000 + 8 or re.search(rb"[\x01-\x08\x0e-\x19]", head[:1000]):
        raise InputError(f"{file} is binary data of unknown format: pass --format, or --dim and --dtype")
    if b"@" in head and _ARFF.search(head):
        raise InputError(
            f"{file} is ARFF, which is unsupported: load it with scipy.io.arff, or save it as CSV"
        )
    lines = [line for line in head.splitlines() if line.strip() and line[:1] != b"#"][:_SAMPLE_LINES]
    if 2 * sum(bool(_LIBSVM.fullmatch(line)) for line in lines) > len(lines):
        raise InputError(
            f"{file} is in the libsvm format, which is unsupported: "
            "load it with sklearn.datasets.load_svmlight_file, and pass the matrix to fit"
        )


def detect_word_vector_layout(file: str, head: bytes, options: ReadOptions) -> Layout | None:
    """Detect word2vec and fastText: a line `rows width`, then a token and its values on each line."""
    first, *lines = [
        line.split(maxsplit=MAX_COLUMNS + 1) for line in head.splitlines()[:_SAMPLE_LINES] if line.strip()
    ] or [[]]
    if options.skip_rows or options.header or len(first) != 2 or not all(map(bytes.isdigit, first)):
        return None
    width = int(first[1])
    sample = [[cell.decode(errors="replace") for cell in line] for line in lines if len(line) == width + 1]
    if width < 2 or 2 * len(sample) <= len(lines):
        return None
    check_width(file, width)
    columns = [
        Column("1", 0, Kind.ID),
        *(Column(str(position + 1), position) for position in range(1, width + 1)),
    ]
    blank_lines_above = head[: len(head) - len(head.lstrip())].count(b"\n")
    return Layout(" ", Schema(file, columns, named=False), blank_lines_above + 1, sample, [], quotes=False)
