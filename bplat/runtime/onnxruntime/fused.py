"""An exported BPLAT or plain ViT, with what lies between its matrix products handed to our own kernels.

The file stays standard ONNX. Its card says where each block's parts lie.
"""

from collections import defaultdict

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper

from bplat.card import BlockPlaces
from bplat.runtime.onnxruntime.kernels import STEP
from bplat.runtime.onnxruntime.rewrite import DOMAIN, Operand, Rewrite

# In the order of a kernel's last operands: a node's type, and which of its inputs is the result so far. The operand
# is its other input: a residual, each channel's gain and shift, and the step. A GELU's only has to be there.
FOLLOWERS = [("Gelu", 0), ("Add", 1), ("Mul", 0), ("Add", 0), ("QuantizeLinear", 0)]


def fuse_kernels(model: onnx.ModelProto, blocks: list[BlockPlaces]) -> bool:
    """Change `model` in place, unless the kernels do not fit its width. A missing place raises KeyError."""
    graph = Rewrite(model.graph)
    if graph.constant(blocks[0].attention_norm, 1).size % STEP:
        return False
    for block in blocks:
        for norm in filter(None, (block.attention_norm, block.ffn_norm, block.output_norm)):
            graph.replace(norm, "Norm", graph.source(norm), *_norm(graph, norm))
        graph.replace(block.activation, "Gelu", graph.source(block.activation))
        if block.mix:
            graph.replace(block.mix, "Mix", *_depthwise(graph, block.mix_convolution))
            _fuse_attention(graph, block)
        else:
            _fuse_plain_attention(graph, block)
    graph.drop_unused()
    model.opset_import.append(helper.make_opsetid(DOMAIN, 1))
    return True


def _fuse_attention(graph: Rewrite, block: BlockPlaces) -> None:
    if not block.window_scores or not block.picks:  # the kernel needs both kinds of head
        return
    centroids, bias = graph.constant(block.cosines, 0), graph.constant(block.window_scores, 1)
    if centroids.shape[2] % STEP:
        return
    heads = bias.shape[1] + len(centroids)
    graph.replace(
        block.attention,
        "Attend",
        *_depthwise(graph, block.position_convolution),
        block.queries_and_keys,
        graph.constant(block.window_values, 1)[:, 0] // heads,  # from the first head's rows to tokens
        np.pad(bias.swapaxes(2, 3), [(0, 0)] * 3 + [(0, -bias.shape[2] % STEP)]),
        centroids,
        graph.source(block.cluster_scores, 1),  # the tie-break
        graph.source(block.cluster_bias),  # its table
        *_norm(graph, block.sphere),
    )
    graph.move_output(block.picks, to=block.attention)


def _fuse_plain_attention(graph: Rewrite, block: BlockPlaces) -> None:
    transposed = [*graph.makers[block.window_scores].input, block.window_values]
    q, k, v = map(graph.source, transposed)
    if graph.constant(q, 1)[-1] % STEP == 0:  # a head's width
        graph.replace(block.attention, "AttendAll", q, k, v)


def _norm(graph: Rewrite, output: str) -> list[Operand]:
    node = graph.makers[output]
    return [*node.input[1:], np.array(helper.get_node_attr_value(node, "epsilon"), np.float32)]


def _depthwise(graph: Rewrite, convolution: str) -> tuple[str, NDArray[np.float32]]:
    """The tokens before they were transposed to channels first, and the nine taps above the bias."""
    weight, bias = graph.constant(convolution, 1), graph.constant(convolution, 2)
    return graph.source(graph.source(convolution)), np.vstack([weight.reshape(-1, 9).T, bias])


def absorb_followers(model: onnx.ModelProto) -> None:
    """Let each kernel do the element-wise nodes that follow it, as it stores each result.

    Alone, each would read and write the whole tensor. `Output` in kernels/kernels.h says what a kernel can take on.
    """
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
