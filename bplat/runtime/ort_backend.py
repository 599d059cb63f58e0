"""ONNX Runtime, on a CPU or on CUDA."""

import threading
from typing import Any

import numpy as np
import onnxruntime as ort

from bplat.errors import BplatError, DeviceFaultError, UnavailableError, first_line
from bplat.runtime import kernels
from bplat.runtime.artifact import Artifact
from bplat.runtime.backend import Demand, Logits, Pixels, buckets_up_to, in_buckets
from bplat.runtime.gpu import gpu_index, gpu_name
from bplat.runtime.ort_fused import with_fused_kernels
from bplat.runtime.ort_int8 import with_integer_kernels

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


def open_backend(artifact: Artifact, demand: Demand) -> "CpuSession | CudaSession":
    return CpuSession(artifact, demand) if demand.device == "cpu" else CudaSession(artifact, demand)


def open_session(
    graph: bytes, threads: int, providers: list[Any] | None = None, operators: str | None = None
) -> ort.InferenceSession:
    options = ort.SessionOptions()
    if operators:
        options.register_custom_ops_library(operators)
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # errors reach us as exceptions
    options.add_session_config_entry("session.force_spinning_stop", "1")  # between runs the cores are for decoding
    try:
        session = ort.InferenceSession(graph, options, providers or [CPU], enable_fallback=False)
    except Exception as error:  # ONNX Runtime's exceptions share no base class
        raise BplatError(f"ONNX Runtime cannot load the graph: {first_line(error)}") from error
    session._model_bytes = None  # a copy of every weight, kept only to change providers
    return session


def for_cpu(artifact: Artifact) -> tuple[bytes, str | None]:
    """The graph as the CPU provider runs it fastest, and the library of operators that it then needs."""
    assert artifact.card.export
    precision, library = artifact.card.export.precision, kernels.library()
    fused = with_fused_kernels(artifact.content) if library and kernels.suit(artifact.card) else None
    graph = fused or artifact.content
    if precision == "int8":
        graph = with_integer_kernels(graph, ours=bool(fused) and kernels.multiply_bytes_faster())
    return graph, library if fused else None


class CpuSession:
    name, device = "onnxruntime", "cpu"

    def __init__(self, artifact: Artifact, demand: Demand) -> None:
        export = artifact.card.export
        assert export
        self.precision = export.precision
        graph, operators = for_cpu(artifact)
        self._session = open_session(graph, demand.threads, operators=operators)
        # A run that outgrows the cache is slower an image. Only the smallest model gains from several a thread.
        small = artifact.card.architecture == "bplat_n" and artifact.card.size <= 64
        most = demand.threads * (4 if small else 1)
        self._sizes = [export.batch_size] if export.batch_size else range(1, most + 1)

    def logits(self, images: Pixels) -> Logits:
        return in_buckets(self._run, images, self._sizes)

    def _run(self, images: Pixels) -> Logits:
        return self._session.run(None, {"image": images})[0]


class CudaSession:
    """Each batch bucket has its device buffers, allocated and bound once."""

    name = "onnxruntime"

    def __init__(self, artifact: Artifact, demand: Demand) -> None:
        card, index = artifact.card, gpu_index(demand.device)
        assert card.export
        gpu_name(index)
        if CUDA not in ort.get_available_providers():
            raise UnavailableError("this ONNX Runtime has no CUDA provider: replace onnxruntime with onnxruntime-gpu")
        ort.preload_dlls()  # CUDA and cuDNN, if pip installed them
        cure = "it needs driver r580 or later, CUDA 13 and cuDNN 9 (pip install '.[cuda]')"
        try:
            self._session = open_session(artifact.content, 1, [(CUDA, {"device_id": index, "use_tf32": 0}), CPU])
        except BplatError as error:
            raise UnavailableError(f"{error}; on CUDA {cure}") from error
        if self._session.get_providers()[0] != CUDA:  # it falls back without an error
            raise UnavailableError(f"ONNX Runtime could not start its CUDA provider: {cure}")

        self.device, self.precision = f"cuda:{index}", card.export.precision
        self._buckets = [card.export.batch_size] if card.export.batch_size else buckets_up_to(demand.max_batch)
        self._lock, self._bound = threading.Lock(), {}
        for batch in self._buckets:
            image = ort.OrtValue.ortvalue_from_shape_and_type([batch, card.size, card.size, 3], np.uint8, "cuda", index)
            logits = ort.OrtValue.ortvalue_from_shape_and_type([batch, len(card.classes)], np.float32, "cuda", index)
            binding = self._session.io_binding()
            binding.bind_ortvalue_input("image", image)
            binding.bind_ortvalue_output("logits", logits)
            self._bound[batch] = binding, image, logits
            self._run(np.zeros(image.shape(), np.uint8))  # cuDNN chooses its kernels at a shape's first run

    def logits(self, images: Pixels) -> Logits:
        with self._lock:
            return in_buckets(self._run, images, self._buckets)

    def _run(self, images: Pixels) -> Logits:
        binding, image, _ = self._bound[len(images)]
        try:
            image.update_inplace(images)
            binding.synchronize_inputs()
            self._session.run_with_iobinding(binding)
            binding.synchronize_outputs()
            return binding.copy_outputs_to_cpu()[0]
        except Exception as error:  # shapes are checked before this point, so what is left is the device
            raise DeviceFaultError(f"ONNX Runtime failed on {self.device}: {first_line(error)}") from error
