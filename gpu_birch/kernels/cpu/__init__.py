"""CPU kernels: the multithreaded loops around the shared source, and the CPU-only algorithms."""
