"""One run, from the data to the checkpoint and the report."""

import json
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import nn

from bplat.card import Card, Training
from bplat.data.sources import open_dataset
from bplat.errors import BplatError
from bplat.evaluation import Scores
from bplat.files import write_atomically
from bplat.model import BPLAT
from bplat.model.checkpoint import build_model, load_checkpoint, save_checkpoint
from bplat.model.hub import find_source, load_pretrained
from bplat.progress import console, note
from bplat.training.batches import Batches, reseed
from bplat.training.finetune import carry_over
from bplat.training.loop import Stopped, Trainer, stop_requests, validate
from bplat.training.optimizers import build_optimizers
from bplat.training.plan import Options, plan
from bplat.training.processes import Processes, join
from bplat.training.recipe import Recipe
from bplat.training.report import write_report
from bplat.training.run_folder import Progress, RunFolder
from bplat.training.splits import Splits, check_classes, prepare


def train(data: str, out: Path, options: Options, device: str, *, resume: bool, overwrite: bool) -> Path | None:
    """Return the checkpoint's path, or None in a process that does not write."""
    with join(device) as processes:
        console.quiet = not processes.leader
        run = Run(data, RunFolder(out), options, processes, resume=resume, overwrite=overwrite)
        run.fit()
        return run.folder.model if processes.leader else None


