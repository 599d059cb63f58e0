"""Gradient steps on the labels: the training loop. The modes that distil change only its batches and its objective."""

import os
import shutil
import sysconfig
import threading
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from bplat.errors import BplatError
from bplat.model import BPLAT
from bplat.model.routing import Router
from bplat.progress import note, track, warn
from bplat.training.batches import Batches
from bplat.training.modes.frozen import Frozen
from bplat.training.modes.learner import Learner
from bplat.training.optimizers import RelativeAdam, build_optimizers, build_schedule
from bplat.training.processes import Processes, Stopped
from bplat.training.recipe import Recipe
from bplat.training.run.folder import RunProgress
from bplat.training.setup.start import Setup

COMPILE_FROM = 2_000_000  # images; compiling takes minutes, which a shorter run does not win back, nor one on a CPU
GPU_CHECK_EVERY = 16  # steps; reading the loss stalls a GPU
EXAMPLES = 32
MEASURED = 96  # images from which the relative optimiser takes its scales


class Objective(nn.Module):
    """The loss of one batch. A `projection` predicts another network's features, and is no part of the checkpoint."""

    def __init__(self, setup: Setup, projection: nn.Module | None = None) -> None:
        super().__init__()
        self.model, self.projection, self.recipe = setup.model, projection, setup.recipe

    def forward(self, *batch: Tensor) -> Tensor:
        loss = self.loss(*batch)
        return loss + self.recipe.centroid_loss * self.model.centroid_loss() if isinstance(self.model, BPLAT) else loss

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

        recipe, processes, self.progress = self.setup.recipe, self.processes, progress
        self.schedules = [build_schedule(optimizer, recipe, self.batches.per_epoch) for optimizer in self.optimizers]
        self.half = mixed_precision(recipe, processes.device, self.state)
        self.scaler = torch.amp.GradScaler(processes.device.type, enabled=self.half == torch.float16)
        loss: nn.Module = DistributedDataParallel(self.state) if processes.count > 1 else self.state
        pays = recipe.epochs * len(self.batches.split) >= COMPILE_FROM and processes.device.type == "cuda"
        compiled = recipe.compile == "on" or (recipe.compile == "auto" and pays and _can_compile())
        self.loss: Callable[..., Tensor] = torch.compile(loss, dynamic=False) if compiled else loss
        precision = str(self.half or torch.float32).removeprefix("torch.")
        precision += ", compiled (the first step takes minutes)" if compiled else ""
        note(f"{recipe.epochs} epochs of {self.batches.per_epoch} steps on {processes.device} in {precision}")

    def finish_epoch(self, stop: threading.Event) -> dict[str, float]:
        """Return the epoch's figures. A request to stop at its last step is left to the caller."""
        progress, processes, per_epoch = self.progress, self.processes, self.batches.per_epoch
        epoch, done = divmod(progress.step, per_epoch)
        self.state.train()
        losses, since = [], time.perf_counter()
        title = f"epoch {epoch + 1}/{self.batches.recipe.epochs}"
        with closing(self.batches.from_step(progress.step)) as batches:
            for batch in track(batches, title, per_epoch - done, hidden=not processes.leader):
                losses.append(self._step(*batch))
                progress.step += 1
                last = progress.step % per_epoch == 0
                if last or processes.device.type == "cpu" or progress.step % GPU_CHECK_EVERY == 0:
                    loss = processes.total(torch.stack(losses).sum())
                    if not loss.isfinite() or (last and not self._finite()):
                        raise BplatError(f"the loss became NaN or infinite in epoch {epoch + 1}: try a lower --lr")
                    progress.loss_sum += float(loss) / processes.count
                    progress.seconds += time.perf_counter() - since
                    losses, since = [], time.perf_counter()
                    if not last and processes.any(stop.is_set()):
                        raise Stopped
        rate = self.optimizers[0].param_groups[0]["lr"]
        row = {"loss": progress.loss_sum / per_epoch, "lr": rate, "seconds": progress.seconds}
        progress.loss_sum = progress.seconds = 0.0
        return row

    def augmented_examples(self) -> NDArray[np.uint8]:
        card = self.setup.card
        images = next(self.batches.from_step(0))[0][:EXAMPLES].cpu().permute(0, 2, 3, 1)
        return ((images * torch.tensor(card.std) + torch.tensor(card.mean)).clamp(0, 1) * 255).byte().numpy()

    def _step(self, images: Tensor, *targets: Tensor) -> Tensor:
        for schedule in self.schedules:
            schedule.step_update(self.progress.step)
        with torch.autocast(images.device.type, self.half, enabled=self.half is not None):
            loss = self.loss(images, *targets)
        self.scaler.scale(loss).backward()
        for optimizer in self.optimizers:
            self.scaler.step(optimizer)
            optimizer.zero_grad()
        self.scaler.update()
        return loss.detach()

    def _finite(self) -> bool:
        return bool(torch.stack([tensor.isfinite().all() for tensor in self.state.state_dict().values()]).all())


def _can_compile() -> bool:
    """Triton builds its launcher as a Python extension, and would fail at the first step."""
    needs = {
        "a C compiler": os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang"),
        "Python.h, which python3-dev has": Path(sysconfig.get_path("include"), "Python.h").exists(),
    }
    if missing := [name for name, found in needs.items() if not found]:
        warn(f"training without torch.compile, which is slower, since this machine lacks {' and '.join(missing)}")
    return not missing


def mixed_precision(recipe: Recipe, device: torch.device, model: nn.Module) -> torch.dtype | None:
    if recipe.amp == "off":
        return None
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    gains = torch.cpu._is_avx512_bf16_supported() and not _mostly_depthwise(model)
    return torch.bfloat16 if recipe.amp == "on" or gains else None


def _mostly_depthwise(model: nn.Module) -> bool:
    """MobileNet and its kin, which a CPU trains more slowly in bfloat16. BPLAT has twice as many Linears as those."""
    depthwise = sum(isinstance(layer, nn.Conv2d) and layer.groups > 1 for layer in model.modules())
    return depthwise > sum(isinstance(layer, nn.Linear) for layer in model.modules())
