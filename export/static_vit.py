"""A plain timm ViT as an ONNX graph, from the layers that BPLAT's is made of, so that it gets the same kernels."""

import re
from typing import Any

import numpy as np
import torch
from timm import layers
from timm.models.vision_transformer import Block, VisionTransformer
from torch import nn

from bplat.card import BlockPlaces, Card
from bplat.export.layers import Array, Layers, after_norm, array
from bplat.runtime.onnxruntime.kernels import STEP

NORMS = (nn.LayerNorm, layers.LayerNorm)
# What each module may be, by the last words of its name. Any other must do nothing in eval mode.
PARTS = {
    "": (VisionTransformer,),
    "patch_embed": (layers.PatchEmbed,),
    r"patch_embed\.proj": (nn.Conv2d,),
    "blocks": (nn.Sequential,),
    r"blocks\.\d+": (Block,),
    r"blocks\.\d+\.norm[12]": NORMS,
    r"blocks\.\d+\.attn": (layers.Attention,),
    r"blocks\.\d+\.mlp": (layers.Mlp,),
    r"blocks\.\d+\.mlp\.act": (nn.GELU, layers.GELU),
    r"blocks\.\d+\.(attn\.qkv|attn\.proj|mlp\.fc[12])|head": (nn.Linear,),
    r"blocks\.\d+\.ls[12]": (layers.LayerScale, nn.Identity),
    "norm_pre|norm|fc_norm": (*NORMS, nn.Identity),
}
IDLE = (nn.Identity, nn.Dropout, layers.DropPath, layers.PatchDropout)


def is_plain_vit(model: Any) -> bool:
    """Whether `write_vit` knows all that the model does."""
    if type(model) is not VisionTransformer:
        return False
    for name, module in model.named_modules():
        allowed = next((kinds for pattern, kinds in PARTS.items() if re.fullmatch(pattern, name)), IDLE)
        if type(module) not in allowed or getattr(module, "approximate", "none") != "none":
            return False
        if isinstance(module, nn.LayerNorm) and module.bias is None:
            return False
    widths = [layer.in_features for layer in model.blocks.modules() if isinstance(layer, nn.Linear)]
    is_padded = model.patch_embed.dynamic_img_pad
    return model.global_pool in ("token", "avg") and not is_padded and all(width % STEP == 0 for width in widths)


def write_vit(g: Layers, model: Any, card: Card) -> tuple[str, list[BlockPlaces]]:
    """All but the classifier. It returns the embedding."""
    width, blocks = model.embed_dim, []
    with g.scope("stem"):
        x, tokens = _tokens(g, model, card)
        if isinstance(model.norm_pre, nn.LayerNorm):
            x = g.narrow(g.layer_norm(x, model.norm_pre))
    for index, block in enumerate(model.blocks):
        with g.scope(f"blocks.{index}"):
            attended = _attention(g, block, x, tokens)
            if model.global_pool == "token" and block is model.blocks[-1]:  # nothing reads the other tokens again
                x, attended = (
                    g.op("Gather", g.reshape(t, -1, tokens, width), np.array(0), axis=1) for t in (x, attended)
                )
            x = g.op("Add", x, g.balanced_linear(attended, *_scaled(block.attn.proj, block.ls1)))
            weight, bias = after_norm(block.norm2, block.mlp.fc1)
            hidden = g.linear(*g.standardise(x, block.norm2, weight, bias, "ffn_norm"))
            hidden = g.mark("activation", g.op("Gelu", hidden))
            x = g.op("Add", x, g.balanced_linear(hidden, *_scaled(block.mlp.fc2, block.ls2)))
        blocks.append(BlockPlaces(**g.places))

    x = g.layer_norm(x, model.norm) if isinstance(model.norm, nn.LayerNorm) else g.widen(x)
    if model.global_pool == "avg":
        first = 0 if model.pool_include_prefix else model.num_prefix_tokens
        x = g.op("Slice", g.reshape(x, -1, tokens, width), np.array([first]), np.array([tokens]), np.array([1]))
        x = g.op("ReduceMean", x, np.array([1]), keepdims=0)
    if isinstance(model.fc_norm, nn.LayerNorm):
        x = g.layer_norm(x, model.fc_norm)
    return g.op("Identity", x, name="embedding"), blocks


def _tokens(g: Layers, model: Any, card: Card) -> tuple[str, int]:
    """The first block's input, and its rows for each image."""
    with torch.no_grad():  # what every image adds to its patches: the bias, the positions, and any tokens in front
        constant = array(model._pos_embed(model.patch_embed(torch.zeros(1, 3, card.size, card.size))))
    _, tokens, width = constant.shape
    mean, std = (np.array(values, np.float32).reshape(3, 1, 1) * 255 for values in (card.mean, card.std))
    x = g.transpose(g.cast("image", np.float32), 0, 3, 1, 2)
    x = g.narrow(g.op("Mul", g.op("Sub", x, mean), 1 / std))
    patch = model.patch_embed.patch_size
    x = g.op("Conv", x, g.values(array(model.patch_embed.proj.weight)), strides=patch, kernel_shape=patch)
    x = g.reshape(g.transpose(x, 0, 2, 3, 1), -1, tokens - model.num_prefix_tokens, width)
    x = g.op("Pad", x, np.array([0, model.num_prefix_tokens, 0, 0, 0, 0]))
    return g.reshape(g.op("Add", x, g.values(constant)), -1, width), tokens


def _attention(g: Layers, block: Any, x: str, tokens: int) -> str:
    """Its places are those of one window, which covers the image."""
    heads, d = block.attn.num_heads, block.attn.head_dim
    weight, bias = after_norm(block.norm1, block.attn.qkv)
    for values in (weight, bias):
        values[: heads * d] *= block.attn.scale
    x, weight, bias = g.standardise(x, block.norm1, weight, bias, "attention_norm")
    parts = zip(np.split(weight, 3), np.split(bias, 3), strict=True)
    q, k, v = (g.reshape(g.linear(x, *part), -1, tokens, heads, d) for part in parts)
    scores = g.mark("window_scores", g.op("MatMul", g.transpose(q, 0, 2, 1, 3), g.transpose(k, 0, 2, 3, 1)))
    x = g.op("MatMul", g.op("Softmax", scores, axis=-1), g.mark("window_values", g.transpose(v, 0, 2, 1, 3)))
    return g.mark("attention", g.reshape(g.transpose(x, 0, 2, 1, 3), -1, heads * d))


def _scaled(linear: nn.Linear, layer_scale: nn.Module) -> tuple[Array, Array]:
    """The layer's weight and bias, with the scale that follows it folded in."""
    gamma = array(layer_scale.gamma) if isinstance(layer_scale, layers.LayerScale) else np.ones(linear.out_features)
    return array(linear.weight) * gamma[:, None], gamma * (0 if linear.bias is None else array(linear.bias))
