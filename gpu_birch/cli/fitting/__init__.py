"""The implementation of `gpu-birch fit`."""
