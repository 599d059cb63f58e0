"""The training loop."""

import shutil
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from bplat.errors import BplatError
from bplat.evaluation import Scores, confusion_matrix, scores
from bplat.model import BPLAT
from bplat.model.pixels import PixelModel
from bplat.progress import track
from bplat.training.batches import Batches
from bplat.training.optimizers import build_schedule
from bplat.training.processes import Processes
from bplat.training.recipe import Recipe
from bplat.training.run_folder import Progress
from bplat.training.splits import Split

COMPILE_FROM = 2_000_000  # images; compiling takes minutes, which a shorter run does not win back
GPU_CHECK_EVERY = 16  # steps; reading the loss stalls a GPU


class Stopped(Exception):
    """Ctrl-C or SIGTERM, raised between two steps."""


class Objective(nn.Module):
    def __init__(self, model: nn.Module, centroid_weight: float) -> None:
        super().__init__()
        self.model, self.centroid_weight = model, centroid_weight

    def forward(self, images: Tensor, targets: Tensor) -> Tensor:
        loss = nn.functional.cross_entropy(self.model(images).float(), targets)
        return loss + self.centroid_weight * self.model.centroid_loss() if isinstance(self.model, BPLAT) else loss


@dataclass
class Trainer:
    model: nn.Module
    optimizers: list[torch.optim.Optimizer]
    batches: Batches
    progress: Progress

    def __post_init__(self) -> None:
        recipe, processes = self.batches.recipe, self.batches.processes
        self.schedules = [build_schedule(optimizer, recipe, self.batches.per_epoch) for optimizer in self.optimizers]
        self.half = mixed_precision(recipe, processes.device)
        self.scaler = torch.amp.GradScaler(processes.device.type, enabled=self.half == torch.float16)
        objective: nn.Module = Objective(self.model, recipe.centroid_loss)
        if processes.count > 1:
            objective = DistributedDataParallel(objective)
        long = recipe.epochs * len(self.batches.split) >= COMPILE_FROM
        pays = long and processes.device.type == "cuda" and shutil.which("gcc") is not None  # no gain on a CPU
        self.compiled = recipe.compile == "on" or (recipe.compile == "auto" and pays)
        self.objective: Callable[..., Tensor] = torch.compile(objective, dynamic=False) if self.compiled else objective

    def finish_epoch(self, stop: threading.Event) -> None:
        progress, processes, per_epoch = self.progress, self.batches.processes, self.batches.per_epoch
        epoch, done = divmod(progress.step, per_epoch)
        self.model.train()
        losses, since = [], time.perf_counter()
        title = f"epoch {epoch + 1}/{self.batches.recipe.epochs}"
        for batch in track(self.batches.from_step(progress.step), title, per_epoch - done, hidden=not processes.leader):
            losses.append(self._step(*batch))
            progress.step += 1
            last = progress.step % per_epoch == 0
            if last or processes.device.type == "cpu" or progress.step % GPU_CHECK_EVERY == 0:
                unread = torch.stack(losses).sum()
                loss, stopping = processes.total(torch.stack([unread, unread.new_tensor(stop.is_set())]))
                if not loss.isfinite() or (last and not self._finite()):
                    raise BplatError(f"the loss became NaN or infinite in epoch {epoch + 1}: try a lower --lr")
                progress.loss_sum += float(loss) / processes.count
                progress.seconds += time.perf_counter() - since
                losses, since = [], time.perf_counter()
                if stopping and not last:
                    raise Stopped

    def _step(self, images: Tensor, targets: Tensor) -> Tensor:
        for schedule in self.schedules:
            schedule.step_update(self.progress.step)
        with torch.autocast(images.device.type, self.half, enabled=self.half is not None):
            loss = self.objective(images, targets)
        self.scaler.scale(loss).backward()
        for optimizer in self.optimizers:
            self.scaler.step(optimizer)
            optimizer.zero_grad()
        self.scaler.update()
        return loss.detach()

    def _finite(self) -> bool:
        return all(bool(tensor.isfinite().all()) for tensor in self.model.state_dict().values())


def mixed_precision(recipe: Recipe, device: torch.device) -> torch.dtype | None:
    if recipe.amp == "off":
        return None
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if recipe.amp == "on" or torch.cpu._is_avx512_bf16_supported() else None


def predict(model: nn.Module, split: Split, indices: Tensor) -> Tensor:
    reference = PixelModel(model.eval(), split.card)
    return torch.cat([torch.from_numpy(reference.logits(split.pixels(part).numpy())) for part in indices.split(256)])


def validate(model: nn.Module, split: Split, processes: Processes) -> Scores:
    """Each process scores its share."""
    share = torch.arange(len(split))[processes.rank :: processes.count]
    answers = predict(model, split, share).argmax(1) if len(share) else share
    confusion = confusion_matrix(split.labels[share].numpy(), answers.numpy(), len(split.card.classes))
    return scores(processes.total(torch.from_numpy(confusion)).numpy(), split.card.classes)


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """The first Ctrl-C or SIGTERM sets the event. A second Ctrl-C stops at once."""
    stop = threading.Event()

    def request(number: int, _frame: object) -> None:
        if stop.is_set() and number == signal.SIGINT and not torch.distributed.is_initialized():
            raise KeyboardInterrupt  # not under torchrun, which passes on a Ctrl-C that its workers already got
        stop.set()

    before = {number: signal.signal(number, request) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
