"""How far a model's scores can be trusted, and the `min_score` that reaches a given precision."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from bplat.evaluation.accuracy import interval

BINS = 15  # of equal width, as is usual for the expected calibration error
PRECISIONS = (0.90, 0.95, 0.99)
USEFUL_SHARE = 0.1  # a precision is "not reached" if it is ruled out for every cut-off that keeps this share
MIN_SCORES = np.arange(1000) / 1000  # the cut-offs tried, so that the one printed is exactly the one measured


@dataclass(frozen=True)
class CutOff:
    precision: float
    status: Literal["reached", "too few images to tell", "not reached"]
    min_score: float | None = None
    kept: float | None = None  # the share of images whose best score is at least `min_score`


def calibration_error(confidence: NDArray[np.float64], right: NDArray[np.bool_]) -> float:
    """The mean gap between the best score and the share of right answers, among images of about that score."""
    bins = np.minimum(confidence * BINS, BINS - 1).astype(np.int64)
    gaps = np.bincount(bins, weights=confidence - right)
    return float(np.abs(gaps).sum() / len(confidence))


def cut_offs(confidence: NDArray[np.float64], right: NDArray[np.bool_]) -> list[CutOff]:
    """For each precision, the lowest cut-off at which the whole 95% interval of the kept answers reaches it.

    A cut-off whose measured precision only just reached the mark would miss it on half of all new data.
    """
    kept, kept_right = _counts_from(confidence), _counts_from(confidence[right])
    low, high = np.array([interval(*pair) for pair in zip(kept_right, kept, strict=True)]).T
    best_possible = high[np.array(kept) >= USEFUL_SHARE * len(confidence)].max()

    def cut_off(precision: float) -> CutOff:
        if (low >= precision).any():
            first = int(np.argmax(low >= precision))
            return CutOff(precision, "reached", float(MIN_SCORES[first]), kept[first] / len(confidence))
        return CutOff(precision, "not reached" if best_possible < precision else "too few images to tell")

    return [cut_off(precision) for precision in PRECISIONS]


def _counts_from(confidence: NDArray[np.float64]) -> list[int]:
    """How many scores are at least each of MIN_SCORES."""
    return (len(confidence) - np.searchsorted(np.sort(confidence), MIN_SCORES)).tolist()
