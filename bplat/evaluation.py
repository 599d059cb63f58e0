"""Scoring a checkpoint, an ONNX file or an engine on labelled images."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bplat.card import Card
from bplat.data.loading import load
from bplat.data.samples import Sample
from bplat.errors import BplatError
from bplat.parallel import batched
from bplat.progress import short_list

Logits = Callable[[NDArray[np.uint8]], NDArray[np.float32]]


@dataclass(frozen=True)
class ClassScore:
    label: str
    images: int
    predicted: int
    precision: float | None  # None if never predicted
    recall: float | None  # None if absent


@dataclass(frozen=True)
class Scores:
    top1: float
    balanced: float  # the mean recall of the classes present
    largest_class: float  # what always answering it would score
    images: int
    classes: list[ClassScore]


def confusion_matrix(labels: NDArray[np.int64], answers: NDArray[np.int64], classes: int) -> NDArray[np.int64]:
    """Rows are true classes, columns answers."""
    return np.bincount(labels * classes + answers, minlength=classes**2).reshape(classes, classes)


def scores(confusion: NDArray[np.int64], classes: Sequence[str]) -> Scores:
    right, counts, predicted = (
        values.tolist() for values in (confusion.diagonal(), confusion.sum(1), confusion.sum(0))
    )
    rows = [
        ClassScore(label, count, said, hits / said if said else None, hits / count if count else None)
        for label, hits, count, said in zip(classes, right, counts, predicted, strict=True)
    ]
    recalls = [row.recall for row in rows if row.recall is not None]
    total = sum(counts)
    return Scores(sum(right) / total, sum(recalls) / len(recalls), max(counts) / total, total, rows)


def class_indices(samples: Sequence[Sample], card: Card) -> dict[str, int]:
    """Classes are matched by name, never by position."""
    indices = {name: index for index, name in enumerate(card.classes)}
    if unknown := sorted({sample.label for sample in samples} - set(indices)):
        raise BplatError(
            f"the data has classes that {card.name} lacks: {short_list(unknown)}; it knows {short_list(card.classes)}"
        )
    return indices


def evaluate(logits: Logits, card: Card, samples: Sequence[Sample]) -> Scores:
    indices = class_indices(samples, card)
    labels: list[int] = []
    answers: list[int] = []
    for batch in batched(load(samples, card.size, card.resize, "scoring"), 32):
        labels += [indices[item.sample.label] for item in batch]
        answers += logits(np.stack([item.pixels for item in batch])).argmax(1).tolist()
    if not labels:
        raise BplatError("none of the images could be read")
    return scores(confusion_matrix(np.array(labels), np.array(answers), len(card.classes)), card.classes)
