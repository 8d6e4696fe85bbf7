"""The CPU back end."""

from gpu_birch.host.backends.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
