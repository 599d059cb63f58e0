"""For code that is running on the null GPU."""

import ctypes
from collections import Counter


def take_counts():
    """The calls of each CUDA function since the last time. Kernels are counted as "launch"."""
    read = ctypes.CDLL("libnullgpu.so").null_gpu_take_counts
    read.restype = ctypes.c_char_p
    return Counter({function: int(calls) for function, calls in map(str.split, read().decode().splitlines())})


def set_status(function, status):
    """From now on, `function` returns this error code. 0 mends it."""
    ctypes.CDLL("libnullgpu.so").null_gpu_set_status(function.encode(), status)
