"""Whether a GPU is there, asked of the driver itself: ONNX Runtime lists CUDA even without one."""

import ctypes
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from bplat.errors import BplatError, NoGpuError, OutOfMemoryError, UnavailableError

CURE = "check that nvidia-smi works (in Docker, pass --gpus all), or pass --device cpu"
FIRST_DRIVER = {12: "r525", 13: "r580"}  # for each major version of CUDA
CUDA_ERROR_OUT_OF_MEMORY, CUDA_ERROR_DEVICE_UNAVAILABLE, CUDA_ERROR_NO_DEVICE = 2, 46, 100
COMPUTE_CAPABILITY = (75, 76)  # the attributes for its major and minor number


def parse_device(device: str) -> str:
    """`auto`, `cpu` or `cuda:N`, from what a user may type."""
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", device):
        raise BplatError(f"unknown device {device!r}: use auto, cpu, cuda or cuda:N")
    return "cuda:0" if device == "cuda" else device


def gpu_index(device: str) -> int:
    return 0 if device == "auto" else int(device.removeprefix("cuda:"))


def gpu_name(index: int) -> str:
    driver, device = _open(index)
    name = ctypes.create_string_buffer(256)
    driver.cuDeviceGetName(name, len(name), device)
    return name.value.decode()


def compute_capability(index: int) -> tuple[int, int]:
    driver, device = _open(index)
    major, minor = ctypes.c_int(), ctypes.c_int()
    for number, attribute in zip((major, minor), COMPUTE_CAPABILITY, strict=True):
        driver.cuDeviceGetAttribute(ctypes.byref(number), attribute, device)
    return major.value, minor.value


def describe_gpu(index: int) -> str:
    major, minor = compute_capability(index)
    return f"the {gpu_name(index)} (compute capability {major}.{minor})"


def require_gpu(index: int, cuda_major: int = 13) -> str:
    """The name of a GPU that this process can open, with a driver for that CUDA. Otherwise libraries fail obscurely."""
    name, version = gpu_name(index), ctypes.c_int()
    _open(index)[0].cuDriverGetVersion(ctypes.byref(version))
    major, minor = version.value // 1000, version.value % 1000 // 10
    if major < cuda_major:
        raise UnavailableError(
            f"the NVIDIA driver is too old: it supports CUDA {major}.{minor}, and this needs CUDA {cuda_major}. "
            f"Install {f'driver {FIRST_DRIVER[cuda_major]} or later' if cuda_major in FIRST_DRIVER else 'a newer one'}"
        )
    with _context(index):
        return name


def free_memory(index: int) -> int:
    """Bytes, as a process sees them once it has a CUDA context."""
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    with _context(index) as driver:
        driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
    return free.value


def reports_no_memory(message: str) -> bool:
    """TensorRT and ONNX Runtime tell running out of memory from other failures only in words."""
    words = ("out of memory", "outofmemory", "out_of_memory", "failed to allocate", "alloc_failed", "available memory")
    return any(word in message.lower() for word in words)


@contextmanager
def _context(index: int) -> Iterator[ctypes.CDLL]:
    driver, device = _open(index)
    context = ctypes.c_void_p()
    code = driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
    if code == CUDA_ERROR_OUT_OF_MEMORY:
        raise OutOfMemoryError(f"cuda:{index} has no memory left for another process: nvidia-smi shows what holds it")
    if code == CUDA_ERROR_DEVICE_UNAVAILABLE:
        raise UnavailableError(f"cuda:{index} is in exclusive mode, and another process has it: nvidia-smi shows which")
    if code:
        raise UnavailableError(f"cannot use cuda:{index} (CUDA error {code}): nvidia-smi shows its state")
    driver.cuCtxPushCurrent_v2(context)
    try:
        yield driver
    finally:
        driver.cuCtxPopCurrent_v2(ctypes.byref(context))
        driver.cuDevicePrimaryCtxRelease_v2(device)


def _open(index: int) -> tuple[ctypes.CDLL, ctypes.c_int]:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        raise NoGpuError(f"no NVIDIA driver was found: {CURE}") from None
    if code := driver.cuInit(0):
        kind = NoGpuError if code == CUDA_ERROR_NO_DEVICE else UnavailableError
        raise kind(f"the NVIDIA driver finds no usable GPU (CUDA error {code}): {CURE}")
    device = ctypes.c_int()
    if driver.cuDeviceGet(ctypes.byref(device), index):
        raise UnavailableError(f"there is no cuda:{index}: nvidia-smi -L lists the GPUs")
    return driver, device
