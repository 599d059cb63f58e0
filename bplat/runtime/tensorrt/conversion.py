"""An ONNX file to an engine file, for `bplat engine`."""

from pathlib import Path

from bplat.errors import BplatError, NoGpuError
from bplat.files import ENGINE, ENGINE_CARD, check_output
from bplat.machine import parse_device
from bplat.progress import warn
from bplat.runtime.artifact import Artifact, read_artifact, sidecar
from bplat.runtime.gpu import gpu_index, require_gpu
from bplat.runtime.loaded import INT8_ON_A_GPU, LoadedModel
from bplat.runtime.tensorrt import builder, library
from bplat.runtime.tensorrt.cuda_driver import Device


def write_engine(onnx: Path, out: Path, max_batch: int = 32, device: str = "auto") -> Artifact:
    """Where there is a GPU, the engine is written only after it has passed the self-test."""
    graph, device = read_artifact(onnx), parse_device(device)
    if graph.card.export is None or graph.kind != "onnx":
        raise BplatError(f"{onnx} is not an ONNX file: make one with bplat export")
    check_output(out, ENGINE)
    check_output(sidecar(out), ENGINE_CARD)
    if device == "cpu":
        raise BplatError("an engine is for a GPU: pass --device cuda, or leave it out")
    try:
        gpu = require_gpu(gpu_index(device))
    except NoGpuError:
        if device != "auto" or not library.is_rtx():  # only tensorrt-rtx builds without one
            raise
        gpu = None
    if graph.card.export.precision == "int8":
        warn(INT8_ON_A_GPU)
    if gpu:
        library.require_support(gpu_index(device))
        Device(gpu_index(device))  # makes it the current device

    engine = builder.build_engine(graph, out, max_batch, gpu)
    if gpu:
        LoadedModel(engine, device=device).close()
    builder.save_engine(engine)
    return engine
