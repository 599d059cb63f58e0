"""What a backend must do, the options that it is opened with, and its outputs, down to an image's best classes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from bplat.card import Card, Precision
from bplat.errors import UnavailableError

Pixels = NDArray[np.uint8]
Logits = NDArray[np.float32]
Picks = NDArray[np.int64]  # [batch, layers, 2 (queries, keys), H, K, w]


@dataclass(frozen=True)
class Outputs:
    """What a model gives for a batch. The routing is there only where it was asked for, and the model has clusters.

    Each layer has H cluster heads, and each head K clusters of w tokens, out of N.
    """

    logits: Logits  # [batch, classes]
    embeddings: NDArray[np.float32] | None = None  # [batch, width]; None if the file's card names none
    picks: Picks | None = None
    attention: NDArray[np.floating] | None = None  # [batch, layers, H, K, w, w]
    scores: NDArray[np.float32] | None = None  # [batch, layers, 2, H, K, N]: what the picks are chosen by

    def __getitem__(self, rows: slice | NDArray[np.int64]) -> "Outputs":
        return Outputs(**{name: array[rows] for name, array in vars(self).items() if array is not None})

    @staticmethod
    def join(batches: Sequence["Outputs"]) -> "Outputs":
        if len(batches) == 1:
            return batches[0]
        names = [name for name, array in vars(batches[0]).items() if array is not None]
        return Outputs(**{name: np.concatenate([getattr(batch, name) for batch in batches]) for name in names})


class Backend(Protocol):
    name: str
    device: str  # cpu or cuda:N, as really in use
    precision: Precision
    batch_sizes: Sequence[int]  # those that the self-test must try: a GPU's buckets, or a CPU's smallest and largest
    optimisation: str | None  # in words, a faster path in use that `BackendOptions.optimise` can switch off

    def run(self, images: Pixels) -> Outputs:
        """Takes [batch, size, size, 3], for any batch. Safe to call from several threads."""


@dataclass(frozen=True)
class BackendOptions:
    device: str  # auto, cpu or cuda:N
    threads: int  # for one call
    max_batch: int = 32  # the most that a GPU backend prepares for; larger batches are cut up
    callers: int = 1  # threads that will call at once
    precision: str = "auto"  # of a checkpoint; a graph has its own
    optimise: bool = True


class OptimisationError(UnavailableError):
    """A backend's faster path does not work here, though its plain one may."""

    def __init__(self, optimisation: str, cause: str) -> None:
        super().__init__(cause)
        self.optimisation = optimisation


def buckets_up_to(largest: int) -> list[int]:
    """Powers of two, so that padding never doubles the work."""
    return [1 << power for power in range((largest - 1).bit_length())] + [largest]


def in_buckets(run: Callable[[Pixels], Outputs], images: Pixels, buckets: Sequence[int]) -> Outputs:
    """Serve any batch with a `run` that takes only the ascending sizes in `buckets`."""
    results = []
    for start in range(0, len(images), buckets[-1]):
        batch = images[start : start + buckets[-1]]
        count = len(batch)
        if missing := next(bucket for bucket in buckets if bucket >= count) - count:
            padding = np.zeros((missing, *batch.shape[1:]), np.uint8)
            results.append(run(np.concatenate([batch, padding]))[:count])
        else:
            results.append(run(batch))
    return Outputs.join(results)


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
