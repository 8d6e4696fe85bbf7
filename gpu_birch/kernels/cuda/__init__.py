"""CUDA kernels, which distribute the work of `tile.py`, `rules.py` and `ward.py` over thread blocks.

Every kernel strides over its work, so any grid size is valid. `compiler.kernel` records its block size.
`kernels/arrays.py` defines the shapes and dtypes that the annotations name.
"""
