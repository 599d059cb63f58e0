"""Accuracy, overall and for each class, with 95% intervals.

Related images tend to be right or wrong together, so an interval counts groups of them, and not files.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

Z = 1.959964  # 95% of a normal distribution lies within this many standard deviations of its mean

Interval = tuple[float, float]
Indices = NDArray[np.int64]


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
    groups: int  # of related images; the groups are independent of one another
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


def effective_size(groups: Indices, weights: NDArray[np.float64] | None = None) -> float:
    """Kish's: how many independent images these are worth. For groups of one size, it is the number of groups."""
    totals = np.bincount(numbered(groups), weights).astype(np.float64)
    return float(totals.sum() ** 2 / np.square(totals).sum())


def share_of(hits: NDArray[np.bool_], groups: Indices) -> tuple[float | None, Interval | None]:
    """The share of `hits` that are true, and its interval. With no image there is neither."""
    if not len(hits):
        return None, None
    share, size = float(hits.mean()), effective_size(groups)
    return share, interval(share * size, size)


def numbered(groups: ArrayLike) -> Indices:
    return np.unique(groups, return_inverse=True)[1]


def score_predictions(labels: Indices, predicted: Indices, groups: Indices, classes: Sequence[str]) -> Scores:
    right = labels == predicted
    top1, size = float(right.mean()), effective_size(groups)
    rows, by_label, by_answer = [], _by_class(labels, len(classes)), _by_class(predicted, len(classes))
    for name, own, answered in zip(classes, by_label, by_answer, strict=True):
        recall, recall_interval = share_of(right[own], groups[own])
        precision, precision_interval = share_of(right[answered], groups[answered])
        rows.append(ClassScore(name, len(own), len(answered), precision, recall, precision_interval, recall_interval))
    balanced, balanced_interval = _balanced(labels, right, groups)
    return Scores(
        top1=top1,
        top1_interval=interval(top1 * size, size),
        balanced=balanced,
        balanced_interval=balanced_interval,
        largest_class=max(row.images for row in rows) / len(labels),
        images=len(labels),
        groups=len(np.unique(groups)),
        classes=rows,
    )


def _by_class(found: Indices, classes: int) -> list[Indices]:
    """For each class, the places at which it is `found`."""
    return np.split(np.argsort(found, kind="stable"), np.bincount(found, minlength=classes).cumsum()[:-1])


def _balanced(labels: Indices, right: NDArray[np.bool_], groups: Indices) -> tuple[float, Interval]:
    """The mean recall. A small class weighs as much as a large one, so the interval is that of fewer images.

    Their number is the effective size under those weights, or less where the recalls' own variance calls for it.
    """
    _, labels, images = np.unique(labels, return_inverse=True, return_counts=True)
    recalls = np.bincount(labels, right) / images
    mean = float(recalls.mean())
    size = effective_size(groups, 1 / images[labels])
    class_sizes = np.array([effective_size(groups[own]) for own in _by_class(labels, len(images))])
    if variance := float((recalls * (1 - recalls) / class_sizes).sum()) / len(images) ** 2:
        size = min(size, mean * (1 - mean) / variance)
    return mean, interval(mean * size, size)
