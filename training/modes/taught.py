"""Distillation: the student learns a teacher's probabilities, and its map of features, on crops of each image.

The teacher sees each whole image once. A crop of its map stands in for its map of the crop.
"""

import threading
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, cross_entropy, mse_loss

from bplat.card import Card
from bplat.model.anatomy import logits_and_map
from bplat.training import augment
from bplat.training.batches import Batches
from bplat.training.modes.learner import OutputCache
from bplat.training.modes.supervised import Objective, Supervised, mixed_precision
from bplat.training.run.folder import RunProgress
from bplat.training.setup.splits import UNLABELLED
from bplat.training.setup.start import Teacher

LARGEST_MAP = 10  # cells a side; a finer map is pooled, which bounds the cache
STATISTICS_FROM = 256  # images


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
        # In the student's resize mode, or its maps would not lie over the student's images.
        geometry = replace(self.split.card.geometry, size=card.size)
        whole = replace(self.split, cache=None, card=card.with_geometry(geometry))
        # From the teacher's classes to the student's, by name. An imported teacher may repeat one.
        same = torch.tensor([[own == name for name in self.split.card.classes] for own in card.classes]).float()
        half = mixed_precision(self.recipe, device, model)

        def compute(indices: Tensor) -> dict[str, Tensor]:
            images = augment.normalise(whole.pixels(indices).to(device) / 255, card)
            with torch.autocast(device.type, half, enabled=half is not None):
                logits, maps = logits_and_map(model, images)
            probabilities = (logits.float() / (card.temperature or 1)).softmax(1).cpu() @ same
            maps = adaptive_avg_pool2d(maps.float(), min(maps.shape[-1], LARGEST_MAP))
            return {"probabilities": probabilities, "maps": maps.bfloat16()}

        model.to(device)
        self.cache.fill(compute, "asking the teacher", self.processes, stop)
        model.cpu()

    def augmented(self, images: Tensor, indices: Tensor, epoch: int) -> tuple[Tensor, ...]:
        send, labels, card = self.processes.send, self.split.labels[indices], self.split.card
        crops = augment.random_crops(send(self.flipped(indices, epoch)), self.recipe)
        images = augment.light_crops(images, crops, self.size, self.recipe, card)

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


class TaughtObjective(Objective):
    projection: nn.Linear  # from the student's map to the teacher's

    def loss(self, *batch: Tensor) -> Tensor:
        images, targets, teacher_maps = batch
        logits, maps = logits_and_map(self.model, images)
        predicted = self.projection(maps.movedim(1, -1)).movedim(-1, 1)
        return cross_entropy(logits.float(), targets) + self.recipe.map_loss * mse_loss(predicted.float(), teacher_maps)


class Taught(Supervised):
    """The student starts from random weights, or from whatever a fine-tuned run can."""

    batches: TaughtBatches

    def build_batches(self) -> Batches:
        setup, cache = self.setup, OutputCache(self.cache / "teacher", self.setup.images)
        assert setup.teacher
        side = map_shape(setup.model, setup.card)[1]
        return TaughtBatches(
            setup.images, setup.recipe, self.labelled.seed, self.processes, setup.teacher, cache, setup.card.size, side
        )

    def build_objective(self) -> Objective:
        setup, teacher = self.setup, self.batches.teacher
        projection = nn.Linear(map_shape(setup.model, setup.card)[0], map_shape(teacher.model, teacher.card)[0])
        return TaughtObjective(setup, projection)

    def prepare(self, progress: RunProgress, stop: threading.Event) -> None:
        super().prepare(progress, stop)
        self.batches.ask_teacher(stop)
