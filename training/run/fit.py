"""One run, from its first step to the checkpoint and the report."""

import json
from collections.abc import Iterator
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor

from bplat.card import Card
from bplat.errors import BplatError
from bplat.evaluation.accuracy import Scores, with_interval
from bplat.files import write_atomically
from bplat.model.checkpoint import load_checkpoint, save_checkpoint
from bplat.progress import note, warn
from bplat.training.calibrate import Rows, calibrated
from bplat.training.modes.frozen import Frozen
from bplat.training.modes.inherited import Inherited
from bplat.training.modes.learner import Learner
from bplat.training.modes.supervised import Supervised
from bplat.training.modes.taught import Taught
from bplat.training.processes import Processes, Stopped, stop_requests
from bplat.training.report.advice import SMALL_FOLDER, still_rising
from bplat.training.report.page import write_run_report
from bplat.training.run.folder import RunFolder, RunProgress, Saved
from bplat.training.setup.plan import Mode
from bplat.training.setup.splits import Split
from bplat.training.setup.start import Setup

SCORED = 256  # images at a time
TRAINING_SAMPLE = 1000  # images that the report scores when there is no validation split
LEARNERS: dict[Mode, type[Learner]] = {Mode.FROZEN: Frozen, Mode.TAUGHT: Taught, Mode.INHERITED: Inherited}


