"""An fp16 graph that rounds on a CPU as it may on a GPU.

ONNX Runtime's CPU provider runs most fp16 operators in fp32, and does not round between them. Here every fp16 tensor
is rounded, and so is a layer's running sum after each 16 inputs, as in a tensor core that accumulates in fp16.
"""

import itertools
from dataclasses import replace
from typing import Any

import onnx
from onnx import TensorProto, helper

from bplat.runtime.artifact import Artifact
from bplat.runtime.backend import BackendOptions
from bplat.runtime.onnxruntime.cpu import CpuSession

STEP = 16  # inputs, or a convolution's input channels


def rounding_session(fp16: Artifact, threads: int) -> CpuSession:
    graph = with_rounding(onnx.load_from_string(fp16.content))
    artifact = replace(fp16, content=graph.SerializeToString())
    return CpuSession(artifact, BackendOptions("cpu", threads, max_batch=1, optimise=False))


def with_rounding(model: onnx.ModelProto) -> onnx.ModelProto:
    """Each fp16 operator becomes an fp32 one between casts, which ONNX Runtime leaves in place."""
    del model.graph.value_info[:]  # the converter leaves some with their old type
    model = onnx.shape_inference.infer_shapes(model)
    graph, nodes = model.graph, _Nodes()
    weights = {tensor.name: list(tensor.dims) for tensor in graph.initializer}
    values = (*graph.input, *graph.value_info, *graph.output)
    halves = {value.name for value in values if value.type.tensor_type.elem_type == TensorProto.FLOAT16}
    halves |= {tensor.name for tensor in graph.initializer if tensor.data_type == TensorProto.FLOAT16}

    for node in graph.node:
        if node.op_type == "Cast" or halves.isdisjoint(node.input):
            nodes.written.append(node)
            continue
        inputs = [nodes.widen(name) if name in halves else name for name in node.input]
        is_layer = node.op_type in ("Gemm", "MatMul", "Conv") and node.input[1] in weights
        if is_layer:
            results = [_summed_in_steps(nodes, node, inputs, weights[node.input[1]])]
        else:
            results = nodes.add(node.op_type, inputs, len(node.output), **_attributes(node))
        for result, name in zip(results, node.output, strict=True):
            if name in halves:
                nodes.written.append(helper.make_node("Cast", [result], [name], to=TensorProto.FLOAT16))
            else:
                nodes.written.append(helper.make_node("Identity", [result], [name]))
    del graph.node[:]
    graph.node.extend(nodes.written)
    return model


def _summed_in_steps(nodes: "_Nodes", layer: onnx.NodeProto, inputs: list[str], weight_shape: list[int]) -> str:
    attributes = _attributes(layer)
    if layer.op_type == "Conv":
        input_axis, weight_axis = 1, 1
    else:
        input_axis, weight_axis = -1, -1 if attributes.get("transB") else -2
    steps = -(-weight_shape[weight_axis] // STEP)
    if steps == 1 or attributes.get("group", 1) > 1:  # such sums are short
        return nodes.add(layer.op_type, inputs, **attributes)[0]

    x, weight, *bias = inputs
    xs = nodes.add("Split", [x], steps, axis=input_axis, num_outputs=steps)
    weights = nodes.add("Split", [weight], steps, axis=weight_axis, num_outputs=steps)
    (total,) = nodes.add(layer.op_type, [xs[0], weights[0], *bias], **attributes)
    for piece in zip(xs[1:], weights[1:], strict=True):
        (product,) = nodes.add(layer.op_type, list(piece), **attributes)
        (rounded,) = nodes.add("Cast", [total], to=TensorProto.FLOAT16)
        (total,) = nodes.add("Add", [nodes.widen(rounded), product])
    return total


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


class _Nodes:
    def __init__(self) -> None:
        self.written: list[onnx.NodeProto] = []
        self._numbers = itertools.count()

    def add(self, kind: str, inputs: list[str], outputs: int = 1, **attributes: Any) -> list[str]:
        names = [f"rounding/{next(self._numbers)}" for _ in range(outputs)]
        self.written.append(helper.make_node(kind, inputs, names, **attributes))
        return names

    def widen(self, tensor: str) -> str:
        return self.add("Cast", [tensor], to=TensorProto.FLOAT)[0]
