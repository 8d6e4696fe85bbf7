"""Type aliases for the arrays that kernels take. All are C-contiguous, and no kernel checks bounds.

A **matrix** has shape [row, column], with one row per point, CF or center. It is aligned, and zero-padded to
a multiple of `ROW_MULTIPLE` columns so that vector loads need no remainder loop. Its dtype is the working
precision, float32 or float64.

**Sums** are a float64 matrix with `ROW_MULTIPLE` extra columns. For a group of points p with weights w and a
reference r, a row holds Σ w·(p - r), followed by Σ w·|p - r|² in the first extra column.
"""

from typing import Any, TypeAlias

import numpy as np

_Array: TypeAlias = np.ndarray[Any, Any]

Matrix: TypeAlias = _Array
Sums: TypeAlias = _Array
RawRows: TypeAlias = _Array  # [row, feature], any real dtype, neither padded nor validated
Table: TypeAlias = _Array  # two-dimensional, not padded
Indices: TypeAlias = _Array  # uint32 indices of rows, nodes or centers, unless stated otherwise
Reals: TypeAlias = _Array  # float64, one value per row or node
Distances: TypeAlias = _Array  # squared distances in the working precision
Flags: TypeAlias = _Array  # bool or uint8
Bytes: TypeAlias = _Array
Counters: TypeAlias = _Array  # int64, incremented atomically

# Values that are held in registers.
Vector: TypeAlias = Any  # a SIMD vector; see lanes.py
RowBlock: TypeAlias = Any  # a tuple of four row indices