class Run:
    def __init__(self, setup: Setup, folder: RunFolder, processes: Processes, saved: Saved | None) -> None:
        self.setup, self.folder, self.processes = setup, folder, processes
        self.learner = LEARNERS.get(setup.mode, Supervised)(setup, folder.cache, processes)
        self.progress = saved.progress if saved else RunProgress()
        _announce(setup)
        if saved:
            self.learner.restore(saved.tensors)
            if processes.leader and not folder.replacing:
                self._write_settings()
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
                self.folder.next_state.unlink(missing_ok=True)
                self.folder.drop_cache()
                raise BplatError(f"{error}; the earlier run in {self.folder.path} is as it was") from error
            if self.folder.model.exists():
                raise BplatError(f"{error}; {self.folder.model} is the last good checkpoint") from error
            raise
        if self.processes.leader:
            card = self._finish()
            self.folder.state.unlink()
            self.folder.drop_cache()
            conclude(self.setup, card, self.progress.history)

    def _begin(self) -> None:
        self.learner.begin()
        self.processes.wait()
        if self.processes.leader:
            self.folder.drop_cache()
            if not self.folder.replacing:
                self._write_settings()
            self._save()
        self.processes.wait()

    def _train(self) -> None:
        progress = self.progress
        with stop_requests() as stop:
            self.learner.prepare(progress, stop)
            if progress.step:
                note(f"resuming after step {progress.step}")
            elif self.setup.mode is Mode.FINE_TUNED:
                self._score_start()
            while len(progress.history) < self.setup.recipe.epochs:
                if self.processes.any(stop.is_set()):
                    raise Stopped
                self._close_epoch(self.learner.finish_epoch(stop))

    def _score_start(self) -> None:
        """Its checkpoint waits in the cache, so that a run which fails at once replaces nothing."""
        if score := self._validate():
            self.progress.start, self.progress.best = {"epoch": 0, **_figures(score)}, score.balanced
            if self.processes.leader:
                self._write_checkpoint(self.folder.start, 0, score)
            note(f"before the first step: {_validation_words(score)}")

    def _close_epoch(self, figures: dict[str, float]) -> None:
        progress, score = self.progress, self._validate()
        row = {"epoch": len(progress.history) + 1, **figures, **_figures(score)}
        if self.processes.leader:
            self._keep_best(len(progress.history) + 1, score)
        progress.history.append(row)
        self._save()
        if self.processes.leader and find_spec("tensorboard"):
            _write_events(self.folder.events, row)
        epoch = "" if self.setup.mode is Mode.FROZEN else f"epoch {row['epoch']}/{self.setup.recipe.epochs}: "
        validation = f", {_validation_words(score)}" if score else ""
        note(f"{epoch}loss {row['loss']:.3f}, {row['seconds']:.0f} s{validation}")

    def _keep_best(self, epoch: int, score: Scores | None) -> None:
        """Of two epochs with one score the later is kept, but the start gives way only to a higher score."""
        progress, folder = self.progress, self.folder
        to_beat = progress.start["val_balanced"] if progress.start and folder.start.exists() else -1.0
        best = score is None or (score.balanced >= progress.best and score.balanced > to_beat)
        if best or self.setup.recipe.keep == "last":
            progress.best = score.balanced if score else progress.best
            self._write_checkpoint(folder.model, epoch, score)
        elif epoch == 1 and folder.start.exists():
            write_atomically(folder.model, folder.start.read_bytes())
        elif epoch == 1 or not folder.model.exists():
            self._write_checkpoint(folder.model, epoch, score)
        if folder.replacing:
            folder.drop_old_run()
            self._write_settings()

    def _validate(self) -> Scores | None:
        """Each process answers for its share."""
        val, processes = self.setup.splits.val, self.processes
        if not val:
            return None
        predicted = torch.zeros(len(val), dtype=torch.int64)
        share = torch.arange(len(val))[processes.rank :: processes.count]
        predicted[share] = self._predicted(val, share)
        return val.score(processes.total(predicted))

    def _predicted(self, split: Split, indices: Tensor) -> Tensor:
        return torch.tensor([int(row.argmax()) for row in self._logits(split, indices)], dtype=torch.int64)

    def _logits(self, split: Split, indices: Tensor) -> Iterator[Rows]:
        for chunk in filter(len, indices.split(SCORED)):
            yield from self.learner.outputs(split, chunk)[0]

    def _finish(self) -> Card:
        """The checkpoint that was kept is calibrated, and gets its report."""
        setup, splits, progress = self.setup, self.setup.splits, self.progress
        kept, card = load_checkpoint(self.folder.model)
        setup.model.load_state_dict(kept.state_dict())
        model = setup.model.eval()
        card = calibrated(model, card, splits, self.learner.outputs)
        warnings: list[str] = [warning for warning in splits.warnings if warning.kind != "skipped"]
        if (whole := splits.whole_val) and card.training:
            score = whole.score(self._predicted(whole, torch.arange(len(whole))))
            card.training.accuracy.update(whole_val_top1=score.top1, whole_val_balanced=score.balanced)
            warnings.append(f"with the related images, the whole validation split scores {score.top1:.1%}")
            note(warnings[-1])
        card = save_checkpoint(self.folder.model, model.state_dict(), card)

        split = splits.val or splits.train
        indices = torch.arange(len(split))[:: 1 if splits.val else -(-len(split) // TRAINING_SAMPLE)]
        write_run_report(
            self.folder.report,
            model,
            card,
            [split.samples[index] for index in indices.tolist()],
            self._logits(split, indices),
            [progress.start, *progress.history] if progress.start else progress.history,
            validated=bool(splits.val),
            augmented=self.learner.augmented_examples(),
            groups=[split.groups[index] for index in indices.tolist()],
            warnings=warnings,
            data=setup.data,
            options=asdict(setup.options),
        )
        return card

    def _write_checkpoint(self, path: Path, epochs: int, score: Scores | None) -> None:
        card = self.setup.card
        assert card.training
        training = replace(card.training, epochs=epochs, accuracy=_figures(score))
        save_checkpoint(path, self.setup.model.state_dict(), replace(card, training=training))

    def _write_settings(self) -> None:
        setup, splits = self.setup, self.setup.splits
        settings = {
            "options": asdict(setup.options),
            "recipe": asdict(setup.recipe),
            "torch": torch.__version__,
            "warnings": splits.warnings,
        }
        settings |= {name: getattr(setup.card, name) for name in ("architecture", "arguments", "size", "resize")}
        write_atomically(self.folder.settings, json.dumps(settings, indent=2) + "\n")
        if splits.val and splits.held_out:
            names = [sample.name for sample in splits.val.samples]
            write_atomically(self.folder.split, json.dumps({"held_out": names}, indent=2) + "\n")

    def _save(self) -> None:
        if self.processes.leader:
            self.folder.save(Saved(asdict(self.setup.options), self.setup.card, self.progress, self.learner.tensors()))


def _announce(setup: Setup) -> None:
    card, splits = setup.card, setup.splits
    patch = f", patch {card.arguments['patch_size']}" if "patch_size" in card.arguments else ""
    weights = sum(weight.numel() for weight in setup.model.parameters())
    note(f"{card.architecture}, {weights / 1e6:.2f} M parameters, {card.size} px ({card.resize}){patch}")

    val = "none held out"
    if splits.val:
        val = f"{len(splits.val)} {'held out' if splits.held_out else 'for validation'}"
    unlabelled = len(setup.images) - len(splits.train)
    note(f"{len(splits.train)} training images, {val}" + (f", {unlabelled} unlabelled" if unlabelled else ""))
    if setup.recipe.balance and splits.train.unequal:
        note("the classes are unequal: giving them equal weight")

    if len(setup.images) < SMALL_FOLDER and setup.mode is Mode.SCRATCH:
        note("with so few images, --pretrained is likely to score far higher than training from scratch")
    if setup.mode is Mode.TAUGHT and not unlabelled:
        note("most of a teacher's gain comes from unlabelled images: add any that you have with --unlabelled")


def _validation_words(score: Scores) -> str:
    top1 = with_interval(score.top1, score.top1_interval)
    return f"validation {top1}, balanced {with_interval(score.balanced, score.balanced_interval)}"


def conclude(setup: Setup, card: Card, history: list[dict[str, float]]) -> None:
    assert card.training
    if not card.training.epochs:
        note("no epoch beat the weights that the run began with, so the checkpoint holds those")
    elif card.training.epochs < len(history):
        note(f"the checkpoint is from epoch {card.training.epochs}, which had the best balanced validation score")
    if still_rising(history) and all(warning.kind == "skipped" for warning in setup.splits.warnings):
        note(f"validation was still rising at the end: --epochs {2 * len(history)} may score higher")
    for line in setup.splits.warnings:  # they have long scrolled out of sight
        warn(line)


def _figures(score: Scores | None) -> dict[str, float]:
    return {"val_top1": score.top1, "val_balanced": score.balanced} if score else {}


def _write_events(folder: Path, row: dict[str, float]) -> None:
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(str(folder)) as writer:
        for name, value in row.items():
            if name != "epoch":
                writer.add_scalar(name, value, row["epoch"])
