"""What a model answered for each labelled image, and the mistakes among those answers."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bplat.card import Card
from bplat.data.samples import Sample
from bplat.runtime.predictions import top_predictions
from bplat.spreadsheet import to_cell, write_csv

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
