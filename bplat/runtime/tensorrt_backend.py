"""TensorRT, through its own Python API. Nothing here imports torch."""

import hashlib
import threading
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from bplat.errors import BplatError, DeviceFaultError, UnavailableError
from bplat.progress import note, warn
from bplat.runtime import engine_builder as builder
from bplat.runtime.artifact import REBUILD, Artifact, read_artifact
from bplat.runtime.backend import Demand, Logits, Pixels, buckets_up_to, in_buckets
from bplat.runtime.cuda_driver import Device
from bplat.runtime.gpu import gpu_index, gpu_name


def open_backend(artifact: Artifact, demand: Demand) -> "TensorRT":
    if demand.device == "cpu":
        raise UnavailableError(
            "TensorRT needs a GPU: pass --device cuda, or serve the ONNX file with another --backend"
        )
    index = gpu_index(demand.device)
    gpu, library = gpu_name(index), builder.library()
    device = Device(index)
    if origin := artifact.origin:
        if origin.library != library:
            raise BplatError(f"{artifact.path} was built with {origin.library}, and this is {library}: {REBUILD}")
        if origin.gpu not in (None, gpu):
            raise BplatError(f"{artifact.path} was built for the {origin.gpu}, and this GPU is the {gpu}: {REBUILD}")
        return TensorRT(artifact, device, index)

    path = builder.cache_path(gpu, f"{hashlib.sha256(artifact.content).hexdigest()[:16]}-{demand.max_batch}.engine")
    with suppress(BplatError):  # a cached engine that is absent or damaged is built again
        return TensorRT(read_artifact(path), device, index)
    note(f"building a TensorRT engine for the {gpu}; later starts reuse {path}")
    try:
        engine = builder.build_engine(artifact, path, demand.max_batch, gpu)
    except BplatError as error:
        raise UnavailableError(str(error)) from error
    try:
        builder.save_engine(engine)
    except OSError as error:
        warn(f"cannot cache the engine ({error.strerror}): set BPLAT_CACHE to a writable folder")
    return TensorRT(engine, device, index)


class TensorRT:
    """Every bucket shares the buffers and the workspace, and has a context and a CUDA graph of its own.

    A captured graph records its context's state, so one context cannot serve two shapes.
    """

    name = "tensorrt"

    def __init__(self, artifact: Artifact, device: Device, index: int) -> None:
        card, origin, trt = artifact.card, artifact.origin, builder.tensorrt()
        assert card.export and origin
        self.device, self.precision = f"cuda:{index}", card.export.precision
        self._gpu, self._lock = device, threading.Lock()
        self._runtime = trt.Runtime(builder.logger())
        self._engine = self._runtime.deserialize_cuda_engine(artifact.content)
        if self._engine is None:
            raise UnavailableError(f"{builder.library()} cannot load {artifact.path} on this GPU: {REBUILD}")

        self._buckets = [origin.max_batch] if card.export.batch_size else buckets_up_to(origin.max_batch)
        self._images = device.pinned((origin.max_batch, card.size, card.size, 3), np.uint8)
        self._logits = device.pinned((origin.max_batch, len(card.classes)), np.float32)
        self._images.fill(0)
        self._addresses = {
            "image": device.allocate(self._images.nbytes),
            "logits": device.allocate(self._logits.nbytes),
        }
        self._workspace = device.allocate(self._engine.device_memory_size_v2)
        self._config = self._engine.create_runtime_config()
        self._config.set_execution_context_allocation_strategy(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        if builder.is_rtx():  # it compiles kernels at run time, and so captures its graphs itself
            self._config.cuda_graph_strategy = trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE

        self._contexts = {batch: self._context(batch) for batch in self._buckets}
        self._graphs = {}
        for batch in self._buckets:
            self._enqueue(batch)  # the first run at a shape does work that cannot be captured
            device.synchronize()
            if not builder.is_rtx():
                self._graphs[batch] = device.capture(partial(self._enqueue, batch))

    def logits(self, images: Pixels) -> Logits:
        with self._lock:
            self._gpu.activate()
            return in_buckets(self._run, images, self._buckets)

    def _context(self, batch: int) -> Any:
        context = self._engine.create_execution_context(self._config)
        if context is None or not context.set_input_shape("image", self._images[:batch].shape):
            raise UnavailableError(f"TensorRT cannot prepare batch {batch} on this GPU: {REBUILD}")
        context.set_device_memory(self._workspace, self._engine.device_memory_size_v2)
        for name, address in self._addresses.items():
            context.set_tensor_address(name, address)
        return context

    def _enqueue(self, batch: int) -> None:
        self._gpu.upload(self._addresses["image"], self._images[:batch])
        if not self._contexts[batch].execute_async_v3(self._gpu.stream):
            raise DeviceFaultError(f"TensorRT failed on {self.device}")
        self._gpu.download(self._logits[:batch], self._addresses["logits"])

    def _run(self, images: Pixels) -> Logits:
        batch = len(images)
        self._images[:batch] = images
        if batch in self._graphs:
            self._gpu.launch(self._graphs[batch])
        else:
            self._enqueue(batch)
        self._gpu.synchronize()
        return self._logits[:batch].copy()
