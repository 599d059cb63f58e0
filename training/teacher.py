"""Distillation: the student learns a teacher's probabilities, and its map of features, on crops of each picture.

The teacher sees each whole picture once. A crop of its map stands in for its map of the crop.
"""

import threading
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d

from bplat.card import Card
from bplat.errors import BplatError
from bplat.model.anatomy import logits_and_map
from bplat.model.checkpoint import load_checkpoint
from bplat.progress import short_list
from bplat.training import augment
from bplat.training.batches import Batches
from bplat.training.loop import mixed_precision
from bplat.training.output_cache import OutputCache
from bplat.training.splits import UNLABELLED

LARGEST_MAP = 10  # cells a side; a finer map is pooled, which bounds the cache
STATISTICS_FROM = 256  # images


@dataclass(frozen=True)
class Teacher:
    model: nn.Module
    card: Card

    @classmethod
    def load(cls, path: str, classes: list[str]) -> "Teacher":
        model, card = load_checkpoint(path)
        if different := sorted(set(classes) ^ set(card.classes)):
            raise BplatError(f"the teacher {path} must have the data's classes, and differs in {short_list(different)}")
        return cls(model, card)


def map_shape(model: nn.Module, card: Card) -> tuple[int, int]:
    """The channels and the side of a model's map of features."""
    with torch.no_grad():
        images = torch.zeros(1, 3, card.size, card.size, device=next(model.parameters()).device)
        _, channels, side, _ = logits_and_map(model.eval(), images)[1].shape
    return channels, side


@dataclass
class TaughtBatches(Batches):
    """Each batch also has the teacher's maps, cropped and flipped as the images are."""

    teacher: Teacher
    cache: OutputCache
    size: int  # of the student's input
    side: int  # of the student's map

    def ask_teacher(self, stop: threading.Event) -> None:
        model, card, device = self.teacher.model, self.teacher.card, self.processes.device
        # In the student's resize mode, or its maps would not lie over the student's pictures.
        pictures = replace(self.split, cache=None, card=replace(card, resize=self.split.card.resize))
        order = [card.classes.index(name) for name in self.split.card.classes]
        half = mixed_precision(self.recipe, device)

        def compute(indices: Tensor) -> dict[str, Tensor]:
            images = augment.normalise(pictures.pixels(indices).to(device) / 255, card)
            with torch.autocast(device.type, half, enabled=half is not None):
                logits, maps = logits_and_map(model, images)
            probabilities = (logits.float()[:, order] / (card.temperature or 1)).softmax(1)
            maps = adaptive_avg_pool2d(maps.float(), min(maps.shape[-1], LARGEST_MAP))
            return {"probabilities": probabilities, "maps": maps.bfloat16()}

        model.to(device)
        self.cache.fill(compute, "asking the teacher", self.processes, stop)
        model.cpu()

    def augmented(self, images: Tensor, indices: Tensor, epoch: int) -> tuple[Tensor, ...]:
        send, labels, card = self.processes.send, self.split.labels[indices], self.split.card
        crops = augment.random_crops(send(self.flipped(indices, epoch)), self.recipe)
        images = augment.cropped(images.permute(0, 3, 1, 2) / 255, crops, self.size)
        images = augment.recoloured(images.permute(0, 2, 3, 1), self.recipe, card)

        given = augment.smoothed(labels.clamp(min=0), self.recipe, len(card.classes))
        targets = torch.where(labels[:, None] == UNLABELLED, self.cache.rows("probabilities", indices), given)
        centre, scale = self._statistics
        maps = augment.cropped(send(self.cache.rows("maps", indices)).float(), crops, self.side)
        return images, send(targets), (maps - centre) / scale

    @cached_property
    def _statistics(self) -> tuple[Tensor, Tensor]:
        """Centred and scaled to unit variance, any teacher's maps weigh the same in the loss."""
        indices = torch.arange(len(self.split))[:: max(1, len(self.split) // STATISTICS_FROM)]
        variance, centre = torch.var_mean(self.cache.rows("maps", indices).float(), (0, 2, 3), keepdim=True)
        return self.processes.send(centre), self.processes.send(variance.mean().sqrt().clamp(min=1e-6))
