"""One run, from its first step to the checkpoint and the report."""

import json
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import nn

from bplat.errors import BplatError
from bplat.evaluation import Scores
from bplat.families import family_of
from bplat.files import write_atomically
from bplat.model.checkpoint import save_checkpoint
from bplat.progress import note
from bplat.training import messages
from bplat.training.batches import Batches
from bplat.training.finish import finish
from bplat.training.frozen import HeadTrainer
from bplat.training.loop import Trainer, validate
from bplat.training.objective import Objective
from bplat.training.optimizers import build_optimizers
from bplat.training.output_cache import OutputCache
from bplat.training.processes import Processes
from bplat.training.run_folder import RunFolder, RunProgress, Saved
from bplat.training.setup import Setup
from bplat.training.stopping import Stopped, stop_requests
from bplat.training.teacher import TaughtBatches, map_shape


class Run:
    def __init__(self, setup: Setup, folder: RunFolder, processes: Processes, saved: Saved | None) -> None:
        self.setup, self.folder, self.processes = setup, folder, processes
        self.model, recipe, seed = setup.model, setup.recipe, setup.options.seed or 0
        self.batches, projection = Batches(setup.images, recipe, seed, processes), None
        if teacher := setup.teacher:
            width, side = map_shape(self.model, setup.card)
            projection = nn.Linear(width, map_shape(teacher.model, teacher.card)[0])
            cache = OutputCache(folder.cache / "teacher", setup.images)
            self.batches = TaughtBatches(setup.images, recipe, seed, processes, teacher, cache, setup.card.size, side)
        family = family_of(setup.card.architecture)
        self.objective = Objective(self.model, family, recipe, projection).to(processes.device)
        self.frozen = HeadTrainer(setup, folder.cache, processes) if recipe.freeze else None
        self.known_outputs = self.frozen.outputs if self.frozen else None
        self.optimizers = [] if self.frozen else build_optimizers(self.model, recipe, projection)
        self.progress = saved.progress if saved else RunProgress()
        if saved:
            saved.restore(self.objective, self.optimizers)
        else:
            self._begin()

    def fit(self) -> None:
        try:
            self._train()
        except Stopped:
            self._save()
            where = f" after step {self.progress.step}" if self.progress.step else ""
            note(f"stopped and saved{where}: add --resume to go on")
            raise KeyboardInterrupt from None
        except BplatError as error:
            if not self.processes.leader:
                raise
            if self.folder.replacing:
                self.folder.drop_new_run()
                raise BplatError(f"{error}; the earlier run in {self.folder.path} is as it was") from error
            if self.folder.model.exists():
                raise BplatError(f"{error}; {self.folder.model} is the last good checkpoint") from error
            raise
        if self.processes.leader:
            card = finish(self.folder, self.setup.splits, self.batches, self.progress.history, self.known_outputs)
            self.folder.state.unlink()
            self.folder.drop_cache()
            messages.conclude(card, self.progress.history)

    def _train(self) -> None:
        trainer = self.frozen or Trainer(self.objective, self.optimizers, self.batches, self.progress)
        with stop_requests() as stop:
            messages.announce(self.setup)
            note(trainer.describe() + (f", resuming after step {self.progress.step}" if self.progress.step else ""))
            if self.frozen:
                self.frozen.compute_features(stop)
            elif self.setup.recipe.classifier_first and not self.progress.step:
                classifier = HeadTrainer(self.setup, self.folder.cache, self.processes)
                classifier.compute_features(stop)
                classifier.finish_epoch(stop)
            if isinstance(self.batches, TaughtBatches):
                self.batches.ask_teacher(stop)
            while len(self.progress.history) < self.setup.recipe.epochs:
                if self.processes.any(stop.is_set()):
                    raise Stopped
                self._close_epoch(trainer.finish_epoch(stop))

    def _begin(self) -> None:
        if not self.frozen:  # the first batch seeds the centroids, outside the compiled step
            first = Batches(self.setup.splits.train, self.setup.recipe, self.batches.seed, self.processes)
            with torch.no_grad():
                self.model.train()(next(first.from_step(0))[0])
        self.processes.wait()
        if self.processes.leader:
            self.folder.drop_cache()
            if not self.folder.replacing:
                self._write_settings()
            self._save()
        self.processes.wait()

    def _close_epoch(self, figures: dict[str, float]) -> None:
        progress, val = self.progress, self.setup.splits.val
        row = {"epoch": len(progress.history) + 1, **figures}
        score = validate(self.model, val, self.processes, self.known_outputs) if val else None
        if score:
            row |= {"val_top1": score.top1, "val_balanced": score.balanced}
        best = score is None or score.balanced >= progress.best
        if self.processes.leader and (best or self.setup.recipe.keep == "last" or not self.folder.model.exists()):
            progress.best = score.balanced if score else progress.best
            self._write_checkpoint(len(progress.history) + 1, score)
        progress.history.append(row)
        self._save()
        if self.processes.leader and find_spec("tensorboard"):
            _write_events(self.folder.events, row)
        note(messages.epoch_line(row, self.setup.recipe, score))

    def _write_checkpoint(self, epochs: int, score: Scores | None) -> None:
        card = self.setup.card
        assert card.training
        accuracy = {"val_top1": score.top1, "val_balanced": score.balanced} if score else {}
        training = replace(card.training, epochs=epochs, accuracy=accuracy)
        save_checkpoint(self.folder.model, self.model.state_dict(), replace(card, training=training))
        if self.folder.replacing:
            self.folder.drop_old_run()
            self._write_settings()

    def _write_settings(self) -> None:
        setup, splits = self.setup, self.setup.splits
        settings = {"options": asdict(setup.options), "recipe": asdict(setup.recipe), "torch": torch.__version__}
        settings |= {name: getattr(setup.card, name) for name in ("architecture", "arguments", "size", "resize")}
        write_atomically(self.folder.settings, json.dumps(settings, indent=2) + "\n")
        if splits.val and splits.held_out:
            names = [sample.name for sample in splits.val.samples]
            write_atomically(self.folder.split, json.dumps({"held_out": names}, indent=2) + "\n")

    def _save(self) -> None:
        if self.processes.leader:
            options, card = asdict(self.setup.options), self.setup.card
            self.folder.save(options, card, self.progress, self.objective, self.optimizers)


def _write_events(folder: Path, row: dict[str, float]) -> None:
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(str(folder)) as writer:
        for name, value in row.items():
            if name != "epoch":
                writer.add_scalar(name, value, row["epoch"])
