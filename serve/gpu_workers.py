"""How many workers a GPU's memory holds, from what the first one took."""

from dataclasses import dataclass

from bplat.errors import UnavailableError
from bplat.machine import parse_device
from bplat.runtime import gpu
from bplat.serve.settings import MIB

CONTEXT_BYTES = 600 * MIB  # a process's CUDA context, which already exists when free memory is first read


@dataclass(frozen=True)
class GpuMemory:
    """Free bytes before and after one worker loaded its models."""

    before: int
    after: int

    @property
    def workers(self) -> int:
        """Each needs room for its models twice, since a reload opens the new before it closes the old."""
        models = max(0, self.before - self.after)
        return max(1, (self.before + CONTEXT_BYTES) // (CONTEXT_BYTES + 2 * models))


def free_gpu_memory(device: str) -> int | None:
    """None without a GPU. It starts CUDA, so a process that will fork must not call it."""
    device = parse_device(device)
    try:
        return None if device == "cpu" else gpu.free_memory(gpu.gpu_index(device))
    except UnavailableError:
        return None
