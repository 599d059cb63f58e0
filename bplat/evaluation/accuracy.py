"""Accuracy, overall and for each class, with 95% intervals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Z = 1.959964  # 95% of a normal distribution lies within this many standard deviations of its mean

Interval = tuple[float, float]


@dataclass(frozen=True)
class ClassScore:
    label: str
    images: int
    predicted: int
    precision: float | None  # None if never predicted
    recall: float | None  # None if absent
    precision_interval: Interval | None
    recall_interval: Interval | None


@dataclass(frozen=True)
class Scores:
    top1: float
    top1_interval: Interval
    balanced: float  # the mean recall of the classes present
    balanced_interval: Interval
    largest_class: float  # what always answering it would score
    images: int
    classes: list[ClassScore]


def interval(right: float, total: float) -> Interval:
    """Wilson's 95% interval for the share right / total. Unlike the usual ±, it holds near 0% and 100% too."""
    centre = (right + Z**2 / 2) / (total + Z**2)
    variance = right * (total - right) / total if total else 0
    margin = Z * math.sqrt(variance + Z**2 / 4) / (total + Z**2)
    return (centre - margin if right > 0 else 0.0, centre + margin if right < total else 1.0)


def with_interval(share: float | None, bounds: Interval | None, digits: int = 1) -> str:
    """For example "74.2% (65.7 to 81.2)"."""
    if share is None or bounds is None:
        return "-"
    low, high = (f"{100 * bound:.{digits}f}" for bound in bounds)
    return f"{share:.{digits}%} ({low} to {high})"


def class_counts(labels: NDArray[np.int64], answers: NDArray[np.int64], classes: int) -> NDArray[np.int64]:
    """[3, classes]: each class's right answers, images and predictions. The counts of parts add up to the whole's."""
    return np.stack([np.bincount(found, minlength=classes) for found in (labels[labels == answers], labels, answers)])


def scores(counts: NDArray[np.int64], classes: Sequence[str]) -> Scores:
    """`counts` comes from `class_counts`."""
    right, images, _ = counts
    total_right, total = int(right.sum()), int(images.sum())
    balanced, balanced_interval = _balanced(right[images > 0], images[images > 0])
    return Scores(
        top1=total_right / total,
        top1_interval=interval(total_right, total),
        balanced=balanced,
        balanced_interval=balanced_interval,
        largest_class=int(images.max()) / total,
        images=total,
        classes=[_class_score(label, *column) for label, column in zip(classes, counts.T.tolist(), strict=True)],
    )


def _class_score(label: str, right: int, images: int, predicted: int) -> ClassScore:
    return ClassScore(
        label,
        images,
        predicted,
        precision=right / predicted if predicted else None,
        recall=right / images if images else None,
        precision_interval=interval(right, predicted) if predicted else None,
        recall_interval=interval(right, images) if images else None,
    )


def _balanced(right: NDArray[np.int64], images: NDArray[np.int64]) -> tuple[float, Interval]:
    """The mean recall. A small class weighs as much as a large one, so the interval is that of fewer images.

    Their number is Kish's effective sample size, or less where the recalls' own variance calls for it.
    """
    recalls = right / images
    mean = float(recalls.mean())
    effective_images = len(images) ** 2 / float((1 / images).sum())
    if variance := float((recalls * (1 - recalls) / images).sum()) / len(images) ** 2:
        effective_images = min(effective_images, mean * (1 - mean) / variance)
    return mean, interval(mean * effective_images, effective_images)
