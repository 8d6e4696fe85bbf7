"""BICO: a tree of clustering features with fixed references."""

from gpu_birch.host.bico.summary import BicoSummary

__all__ = ["BicoSummary"]
