"""Whether an image is unlike all that a model was trained on, judged by distance in the model's own embeddings.

The distance is Mahalanobis's, from the embedding at unit length to the nearest class mean, under one covariance that
all classes share. So that the card stays small, the means and the covariance are kept only along the directions in
which the training embeddings vary most. Whatever lies outside those counts by its length alone.
"""

import base64
import io
import math
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from bplat.card import Familiarity
from bplat.errors import BplatError

Embeddings = NDArray[np.float32]  # [images, width]

MARKED_SHARE = 0.05  # of held-out images
DIRECTIONS = 128
SHRINKAGE = 0.1  # of the mean variance, added to each: a small set says little of its quietest directions


def fit_familiarity(training: Embeddings, labels: NDArray[np.int64], held_out: Embeddings) -> Familiarity:
    """The training images give the distance, and the held-out images its bound."""
    units = _unit_length(training.astype(np.float64))
    mean = units.mean(0)
    centred = units - mean
    _, classes = np.unique(labels, return_inverse=True)
    class_means = np.zeros((classes.max() + 1, len(mean)))
    np.add.at(class_means, classes, centred)
    class_means /= np.bincount(classes)[:, None]
    within = centred - class_means[classes]

    principal = np.linalg.eigh(centred.T @ centred).eigenvectors[:, -DIRECTIONS:]
    projected = within @ principal
    variances, rotation = np.linalg.eigh(projected.T @ projected / len(projected))
    directions = (principal @ rotation).T  # [directions, width], in which the covariance is diagonal
    floor = max(SHRINKAGE * np.square(within).mean(), 1e-8)
    outside = np.square(centred).sum(1) - np.square(centred @ principal).sum(1)
    outside_variance = outside.mean() / max(1, len(mean) - DIRECTIONS)

    np.savez(
        file := io.BytesIO(),
        mean=mean.astype(np.float32),
        directions=directions.astype(np.float16),
        class_means=(class_means @ directions.T).astype(np.float16),
        variances=(variances + floor).astype(np.float32),
        outside_variance=np.float32(outside_variance + floor),
    )
    tensors = base64.b64encode(file.getvalue()).decode()
    distances = np.sort(Detector(Familiarity(0.0, tensors)).distances(held_out))
    # A new image of the same kind is as likely to fall into any of the gaps between these distances.
    rank = min(len(distances), math.ceil((1 - MARKED_SHARE) * (len(distances) + 1)))
    return Familiarity(float(distances[rank - 1]), tensors)


class Detector:
    def __init__(self, familiarity: Familiarity) -> None:
        try:
            with np.load(io.BytesIO(base64.b64decode(familiarity.tensors))) as tensors:
                self._mean = tensors["mean"]
                self._directions = tensors["directions"].astype(np.float32)
                self._scales = tensors["variances"] ** -0.5
                self._class_means = tensors["class_means"] * self._scales
                self._outside_variance = tensors["outside_variance"]
            self._bound = float(familiarity.bound)
        except (ValueError, TypeError, KeyError, EOFError, BadZipFile) as error:
            raise BplatError("the model card is damaged: its familiarity cannot be read") from error
        self._class_lengths = _squared_lengths(self._class_means)

    def distances(self, embeddings: Embeddings) -> NDArray[np.float32]:
        """Squared. The products go through einsum, since matmul would start threads beside the model's own."""
        centred = _unit_length(embeddings) - self._mean
        projected = np.einsum("iw,dw->id", centred, self._directions)
        outside = _squared_lengths(centred) - _squared_lengths(projected)
        scaled = projected * self._scales
        nearest = (self._class_lengths - 2 * np.einsum("id,cd->ic", scaled, self._class_means)).min(1)
        return _squared_lengths(scaled) + nearest + outside / self._outside_variance

    def unfamiliar(self, embeddings: Embeddings) -> list[bool]:
        return (self.distances(embeddings) > self._bound).tolist()


def _squared_lengths(rows: NDArray[np.floating]) -> NDArray[np.float32]:
    return np.einsum("iw,iw->i", rows, rows)


def _unit_length(rows: NDArray[np.floating]) -> NDArray[np.floating]:
    return rows / np.sqrt(_squared_lengths(rows) + 1e-24)[:, None]
