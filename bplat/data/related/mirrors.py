"""Classes that are each other's mirror image, such as left and right, or b and d. A flip would swap their labels."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from bplat.data.loading import Identity
from bplat.data.related.duplicates import LUMA, THUMBNAIL_SIZE, Floats, Thumbnails
from bplat.data.related.holdout import folds

MOST_IMAGES = 4000
FOLDS = 5
CELLS, DIRECTIONS = 4, 8  # of a histogram of gradients: cells a side, and directions in each
SHRINKAGE = 0.3  # of the mean variance, added to each
SWAPPED_SHARE = 0.3  # of each of the two classes; between classes of ordinary photographs it is under 0.05
STANDARD_ERRORS = 3


def mirrored_classes(images: Sequence[Identity], groups: Sequence[str]) -> tuple[str, str] | None:
    """Two classes between which a mirror moves images, as a linear classifier that was not fitted on them sees it."""
    one_of_each = {(group, image.sample.label): image for group, image in zip(groups, images, strict=True)}
    independent = [one_of_each[key] for key in sorted(one_of_each)[:MOST_IMAGES]]  # a group's name is a hash
    classes, labels = np.unique([image.sample.label for image in independent], return_inverse=True)
    thumbnails = np.stack([image.thumbnail for image in independent])
    plain, flipped = _predictions(_gradients(thumbnails), _gradients(thumbnails[:, :, ::-1]), labels)

    # A flip that carries no meaning mends as many answers as it spoils.
    spoiled, mended = np.zeros((2, len(classes), len(classes)), np.float32)
    np.add.at(spoiled, (labels[plain == labels], flipped[plain == labels]), 1)
    np.add.at(mended, (labels[flipped == labels], plain[flipped == labels]), 1)
    swapped = spoiled - mended
    is_large = swapped >= SWAPPED_SHARE * np.bincount(labels)[:, None]
    is_sure = swapped + swapped.T >= STANDARD_ERRORS * np.sqrt(spoiled + mended + spoiled.T + mended.T)
    pairs = np.argwhere(is_large & is_large.T & is_sure)
    return tuple(classes[pairs[0]].tolist()) if len(pairs) else None


def _predictions(plain: Floats, flipped: Floats, labels: NDArray[np.int64]) -> NDArray[np.int64]:
    """[2, images]: the class that is nearest to each image and to its mirror image, in whitened features."""
    mean, variance = plain.mean(0), np.cov(plain.T, bias=True)
    whitening = np.linalg.inv(variance + (SHRINKAGE * variance.diagonal().mean() + 1e-9) * np.eye(len(mean)))
    predictions, fold_of = np.zeros((2, len(labels)), np.int64), folds(labels.tolist(), range(len(labels)), FOLDS)
    for fold in range(FOLDS):
        inside, sums = fold_of == fold, np.zeros((labels.max() + 1, len(mean)))
        np.add.at(sums, labels[~inside], plain[~inside] - mean)
        centres = sums / np.bincount(labels[~inside], minlength=len(sums)).clip(1)[:, None]
        predictions[:, inside] = ((np.stack([plain, flipped])[:, inside] - mean) @ (whitening @ centres.T)).argmax(2)
    return predictions


def _gradients(thumbnails: Thumbnails) -> Floats:
    """A histogram of oriented gradients, which forgives a small shift but not a mirror."""
    down, across = np.gradient(thumbnails @ LUMA, axis=(1, 2))
    strength, direction = np.hypot(down, across), np.arctan2(down, across)
    cell, histograms = THUMBNAIL_SIZE // CELLS, []
    for angle in np.arange(DIRECTIONS, dtype=np.float32) * 2 * np.pi / DIRECTIONS:
        votes = strength * np.cos(direction - angle).clip(0) ** 4
        histograms.append(votes.reshape(-1, CELLS, cell, CELLS, cell).sum((2, 4)).reshape(len(votes), -1))
    rows = np.hstack(histograms)
    return np.sqrt(rows / (rows.sum(1, keepdims=True) + 1))