class Run:
    def __init__(
        self, data: str, folder: RunFolder, options: Options, processes: Processes, *, resume: bool, overwrite: bool
    ) -> None:
        saved = folder.load() if resume else None
        if saved:
            typed, options = options, Options(**saved.options)
            typed.check_against(options, saved.card)
        elif not overwrite:
            folder.refuse_if_used()
        self.folder, self.options, self.processes = folder, options, processes
        seed = options.seed or 0

        dataset = open_dataset(data)
        check_classes(dataset)
        start = load_checkpoint(options.init) if options.init and not saved else None
        if saved and saved.card.training:
            recipe, card = Recipe(**saved.card.training.recipe), saved.card
            if dataset.classes != card.classes:
                raise BplatError(f"cannot resume: {data} no longer has the classes that the run began with")
        else:
            recipe, card = plan(options, dataset, folder.path, start[1] if start else None)
        reseed(seed)
        self.model = _build(card, recipe, pretrained=bool(options.pretrained and not saved))
        for line in carry_over(*start, self.model, card) if start else []:
            note(line)

        self.splits = prepare(dataset, card, seed, need_val=recipe.keep == "best")
        if saved and saved.card.training and saved.card.training.fingerprint != self.splits.fingerprint:
            raise BplatError(f"cannot resume: the images in {data} are not those that the run began with")
        self.card = replace(card, training=_training(dataset.name, recipe, self.splits))
        self.recipe, self.batches = recipe, Batches(self.splits.train, recipe, seed, processes)
        self.optimizers = build_optimizers(self.model.to(processes.device), recipe)
        self.progress = saved.progress if saved else Progress()
        if saved:
            saved.restore(self.model, self.optimizers)
        else:
            self._begin()

    def fit(self) -> None:
        trainer = Trainer(self.model, self.optimizers, self.batches, self.progress)
        self._announce(trainer)
        try:
            with stop_requests() as stop:
                while len(self.progress.history) < self.recipe.epochs:
                    trainer.finish_epoch(stop)
                    self._close_epoch()
        except Stopped:
            self._save()
            note(f"stopped and saved after step {self.progress.step}: add --resume to go on")
            raise KeyboardInterrupt from None
        except BplatError as error:
            if self.folder.model.exists():
                raise BplatError(f"{error}; {self.folder.model} is the last good checkpoint") from error
            raise
        if self.processes.leader:
            write_report(self.folder, self.splits, self.batches, self.progress.history)
            self.folder.state.unlink()

    def _begin(self) -> None:
        """The first batch seeds the centroids, outside the compiled step. It also shows that the model runs."""
        with torch.no_grad():
            self.model.train()(next(self.batches.from_step(0))[0])
        self.processes.wait()
        if not self.processes.leader:
            return
        self.folder.clear()
        settings = {"options": asdict(self.options), "recipe": asdict(self.recipe), "torch": torch.__version__}
        settings |= {name: getattr(self.card, name) for name in ("architecture", "arguments", "size", "resize")}
        write_atomically(self.folder.settings, json.dumps(settings, indent=2) + "\n")
        if self.splits.val and self.splits.held_out:
            names = [sample.name for sample in self.splits.val.samples]
            write_atomically(self.folder.split, json.dumps({"held_out": names}, indent=2) + "\n")
        self._save()

    def _announce(self, trainer: Trainer) -> None:
        card, splits, recipe = self.card, self.splits, self.recipe
        patch = f", patch {self.model.config.patch_size}" if isinstance(self.model, BPLAT) else ""
        weights = sum(weight.numel() for weight in self.model.parameters())
        note(f"{card.architecture}, {weights / 1e6:.2f} M parameters, {card.size} px ({card.resize}){patch}")
        val = (
            f"{len(splits.val)} {'held out' if splits.held_out else 'for validation'}"
            if splits.val
            else "none held out"
        )
        note(f"{len(card.classes)} classes, {len(splits.train)} training images, {val}")
        if recipe.balance and splits.train.unequal:
            note("the classes are unequal: sampling them equally")
        precision = str(trainer.half or torch.float32).removeprefix("torch.")
        note(
            f"{recipe.epochs} epochs of {self.batches.per_epoch} steps on {self.processes.device} in {precision}"
            + (", compiled (the first step takes minutes)" if trainer.compiled else "")
            + (f", resuming after step {self.progress.step}" if self.progress.step else "")
        )

    def _close_epoch(self) -> None:
        progress, recipe = self.progress, self.recipe
        row = {
            "epoch": len(progress.history) + 1,
            "loss": progress.loss_sum / self.batches.per_epoch,
            "lr": self.optimizers[0].param_groups[0]["lr"],
            "seconds": progress.seconds,
        }
        line = f"epoch {row['epoch']}/{recipe.epochs}: loss {row['loss']:.3f}, {progress.seconds:.0f} s"
        score: Scores | None = None
        if self.splits.val:
            score = validate(self.model, self.splits.val, self.processes)
            row |= {"val_top1": score.top1, "val_balanced": score.balanced}
            line += f", validation {score.top1:.1%} (balanced {score.balanced:.1%})"
        progress.history.append(row)
        progress.loss_sum = progress.seconds = 0.0

        if not score or recipe.keep == "last" or score.balanced >= progress.best or not self.folder.model.exists():
            progress.best = score.balanced if score else progress.best
            assert self.card.training
            accuracy = {name: value for name, value in row.items() if name.startswith("val_")}
            training = replace(self.card.training, epochs=len(progress.history), accuracy=accuracy)
            if self.processes.leader:
                save_checkpoint(self.folder.model, self.model.state_dict(), replace(self.card, training=training))
        self._save()
        if self.processes.leader and find_spec("tensorboard"):
            _write_events(self.folder.events, row)
        note(line)

    def _save(self) -> None:
        if self.processes.leader:
            self.folder.save(asdict(self.options), self.card, self.progress, self.model, self.optimizers)


def _build(card: Card, recipe: Recipe, pretrained: bool) -> nn.Module:
    extra: dict[str, object] = {"drop_path_rate": recipe.drop_path} if recipe.drop_path else {}
    if card.architecture.startswith("bplat_"):
        extra |= {"centroid_decay": recipe.centroid_decay, "centroid_warmup": recipe.centroid_warmup}
    return load_pretrained(find_source(card.architecture), card, **extra) if pretrained else build_model(card, **extra)


def _training(data: str, recipe: Recipe, splits: Splits) -> Training:
    held = sorted(set(splits.val.digests)) if splits.val and splits.held_out else []
    return Training(data, len(splits.train), 0, asdict(recipe), splits.fingerprint, held)


def _write_events(folder: Path, row: dict[str, float]) -> None:
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(str(folder)) as writer:
        for name, value in row.items():
            if name != "epoch":
                writer.add_scalar(name, value, row["epoch"])
