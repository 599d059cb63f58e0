"""What the report suggests trying next, most promising first."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import mean

from bplat.card import Card
from bplat.evaluation.summary import Evaluation
from bplat.families import family_of
from bplat.progress import short_list

SMALL_FOLDER = 5000  # training images; below this, training from scratch is usually far behind a pretrained network
GOOD_TOP1 = 0.95
WIDE_INTERVAL = 0.1
RISE = 0.01  # of validation top-1, between the last two quarters of a run

History = Sequence[Mapping[str, float]]  # one row an epoch


@dataclass(frozen=True)
class Advice:
    text: str
    command: str = ""  # a command or flag to type


def still_rising(history: History) -> bool:
    """Whether validation was clearly better in the run's last quarter than in the quarter before."""
    top1 = [row["val_top1"] for row in history if "val_top1" in row]
    if len(top1) < 2:
        return False
    quarter = max(1, len(top1) // 4)
    return mean(top1[-quarter:]) - mean(top1[-2 * quarter : -quarter]) > RISE


def advice(result: Evaluation, card: Card, history: History, *, validated: bool) -> Iterator[Advice]:
    if not validated:
        yield Advice("Score the model on images that it has not seen.", "bplat eval --data PATH --model CHECKPOINT")
        return

    low, high = result.top1_interval
    if low <= result.largest_class:
        yield Advice(
            "This score is not clearly better than always answering the largest class. Check the classes and labels.",
            "bplat data PATH",
        )
    is_bplat = family_of(card.architecture).variant is not None
    has_few_images = card.training and not card.training.teacher and card.training.images < SMALL_FOLDER
    if is_bplat and has_few_images and result.top1 < GOOD_TOP1:
        yield Advice("With this few images, a pretrained network is likely to score far higher.", "--pretrained")
    if still_rising(history):
        yield Advice("Validation was still rising at the end, so train for longer.", f"--epochs {2 * len(history)}")
    if weak := [row.label for row in result.classes if row.recall_interval and row.recall_interval[1] < result.top1]:
        yield Advice(f"Add images of the classes that score clearly below the rest: {short_list(weak)}.")
    if result.mistakes:
        yield Advice(
            "Look through the mistakes below. A confident one is often a wrong label, and the audit finds more.",
            "bplat audit --data PATH",
        )
    if high - low > WIDE_INTERVAL:
        yield Advice(
            f"The interval is {100 * (high - low):.0f} points wide, so a small change between two runs means little. "
            "Four times as many validation images would about halve it."
        )
    if not is_bplat:
        yield Advice(
            "For a model that is cheaper to serve, teach BPLAT with this one and with unlabelled pictures.",
            "--teacher CHECKPOINT --unlabelled PATH",
        )
    yield Advice("When the score is good enough, export the model.", "bplat export --checkpoint CHECKPOINT")
