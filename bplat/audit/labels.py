"""Labels that the other images contradict. Each image is judged by a classifier that was fitted without it."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from bplat.data.related.holdout import folds
from bplat.evaluation.confidence import fit_temperature

FOLDS = 10
LEAST_SHRINKAGE = 0.1  # of the mean variance, added to each; a set with fewer images for its width gets more
CHUNK = 4096  # images whose scores for every class are held at once
NEAR_CHANCE = 0.7  # of the number of suspects that shuffled labels give
MOST_NARROW = 0.07  # of the images, whose label loses by under half of what the usual label wins by
FEWEST_SUSPECTS = 4  # from which anything is concluded about the features

Features = NDArray[np.float32]  # [images, width]
Indices = NDArray[np.int64]
Separation = Literal["good", "poor", "none"]  # how well the features tell the classes apart


@dataclass(frozen=True)
class Verdicts:
    rivals: Indices  # for each image, the likeliest class other than its label
    scores: NDArray[np.float64]  # the probability of that rival as against the label; NaN where it cannot be judged
    shuffled_suspects: int  # how many images have a likelier rival once the labels are shuffled
    separation: Separation | None  # None if no image can be judged


def judge_labels(features: Features, labels: Indices, groups: Indices) -> Verdicts:
    """Images of one group stay in one fold, so that a copy cannot vouch for its original."""
    features = features / np.linalg.norm(features, axis=1, keepdims=True).clip(1e-12)
    rivals, leads = _cross_validate(features, labels, groups)
    _, shuffled_leads = _cross_validate(features, np.random.default_rng(0).permutation(labels), groups)
    judged = ~np.isnan(leads)
    shuffled_suspects = int((shuffled_leads[judged] > 0).sum())
    separation = _separation(leads[judged], shuffled_suspects) if judged.any() else None
    return Verdicts(rivals, _probabilities(leads), shuffled_suspects, separation)


def _cross_validate(features: Features, labels: Indices, groups: Indices) -> tuple[Indices, NDArray[np.float64]]:
    """Each image's rival class, and that one's lead over its label in logits."""
    fold_of = folds(labels.tolist(), groups.tolist(), FOLDS)
    rivals, leads = np.zeros(len(labels), np.int64), np.full(len(labels), np.nan)
    for fold in np.unique(fold_of):
        judged, others = np.flatnonzero(fold_of == fold), fold_of != fold
        if len(np.unique(labels[others])) < 2:
            continue
        weights, biases = _discriminant(features[others], labels[others], labels.max() + 1)
        for chunk in np.array_split(judged, 1 + len(judged) // CHUNK):
            logits = features[chunk] @ weights + biases
            own = np.arange(len(chunk)), labels[chunk]
            label_logits = logits[own]
            logits[own] = -np.inf
            rivals[chunk] = logits.argmax(1)
            leads[chunk] = logits.max(1) - label_logits
    leads[~np.isfinite(leads)] = np.nan  # the only image of its class has nothing to be compared with
    return rivals, leads


def _separation(leads: NDArray[np.float64], shuffled_suspects: int) -> Separation:
    """A wrong label loses by as much as a right one wins. Where classes overlap, many labels lose narrowly."""
    losing, winning = leads[leads > 0], -leads[leads <= 0]
    if len(losing) < FEWEST_SUSPECTS:
        return "good"
    if len(losing) >= NEAR_CHANCE * shuffled_suspects or not len(winning):
        return "none"
    narrow = (losing < np.median(winning) / 2).sum()
    return "poor" if narrow >= max(FEWEST_SUSPECTS, MOST_NARROW * len(leads)) else "good"


def _discriminant(features: Features, labels: Indices, classes: int) -> tuple[Features, Features]:
    """Linear discriminant analysis, with equal priors. Class means move little for a few wrong labels."""
    counts, width = np.bincount(labels, minlength=classes), features.shape[1]
    means = np.zeros((classes, width), np.float32)
    np.add.at(means, labels, features)
    means /= counts.clip(1)[:, None]
    within = features - means[labels]
    covariance = (within.T @ within).astype(np.float64) / len(labels)
    shrinkage = LEAST_SHRINKAGE + width / len(labels)
    covariance += np.eye(width) * max(shrinkage * covariance.trace() / width, 1e-8)
    weights = np.linalg.solve(covariance, means.T)
    biases = np.where(counts > 0, -0.5 * (means.T * weights).sum(0), -np.inf)
    return weights.astype(np.float32), biases.astype(np.float32)


def _probabilities(leads: NDArray[np.float64]) -> NDArray[np.float64]:
    """The rivals' leads in logits, scaled by how often the labels bear them out."""
    known = leads[~np.isnan(leads)]
    logits = np.stack([np.zeros_like(known), known], 1)
    temperature = fit_temperature(logits, np.zeros(len(known), np.int64))
    return 0.5 + 0.5 * np.tanh(leads / temperature / 2)  # the logistic function, without overflow
