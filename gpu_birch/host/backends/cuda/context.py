"""The state that the interfaces of one CUDA back end share."""

from functools import cached_property
from typing import Any

from gpu_birch.host.backends.cuda.runtime import Gpu
from gpu_birch.host.backends.cuda.transfers import upload_vectors
from gpu_birch.host.backends.matrices import make_row_indices

BATCHES_PER_BUFFER = 4  # Lets the routing of one batch overlap the decisions for another.
_BATCHES_IN_FREE_MEMORY = 64  # A long array uses 12 batches: 3 buffers of 4.


class GpuContext:
    """The state shared by the interfaces of one CUDA back end. Thread-safe."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self._row_indices: Any = ()

    @cached_property
    def batch_bytes(self) -> int:
        return min(self.gpu.max_batch_bytes, self.gpu.get_free_bytes() // _BATCHES_IN_FREE_MEMORY)

    @property
    def max_table_bytes(self) -> int:
        """The maximum size in bytes of each temporary array of a search."""
        return min(self.gpu.max_table_bytes, BATCHES_PER_BUFFER * self.batch_bytes)

    def get_row_indices(self, count: int) -> Any:
        """Return uint32 0, 1, ..., `count` - 1 on the device."""
        if len(indices := self._row_indices) <= count:
            (indices,) = upload_vectors(self.gpu, make_row_indices(1 << count.bit_length()))
            self.gpu.synchronize()  # Another stream may read these arrays next.
            self._row_indices = indices
        return indices[:count]
