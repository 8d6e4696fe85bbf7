"""Assigns input rows to their nearest centers."""

from gpu_birch.host.assignment.assigner import Assigner
from gpu_birch.host.assignment.solution import Solution

__all__ = ["Assigner", "Solution"]
