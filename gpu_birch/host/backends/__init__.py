"""The back-end interfaces, and their CPU and CUDA implementations."""
