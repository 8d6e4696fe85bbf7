"""Fit and predict on Dask arrays and DataFrames, for data that is distributed over several machines."""

from gpu_birch.dask.fitting import fit, fit_sources
from gpu_birch.dask.predicting import predict

__all__ = ["fit", "fit_sources", "predict"]
