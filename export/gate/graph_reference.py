"""A graph as the reference: for an imported model that has no eager form, and for an int8 file's self-test."""

from dataclasses import replace

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from bplat.machine import release_freed_memory
from bplat.runtime.artifact import Artifact
from bplat.runtime.backend import BackendOptions, Outputs, Picks, Pixels
from bplat.runtime.onnxruntime.cpu import CpuSession
from bplat.runtime.tolerance import JITTER

# Their constants are weights, or int8's steps. Other operators' may be places or exponents, which must stay exact.
LAYERS = {"Conv", "Gemm", "MatMul", "LayerNormalization", "BatchNormalization", "DequantizeLinear"}


class GraphReference:
    name = "the fp32 graph"

    def __init__(self, graph: Artifact, threads: int) -> None:
        self._graph, self._threads = graph, threads
        self._session = CpuSession(graph, BackendOptions("cpu", threads, max_batch=1))

    def run(self, images: Pixels, picks: Picks | None = None) -> Outputs:
        assert picks is None, "it shows no picks, so it is never given any"
        return self._session.run(images)

    def jittered(self, deviation: float, seed: int) -> "GraphReference":
        export = self._graph.card.export
        if export and export.precision == "int8":  # it rounds for itself, and the least jitter makes it round afresh
            deviation = JITTER["fp16"]
        model, random = onnx.load_from_string(self._graph.content), np.random.default_rng(seed)
        weights = {name for node in model.graph.node if node.op_type in LAYERS for name in node.input}
        for tensor in model.graph.initializer:
            if tensor.name in weights and tensor.data_type == TensorProto.FLOAT and tensor.dims:
                values = numpy_helper.to_array(tensor)
                moved = values + values * deviation * random.standard_normal(values.shape, np.float32)
                tensor.CopyFrom(numpy_helper.from_array(moved, tensor.name))
        content = model.SerializeToString()
        del model, tensor  # which by now hold every weight twice
        release_freed_memory()
        return GraphReference(replace(self._graph, content=content), self._threads)
