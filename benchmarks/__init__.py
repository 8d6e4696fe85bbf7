"""Benchmarks. docs/benchmarks.md gives the commands and the results."""

import os


def configure_openblas_core_type():
    """Export the CPU type that NumPy detects: faiss's OpenBLAS misdetects new CPUs and runs 5x slower."""
    for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # OpenBLAS reads them at load time.
        os.environ.pop(variable, None)

    import numpy  # noqa: F401
    from threadpoolctl import threadpool_info

    for library in threadpool_info():
        if library["internal_api"] == "openblas":
            os.environ["OPENBLAS_CORETYPE"] = library["architecture"]


configure_openblas_core_type()
