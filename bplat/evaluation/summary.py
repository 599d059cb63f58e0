"""What a model answered for each labelled image, and every figure that `bplat eval` and the report make of that."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bplat.card import Card
from bplat.data.dataset import Sample
from bplat.data.tables.spreadsheet import to_cell, write_csv
from bplat.evaluation.accuracy import Interval, Scores, Z, effective_size, numbered, score_predictions
from bplat.evaluation.confidence import CutOff, Kept, Positive, calibration_error, cut_offs, kept_at_min_scores
from bplat.runtime.backend import top_predictions

PAIRS = 10


@dataclass(frozen=True, slots=True)
class Answer:
    sample: Sample
    predicted: str
    score: float
    positive_score: float = 0.0  # that of the class, or classes, of the name that --positive gives

    @property
    def right(self) -> bool:
        return self.predicted == self.sample.label


@dataclass(frozen=True)
class ConfusedPair:
    label: str
    predicted: str
    images: int


def answer_for(sample: Sample, logits: NDArray[np.float32], card: Card, positive: str | None = None) -> Answer:
    """The best class, with the score that the service would give it."""
    ranked = top_predictions(logits, card, 1 if positive is None else len(card.classes))
    positive_score = sum(prediction.score for prediction in ranked if prediction.label == positive)
    return Answer(sample, ranked[0].label, ranked[0].score, positive_score)


def mistakes_among(answers: Sequence[Answer]) -> list[Answer]:
    """The most confident first: those are the likeliest to be wrong labels."""
    return sorted((answer for answer in answers if not answer.right), key=lambda answer: -answer.score)


def most_confused(answers: Sequence[Answer]) -> list[ConfusedPair]:
    counts = Counter((answer.sample.label, answer.predicted) for answer in mistakes_among(answers))
    return [ConfusedPair(label, predicted, images) for (label, predicted), images in counts.most_common(PAIRS)]


def write_mistakes(path: Path, answers: Sequence[Answer]) -> None:
    wrong = mistakes_among(answers)
    rows = [[*map(to_cell, (each.sample.name, each.sample.label, each.predicted)), each.score] for each in wrong]
    write_csv(path, [["file", "label", "predicted", "score"], *rows])


@dataclass(frozen=True)
class ClassChange:
    label: str
    images: int
    fixed: int
    broken: int


@dataclass(frozen=True)
class Comparison:
    model: str  # the baseline's name
    top1: float  # the baseline's
    difference: float  # the model's top-1 less the baseline's
    difference_interval: Interval
    fixed: int  # images that only the model gets right
    broken: int  # images that only the baseline gets right
    classes: list[ClassChange]  # those with an image fixed or broken, the largest net change first
    verdict: str


def compare(answers: Sequence[Answer], baseline: Sequence[Answer], groups: Sequence[str], name: str) -> Comparison:
    """The three sequences are in step."""
    pairs = list(zip(answers, baseline, strict=True))
    images = Counter(answer.sample.label for answer in answers)
    fixed = Counter(new.sample.label for new, old in pairs if new.right and not old.right)
    broken = Counter(new.sample.label for new, old in pairs if old.right and not new.right)
    changes = [ClassChange(label, images[label], fixed[label], broken[label]) for label in sorted(fixed | broken)]

    difference = (fixed.total() - broken.total()) / len(pairs)
    size = effective_size(numbered(groups))
    bounds = paired_interval(fixed.total() / len(pairs), broken.total() / len(pairs), size)
    return Comparison(
        model=name,
        top1=float(np.mean([answer.right for answer in baseline])),
        difference=difference,
        difference_interval=bounds,
        fixed=fixed.total(),
        broken=broken.total(),
        classes=sorted(changes, key=lambda change: -abs(change.fixed - change.broken)),
        verdict=_verdict(*bounds),
    )


def paired_interval(fixed: float, broken: float, size: float) -> Interval:
    """Bonett and Price's 95% interval for fixed - broken, which are shares of `size` independent images.

    It adds one image to each of the two, so that it holds when few answers or none differ.
    """
    gain, loss = ((share * size + 1) / (size + 2) for share in (fixed, broken))
    margin = Z * math.sqrt((gain + loss - (gain - loss) ** 2) / (size + 2))
    return max(-1.0, gain - loss - margin), min(1.0, gain - loss + margin)


def _verdict(low: float, high: float) -> str:
    if low > 0:
        return f"This model is better than the baseline, by {100 * low:.1f} to {100 * high:.1f} points."
    if high < 0:
        return f"This model is worse than the baseline, by {-100 * high:.1f} to {-100 * low:.1f} points."
    return (
        "These images show no clear difference: "
        f"this model may be {100 * abs(low):.1f} points behind the baseline, or {100 * high:.1f} ahead."
    )


@dataclass(frozen=True)
class WholeSplit:
    """The figures for a benchmark, which count the images that are related to training images too."""

    images: int
    top1: float
    balanced: float


@dataclass(frozen=True)
class Evaluation(Scores):
    """Its fields are the keys of `bplat eval --json`."""

    model: str
    split: str
    mistakes: int
    most_confused: list[ConfusedPair]
    temperature: float | None
    calibration_error: float
    cut_offs: list[CutOff]
    min_scores: list[Kept]
    left_out: int = 0  # images that were trained on, or are related to such
    whole_split: WholeSplit | None = None  # if any were left out of the user's own split
    positive: Positive | None = None
    baseline: Comparison | None = None
    failures: list[str] = field(default_factory=list)  # of --min-top1 and --fail-if-worse


def summarise(
    answers: Sequence[Answer], card: Card, split: str, groups: Sequence[str] | Sequence[int] | None = None
) -> Evaluation:
    """Related images have equal `groups`. Without them, each image is independent."""
    numbers = numbered(groups or range(len(answers)))
    classes = list(dict.fromkeys(card.classes))  # an imported model may repeat a name
    indices = {name: index for index, name in enumerate(classes)}
    labels = np.array([indices[answer.sample.label] for answer in answers])
    predicted = np.array([indices[answer.predicted] for answer in answers])
    confidence = np.array([answer.score for answer in answers])
    right = labels == predicted
    accuracy = score_predictions(labels, predicted, numbers, classes)
    return Evaluation(
        **vars(accuracy),
        model=card.name,
        split=split,
        mistakes=int((~right).sum()),
        most_confused=most_confused(answers),
        temperature=card.temperature,
        calibration_error=calibration_error(confidence, right),
        cut_offs=cut_offs(confidence, right, numbers),
        min_scores=kept_at_min_scores(confidence, right, numbers),
    )
