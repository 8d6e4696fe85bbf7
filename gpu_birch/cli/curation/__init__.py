"""The implementation of `gpu-birch deduplicate` and `gpu-birch sample`."""
