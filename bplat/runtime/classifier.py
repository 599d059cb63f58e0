"""The Python interface."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import numpy as np
from PIL import Image

from bplat import pretrained
from bplat.errors import BplatError
from bplat.images.fit import to_input
from bplat.machine import parse_device, usable_cores
from bplat.runtime import kernels
from bplat.runtime.artifact import read_artifact
from bplat.runtime.backend import Demand, Logits, Pixels
from bplat.runtime.choice import choose_backend


@dataclass(frozen=True)
class Prediction:
    label: str
    index: int
    score: float


class Classifier:
    """A checkpoint, an ONNX file or an engine that has passed its card's self-test. Safe to share between threads.

    `path` defaults to the bundled model. `precision` applies to a checkpoint: on CUDA, "auto" is compiled fp16 and
    "fp32" is plain eager. A GPU backend prepares for batches up to `max_batch`, and cuts larger ones up.
    """

    def __init__(
        self,
        path: str | PathLike[str] | None = None,
        *,
        backend: str = "auto",
        device: str = "auto",
        threads: int | None = None,
        precision: str = "auto",
        max_batch: int = 32,
    ) -> None:
        if max_batch < 1 or (threads is not None and threads < 1):
            raise BplatError("threads and max_batch must be at least 1")
        if precision not in ("auto", "fp32", "fp16"):
            raise BplatError(f"unknown precision {precision!r}: use auto, fp32 or fp16")
        bundled = pretrained.CHECKPOINT if backend == "torch" else pretrained.GRAPH
        self._artifact = read_artifact(bundled if path is None else Path(path))
        self.card = self._artifact.card
        if self.card.export and precision not in ("auto", self.card.export.precision):
            raise BplatError(f"this graph is {self.card.export.precision}: export it with --precision {precision}")
        demand = Demand(parse_device(device), threads or usable_cores(), max_batch, precision=precision)
        self._backend, self._passed_over = choose_backend(self._artifact, backend, demand)
        self.backend, self.device, self.precision = self._backend.name, self._backend.device, self._backend.precision

    def classify(self, image: str | PathLike[str] | bytes | Image.Image, top_k: int = 5) -> list[Prediction]:
        """The best classes first."""
        if top_k < 1:
            raise BplatError(f"top_k must be at least 1, not {top_k}")
        source = Path(image).read_bytes() if isinstance(image, str | PathLike) else image
        if not isinstance(source, bytes | Image.Image):
            raise TypeError(f"expected a path, bytes or a PIL image, not {type(image).__name__}")
        pixels = to_input(source, self.card.size, self.card.resize)
        return top_predictions(self.logits(pixels[None])[0], self.card.classes, top_k)

    def logits(self, images: Pixels) -> Logits:
        """uint8 RGB [batch, size, size, 3] to float32 [batch, classes]."""
        size, images = self.card.size, np.ascontiguousarray(images)
        if images.dtype != np.uint8 or images.shape[1:] != (size, size, 3):
            raise BplatError(f"expected uint8 [batch, {size}, {size}, 3], not {images.dtype} {list(images.shape)}")
        return self._backend.logits(images) if len(images) else np.zeros((0, len(self.card.classes)), np.float32)

    def __repr__(self) -> str:
        return f"<Classifier {self.card.name}: {self.backend} on {self.device}, {self.precision}>"


def top_predictions(logits: Logits, classes: list[str], top_k: int) -> list[Prediction]:
    weights = np.exp(logits.astype(np.float64) - logits.max())
    scores = weights / weights.sum()
    best = np.argsort(-logits, kind="stable")[:top_k].tolist()
    return [Prediction(classes[index], index, round(float(scores[index]), 6)) for index in best]


def start_up_notes(classifier: Classifier, bundled: bool) -> list[str]:
    """What a command tells its user about the model that it loaded."""
    card = classifier.card
    lines = [f"passed over {reason}" for reason in classifier._passed_over]
    if classifier.device == "cpu" and kernels.suit(card) and not kernels.library():
        lines.append("running without the faster CPU kernels: they need x86-64 Linux, AVX2, and gcc when installing")
    if bundled:
        lines.append(f"no --model given: using the bundled {card.name}, which knows only {', '.join(card.classes)}")
    if not card.trained:
        lines.append(f"WARNING: {card.name} is untrained, so its answers mean nothing")
    return [*lines, f"{card.name} {card.version}: {classifier.backend} on {classifier.device}, {classifier.precision}"]
