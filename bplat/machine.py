"""What this process may use of the machine it runs on."""

import ctypes
import math
import os
import platform
import re
from pathlib import Path

from bplat.errors import BplatError


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Cores in the affinity mask, cut to the container's CPU quota, which thread pools ignore by default."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        if (cgroup / names[0]).exists():
            quota, period = " ".join((cgroup / name).read_text() for name in names).split()
            if quota not in ("max", "-1"):
                return max(1, min(cores, math.floor(int(quota) / int(period))))
    return cores


def release_freed_memory() -> None:
    """glibc keeps what loading a model frees, which is several times the file's size."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def processor_name() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.processor() or platform.machine()


def parse_device(device: str) -> str:
    """`auto`, `cpu` or `cuda:N`, from what a user may type."""
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", device):
        raise BplatError(f"unknown device {device!r}: use auto, cpu, cuda or cuda:N")
    return "cuda:0" if device == "cuda" else device
