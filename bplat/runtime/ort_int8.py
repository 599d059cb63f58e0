"""An INT8 graph, as ONNX Runtime's CPU provider runs it fastest.

The file holds standard, symmetric quantise and dequantise pairs, as TensorRT needs. ONNX Runtime would run such a
Gemm in float, since its bias and output are float. Its own fused operator, or ours, does the same sums in integers.
"""

import numpy as np
import onnx
from onnx import helper

from bplat.runtime.ort_packed import packed
from bplat.runtime.ort_rewrite import Rewrite

MICROSOFT = "com.microsoft"
ZERO = np.array(128, np.uint8)  # x86 multiplies unsigned by signed bytes


def with_integer_kernels(graph: bytes, ours: bool = False) -> bytes:
    """`ours` is for a graph that has our other kernels already."""
    model = onnx.load_from_string(graph)
    r, makers = Rewrite(model.graph), {node.output[0]: node for node in model.graph.node}
    for gemm in model.graph.node:
        sources = [makers.get(name) for name in gemm.input[:2]]
        if gemm.op_type != "Gemm" or not all(node and node.op_type == "DequantizeLinear" for node in sources):
            continue
        activation, weight = (makers[name] for name in gemm.input[:2])
        quantise, step, bias = makers[activation.input[0]], activation.input[1], gemm.input[2]
        if ours and (layout := packed(r.constant(weight, 0))):
            scales = r.constant(activation, 1) * r.constant(weight, 1)
            r.replace(gemm, "Linear", quantise.input[0], step, scales, bias, *layout)
        else:
            quantise.input[2] = r.add(f"{gemm.output[0]}.zero", ZERO)
            operands = quantise.output[0], weight.input[0], step, weight.input[1], ZERO, "", bias
            r.replace(gemm, "MatMulIntegerToFloat", *operands, domain=MICROSOFT)
    r.drop_unused()
    model.opset_import.append(helper.make_opsetid(MICROSOFT, 1))
    return model.SerializeToString()
