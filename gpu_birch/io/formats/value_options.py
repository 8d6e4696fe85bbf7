"""Apply --na-values and --dtype to the blocks that a reader yields."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from gpu_birch.io.formats.reader import Block
from gpu_birch.io.options import FLOAT_DTYPES, ReadOptions
from gpu_birch.io.tables.columns import Column
from gpu_birch.io.tables.selection import Selection


def apply_value_options(block: Block, selection: Selection, options: ReadOptions) -> Block:
    """Return `block` with --na-values replaced by NaN, then cast to --dtype. The input is not modified."""
    if markers := _parse_numeric_markers(options.na_values):
        block = _replace_markers_with_nan(block, selection, markers)
    if options.dtype in FLOAT_DTYPES:
        with np.errstate(over="ignore"):
            block = replace(block, X=block.X.astype(options.dtype, copy=False))
    return block


def _parse_numeric_markers(markers: Sequence[str]) -> list[float]:
    """Parse the numeric `markers`. The readers already treat non-numeric ones as missing."""
    numbers = []
    for marker in markers:
        with suppress(ValueError):
            numbers.append(float(marker.replace("\u2212", "-")))
    return numbers


def _replace_markers_with_nan(block: Block, selection: Selection, markers: list[float]) -> Block:
    def is_marker(values: np.ndarray) -> np.ndarray:
        # Compare in the file's dtype, since float32 cannot represent -999.9 exactly.
        with np.errstate(over="ignore"):
            return np.isin(values, np.array(markers, float if values.dtype.kind in "biu" else values.dtype))

    def explain_value(index: int, column: Column) -> str | None:
        if column == selection.weight and block.weights is not None:
            values = block.weights[index : index + 1]
        else:
            values = block.X[index, selection.slices[column]]
        if (mask := is_marker(values)).any():
            return f"the value is missing ({float(values[mask][0]):g})"
        return block.explain_value(index, column)

    X = block.X.astype(np.result_type(block.X, np.float32) if block.X.dtype.kind in "biu" else block.X.dtype)
    X[is_marker(block.X)] = np.nan
    weights = None if block.weights is None else np.where(is_marker(block.weights), np.nan, block.weights)
    return replace(block, X=X, weights=weights, explain_value=explain_value)
