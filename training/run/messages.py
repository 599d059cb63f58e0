"""What a run tells its user."""

from bplat.card import Card
from bplat.evaluation import Scores, with_interval
from bplat.progress import note, warn
from bplat.training.recipe import Recipe
from bplat.training.report.advice import SMALL_FOLDER, still_rising
from bplat.training.setup.options import Mode
from bplat.training.setup.start import Setup


def announce(setup: Setup) -> None:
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


def epoch_line(row: dict[str, float], recipe: Recipe, score: Scores | None) -> str:
    line = f"loss {row['loss']:.3f}, {row['seconds']:.0f} s"
    if not recipe.freeze:
        line = f"epoch {row['epoch']}/{recipe.epochs}: {line}"
    return f"{line}, {validation_words(score)}" if score else line


def validation_words(score: Scores) -> str:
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
