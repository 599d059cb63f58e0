"""BPLAT, or a plain ViT, as an ONNX graph written from its weights.

Tracing would keep BatchNorm, the window shuffles and the bias look-ups as run-time work, and leave no say over
precision. Writing the graph folds them into constants; the parity gate holds the result to the eager model.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx
import torch
from torch import nn

from bplat.card import BlockPlaces, Card, Embedding, Export, Precision, Probe
from bplat.export.layers import Activation, Array, Layers, after_norm, array, batch_norm_affine
from bplat.export.static_clusters import cluster_attention
from bplat.export.static_vit import is_plain_vit, write_vit
from bplat.model import BPLAT
from bplat.model.block import Block
from bplat.model.config import Config
from bplat.model.ibla import IBLA
from bplat.model.stem import Stem


@dataclass(frozen=True)
class StaticGraph:
    model: onnx.ModelProto
    export: Export
    linear_inputs: list[str]  # what int8 must calibrate


def has_static_graph(model: nn.Module) -> bool:
    """Any other model is traced."""
    return isinstance(model, BPLAT) or is_plain_vit(model)


def static_graph(
    model: nn.Module,
    card: Card,
    precision: Precision,
    batch: int | None,
    activations: Mapping[str, Activation] | None = None,
) -> StaticGraph:
    g, probes = Layers(precision, activations or {}), list[Probe]()
    x, blocks = _write_bplat(g, model, card, probes) if isinstance(model, BPLAT) else write_vit(g, model, card)
    assert isinstance(model.head, nn.Linear)
    weight, bias = array(model.head.weight), array(model.head.bias)
    g.op("Gemm", x, weight.T.astype(np.float32), bias.astype(np.float32), name="logits")
    export = Export(precision, batch, probes, blocks, Embedding(x, model.head.in_features))
    return StaticGraph(g.model(batch, card.size, len(card.classes)), export, list(g.linear_inputs))


def _write_bplat(g: Layers, model: BPLAT, card: Card, probes: list[Probe]) -> tuple[str, list[BlockPlaces]]:
    """All but the classifier. It returns the embedding."""
    config, blocks = model.config, []
    with g.scope("stem"):
        x = g.reshape(_stem(g, model.stem, card), -1, config.width)
    for index, block in enumerate(model.blocks):
        assert isinstance(block, Block)
        with g.scope(f"blocks.{index}"):
            x = g.op("Add", x, _attention(g, block, config, x, probes))
            x = g.op("Add", x, _ffn(g, block, config, x))
        blocks.append(BlockPlaces(**g.places))

    assert isinstance(model.norm, nn.LayerNorm)
    x = g.reshape(g.layer_norm(x, model.norm), -1, config.grid**2, config.width)
    return g.op("ReduceMean", x, np.array([1]), keepdims=0, name="embedding"), blocks


def _stem(g: Layers, stem: Stem, card: Card) -> str:
    # The input's affine cannot fold into the convolution, whose zero padding comes after it.
    scale = array(stem.before.weight) / (np.array(card.std) * 255)
    shift = array(stem.before.bias) - np.array(card.mean) * 255 * scale
    x = g.transpose(g.cast("image", np.float32), 0, 3, 1, 2)
    x = g.op("Mul", x, scale.astype(np.float32).reshape(3, 1, 1))
    x = g.narrow(g.op("Add", x, shift.astype(np.float32).reshape(3, 1, 1), name="normalised"))
    for weight, bias in _stem_convolutions(stem):
        side = weight.shape[-1]
        x = g.op(
            "Conv", x, g.values(weight), g.values(bias), strides=[2, 2], pads=[side - 2] * 4, kernel_shape=[side] * 2
        )
        x = g.op("Gelu", x)
    x = g.op("Mul", g.transpose(x, 0, 2, 3, 1), g.values(array(stem.after.weight)))
    return g.op("Add", x, g.values(array(stem.after.bias)))


def _stem_convolutions(stem: Stem) -> list[tuple[Array, Array]]:
    """Each one's weight and bias, with its BatchNorm folded in, and without the weights that can have no effect.

    A stem that is inherited from a ViT leaves most of its early channels unread, and uses only 2x2 of their 3x3 taps.
    """
    layers: list[tuple[Array, Array]] = []
    for conv, norm in zip(stem.convs, stem.norms, strict=True):
        scale, bias = batch_norm_affine(norm)  # type: ignore[arg-type]
        weight = array(conv.weight) * scale.reshape(-1, 1, 1, 1)  # type: ignore[arg-type]
        if not weight[:, :, 0].any() and not weight[:, :, :, 0].any():  # only these taps reach the padding
            weight = weight[:, :, 1:, 1:]
        if layers and weight.any():
            is_read = weight.any((0, 2, 3))
            earlier_weight, earlier_bias = layers.pop()
            layers.append((earlier_weight[is_read], earlier_bias[is_read]))
            weight = weight[:, is_read]
        layers.append((weight, bias))
    return layers


def _attention(g: Layers, block: Block, config: Config, x: str, probes: list[Probe]) -> str:
    attention, width, d, tokens = block.attention, config.width, config.head_width, config.grid**2
    weight, bias = after_norm(block.attention_norm, attention.qkv)
    for values in (weight, bias):
        values[: attention.window_heads * d] *= d**-0.5  # the window heads' queries
    x, weight, bias = g.standardise(x, block.attention_norm, weight, bias, "attention_norm")
    qk = g.mark("queries_and_keys", g.linear(x, weight[: 2 * width], bias[: 2 * width]))
    qk = g.reshape(qk, -1, tokens * 2 * config.heads, d)
    v = g.linear(x, weight[2 * width :], bias[2 * width :])
    v_rows = g.reshape(v, -1, tokens * config.heads, d)

    branches = []
    if attention.ibla:
        with g.scope("ibla"):
            branches.append(_window_attention(g, attention.ibla, config, qk, v_rows))
    if attention.sbla:
        with g.scope("sbla"):
            branch, probe = cluster_attention(g, attention.sbla, qk, v_rows, config.heads)
        branches.append(branch)
        probes.append(probe)
    position = g.depthwise(
        v, config.grid, array(attention.lepe.weight), array(attention.lepe.bias), "position_convolution"
    )
    x = g.mark("attention", g.op("Add", g.reshape(g.op("Concat", *branches, axis=2), -1, width), position))
    return g.linear(x, array(attention.project.weight), array(attention.project.bias))


def _window_attention(g: Layers, ibla: IBLA, config: Config, qk: str, v: str) -> str:
    """One gather with constant indices shifts the grid, cuts the windows and splits the heads. To [B, N, H, d]."""
    heads, grid = len(ibla.bias_table), config.grid
    token = ibla.partition(torch.arange(grid**2).view(1, grid, grid, 1)).numpy().astype(np.int32)[0, :, None, :, 0]
    head = np.arange(heads, dtype=np.int32)[:, None]
    q, k = (g.op("Gather", qk, (token * 2 + side) * config.heads + head, axis=1) for side in (0, 1))
    rows = token * config.heads + head  # [windows, H, window²]

    bias = array(ibla.bias(grid, grid))
    scores = g.op("MatMul", q, g.transpose(k, 0, 1, 2, 4, 3))
    scores = g.mark("window_scores", g.op("Add", scores, g.values(bias if ibla.shift else bias[:1])))
    attention = g.op("Softmax", scores, axis=-1)
    values = g.mark("window_values", g.op("Gather", v, rows, axis=1))
    results = g.reshape(g.op("MatMul", attention, values), -1, rows.size, config.head_width)
    return g.op("Gather", results, rows.argsort(None).reshape(-1, heads).astype(np.int32), axis=1)


def _ffn(g: Layers, block: Block, config: Config, x: str) -> str:
    ffn = block.ffn
    weight, bias = after_norm(block.ffn_norm, ffn.expand)
    scale, shift = batch_norm_affine(ffn.expand_norm)
    x, weight, bias = g.standardise(x, block.ffn_norm, weight * scale[:, None], bias * scale + shift, "ffn_norm")
    u = g.mark("activation", g.op("Gelu", g.linear(x, weight, bias)))
    scale, shift = batch_norm_affine(ffn.mix_norm)
    mixed = g.depthwise(u, config.grid, array(ffn.mix.weight) * scale.reshape(-1, 1, 1, 1), shift, "mix_convolution")
    x = g.mark("mix", g.op("Add", u, g.op("Gelu", mixed)))
    x = g.linear(x, array(ffn.reduce.weight), array(ffn.reduce.bias))
    return g.narrow(g.mark("output_norm", g.layer_norm(x, ffn.reduce_norm)))
