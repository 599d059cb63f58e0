"""The training loop."""

import os
import shutil
import sysconfig
import threading
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from bplat.errors import BplatError
from bplat.progress import track, warn
from bplat.training.batches import Batches
from bplat.training.optimizers import build_schedule
from bplat.training.recipe import Recipe
from bplat.training.run.folder import RunProgress
from bplat.training.run.stopping import Stopped

COMPILE_FROM = 2_000_000  # images; compiling takes minutes, which a shorter run does not win back
GPU_CHECK_EVERY = 16  # steps; reading the loss stalls a GPU


@dataclass
class Trainer:
    objective: nn.Module  # from a batch to its loss
    optimizers: list[torch.optim.Optimizer]
    batches: Batches
    progress: RunProgress

    def __post_init__(self) -> None:
        recipe, processes = self.batches.recipe, self.batches.processes
        self.schedules = [build_schedule(optimizer, recipe, self.batches.per_epoch) for optimizer in self.optimizers]
        self.half = mixed_precision(recipe, processes.device, self.objective)
        self.scaler = torch.amp.GradScaler(processes.device.type, enabled=self.half == torch.float16)
        loss: nn.Module = DistributedDataParallel(self.objective) if processes.count > 1 else self.objective
        long = recipe.epochs * len(self.batches.split) >= COMPILE_FROM
        pays = long and processes.device.type == "cuda"  # no gain on a CPU
        self.compiled = recipe.compile == "on" or (recipe.compile == "auto" and pays and _can_compile())
        self.loss: Callable[..., Tensor] = torch.compile(loss, dynamic=False) if self.compiled else loss

    def describe(self) -> str:
        batches, precision = self.batches, str(self.half or torch.float32).removeprefix("torch.")
        line = (
            f"{batches.recipe.epochs} epochs of {batches.per_epoch} steps on {batches.processes.device} in {precision}"
        )
        return line + (", compiled (the first step takes minutes)" if self.compiled else "")

    def finish_epoch(self, stop: threading.Event) -> dict[str, float]:
        """Return the epoch's figures. A request to stop at its last step is left to the caller."""
        progress, processes, per_epoch = self.progress, self.batches.processes, self.batches.per_epoch
        epoch, done = divmod(progress.step, per_epoch)
        self.objective.train()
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
        return bool(torch.stack([tensor.isfinite().all() for tensor in self.objective.state_dict().values()]).all())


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
