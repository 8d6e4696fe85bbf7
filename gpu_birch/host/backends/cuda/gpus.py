"""Opens physical and simulated GPUs by device index."""

from gpu_birch.host.backends.cuda.runtime import Gpu
from gpu_birch.host.backends.current_gpu import SIMULATED

_gpu_type: type[Gpu] = Gpu
if SIMULATED:
    from gpu_birch.host.backends.cuda.simulator.gpu import SimulatedGpu

    _gpu_type = SimulatedGpu

_open_gpus: dict[int, Gpu] = {}


def open_gpu(index: int) -> Gpu:
    """Return the one `Gpu` object for this device index, which all threads share."""
    return _open_gpus.get(index) or _open_gpus.setdefault(index, _gpu_type(index))


def list_gpus() -> list[str]:
    return _gpu_type.describe_gpus()
