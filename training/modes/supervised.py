"""Gradient steps on the labels. The modes that distil change only its batches and its objective."""

import threading
from pathlib import Path
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from bplat.families import family_of
from bplat.model.routing import Router
from bplat.progress import note
from bplat.training.batches import Batches
from bplat.training.loop import Trainer
from bplat.training.modes.frozen import Frozen
from bplat.training.modes.learner import Learner
from bplat.training.optimizers import build_optimizers
from bplat.training.optimizers.relative import RelativeAdam
from bplat.training.processes import Processes
from bplat.training.run.folder import RunProgress
from bplat.training.setup.start import Setup

EXAMPLES = 32
MEASURED = 96  # images from which the relative optimiser takes its scales


class Objective(nn.Module):
    """The loss of one batch. A `projection` predicts another network's features, and is no part of the checkpoint."""

    def __init__(self, setup: Setup, projection: nn.Module | None = None) -> None:
        super().__init__()
        self.model, self.projection = setup.model, projection
        self.family, self.recipe = family_of(setup.card.architecture), setup.recipe

    def forward(self, *batch: Tensor) -> Tensor:
        return self.loss(*batch) + self.family.extra_loss(self.model, self.recipe)

    def loss(self, *batch: Tensor) -> Tensor:
        images, targets = batch
        return cross_entropy(self.model(images).float(), targets)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.recipe.freeze_statistics:
            for module in self.modules():
                if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
                    module.eval()
        return self


class Supervised(Learner):
    state: Objective

    def __init__(self, setup: Setup, cache: Path, processes: Processes) -> None:
        super().__init__(setup, cache, processes)
        self.labelled = Batches(setup.splits.train, setup.recipe, setup.options.seed or 0, processes)
        self.batches = self.build_batches()
        self.state = self.build_objective().to(processes.device)
        self.optimizers = build_optimizers(setup.model, setup.recipe, self.state.projection)

    def build_batches(self) -> Batches:
        return self.labelled

    def build_objective(self) -> Objective:
        return Objective(self.setup)

    def begin(self) -> None:
        if any(isinstance(module, Router) and not module.seeded for module in self.state.modules()):
            with torch.no_grad():  # the first batch seeds the centroids, outside the compiled step
                self.state.train().model(next(self.labelled.from_step(0))[0])

        optimizer = self.optimizers[0]
        if isinstance(optimizer, RelativeAdam):
            self.state.eval()
            optimizer.measure([batch[0] for batch in self.labelled.first(MEASURED)])
            self.processes.share(optimizer.scales())

    def prepare(self, progress: RunProgress, stop: threading.Event) -> None:
        if self.setup.recipe.classifier_first and not progress.step:  # a random one would distort the backbone
            classifier = Frozen(self.setup, self.cache, self.processes)
            classifier.prepare(progress, stop)
            classifier.finish_epoch(stop)
        self.trainer = Trainer(self.state, self.optimizers, self.batches, progress)
        note(self.trainer.describe())

    def finish_epoch(self, stop: threading.Event) -> dict[str, float]:
        return self.trainer.finish_epoch(stop)

    def augmented_examples(self) -> NDArray[np.uint8]:
        card = self.setup.card
        images = next(self.batches.from_step(0))[0][:EXAMPLES].cpu().permute(0, 2, 3, 1)
        return ((images * torch.tensor(card.std) + torch.tensor(card.mean)).clamp(0, 1) * 255).byte().numpy()
