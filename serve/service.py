"""The service's state: the model in use, and the parts that every request shares."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from bplat.errors import BplatError, DeviceFaultError
from bplat.machine import usable_cores
from bplat.serve.admission import Admission
from bplat.serve.decoder import Decoder
from bplat.serve.logs import log
from bplat.serve.metrics import Metrics
from bplat.serve.model import Model
from bplat.serve.settings import MIB, Settings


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
