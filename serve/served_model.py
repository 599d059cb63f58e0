"""One loaded model, with its name and its queue."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bplat.errors import ImageError
from bplat.explain.maps import Explainer
from bplat.runtime.backend import Logits, Outputs, Pixels
from bplat.runtime.loaded import LoadedModel
from bplat.serve.admission import Admission
from bplat.serve.batcher import Batcher
from bplat.serve.errors import SlowDecodeError
from bplat.serve.metrics import Metrics, ModelMetrics

Input = Pixels | Callable[[], Pixels]  # an image, or a decode that its batch's thread will do


@dataclass(frozen=True, slots=True)
class ImageOutputs:
    logits: Logits
    embedding: NDArray[np.float32] | None
    unfamiliar: bool | None  # None where the card cannot tell


class ServedModel:
    """A request keeps the one that it began with, so a reload drops nothing.

    Each has batch threads of its own, so a quick model never waits for a slow one's batch.
    """

    def __init__(self, loaded: LoadedModel, name: str, max_batch: int, admission: Admission, metrics: Metrics) -> None:
        self.loaded, self.card, self.name = loaded, loaded.card, name
        self.metrics = ModelMetrics(metrics, name)
        self.explainer, self.explain_thread = Explainer(loaded), ThreadPoolExecutor(1, "explain")
        self.identity: dict[str, Any] = {"model": name, "version": self.card.version, "artifact": loaded.artifact_id}
        if not self.card.trained:
            self.identity["trained"] = False
        self.requests = 0  # that are using it now
        self._admission = admission
        self._batcher = Batcher[Input, ImageOutputs](self._run_batch, loaded.concurrency, max_batch, self.metrics)

    async def infer(self, images: Sequence[Input], deadline: float) -> list[ImageOutputs]:
        return await self._batcher.run(images, deadline)

    def answers(self, outputs: Outputs) -> list[ImageOutputs]:
        """One for each image of a batch."""
        absent = [None] * len(outputs.logits)
        embeddings = absent if outputs.embeddings is None else outputs.embeddings
        unfamiliar = self.loaded.unfamiliar(outputs) or absent
        return [ImageOutputs(*row) for row in zip(outputs.logits, embeddings, unfamiliar, strict=True)]

    def close(self) -> None:
        """Blocks while threads finish the work of callers who have left."""
        self._batcher.close()
        self.explain_thread.shutdown()
        self.loaded.close()
        del self._batcher  # it refers back to this object

    def _run_batch(self, inputs: list[Input]) -> list[ImageOutputs | Exception]:
        results: list[Any] = [pixels_or_error(each) for each in inputs]
        decoded = [place for place, result in enumerate(results) if not isinstance(result, Exception)]
        if not decoded:
            return results
        start = time.perf_counter()
        images = np.stack([results[place] for place in decoded])
        answers = self.answers(self.loaded.run(images, alone=self._admission.images.used.total <= 1))
        self.metrics.inference.observe(time.perf_counter() - start)
        self.metrics.batch_size.observe(len(decoded))
        for place, answer in zip(decoded, answers, strict=True):
            results[place] = answer
        return results


def pixels_or_error(image: Input) -> Pixels | Exception:
    try:
        return image() if callable(image) else image
    except (ImageError, SlowDecodeError) as error:
        return type(error)(*error.args)  # a fresh one, whose traceback does not keep the whole batch alive
    except Exception as error:
        return error
