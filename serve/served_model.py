"""One loaded model, with its name and its queue."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from bplat.card import Card
from bplat.images.fit import Box, field_of_view, fit
from bplat.runtime.backend import Logits, Outputs, Pixels
from bplat.runtime.loaded import LoadedModel
from bplat.serve.monitoring.metrics import Metrics, ModelMetrics
from bplat.serve.scheduling.batcher import Batcher, Threads
from bplat.serve.scheduling.decoder import Target
from bplat.serve.scheduling.limits import Limits


@dataclass(frozen=True, slots=True)
class ImageInput:
    pixels: Pixels
    view: Box  # what the pixels cover of the upright image


@dataclass(frozen=True, slots=True)
class ImageOutputs:
    logits: Logits
    embedding: NDArray[np.float32] | None
    unfamiliar: bool | None  # None where the card cannot tell


class ServedModel:
    """A request keeps the one that it began with, so a reload drops nothing.

    Each has batch threads of its own, so a quick model never waits for a slow one's batch.
    """

    def __init__(self, loaded: LoadedModel, name: str, max_batch: int, limits: Limits, metrics: Metrics) -> None:
        self.loaded, self.card, self.name = loaded, loaded.card, name
        self.metrics = ModelMetrics(metrics, name, self.card.classes)
        self.input = Target(self.card.geometry.needed_side, partial(_to_input, self.card), self.metrics.decode)
        self.explain_thread = Threads(1)
        self.identity: dict[str, Any] = {"model": name, "version": self.card.version, "artifact": loaded.artifact}
        if not self.card.trained:
            self.identity["trained"] = False
        self._holders = 1  # the service, until a reload, and each request that is using it
        self._pending_images = limits.images.used
        self._batcher = Batcher[Pixels, ImageOutputs](
            self._run_batch, loaded.concurrency, max_batch, loaded.seconds_per_image, self.metrics
        )

    async def infer(self, images: Sequence[Pixels], deadline: float) -> list[ImageOutputs]:
        return await self._batcher.run(images, deadline)

    def answers(self, outputs: Outputs) -> list[ImageOutputs]:
        """One for each image of a batch."""
        absent = [None] * len(outputs.logits)
        embeddings = absent if outputs.embeddings is None else outputs.embeddings
        unfamiliar = self.loaded.unfamiliar(outputs) or absent
        return [ImageOutputs(*row) for row in zip(outputs.logits, embeddings, unfamiliar, strict=True)]

    def hold(self) -> None:
        self._holders += 1

    def release(self) -> asyncio.Future[None] | None:
        """The last holder to let go closes it, and may wait for that."""
        self._holders -= 1
        return None if self._holders else asyncio.get_running_loop().run_in_executor(None, self._close)

    def _close(self) -> None:
        """Blocks while threads finish the work of callers who have left."""
        self._batcher.close()
        del self._batcher  # it refers back to this object
        self.explain_thread.close()
        self.loaded.close()

    def _run_batch(self, images: list[Pixels]) -> list[ImageOutputs]:
        start = time.perf_counter()
        answers = self.answers(self.loaded.run(np.stack(images), alone=self._pending_images.total <= 1))
        self.metrics.inference.observe(time.perf_counter() - start)
        self.metrics.batch_size.observe(len(images))
        return answers


def _to_input(card: Card, upright: Image.Image) -> ImageInput:
    return ImageInput(fit(upright, card.geometry), field_of_view(*upright.size, card.geometry))
