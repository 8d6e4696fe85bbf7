"""Threads, interrupt handling and memory limits."""
