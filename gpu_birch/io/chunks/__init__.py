"""Inputs as a stream of validated chunks of rows."""
