"""A TensorRT engine, ready to run."""

import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from bplat.errors import DeviceFaultError
from bplat.runtime.artifact import REBUILD, Artifact
from bplat.runtime.backend import OptimisationError, Outputs, Pixels, buckets_up_to, in_buckets
from bplat.runtime.onnx_file import output_widths
from bplat.runtime.tensorrt import library
from bplat.runtime.tensorrt.builder import SINGLE_IMAGE_PROFILE
from bplat.runtime.tensorrt.cuda_driver import Device

CUDA_GRAPHS = "CUDA graphs"


class Engine:
    """Every bucket shares the buffers and the workspace, and has a context and a CUDA graph of its own.

    A captured graph records its context's state, so one context cannot serve two shapes.
    """

    name = "tensorrt"

    def __init__(self, artifact: Artifact, index: int, capture: bool) -> None:
        card, origin, trt = artifact.card, artifact.origin, library.tensorrt()
        assert origin
        self.device, self.precision = f"cuda:{index}", artifact.export.precision
        self.optimisation = CUDA_GRAPHS if capture else None
        largest = origin.max_batch
        self.batch_sizes: Sequence[int] = [largest] if artifact.export.batch_size else buckets_up_to(largest)
        self._gpu, self._lock = Device(index), threading.Lock()

        library.forget_errors()
        self._runtime = trt.Runtime(library.logger())
        self._engine = self._runtime.deserialize_cuda_engine(artifact.content)
        if self._engine is None:
            raise library.failure(f"{library.name_and_version()} cannot load {artifact.path} on this GPU: {REBUILD}")

        self._images = self._gpu.pinned((largest, card.size, card.size, 3), np.uint8)
        self._images.fill(0)
        widths = output_widths(card)
        self._outputs = {name: self._gpu.pinned((largest, width), np.float32) for name, width in widths.items()}
        buffers = {"image": self._images} | self._outputs
        self._addresses = {name: self._gpu.allocate(buffer.nbytes) for name, buffer in buffers.items()}
        self._workspace = self._gpu.allocate(self._engine.device_memory_size_v2)
        self._config = self._engine.create_runtime_config()
        self._config.set_execution_context_allocation_strategy(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        if library.is_rtx():
            # It compiles each shape's kernels at run time. Left to itself it would swap them in after the self-test.
            eager = trt.DynamicShapesKernelSpecializationStrategy.EAGER
            self._config.dynamic_shapes_kernel_specialization_strategy = eager
            if capture:
                self._config.cuda_graph_strategy = trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE

        self._contexts = {batch: self._context(batch) for batch in self.batch_sizes}
        self._graphs: dict[int, Any] = {}
        for batch in self.batch_sizes:
            self._enqueue(batch)  # the first run at a shape does work that cannot be captured
            self._gpu.synchronize()
            if capture and not library.is_rtx():
                self._capture(batch)

    def run(self, images: Pixels) -> Outputs:
        with self._lock:
            self._gpu.activate()
            return in_buckets(self._run_bucket, images, self.batch_sizes)

    def _context(self, batch: int) -> Any:
        context = self._engine.create_execution_context(self._config)
        prepared = context is not None
        if prepared and batch == 1 and self._engine.num_optimization_profiles > SINGLE_IMAGE_PROFILE:
            prepared = context.set_optimization_profile_async(SINGLE_IMAGE_PROFILE, self._gpu.stream)
        if not (prepared and context.set_input_shape("image", self._images[:batch].shape)):
            raise library.failure(f"TensorRT cannot prepare batch {batch} on this GPU: {REBUILD}")
        context.set_device_memory(self._workspace, self._engine.device_memory_size_v2)
        for name, address in self._addresses.items():
            context.set_tensor_address(name, address)
        return context

    def _capture(self, batch: int) -> None:
        try:
            self._graphs[batch] = self._gpu.capture(partial(self._enqueue, batch))
        except DeviceFaultError as error:  # the same work has just run, so it is the capture that failed
            raise OptimisationError(CUDA_GRAPHS, str(error)) from error

    def _enqueue(self, batch: int) -> None:
        self._gpu.upload(self._addresses["image"], self._images[:batch])
        if not self._contexts[batch].execute_async_v3(self._gpu.stream):
            raise library.failure(f"TensorRT failed on {self.device}", DeviceFaultError)
        for name, output in self._outputs.items():
            self._gpu.download(output[:batch], self._addresses[name])

    def _run_bucket(self, images: Pixels) -> Outputs:
        batch = len(images)
        self._images[:batch] = images
        if batch in self._graphs:
            self._gpu.launch(self._graphs[batch])
        else:
            self._enqueue(batch)
        self._gpu.synchronize()
        return Outputs(*(output[:batch].copy() for output in self._outputs.values()))
