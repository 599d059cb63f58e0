"""The parts of any timm model that training reaches into: its classifiers, and its last map of features."""

import math
from typing import Any

from torch import Tensor, nn


def classifiers(model: Any) -> list[nn.Module]:
    """Most networks have one. Distilled DeiT and LeViT have two, and average their logits."""
    found = model.get_classifier()
    return list(found) if isinstance(found, tuple) else [found]


def output_layers(model: nn.Module) -> list[nn.Linear | nn.Conv2d]:
    """The layers that have one row for each class. RepViT keeps two in one classifier."""
    layers = [
        layer for part in classifiers(model) for layer in part.modules() if isinstance(layer, nn.Linear | nn.Conv2d)
    ]
    return [layer for layer in layers if len(layer.weight) == len(layers[-1].weight)]


def logits_and_map(model: Any, images: Tensor) -> tuple[Tensor, Tensor]:
    """For square images: logits, and the features before pooling as [B, C, side, side].

    A network that has no single map gives its pooled features, with a side of 1.
    """
    features = model.forward_features(images)
    logits = model.forward_head(features)
    if isinstance(features, Tensor) and features.ndim == 4:
        channels_first = features.shape[2] == features.shape[3]
        return logits, features if channels_first else features.permute(0, 3, 1, 2)
    if isinstance(features, Tensor) and features.ndim == 3:
        side = math.isqrt(features.shape[1] - getattr(model, "num_prefix_tokens", 0))
        return logits, features[:, -(side**2) :].mT.unflatten(2, (side, side))
    return logits, model.forward_head(features, pre_logits=True)[:, :, None, None]
