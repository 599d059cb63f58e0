"""An INT8 graph, as ONNX Runtime's CPU provider runs it fastest.

The file holds standard, symmetric quantise and dequantise pairs, as TensorRT needs. ONNX Runtime would run such a
Gemm in float, since its bias and output are float. Its own fused operator does the same sums in integers.
"""

import numpy as np
import onnx
from onnx import helper, numpy_helper

ZERO = "bplat.uint8_zero"


def with_integer_kernels(graph: bytes) -> bytes:
    model = onnx.load_from_string(graph)
    nodes = model.graph.node
    makers = {node.output[0]: node for node in nodes}
    unused = set()
    for gemm in nodes:
        sources = [makers.get(name) for name in gemm.input[:2]]
        if gemm.op_type != "Gemm" or not all(node and node.op_type == "DequantizeLinear" for node in sources):
            continue
        activation, weight = (makers[name] for name in gemm.input[:2])
        makers[activation.input[0]].input[2] = ZERO  # x86 multiplies unsigned by signed bytes
        inputs = [activation.input[0], weight.input[0], activation.input[1], weight.input[1], ZERO, "", gemm.input[2]]
        unused |= set(gemm.input[:2])
        gemm.CopyFrom(helper.make_node("MatMulIntegerToFloat", inputs, gemm.output, gemm.name, domain="com.microsoft"))
    for index in reversed(range(len(nodes))):
        if nodes[index].output[0] in unused:
            del nodes[index]
    model.graph.initializer.append(numpy_helper.from_array(np.array(128, np.uint8), ZERO))
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model.SerializeToString()
