"""Two simulated GPUs, under NUMBA_ENABLE_CUDASIM=1. They reject what a GPU would, and count calls."""
