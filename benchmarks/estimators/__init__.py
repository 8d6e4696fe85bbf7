"""Benchmarks of BICO's Python API against other libraries."""
