"""Build the passthrough columns of text formats, which have no column types."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from gpu_birch.io.tables.columns import Column, Kind
from gpu_birch.io.tables.selection import Selection


def get_text_passthrough_columns(selection: Selection) -> list[Column]:
    """Return the passthrough columns output as strings: the ids, and all that are not features."""
    numeric_columns = set(selection.features) - set(selection.ids)
    return [column for column in selection.passthrough_columns.values() if column not in numeric_columns]


def build_passthrough_table(
    selection: Selection, X: np.ndarray, texts: Mapping[Column, pa.Array]
) -> pa.Table | None:
    """Build the table from the features in `X` (n_rows, n_features) and the string arrays `texts`."""
    if not selection.passthrough_columns:
        return None

    def build_array(column: Column) -> pa.Array:
        if column in texts:
            return texts[column]
        values = pa.array(X[:, selection.slices[column]].ravel(), from_pandas=True)
        is_vector = column.kind is Kind.VECTOR
        return pa.FixedSizeListArray.from_arrays(values, column.width) if is_vector else values

    return pa.table({name: build_array(column) for name, column in selection.passthrough_columns.items()})
