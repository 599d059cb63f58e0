"""Whether an image is unlike all that a model was trained on, judged by distance in the model's own embeddings."""

import base64
import io

import numpy as np
from numpy.typing import NDArray

from bplat.card import Familiarity

Embeddings = NDArray[np.float32]

MARKED_SHARE = 0.05  # of held-out images


def fit_familiarity(training: Embeddings, labels: NDArray[np.int64], held_out: Embeddings) -> Familiarity:
    units = _unit(training)
    centres = _unit(np.stack([units[labels == label].mean(0) for label in np.unique(labels)]))
    np.save(file := io.BytesIO(), centres.astype(np.float16))
    tensors = base64.b64encode(file.getvalue()).decode()
    distances = Detector(Familiarity(0.0, tensors)).distances(held_out)
    return Familiarity(float(np.quantile(distances, 1 - MARKED_SHARE)), tensors)


class Detector:
    def __init__(self, familiarity: Familiarity) -> None:
        self._bound = familiarity.bound
        self._centres = np.load(io.BytesIO(base64.b64decode(familiarity.tensors))).astype(np.float32)

    def distances(self, embeddings: Embeddings) -> NDArray[np.float32]:
        return 1 - (_unit(embeddings) @ self._centres.T).max(1)

    def unfamiliar(self, embeddings: Embeddings) -> list[bool]:
        return (self.distances(embeddings) > self._bound).tolist()


def _unit(rows: Embeddings) -> Embeddings:
    return rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-12)
