"""How many workers the memory holds, on the GPU and in the container, from what the first one took.

Each needs room for its models twice, since a reload opens the new one before it closes the old.
"""

import mmap
from pathlib import Path

from bplat.errors import UnavailableError
from bplat.machine import parse_device
from bplat.runtime import gpu
from bplat.serve.settings import MAX_WORKERS, MIB

CONTEXT_BYTES = 600 * MIB  # a process's CUDA context, which already exists when free memory is first read


def free_gpu_memory(device: str) -> int | None:
    """None without a GPU. It starts CUDA, so a process that will fork must not call it."""
    device = parse_device(device)
    try:
        return None if device == "cpu" else gpu.free_memory(gpu.gpu_index(device))
    except UnavailableError:
        return None


def workers_on_gpu(free_before: int, free_after: int) -> int:
    models = max(0, free_before - free_after)
    return max(1, (free_before + CONTEXT_BYTES) // (CONTEXT_BYTES + 2 * models))


def workers_in_container(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Of this process's size. A container often has a memory limit, no CPU quota, and a host of many cores."""
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        if (cgroup / name).exists() and (limit := (cgroup / name).read_text().strip()).isdigit():
            _, resident, in_files, *_ = map(int, Path("/proc/self/statm").read_text().split())  # in pages
            return max(1, int(limit) // (2 * (resident - in_files) * mmap.PAGESIZE))
    return MAX_WORKERS
