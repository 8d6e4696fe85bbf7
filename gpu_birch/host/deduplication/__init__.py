"""Finds the rows that are near-duplicates of earlier kept rows, in one pass and bounded memory."""

from gpu_birch.host.deduplication.finder import DuplicateFinder, Duplicates, concatenate_duplicates

__all__ = ["DuplicateFinder", "Duplicates", "concatenate_duplicates"]
