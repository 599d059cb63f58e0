"""Carrying a checkpoint's weights into a model with other classes or another image size."""

import torch
from torch import Tensor, nn

from bplat.card import Card
from bplat.model.anatomy import output_layers
from bplat.progress import note, short_list, warn


def carry_over(source: nn.Module, old: Card, target: nn.Module, new: Card) -> None:
    """Load what fits into a model with other classes or another image size, and say what was changed or left new."""
    if old.size != new.size and "img_size" in new.arguments and hasattr(source, "set_input_size"):
        source.set_input_size(img_size=(new.size, new.size))  # type: ignore[operator]  # resamples position embeddings
    given, weights = source.state_dict(), target.state_dict()
    layers = output_layers(target)
    heads = tuple(f"{name}." for name, module in target.named_modules() if module in layers)
    shared = [name for name in new.classes if name in old.classes]
    resized, fresh = [], []
    for name, weight in weights.items():
        before = given.get(name)
        if before is not None and name.startswith(heads) and before.shape[1:] == weight.shape[1:]:
            weight[[new.classes.index(c) for c in shared]] = before[[old.classes.index(c) for c in shared]]
        elif before is not None and before.shape == weight.shape:
            weight.copy_(before)
        elif before is not None and name.endswith(".bias_table") and before.ndim == 3 and len(before) == len(weight):
            weight.copy_(_resize(before, weight.shape[1:]))
            resized.append(name)
        else:
            fresh.append(name)
    for name in fresh:
        if name.endswith(".centroids"):  # the first batch must seed them
            weights[name.removesuffix("centroids") + "updates"].zero_()
    target.load_state_dict(weights)

    if forgotten := [name for name in old.classes if name not in shared]:
        warn(f"the new model will no longer know {short_list(forgotten)}: to keep a class, put its images in the data")
    if added := [name for name in new.classes if name not in shared]:
        note(f"not carried over: the classifier's rows for {short_list(added)}")
    if fresh:
        note(f"not carried over, since their shapes differ: {short_list(fresh)}")
    if resized:
        note(f"resized {len(resized)} position bias tables")


def _resize(table: Tensor, size: torch.Size) -> Tensor:
    return nn.functional.interpolate(table[None], size, mode="bicubic", align_corners=True)[0]
