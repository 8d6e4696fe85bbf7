"""The comparison of two models: which clusters are new, removed or significantly different."""

from gpu_birch.coreset.changes.comparison import compare_snapshots
from gpu_birch.coreset.changes.snapshot import ModelSnapshot, SnapshotPoints
from gpu_birch.coreset.changes.table import ChangeTable

__all__ = ["ChangeTable", "ModelSnapshot", "SnapshotPoints", "compare_snapshots"]
