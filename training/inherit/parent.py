"""The ViT that a BPLAT inherits from, and its residual stream as the student can have it."""

import hashlib
from dataclasses import dataclass, replace
from typing import Any

import torch
from timm.layers import Attention, Mlp, PatchEmbed
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn
from torch.nn.functional import conv2d, gelu, interpolate

from bplat.card import Card
from bplat.errors import BplatError
from bplat.model.checkpoint import build_model
from bplat.model.config import Config
from bplat.model.hub import TimmSource, load_pretrained

PARENTS = {  # each is under the Apache 2.0 licence
    "t": "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    "s": "vit_small_patch14_dinov2.lvd142m",
    "b": "vit_base_patch14_dinov2.lvd142m",
}
MODELLING_ERROR = 1e-3  # relative. GELU's tanh form is well within it, and CLIP's QuickGELU is not.


def load_parent(source: TimmSource, student: Card, config: Config) -> tuple[nn.Module, Card]:
    """The parent, at the image size that gives it the student's grid. One that does not fit is never downloaded."""
    card = replace(student, architecture=source.architecture, arguments=source.arguments, training=None)
    with torch.device("meta"):
        shape: Any = build_model(card)
    if not isinstance(shape, VisionTransformer) or not _has_plain_layers(shape):
        raise BplatError(f"the parent must be one of timm's plain ViTs, which {source.architecture} is not")
    if (shape.embed_dim, len(shape.blocks)) != (config.width, config.depth):
        raise BplatError(
            f"the parent must have the student's width and depth, {config.width} and {config.depth}, "
            f"but {source.architecture} has {shape.embed_dim} and {len(shape.blocks)}"
        )
    size = config.grid * shape.patch_embed.patch_size[0]
    card = replace(card, size=size, arguments=card.arguments | {"img_size": size})
    with torch.random.fork_rng(devices=[]):
        difference = _unmodelled_part(Parent(build_model(card).eval(), size))
    if difference:
        raise BplatError(f"the parent must be one of timm's plain ViTs, but in {source.architecture} {difference}")
    model: Any = load_pretrained(source, card).eval().requires_grad_(False)
    digest = hashlib.sha256(b"".join(weight.numpy().tobytes() for weight in model.blocks.parameters()))
    return model, replace(card, version=f"{source.architecture} {digest.hexdigest()[:12]}")


def _has_plain_layers(model: Any) -> bool:
    """Whether it has the layers that conversion reads. A hybrid's patches come from a convolutional network."""
    return type(model.patch_embed) is PatchEmbed and all(
        type(block) is Block and type(block.attn) is Attention and type(block.mlp) is Mlp for block in model.blocks
    )


@torch.no_grad()
def _unmodelled_part(parent: "Parent") -> str | None:
    """Where the parent, on one image, does not compute what conversion takes it to. Random weights show that too."""

    def differ(found: Tensor, modelled: Tensor) -> bool:
        return not (found - modelled).norm() <= MODELLING_ERROR * modelled.norm()

    image = torch.randn(1, 3, parent.size, parent.size)
    streams, blank_streams = parent.outputs(image)[0], parent.outputs(0 * image)[0]
    projection = parent.model.patch_embed.proj
    patches = conv2d(image, projection.weight, stride=projection.stride).flatten(2).mT
    if differ((streams[0] - blank_streams[0])[:, -patches.shape[1] :], patches):
        return "the first block's input is not linear in the pixels, as when a norm comes before it"
    for index, block in enumerate(parent.model.blocks):
        attention, x = block.attn, block.norm1(streams[2 * index])
        q, k, v = attention.qkv(x).unflatten(-1, (3, attention.num_heads, -1)).permute(2, 0, 3, 1, 4)
        weights = (attention.q_norm(q) * attention.scale @ attention.k_norm(k).mT).softmax(-1)
        if differ(attention(x), attention.proj((weights @ v).transpose(1, 2).flatten(2))):
            return "attention has a further step, such as a norm or a gate before its projection"
        mlp, x = block.mlp, block.norm2(streams[2 * index + 1])
        if differ(mlp(x), mlp.fc2(gelu(mlp.fc1(x)))):
            return "the MLP has an inner norm, or another activation than GELU"
    return None


@dataclass(frozen=True)
class Parent:
    model: Any
    size: int  # of its input

    @torch.no_grad()
    def outputs(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """For the student's input: the parent's streams, and its embedding [B, C].

        The streams are its tokens after the patch embedding and after each sublayer, [2 * depth + 1, B, tokens, C].
        """
        streams: list[Tensor] = []
        readers = [norm for block in self.model.blocks for norm in (block.norm1, block.norm2)] + [self.model.norm]
        hooks = [norm.register_forward_pre_hook(lambda _, inputs: streams.append(inputs[0])) for norm in readers]
        try:
            features = self.model.forward_features(interpolate(images, self.size, mode="bicubic"))
        finally:
            for hook in hooks:
                hook.remove()
        return torch.stack(streams).float(), self.model.forward_head(features, pre_logits=True).float()


class Streams(nn.Module):
    """Statistics of the parent's streams, which turn them into the student's targets."""

    positions: Tensor  # [streams, 1, rows, columns, C]: what a token owes to its place alone
    deviations: Tensor  # [streams, C]: the unit of each channel's error

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.grid, streams = config.grid, 2 * config.depth + 1
        self.register_buffer("positions", torch.zeros(streams, 1, config.grid, config.grid, config.width))
        self.register_buffer("deviations", torch.ones(streams, config.width))

    def measure(self, streams: Tensor) -> None:
        for index, stream in enumerate(self.on_grid(streams)):
            means = stream.mean(0)
            self.positions[index] = means - means.mean((0, 1))
            variance = (stream - means).square().mean((0, 1, 2))
            # Halfway to the mean, or a channel that hardly varies would count as much as any other.
            self.deviations[index] = ((variance + variance.mean()) / 2).sqrt().clamp(min=1e-6)

    def on_grid(self, tokens: Tensor) -> Tensor:
        """[..., tokens, C] to [..., rows, columns, C], without the class token and any registers."""
        return tokens[..., -(self.grid**2) :, :].unflatten(-2, (self.grid, self.grid))

    def without_position(self, streams: Tensor) -> Tensor:
        """BPLAT has no absolute position, so it cannot learn that part."""
        return self.on_grid(streams) - self.positions
