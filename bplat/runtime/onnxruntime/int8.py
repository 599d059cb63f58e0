"""An INT8 graph, as ONNX Runtime's CPU provider runs it fastest.

The file holds standard, symmetric quantise and dequantise pairs, as TensorRT needs. ONNX Runtime would run such a
Gemm in float, since its bias and output are float. Its own fused operator, or ours, does the same sums in integers.
"""

from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper

from bplat.runtime.onnxruntime.kernels import COLUMNS, STEP
from bplat.runtime.onnxruntime.rewrite import Rewrite

MICROSOFT = "com.microsoft"
ZERO = np.array(128, np.uint8)  # x86 multiplies unsigned by signed bytes

# A 16-bit lane adds eight products with activations in [-128, 127]. Its weights' magnitudes may sum to this.
MOST_WEIGHT = 255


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
