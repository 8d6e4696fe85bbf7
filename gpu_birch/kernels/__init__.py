"""Compiled array kernels, independent of estimators and I/O."""
