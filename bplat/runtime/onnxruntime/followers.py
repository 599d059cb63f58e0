"""The element-wise nodes that follow one of our kernels, done by that kernel as it stores each result.

Alone, each would read and write the whole tensor. `Output` in kernels/kernels.h says what a kernel can take on.
"""

from collections import defaultdict

import numpy as np
import onnx

from bplat.runtime.onnxruntime.rewrite import DOMAIN, Rewrite

# In the order of a kernel's last operands: a node's type, and which of its inputs is the result so far. The operand
# is its other input: a residual, each channel's gain and shift, and the step. A GELU's only has to be there.
FOLLOWERS = [("Gelu", 0), ("Add", 1), ("Mul", 0), ("Add", 0), ("QuantizeLinear", 0)]


def absorb_followers(model: onnx.ModelProto) -> None:
    """Change `model` in place."""
    graph, readers = Rewrite(model.graph), defaultdict[str, list[onnx.NodeProto]](list)
    for node in model.graph.node:
        for tensor in node.input:
            readers[tensor].append(node)
    present = graph.add("present", np.ones(1, np.float32))

    for kernel in [node for node in model.graph.node if node.domain == DOMAIN]:
        for kind, place in FOLLOWERS:
            result = kernel.output[0]
            if [node.op_type for node in readers[result]] != [kind] or readers[result][0].input[place] != result:
                kernel.input.append("")
                continue
            (follower,) = readers[result]
            kernel.input.append(present if kind == "Gelu" else follower.input[1 - place])
            kernel.output[0], follower.output[0] = follower.output[0], f"{result}.absorbed"
        if kernel.input[-1]:
            kernel.op_type += "ToBytes"
    graph.drop_unused()
