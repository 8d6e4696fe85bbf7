"""Benchmarks of the plots and the report."""
