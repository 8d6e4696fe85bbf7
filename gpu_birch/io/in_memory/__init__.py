"""Adapters for tables and masked arrays that are passed to an estimator."""
