"""Algorithms that group points on any back end. The device computes distances and sums; the host decides."""
