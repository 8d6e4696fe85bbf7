"""Readers of data files and pipes, and the model file."""
