"""Benchmarks of merging and Dask."""
