"""One loaded model and its queue."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bplat.explain.maps import Explainer
from bplat.machine import usable_cores
from bplat.runtime.backend import Logits, Pixels
from bplat.runtime.loaded import LoadedModel
from bplat.serve.admission import Admission
from bplat.serve.batcher import Batcher
from bplat.serve.logs import log
from bplat.serve.metrics import Metrics
from bplat.serve.settings import Settings

Source = Pixels | Callable[[], Pixels]  # an image, or a decode that its batch's thread will do


class Model:
    """A request keeps the one that it began with, so a reload drops nothing."""

    def __init__(self, settings: Settings, admission: Admission, metrics: Metrics) -> None:
        threads = settings.threads or usable_cores()
        self.classifier = classifier = LoadedModel(
            settings.model,
            backend=settings.backend,
            device=settings.device,
            threads=threads,
            precision=settings.precision,
            max_batch=settings.max_batch,
            concurrent=True,
        )
        self.card, self.name = classifier.card, settings.name or classifier.card.name
        self.explainer = Explainer(classifier)
        self._admission, self._metrics = admission, metrics
        self._batcher = Batcher[Source, Logits](self._run, classifier.concurrency, settings.max_batch, metrics)
        # With a batch thread on every core, decoding in them loses nothing. A GPU's one thread must not wait for it.
        self.may_decode = classifier.decodes_in_batch_threads
        self.identity: dict[str, Any] = {"model": self.name, "version": self.card.version}
        if not self.card.trained:
            self.identity["trained"] = False
        for line in classifier.notes:
            log(line)

    async def logits(self, images: Sequence[Source], deadline: float) -> list[Logits]:
        answers = self._batcher.submit(images, deadline)
        try:
            return [await answer for answer in answers]
        finally:
            for answer in answers:
                if not answer.cancel() and not answer.cancelled():
                    answer.exception()  # one failure is reported for the request; asyncio would log the others

    def _run(self, sources: list[Source]) -> list[Logits | Exception]:
        results = [_pixels(source) for source in sources]
        if sound := {place: image for place, image in enumerate(results) if not isinstance(image, Exception)}:
            start = time.perf_counter()
            rows = self.classifier.run(np.stack(list(sound.values())), alone=self._admission.images <= 1).logits
            self._metrics.stage("inference", time.perf_counter() - start)
            self._metrics.batch_size.observe(len(sound))
            for place, row in zip(sound, rows, strict=True):
                results[place] = row
        return results


def _pixels(source: Source) -> Any:
    """The pixels, or the exception that says why there are none."""
    try:
        return source() if callable(source) else source
    except Exception as error:
        return error
