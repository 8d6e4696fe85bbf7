"""StreamKM++: a coreset maintained by merge & reduce over buckets."""

from gpu_birch.host.merge_reduce.summary import MergeReduceSummary

__all__ = ["MergeReduceSummary"]
