"""The columns of an input, and the selection of features."""
