"""What a model answered for each labelled image, and the mistakes among those answers."""

import csv
import io
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bplat.card import Card
from bplat.data.samples import Sample
from bplat.files import write_atomically
from bplat.progress import spreadsheet_text
from bplat.runtime.predictions import top_predictions

PAIRS = 10


@dataclass(frozen=True, slots=True)
class Answer:
    sample: Sample
    predicted: str
    score: float

    @property
    def right(self) -> bool:
        return self.predicted == self.sample.label


@dataclass(frozen=True)
class ConfusedPair:
    label: str
    predicted: str
    images: int


def answer_for(sample: Sample, logits: NDArray[np.float32], card: Card) -> Answer:
    """The best class, with the score that the service would give it."""
    (best,) = top_predictions(logits, card, 1)
    return Answer(sample, best.label, best.score)


def mistakes_among(answers: Sequence[Answer]) -> list[Answer]:
    """The most confident first: those are the likeliest to be wrong labels."""
    return sorted((answer for answer in answers if not answer.right), key=lambda answer: -answer.score)


def most_confused(answers: Sequence[Answer]) -> list[ConfusedPair]:
    counts = Counter((answer.sample.label, answer.predicted) for answer in mistakes_among(answers))
    return [ConfusedPair(label, predicted, images) for (label, predicted), images in counts.most_common(PAIRS)]


def write_mistakes(path: Path, answers: Sequence[Answer]) -> None:
    text = io.StringIO()
    sheet = csv.writer(text, lineterminator="\n")
    sheet.writerow(["file", "label", "predicted", "score"])
    for mistake in mistakes_among(answers):
        names = (mistake.sample.name, mistake.sample.label, mistake.predicted)
        sheet.writerow([*map(spreadsheet_text, names), mistake.score])
    write_atomically(path, text.getvalue().encode("utf-8-sig"))  # without the byte order mark, Excel garbles UTF-8
