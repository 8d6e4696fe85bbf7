"""The implementation of `gpu-birch predict`."""
