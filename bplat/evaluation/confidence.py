"""How far a model's scores can be trusted: their temperature, and what each threshold on them would keep and lose."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bplat.evaluation.accuracy import Indices, Interval, Z, interval, share_of

LOWEST_TEMPERATURE, HIGHEST_TEMPERATURE = 0.01, 100.0
MAX_LOGITS = 2**24  # bounds time and memory; even at 10,000 classes it leaves enough images to fit one number

BINS = 15  # of equal width, as is usual for the expected calibration error
PRECISIONS = (0.90, 0.95, 0.99)
USEFUL_SHARE = 0.1  # a precision is "not reached" if it is ruled out for every cut-off that keeps this share
WORTHWHILE_SHARE = 0.5  # a guess is given only for a cut-off that keeps this share
MIN_SCORES = np.arange(1000) / 1000  # the cut-offs tried, so that the one printed is exactly the one measured
SHOWN_MIN_SCORES = (0.0, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
SHOWN_THRESHOLDS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)
RULE = "A precision is proven at a min_score when the whole 95% interval reaches it, and not just the share right."
TO_PROVE = "To test an unproven guess, run `bplat eval` on new images."

Probabilities = NDArray[np.float64]
Flags = NDArray[np.bool_]


def fit_temperature(logits: ArrayLike, labels: ArrayLike) -> float:
    """The T for which softmax(logits / T) fits the labels best. `logits` is [images, classes], of held-out images.

    Plain maximum likelihood sends T to 0 when every image is right. So, as in Platt scaling, the labels are softened
    by 1 / (images + 2), which goes to each image's likeliest other class. Ten right answers then support a score of
    11/12, not 1, and on a large set the softening vanishes.
    """
    logits, labels = np.asarray(logits), np.asarray(labels)
    if not logits.size:
        return 1.0
    step = math.ceil(logits.size / MAX_LOGITS)
    logits, labels = logits[::step].astype(np.float64), labels[::step]
    logits -= logits.max(1, keepdims=True)
    if not logits.any():  # every temperature gives the same scores
        return 1.0

    is_label = labels[:, None] == np.arange(logits.shape[1])
    likeliest_other = logits.max(1, where=~is_label, initial=-np.inf)
    softening = 1 / (len(labels) + 2)
    target = (1 - softening) * logits[is_label].mean() + softening * likeliest_other.mean()

    # The cross-entropy is least where the mean logit under the scores equals the mean logit under the labels.
    # The first falls as T rises, so bisection finds that point.
    low, high = LOWEST_TEMPERATURE, HIGHEST_TEMPERATURE
    while high / low > 1.001:
        temperature = math.sqrt(low * high)
        weights = np.exp(logits / temperature)
        expected = ((weights * logits).sum(1) / weights.sum(1)).mean()
        low, high = (temperature, high) if expected > target else (low, temperature)
    return round(math.sqrt(low * high), 4)


@dataclass(frozen=True)
class CutOff:
    precision: float
    status: Literal["reached", "too few images to tell", "not reached"]
    verdict: str  # a sentence
    min_score: float | None = None
    kept: float | None = None  # the share of images whose best score is at least `min_score`
    more_images: int | None = None  # the fewest that could prove the guess; it usually takes far more


@dataclass(frozen=True)
class Kept:
    """What one `min_score` kept."""

    min_score: float
    kept: float  # the share of all images
    right: float | None  # the share of the kept ones
    right_interval: Interval | None


@dataclass(frozen=True)
class Alarms:
    """What happens if every image whose score for one class is at least `threshold` raises an alarm."""

    threshold: float
    misses: int
    miss_rate: float | None  # of the class's images
    miss_rate_interval: Interval | None
    false_alarms: int
    false_alarm_rate: float | None  # of the other images
    false_alarm_rate_interval: Interval | None


@dataclass(frozen=True)
class Positive:
    label: str
    images: int
    others: int
    thresholds: list[Alarms]


def calibration_error(confidence: Probabilities, right: Flags) -> float:
    """The mean gap between the best score and the share of right answers, among images of about that score."""
    bins = np.minimum(confidence * BINS, BINS - 1).astype(np.int64)
    gaps = np.bincount(bins, weights=confidence - right)
    return float(np.abs(gaps).sum() / len(confidence))


def kept_at_min_scores(confidence: Probabilities, right: Flags, groups: Indices) -> list[Kept]:
    rows = []
    for min_score in SHOWN_MIN_SCORES:
        kept = confidence >= min_score
        rows.append(Kept(min_score, float(kept.mean()), *share_of(right[kept], groups[kept])))
    return rows


def alarms_for(label: str, scores: Probabilities, is_positive: Flags, groups: Indices) -> Positive:
    """`scores` are each image's score for the class `label`."""
    rows = []
    for threshold in SHOWN_THRESHOLDS:
        missed, alarmed = scores[is_positive] < threshold, scores[~is_positive] >= threshold
        miss_rate, false_alarm_rate = share_of(missed, groups[is_positive]), share_of(alarmed, groups[~is_positive])
        rows.append(Alarms(threshold, int(missed.sum()), *miss_rate, int(alarmed.sum()), *false_alarm_rate))
    return Positive(label, int(is_positive.sum()), int((~is_positive).sum()), rows)


