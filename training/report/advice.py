"""What the report warns of, and what it suggests trying next, most promising first."""

import json
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any

from bplat.card import Card
from bplat.data.dataset import DataOptions
from bplat.errors import short_list
from bplat.evaluation.accuracy import ClassScore
from bplat.evaluation.summary import Evaluation

PATH_OPTIONS = ("init", "teacher", "unlabelled")
LOCAL = "local-dir:"  # before the folder of a timm model

SMALL_FOLDER = 5000  # training images; below this, training from scratch is usually far behind a pretrained network
GOOD_TOP1 = 0.95
FAILING_RECALL = 0.5
WIDE_INTERVAL = 0.1
RISE = 0.01  # of validation top-1, between the last two quarters of a run

History = Sequence[Mapping[str, float]]  # one row an epoch; epoch 0, if there is one, scores the starting weights


@dataclass(frozen=True)
class Commands:
    """The command lines that advice offers. They hold the run's own paths and flags, so they can be pasted anywhere."""

    folder: Path  # the run's
    data: str
    options: Mapping[str, Any]  # those of `bplat train`, each under its flag's name

    @property
    def checkpoint(self) -> str:
        return str(self.folder.absolute() / "model.safetensors")

    def on_data(self, *words: str) -> str:
        """A command whose last word is followed by the data set, which it reads as the run did."""
        return shlex.join(["bplat", *words, _anchored(self.data), *DataOptions.among(self.options).flags()])

    def new_run(self, suffix: str, *flags: str) -> str:
        """Another kind of run on the same data and split, in a folder beside this one."""
        seed = ["--seed", str(self.options["seed"])] if self.options.get("seed") else []
        return f"{self.on_data('train', '--data')} {shlex.join([*seed, *flags, '--out', self._beside(suffix)])}"

    def longer_run(self, epochs: int) -> str:
        words = ["bplat", "train", "--data", _anchored(self.data)]
        for name, value in self.options.items():
            words += _flags(name, value)
        return shlex.join([*words, "--epochs", str(epochs), "--out", self._beside("longer")])

    def eval_on_new_images(self) -> str:
        return shlex.join(["bplat", "eval", "--model", self.checkpoint, "--data", "NEW_IMAGES"])

    def export(self) -> str:
        return shlex.join(["bplat", "export", "--checkpoint", self.checkpoint])

    def _beside(self, suffix: str) -> str:
        return f"{self.folder.resolve()}-{suffix}"


def _flags(name: str, value: Any) -> list[str]:
    flag = "--" + name.replace("_", "-")
    if name == "overrides":
        settings = {key: setting for key, setting in value.items() if key not in ("epochs", "model")}
        settings |= {f"model.{key}": setting for key, setting in value.get("model", {}).items()}
        return [word for key, setting in settings.items() for word in ("--set", f"{key}={json.dumps(setting)}")]
    if value is None or isinstance(value, bool):
        return [flag] if value else []
    if isinstance(value, list):
        return [word for item in value for word in (flag, item)]
    if name in ("arch", "parent") and value.startswith(LOCAL):
        return [flag, LOCAL + _anchored(value.removeprefix(LOCAL))]
    return [flag, _anchored(value) if name in PATH_OPTIONS else str(value)]


def _anchored(source: str) -> str:
    """A data set may also be given by a name, such as cifar10."""
    return str(Path(source).absolute()) if Path(source).exists() else source


@dataclass(frozen=True)
class Advice:
    text: str
    command: str = ""  # to paste


def still_rising(history: History) -> bool:
    """Whether validation peaked in the run's last quarter, and was clearly better there than in the quarter before."""
    top1 = [row["val_top1"] for row in history if "val_top1" in row and row["epoch"]]
    if len(top1) < 2:
        return False
    quarter = max(1, len(top1) // 4)
    last, before = top1[-quarter:], top1[-2 * quarter : -quarter]
    return max(last) == max(row.get("val_top1", 0) for row in history) and mean(last) - mean(before) > RISE


def score_warnings(result: Evaluation) -> list[str]:
    if result.top1_interval[0] > result.largest_class:
        return []
    return [f"this score is not clearly better than always answering the largest class ({result.largest_class:.1%})"]


def advice(result: Evaluation, card: Card, history: History, commands: Commands, *, warned: bool) -> Iterator[Advice]:
    """For a validation score. Once it has been `warned` of, a rise in it is no reason to train for longer."""
    if warned:
        yield Advice("Mend what the warnings name first. This shows how the data was read.", commands.on_data("data"))
    if failing := _failing_classes(result):
        names = short_list([f"{row.label} ({row.recall:.0%} right)" for row in failing])
        yield Advice(f"Add images of the classes that fail, and check their labels: {names}.")

    has_few_images = card.training and not card.training.teacher and card.training.images < SMALL_FOLDER
    if card.variant and has_few_images and not commands.options.get("pretrained") and result.top1 < GOOD_TOP1:
        yield Advice(
            "With this few images, a pretrained network is likely to score far higher.",
            commands.new_run("pretrained", "--pretrained"),
        )
    if still_rising(history) and not warned:
        yield Advice(
            "Validation was still rising at the end, so train for longer.",
            commands.longer_run(2 * int(history[-1]["epoch"])),
        )
    if result.mistakes:
        commonest = result.most_confused[0]
        yield Advice(
            f"Look through the mistakes below: the commonest is {commonest.label} taken for {commonest.predicted}. "
            "A confident one is often a wrong label, and the audit finds more.",
            commands.on_data("audit", "--data"),
        )
    low, high = result.top1_interval
    if high - low > WIDE_INTERVAL:
        unit = "groups of validation images" if result.groups < result.images else "validation images"
        yield Advice(
            f"The interval is {100 * (high - low):.0f} points wide, so a small change between two runs means little. "
            f"Four times as many {unit} would about halve it."
        )
    if not card.variant:
        yield Advice(
            "For a model that is cheaper to serve, teach BPLAT with this one. Add any images that you have no labels "
            "for with --unlabelled, since most of the gain comes from them.",
            commands.new_run("taught", "--teacher", commands.checkpoint),
        )
    yield Advice("When the score is good enough, export the model.", commands.export())


def advice_when_unscored(commands: Commands) -> list[Advice]:
    text = "Score the model on images that it has not seen. Add some to the data, or name another folder here."
    return [Advice(text, commands.on_data("eval", "--model", commands.checkpoint, "--data"))]


def _failing_classes(result: Evaluation) -> list[ClassScore]:
    """Those that are mostly wrong, or clearly below the rest. The worst comes first."""
    failing = [
        row
        for row in result.classes
        if row.recall is not None
        and row.recall_interval
        and (row.recall < FAILING_RECALL or row.recall_interval[1] < result.top1)
    ]
    return sorted(failing, key=lambda row: row.recall or 0)
