"""From an image's logits to its best classes."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from bplat.card import Card
from bplat.runtime.backend import Logits


@dataclass(frozen=True)
class Prediction:
    label: str
    index: int
    score: float


class Predictions(list[Prediction]):
    """One image's best classes, and whether it is unlike the training images (None if the model cannot tell)."""

    def __init__(self, predictions: Iterable[Prediction] = (), unfamiliar: bool | None = None) -> None:
        super().__init__(predictions)
        self.unfamiliar = unfamiliar


def top_predictions(logits: Logits, card: Card, top_k: int, min_score: float = 0.0) -> list[Prediction]:
    """The best first. Scores are the softmax of the logits over the card's temperature."""
    best = np.argsort(-logits, kind="stable")[:top_k]
    wide = logits.astype(np.float64)
    weights = np.exp((wide - wide[best[0]]) / (card.temperature or 1.0))
    scores = [round(score, 6) for score in (weights[best] / weights.sum()).tolist()]
    return [
        Prediction(card.classes[index], index, score)
        for index, score in zip(best.tolist(), scores, strict=True)
        if not score < min_score
    ]
