"""An exported BPLAT graph, with what lies between its matrix products handed to our own kernels.

The file stays standard ONNX. The nodes are found by the names that the exporter gives them, and the card's self-test
then holds the result to eager PyTorch.
"""

import re

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper

from bplat.runtime.kernels import STEP
from bplat.runtime.ort_rewrite import DOMAIN, Operand, Rewrite


def with_fused_kernels(graph: bytes) -> bytes | None:
    """None for a graph that they do not fit: an odd width, or one that another tool has rewritten."""
    model = onnx.load_from_string(graph)
    blocks = [found[1] for node in model.graph.node if (found := re.fullmatch(r"(blocks\.\d+/)Gemm_0", node.name))]
    rewrite = Rewrite(model.graph)
    try:
        if not blocks or rewrite.constant(f"{blocks[0]}LayerNormalization_0", 1).size % STEP:
            return None
        for block in blocks:
            _fuse_block(rewrite, block)
    except KeyError:
        return None
    rewrite.drop_unused()
    model.opset_import.append(helper.make_opsetid(DOMAIN, 1))
    return model.SerializeToString()


def _fuse_block(r: Rewrite, block: str) -> None:
    for norm in (f"{block}LayerNormalization_{index}" for index in range(3)):
        r.replace(norm, "Norm", r.nodes[norm].input[0], *_norm(r, norm))
    r.replace(f"{block}Gelu_0", "Gelu", f"{block}Gemm_3")
    r.replace(f"{block}Add_2", "Mix", f"{block}Reshape_5", _taps(r, f"{block}Conv_1"))
    if f"{block}ibla/Add_0" not in r.nodes or f"{block}sbla/picks" not in r.nodes:  # an ablation
        return
    centroids, bias = r.constant(f"{block}sbla/MatMul_0", 0), r.constant(f"{block}ibla/Add_0", 1)
    if centroids.shape[2] % STEP:
        return
    heads = bias.shape[1] + len(centroids)
    r.replace(
        f"{block}Add_0",
        "Attend",
        f"{block}Reshape_2",
        _taps(r, f"{block}Conv_0"),
        f"{block}Gemm_0",
        r.constant(f"{block}ibla/Gather_2", 1)[:, 0] // heads,  # from the first head's rows to tokens
        np.pad(bias.swapaxes(2, 3), [(0, 0)] * 3 + [(0, -bias.shape[2] % STEP)]),
        centroids,
        r.nodes[f"{block}sbla/scores"].input[1],
        r.nodes[f"{block}sbla/GatherElements_0"].input[0],
        *_norm(r, f"{block}sbla/LayerNormalization_0"),
    )


def _norm(r: Rewrite, name: str) -> list[Operand]:
    node = r.nodes[name]
    return [*node.input[1:], np.array(helper.get_node_attr_value(node, "epsilon"), np.float32)]


def _taps(r: Rewrite, convolution: str) -> NDArray[np.float32]:
    weight, bias = r.constant(convolution, 1), r.constant(convolution, 2)
    return np.vstack([weight.reshape(-1, 9).T, bias])
