"""Weighted k-means: seeding, Lloyd iterations and a local search."""
