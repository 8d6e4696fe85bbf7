"""BIRCH: a balanced tree of clustering features, and its global step."""

from gpu_birch.host.birch.summary import BirchSummary

__all__ = ["BirchSummary"]
