"""The session that fits a device."""

from bplat.runtime.artifact import Artifact
from bplat.runtime.backend import BackendOptions
from bplat.runtime.onnxruntime.cpu import CpuSession
from bplat.runtime.onnxruntime.cuda import CudaSession


def open_backend(artifact: Artifact, options: BackendOptions) -> CpuSession | CudaSession:
    return CpuSession(artifact, options) if options.device == "cpu" else CudaSession(artifact, options)
