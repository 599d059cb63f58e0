"""Which weights an export takes."""

from pathlib import Path
from typing import Any

import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import nn

from bplat import pretrained
from bplat.card import Card
from bplat.data.dataset import Dataset
from bplat.errors import BplatError, short_list
from bplat.images.bundled import bundled_crops
from bplat.model.checkpoint import arguments_for, build_model, load_checkpoint, seal
from bplat.model.config import VARIANTS
from bplat.model.pixels import PixelModel
from bplat.progress import note, warn
from bplat.runtime.artifact import read_artifact
from bplat.runtime.eager import EagerReference

BUNDLED_SIZE = 32


def find_weights(
    variant: str | None, checkpoint: Path | None, img_size: int | None, is_untrained: bool, dataset: Dataset | None
) -> tuple[nn.Module, Card]:
    if is_untrained:
        if checkpoint:
            raise BplatError("pass --checkpoint or --untrained, not both")
        warn("EXPORTING UNTRAINED WEIGHTS, whose answers mean nothing")
        return untrained(variant or pretrained.VARIANT, img_size or BUNDLED_SIZE)

    checkpoint = checkpoint or _default_checkpoint(variant, img_size, dataset)
    model, card = load_tested(checkpoint)
    if variant and card.variant != variant:
        raise BplatError(f"{checkpoint} is a {card.architecture}, not variant {variant}")
    if img_size not in (None, card.size):
        raise BplatError(f"{checkpoint} takes {card.size} px: for another size, fine-tune it with bplat train --init")
    return model, card


def _default_checkpoint(variant: str | None, img_size: int | None, dataset: Dataset | None) -> Path:
    """The user's own run comes first. The bundled weights stand in only where nothing says that others were meant."""
    wanted = variant or pretrained.VARIANT
    own, others = Path("runs", wanted, "model.safetensors"), sorted(Path("runs").glob("*/model.safetensors"))
    if own.exists():
        note(f"exporting {own}")
        return own
    bundled = pretrained.CHECKPOINTS.get(wanted) if img_size in (None, BUNDLED_SIZE) else None
    if bundled and variant:
        others = [] if variant == pretrained.VARIANT else [run for run in others if _may_be(variant, run)]
    if others:
        raise BplatError(f"there is no {own}; pass --checkpoint with one of: {', '.join(map(str, others))}")
    if bundled is None:
        train = f"bplat train --data YOUR_IMAGES --variant {wanted}" + (" --pretrained" if wanted != "n" else "")
        raise BplatError(f"there is no {own}: train it with `{train}`, or pass --untrained for random weights")
    if dataset and (unknown := sorted(set(dataset.classes) - set(read_artifact(bundled).card.classes))):
        raise BplatError(
            f"there is no {own}, and the bundled {bundled.stem} does not know {short_list(unknown)}: "
            f"pass --checkpoint with your model, or with {bundled} if you do mean that"
        )
    note(f"exporting the bundled {bundled.stem}")
    return bundled


def _may_be(variant: str, checkpoint: Path) -> bool:
    try:
        return read_artifact(checkpoint).card.variant == variant
    except BplatError:
        return True


def load_tested(checkpoint: Path) -> tuple[nn.Module, Card]:
    """The gate's reference, which like any other model must pass the self-test first."""
    model, card = load_checkpoint(checkpoint)
    EagerReference(model, card).check_card()
    return model, card


def untrained(name: str, size: int, **arguments: Any) -> tuple[nn.Module, Card]:
    """Initial weights of a variant or a timm architecture.

    Centroids and BatchNorm statistics come from photographs, or routing would go untested.
    """
    architecture = f"bplat_{name}" if name in VARIANTS else name
    card = Card(
        name=f"{architecture.replace('bplat_', 'bplat-')}-untrained",
        architecture=architecture,
        arguments=arguments_for(architecture, size, arguments),
        size=size,
        resize="squash",
        mean=list(IMAGENET_DEFAULT_MEAN),
        std=list(IMAGENET_DEFAULT_STD),
        classes=[f"class {index}" for index in range(10)],
        trained=False,
    )
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = build_model(card)
        for module in model.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.momentum = 1.0
        PixelModel(model, card)(torch.from_numpy(bundled_crops(8, size)))
    return model.eval(), seal(model, card)
