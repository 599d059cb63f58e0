"""Whether a GPU is there, asked of the driver itself: ONNX Runtime lists CUDA even without one."""

import ctypes
import sys

from bplat.errors import UnavailableError

CURE = "check that nvidia-smi works (in Docker, pass --gpus all), or pass --device cpu"


def gpu_index(device: str) -> int:
    return 0 if device == "auto" else int(device.removeprefix("cuda:"))


def gpu_name(index: int) -> str:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        raise UnavailableError(f"no NVIDIA driver was found: {CURE}") from None
    if code := driver.cuInit(0):
        raise UnavailableError(f"the NVIDIA driver finds no usable GPU (CUDA error {code}): {CURE}")
    device, name = ctypes.c_int(), ctypes.create_string_buffer(256)
    if driver.cuDeviceGet(ctypes.byref(device), index) or driver.cuDeviceGetName(name, len(name), device):
        raise UnavailableError(f"there is no cuda:{index}: nvidia-smi -L lists the GPUs")
    return name.value.decode()
