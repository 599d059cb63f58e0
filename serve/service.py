"""The service's state: the model in use, and the parts that every request shares."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from bplat.errors import BplatError, DeviceFaultError
from bplat.explain.maps import Explainer
from bplat.machine import usable_cores
from bplat.runtime.backend import Logits, Pixels
from bplat.runtime.classifier import Classifier, start_up_notes
from bplat.runtime.pool import Pool
from bplat.serve.admission import Admission
from bplat.serve.batcher import Batcher
from bplat.serve.decoder import Decoder
from bplat.serve.logs import log
from bplat.serve.metrics import Metrics
from bplat.serve.settings import MIB, Settings


class Model:
    """One loaded model and its queue. A request keeps the one that it began with, so a reload drops nothing."""

    def __init__(self, settings: Settings, admission: Admission, metrics: Metrics) -> None:
        threads = settings.threads or usable_cores()
        self.classifier = classifier = Classifier(
            settings.model,
            backend=settings.backend,
            device=settings.device,
            threads=threads,
            precision=settings.precision,
            max_batch=settings.max_batch,
        )
        self.card, self.name = classifier.card, settings.name or classifier.card.name
        self.explainer = Explainer(classifier._artifact, threads)
        pool = Pool(classifier, threads)
        self._batcher = Batcher[Pixels, Logits](
            lambda images: pool.logits(images, alone=admission.images <= 1), pool.lanes, settings.max_batch, metrics
        )
        self.identity: dict[str, Any] = {"model": self.name, "version": self.card.version}
        if not self.card.trained:
            self.identity["trained"] = False
        for line in start_up_notes(classifier, bundled=settings.model is None):
            log(line)

    async def logits(self, images: Sequence[Pixels], deadline: float) -> list[Logits]:
        answers = self._batcher.submit(images, deadline)
        try:
            return [await answer for answer in answers]
        finally:
            for answer in answers:
                if not answer.cancel() and not answer.cancelled():
                    answer.exception()  # one failure is reported for the request; asyncio would log the others


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.metrics = settings, Metrics()
        self.admission = Admission(settings.max_pending_images, settings.max_pending_mib * MIB)
        self.metrics.pending_images.set_function(lambda: self.admission.images)
        self.metrics.pending_bytes.set_function(lambda: self.admission.bytes)
        self.decoder = Decoder(settings, max(2, settings.threads or usable_cores()), self.metrics)
        self.explaining = ThreadPoolExecutor(1, "explain")
        self.model = Model(settings, self.admission, self.metrics)
        self.draining = self.faulted = False
        self.on_fault: Callable[[], None] = lambda: None
        self._reloading = asyncio.Lock()

    @property
    def ready(self) -> bool:
        return not (self.draining or self.faulted)

    def fault(self, error: DeviceFaultError) -> None:
        if not self.faulted:
            log("the GPU failed: exiting, so that the service is restarted", logging.CRITICAL, cause=str(error))
            self.faulted = True
            self.on_fault()

    async def reload(self) -> None:
        async with self._reloading:
            try:
                self.model = await asyncio.to_thread(Model, self.settings, self.admission, self.metrics)
            except Exception as error:
                unexpected = not isinstance(error, BplatError | OSError)
                log("reload failed: keeping the old model", logging.ERROR, traceback=unexpected, cause=str(error))
                self.metrics.reloads.labels("failed").inc()
            else:
                log("reloaded", **self.model.identity)
                self.metrics.reloads.labels("ok").inc()
