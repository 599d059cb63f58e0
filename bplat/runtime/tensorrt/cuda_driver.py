"""The few CUDA driver calls that running an engine takes. Whatever is allocated here is freed with the Device."""

import ctypes
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bplat.errors import DeviceFaultError, OutOfMemoryError, UnavailableError


def _driver() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise UnavailableError("cuda-bindings is not installed: run pip install 'cuda-bindings>=13,<14'") from error
    return driver


class Device:
    """One GPU's primary context, which TensorRT shares, and a stream of our own on it.

    It has the few driver calls that running an engine takes. Whatever it allocates is freed with it.
    """

    def __init__(self, index: int) -> None:
        self._api = _driver()
        self._call("cuInit", 0)
        self._context = self._call("cuDevicePrimaryCtxRetain", self._call("cuDeviceGet", index))
        self._owned: list[tuple[str, Any]] = []
        weakref.finalize(self, _release, self._api, self._context, self._owned).atexit = False
        self.activate()
        flags = int(self._api.CUstream_flags.CU_STREAM_NON_BLOCKING)
        self._stream = self._own("cuStreamDestroy", self._call("cuStreamCreate", flags))
        self.stream = int(self._stream)

    def activate(self) -> None:
        """The current context belongs to the calling thread."""
        self._call("cuCtxSetCurrent", self._context)

    def allocate(self, size: int) -> int:
        return int(self._own("cuMemFree", self._call("cuMemAlloc", max(size, 1))))

    def pinned(self, shape: tuple[int, ...], dtype: type) -> NDArray[Any]:
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        address = self._own("cuMemFreeHost", self._call("cuMemHostAlloc", size, 0))
        return np.frombuffer(memoryview((ctypes.c_char * size).from_address(int(address))), dtype).reshape(shape)

    def upload(self, address: int, array: NDArray[Any]) -> None:
        self._call("cuMemcpyHtoDAsync", address, array.ctypes.data, array.nbytes, self._stream)

    def download(self, array: NDArray[Any], address: int) -> None:
        self._call("cuMemcpyDtoHAsync", array.ctypes.data, address, array.nbytes, self._stream)

    def synchronize(self) -> None:
        self._call("cuStreamSynchronize", self._stream)

    def capture(self, enqueue: Callable[[], None]) -> Any:
        # Thread-local: during a reload, the old model goes on serving from another thread.
        mode = self._api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        self._call("cuStreamBeginCapture", self._stream, mode)
        try:
            enqueue()
        finally:
            graph = self._own("cuGraphDestroy", self._call("cuStreamEndCapture", self._stream))
        return self._own("cuGraphExecDestroy", self._call("cuGraphInstantiate", graph, 0))

    def launch(self, graph: Any) -> None:
        self._call("cuGraphLaunch", graph, self._stream)

    def _own(self, release: str, handle: Any) -> Any:
        self._owned.append((release, handle))
        return handle

    def _call(self, function: str, *arguments: Any) -> Any:
        status, *results = getattr(self._api, function)(*arguments)
        if status == self._api.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise OutOfMemoryError("the GPU is out of memory: lower --max-batch, or free some (see nvidia-smi)")
        if int(status):
            raise DeviceFaultError(f"{function} failed with {status.name}")
        return results[0] if results else None


def _release(api: Any, context: Any, owned: list[tuple[str, Any]]) -> None:
    api.cuCtxPushCurrent(context)
    for function, handle in reversed(owned):
        getattr(api, function)(handle)
    api.cuCtxPopCurrent()
