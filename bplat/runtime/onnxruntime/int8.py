"""An INT8 graph, as ONNX Runtime's CPU provider runs it fastest.

The file holds standard, symmetric quantise and dequantise pairs, as TensorRT needs. ONNX Runtime would run such a
Gemm in float, since its bias and output are float. Its own fused operator, or ours, does the same sums in integers.
"""

import numpy as np
import onnx
from onnx import helper

from bplat.runtime.onnxruntime.packed import packed
from bplat.runtime.onnxruntime.rewrite import Rewrite

MICROSOFT = "com.microsoft"
ZERO = np.array(128, np.uint8)  # x86 multiplies unsigned by signed bytes


def fuse_integer_products(model: onnx.ModelProto, kernel: str | None = None) -> None:
    """Change `model` in place. `kernel` names a product of ours, for a graph that has our other kernels already."""
    graph = Rewrite(model.graph)
    dequantised = {node.output[0] for node in model.graph.node if node.op_type == "DequantizeLinear"}
    for gemm in model.graph.node:
        if gemm.op_type != "Gemm" or not dequantised.issuperset(gemm.input[:2]):
            continue
        (activation, weight, bias), (product,) = gemm.input, gemm.output
        quantised, step = graph.source(activation), graph.source(activation, 1)
        graph.makers[quantised].input[2] = graph.add(f"{product}.zero", ZERO)
        if kernel and (layout := packed(graph.constant(weight, 0), kernel)):
            scales = graph.constant(activation, 1) * graph.constant(weight, 1)
            graph.replace(product, kernel, quantised, scales, bias, *layout)
        else:
            operands = quantised, graph.source(weight), step, graph.source(weight, 1), ZERO, "", bias
            graph.replace(product, "MatMulIntegerToFloat", *operands, domain=MICROSOFT)
    graph.drop_unused()
    model.opset_import.append(helper.make_opsetid(MICROSOFT, 1))
