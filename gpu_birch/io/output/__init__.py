"""Atomic writing of files, and the writers of tables."""
