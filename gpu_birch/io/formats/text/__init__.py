"""Readers of delimited text and JSON Lines."""
