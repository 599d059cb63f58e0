"""bplat_n, bplat_t, bplat_s and bplat_b in timm's registry."""

from dataclasses import fields
from typing import Any

from timm.models import build_model_with_cfg, generate_default_cfgs, register_model
from torch import nn

from bplat.errors import BplatError
from bplat.model.config import VARIANTS, Config, default_patch
from bplat.model.network import BPLAT

default_cfgs = generate_default_cfgs(
    {f"bplat_{name}": {"input_size": (3, 224, 224), "crop_pct": 0.875, "classifier": "head"} for name in VARIANTS}
)


def _create(name: str, pretrained: bool, **arguments: Any) -> nn.Module:
    if pretrained:
        raise BplatError("BPLAT has no weights on a model hub: open a checkpoint with bplat.model.load_checkpoint")
    if arguments.pop("in_chans", 3) != 3:
        raise BplatError("BPLAT takes three channels")
    variant = VARIANTS[name]
    size = arguments.pop("img_size", 224)
    size = size if isinstance(size, int) else min(size)
    chosen = {field.name: arguments.pop(field.name) for field in fields(Config) if field.name in arguments}
    defaults = {
        "width": variant.width,
        "depth": variant.depth,
        "heads": variant.heads,
        "ffn_ratio": variant.ffn_ratio,
        "img_size": size,
        "patch_size": default_patch(variant, size),
        "cluster_heads": chosen.get("heads", variant.heads) // 2,
    }
    arguments["pretrained_cfg_overlay"] = {"input_size": (3, size, size)} | (
        arguments.get("pretrained_cfg_overlay") or {}
    )
    return build_model_with_cfg(
        BPLAT,
        f"bplat_{name}",
        False,
        config=Config(**defaults | chosen),
        feature_cfg={"out_indices": arguments.pop("out_indices", 3), "feature_cls": "getter"},
        kwargs_filter=("in_chans",),
        **arguments,
    )


@register_model
def bplat_n(pretrained: bool = False, **arguments: Any) -> nn.Module:
    return _create("n", pretrained, **arguments)


@register_model
def bplat_t(pretrained: bool = False, **arguments: Any) -> nn.Module:
    return _create("t", pretrained, **arguments)


@register_model
def bplat_s(pretrained: bool = False, **arguments: Any) -> nn.Module:
    return _create("s", pretrained, **arguments)


@register_model
def bplat_b(pretrained: bool = False, **arguments: Any) -> nn.Module:
    return _create("b", pretrained, **arguments)
