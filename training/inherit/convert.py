"""A BPLAT's first weights: each layer is fitted, by least squares, to do what its counterpart in the parent does.

Every sublayer is given the parent's stream as its input, so no layer's error misleads the fit of the next.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, unfold

from bplat.training.inherit.attention import convert_attention
from bplat.training.inherit.parent import Parent, Streams
from bplat.training.inherit.regression import calibrate, regress, spread

STEM_DEVIATION, STEM_MEAN = 0.4, 4.0  # of what enters the stem's GELUs, which are nearly linear that far above zero
STEM_IMAGES = 128
MIX_GAIN = 0.1
OFFSET = 2.0  # in deviations


@torch.no_grad()
def convert(student: Any, parent: Parent, statistics: Streams, images: Tensor, parent_streams: Tensor) -> None:
    """`parent_streams` are those of `images`. The student is in eval mode, and its classifier is left alone."""
    streams = statistics.without_position(parent_streams)
    _convert_stem(student.stem, images[:STEM_IMAGES], streams[0, :STEM_IMAGES])
    for index, (block, original) in enumerate(zip(student.blocks, parent.model.blocks, strict=True)):
        before, between, after = streams[2 * index : 2 * index + 3]

        calibrate(block.attention_norm, before)
        qkv = statistics.on_grid(original.attn.qkv(original.norm1(parent_streams[2 * index])))
        output_weights = original.ls1(original.attn.proj.weight.T) / statistics.deviations[2 * index + 1]
        x = block.attention_norm(before)
        convert_attention(block.attention, x, between - before, original, qkv, output_weights)

        calibrate(block.ffn_norm, between)
        hidden = statistics.on_grid(original.mlp.fc1(original.norm2(parent_streams[2 * index + 1])))
        output_weights = original.ls2(original.mlp.fc2.weight.T) / statistics.deviations[2 * index + 2]
        _convert_ffn(block.ffn, block.ffn_norm(between), after - between, hidden, output_weights)
    calibrate(student.norm, streams[-1])


def _convert_stem(stem: Any, images: Tensor, wanted: Tensor) -> None:
    """The parent's patch embedding is linear, so the stem is made linear too.

    Each convolution but the last packs 2x2 cells into one, and keeps their principal components if they do not all
    fit. The last then sees the whole patch.
    """
    x, channels = stem.before(images), 3
    for conv, norm in zip(stem.convs, stem.norms, strict=True):
        conv.weight.zero_()
        if conv is stem.convs[-1]:
            cells = unfold(x[:, :channels], 3, padding=1, stride=2).mT
            linear = nn.Linear(9 * channels, conv.out_channels, bias=False)
            regress(linear, cells, wanted / spread(wanted)[0], ridge=1e-4)
            conv.weight[:, :channels] = linear.weight.unflatten(1, (channels, 3, 3))
        else:
            cells = unfold(x[:, :channels], 2, stride=2).mT.flatten(0, 1)
            variances, directions = torch.linalg.eigh(cells.T.cov().double())  # the largest come last
            variances = variances.clamp(min=1e-5 * variances[-1] + 1e-12)
            components = (directions / variances.sqrt()).T[-conv.out_channels :]
            conv.weight[: len(components), :channels, 1:, 1:] = components.unflatten(1, (channels, 2, 2))
            channels = len(components)
        x = conv(x)
        calibrate(norm, x.movedim(1, -1), STEM_DEVIATION, STEM_MEAN)
        x = gelu(norm(x))
    stem.after.weight.copy_(spread(wanted)[0] / STEM_DEVIATION)
    stem.after.bias.copy_(wanted.mean((0, 1, 2)) - stem.after.weight * x.mean((0, 2, 3)))


def _convert_ffn(ffn: Any, x: Tensor, wanted: Tensor, hidden: Tensor, output_weights: Tensor) -> None:
    """`hidden` is what enters the parent's GELU, and `output_weights` [units, C] what each unit adds to the stream."""
    # The student may have fewer units. It keeps those that move the stream most, and `reduce` makes up for the rest.
    effects = spread(gelu(hidden))[0] * output_weights.norm(dim=1)
    kept = effects.argsort(descending=True)[torch.arange(ffn.expand.out_features) % len(effects)]
    hidden = hidden[..., kept]
    deviation, mean = spread(hidden)
    regress(ffn.expand, x, hidden / deviation.clamp(min=1e-6))
    expanded = ffn.expand(x)
    calibrate(ffn.expand_norm, expanded, deviation, mean)
    u = gelu(ffn.expand_norm(expanded))

    # The parent has no convolution here, so that branch starts silent.
    ffn.mix.weight.zero_()
    ffn.mix_norm.weight.fill_(MIX_GAIN)
    ffn.mix_norm.running_var.fill_(MIX_GAIN**2)

    # Nor has it a LayerNorm at the end. A large constant makes every token's length alike, and the norm nearly linear.
    deviation, mean = spread(wanted)
    offsets = OFFSET * (-1.0) ** torch.arange(len(mean))
    regress(ffn.reduce, u, (wanted - mean) / deviation.clamp(min=1e-12) + offsets)
    reduced = ffn.reduce(u)
    calibrate(ffn.reduce_norm, reduced, deviation * spread(reduced)[0], mean)
