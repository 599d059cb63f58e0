"""How many workers `auto` starts at most, from the memory that the first one took on the GPU and in the container.

Each needs room for its models twice, since a reload opens the new one before it closes the old.
"""

from dataclasses import dataclass
from pathlib import Path

from bplat.errors import UnavailableError
from bplat.machine import own_memory
from bplat.runtime import gpu
from bplat.runtime.gpu import parse_device
from bplat.serve.settings import MAX_WORKERS, MIB

CONTEXT_BYTES = 600 * MIB  # a process's CUDA context, which already exists when free memory is first read
GPU_WORKERS = 4  # without MPS, processes take turns on a GPU, and each one more makes every batch smaller


@dataclass(frozen=True, order=True)
class WorkerLimit:
    count: int
    reason: str


def worker_limit(free_on_gpu: tuple[int, int] | None) -> WorkerLimit:
    """`free_on_gpu` is from before and after this process loaded its models, or None if they are all on the CPU."""
    limits = [WorkerLimit(workers_in_container(), "the container's memory holds no more")]
    if free_on_gpu:
        limits.append(WorkerLimit(workers_on_gpu(*free_on_gpu), "the GPU's memory holds no more"))
        limits.append(WorkerLimit(GPU_WORKERS, "more would take turns on the GPU"))
    return min(limits)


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
            return max(1, int(limit) // (2 * own_memory()))
    return MAX_WORKERS
