"""A model shared by a server's callers."""

import numpy as np

from bplat.runtime.backend import Demand, Pixels
from bplat.runtime.choice import open_checked
from bplat.runtime.classifier import Classifier


class Pool:
    """On a CPU, a lone request is fastest on every core, and a crowd with one core to each batch."""

    def __init__(self, classifier: Classifier, threads: int) -> None:
        self._wide = self._narrow = classifier._backend
        self.lanes = 1
        if classifier.device == "cpu" and classifier.backend != "torch" and threads > 1:
            self._narrow = open_checked(classifier._artifact, classifier.backend, Demand("cpu", 1, callers=threads))
            self.lanes = threads

    def logits(self, images: list[Pixels], alone: bool) -> list[np.ndarray]:
        return list((self._wide if alone else self._narrow).logits(np.stack(images)))
