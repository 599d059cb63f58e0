"""A model shared by a server's callers."""

import timeit

import numpy as np

from bplat.runtime.backend import Demand, Pixels
from bplat.runtime.choice import open_checked
from bplat.runtime.classifier import Classifier

SHARED_FROM = 0.02  # seconds an image on one core; below it, waking other cores costs more than they save


class Pool:
    """On a CPU, a crowd is fastest with one core to each batch, and a large model's lone request on every core."""

    def __init__(self, classifier: Classifier, threads: int) -> None:
        self._wide = self._narrow = classifier._backend
        self.lanes = 1
        if classifier.device == "cpu" and classifier.backend != "torch" and threads > 1:
            self._narrow = open_checked(classifier._artifact, classifier.backend, Demand("cpu", 1, callers=threads))
            self.lanes = threads
            blank = np.zeros((1, classifier.card.size, classifier.card.size, 3), np.uint8)
            if min(timeit.repeat(lambda: self._narrow.logits(blank), number=1, repeat=3)) < SHARED_FROM:
                self._wide = classifier._backend = self._narrow

    def logits(self, images: list[Pixels], alone: bool) -> list[np.ndarray]:
        return list((self._wide if alone else self._narrow).logits(np.stack(images)))