def cut_offs(confidence: Probabilities, right: Flags, groups: Indices) -> list[CutOff]:
    """For each precision, the lowest cut-off at which the whole 95% interval of the kept answers reaches it.

    A cut-off whose measured precision only just reached the mark would miss it on half of all new data.
    """
    kept, shares, sizes = _at_every_min_score(confidence, right, groups)
    low, high = np.array([interval(share * size, size) for share, size in zip(shares, sizes, strict=True)]).T
    # Only those shown: the best of a thousand lies just before a mistake, and would promise too much.
    worthwhile = (kept >= WORTHWHILE_SHARE) & np.isin(MIN_SCORES[: len(kept)], SHOWN_MIN_SCORES)

    def cut_off(precision: float) -> CutOff:
        if (low >= precision).any():
            first = int(np.argmax(low >= precision))
            verdict = f"min_score {MIN_SCORES[first]:g} keeps {kept[first]:.1%} of the images"
            return CutOff(precision, "reached", verdict, float(MIN_SCORES[first]), float(kept[first]))
        best_seen = f"the best row that keeps half the images has {shares[worthwhile].max():.1%} right"
        if high[kept >= USEFUL_SHARE].max() < precision:
            return CutOff(precision, "not reached", f"not reached. The model is too weak: {best_seen}")
        promising = np.flatnonzero(worthwhile & (shares > precision))
        if not len(promising):
            verdict = f"too few images to tell, but the model looks too weak: {best_seen}"
            return CutOff(precision, "too few images to tell", verdict)

        # Wilson's lower bound for a share equals the precision at this size.
        needed = Z**2 * precision * (1 - precision) / (shares[promising] - precision) ** 2
        growth = needed / sizes[promising]
        more = math.ceil(len(confidence) * (growth.min() - 1))
        best = promising[growth.argmin()]  # the row that is nearest to a proof
        verdict = (
            f"unproven, with so few images. The best guess is min_score {MIN_SCORES[best]:g}: "
            f"{shares[best]:.1%} were right there, but the interval goes down to {low[best]:.1%}"
        )
        return CutOff(precision, "too few images to tell", verdict, more_images=more)

    return [cut_off(precision) for precision in PRECISIONS]


def _at_every_min_score(confidence: Probabilities, right: Flags, groups: Indices) -> NDArray[np.float64]:
    """[3, cut-offs]: the share of images kept, the share of those that are right, and their effective size."""
    order = np.argsort(-confidence)
    members, growth = Counter[int](), []
    for group in groups[order].tolist():
        growth.append(2 * members[group] + 1)  # of the square of the group's size
        members[group] += 1
    counts = np.searchsorted(-confidence[order], -MIN_SCORES, side="right")
    counts = counts[counts > 0]
    shares = np.cumsum(right[order])[counts - 1] / counts
    return np.stack([counts / len(confidence), shares, counts**2 / np.cumsum(growth)[counts - 1]])
