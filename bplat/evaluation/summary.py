"""Every figure that `bplat eval` and the training report give."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from bplat.card import Card
from bplat.evaluation.accuracy import Scores, numbered, score_predictions
from bplat.evaluation.answers import Answer, Comparison, ConfusedPair, most_confused
from bplat.evaluation.confidence import CutOff, Kept, Positive, calibration_error, cut_offs, kept_at_min_scores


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
