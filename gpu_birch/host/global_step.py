"""Compatibility module: format 1 pickles of a solved Birch import from this path."""

import numpy as np

from gpu_birch.host.assignment import Assigner, Solution


def LabelledAssigner(centers: np.ndarray, cosine: bool, labels: np.ndarray) -> Solution:
    return Solution(Assigner(centers, cosine), subcluster_labels=labels)
