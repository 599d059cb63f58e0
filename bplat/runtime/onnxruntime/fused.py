"""An exported BPLAT or plain ViT, with its nodes fused in memory as a CPU runs them fastest. The file is unchanged."""

from collections import defaultdict
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper

from bplat.card import BlockPlaces
from bplat.runtime.onnxruntime.kernels import COLUMNS, STEP
from bplat.runtime.onnxruntime.rewrite import DOMAIN, Operand, Rewrite

# In the order of a kernel's last operands: a node's type, and which of its inputs is the result so far. The operand
# is its other input: a residual, each channel's gain and shift, and the step. A GELU's only has to be there.
FOLLOWERS = [("Gelu", 0), ("Add", 1), ("Mul", 0), ("Add", 0), ("QuantizeLinear", 0)]

MICROSOFT = "com.microsoft"
ZERO = np.array(128, np.uint8)  # x86 multiplies unsigned by signed bytes

# A 16-bit lane adds eight products with activations in [-128, 127]. Its weights' magnitudes may sum to this.
MOST_WEIGHT = 255


def fuse_kernels(model: onnx.ModelProto, blocks: list[BlockPlaces]) -> bool:
    """Hand what lies between the matrix products to our kernels, unless they do not fit the model's width.

    The card says where each block's parts lie. A missing place raises KeyError.
    """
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


def fuse_integer_products(model: onnx.ModelProto, kernel: str | None = None) -> None:
    """`kernel` names a product of ours, for a graph that has our other kernels already.

    The file holds standard, symmetric quantise and dequantise pairs, as TensorRT needs. ONNX Runtime would run such a
    Gemm in float, since its bias and output are float. Its own fused operator, or ours, does the same sums in integers.
    """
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


def packed(weights: NDArray[np.int8], product: str) -> list[NDArray[Any]] | None:
    """[inputs, outputs] as kernels/linear.c takes them for that operator. None for weights that it cannot take."""
    return _in_panels(weights) if product == "VnniProduct" else _in_pieces(weights)


def _in_panels(weights: NDArray[np.int8]) -> list[NDArray[Any]] | None:
    inputs, outputs = weights.shape
    if inputs % STEP or outputs % COLUMNS:
        return None
    starts = weights.sum(0, dtype=np.int32) * -128  # takes back the 128 that makes each activation unsigned
    words = weights.reshape(-1, 4, outputs).swapaxes(1, 2).copy().view(np.int32)[..., 0]
    return [np.vstack([starts, words]).reshape(-1, outputs // COLUMNS, COLUMNS).swapaxes(0, 1)]


def _in_pieces(weights: NDArray[np.int8]) -> list[NDArray[Any]] | None:
    """The pieces, their places and the bounds."""
    inputs, outputs = weights.shape
    if inputs % STEP or outputs % STEP or max(-int(weights.min()), int(weights.max())) > MOST_WEIGHT // 4:
        return None
    # [piece, vector, turn, column, lane of that column, pair]: a turn is four inputs, and a piece four turns.
    pieces = weights.reshape(-1, 4, 2, 2, outputs // STEP, 2, 8).transpose(4, 0, 5, 1, 6, 2, 3)
    pieces = pieces.reshape(-1, *pieces.shape[2:])

    # A piece that is too heavy, as a few in a hundred are, runs twice, with half of its turns each time.
    heavy = (_by_lane(abs(pieces)) > MOST_WEIGHT).any((1, 2, 3))
    origins = np.repeat(np.arange(len(pieces)), 1 + heavy)
    pieces, firsts = pieces[origins], np.searchsorted(origins, np.flatnonzero(heavy))
    pieces[firsts, :, 2:] = pieces[firsts + 1, :, :2] = 0

    starts = _by_lane(pieces) * np.int16(-128)
    words = np.hstack([part.reshape(len(pieces), -1).view(np.int32) for part in (starts, pieces)])
    panels, places = np.divmod(origins, inputs // STEP)
    return [words, places.astype(np.int32), np.searchsorted(panels, np.arange(outputs // STEP + 1)).astype(np.int32)]


def _by_lane(pieces: NDArray[np.int8]) -> NDArray[np.int16]:
    pairs = pieces.sum(2, dtype=np.int16)
    return pairs[..., 0] + pairs[..., 1]
