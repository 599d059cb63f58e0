"""One process's state: its models, and what their requests share."""

import asyncio
import traceback
from collections.abc import Callable
from dataclasses import replace

from bplat.errors import BplatError, DeviceFaultError
from bplat.machine import release_freed_memory, usable_cores
from bplat.runtime.loaded import LoadedModel
from bplat.serve.http.errors import Refusal
from bplat.serve.logs import log
from bplat.serve.monitoring.metrics import Metrics
from bplat.serve.monitoring.unsure import UnsureFolder
from bplat.serve.scheduling.decoder import Decoder
from bplat.serve.scheduling.limits import Limits
from bplat.serve.served_model import ServedModel
from bplat.serve.settings import ModelSource, Settings


class Service:
    def __init__(
        self,
        settings: Settings,
        limits: Limits | None = None,
        metrics: Metrics | None = None,
        log_notes: bool = True,
        load: bool = True,
    ) -> None:
        """A worker is given the limits and the metrics that it shares with the others."""
        self.settings, self.limits = settings, limits or Limits(settings)
        self.metrics = metrics or Metrics(self.limits)
        self.unsure = UnsureFolder(settings, self.metrics)
        self.threads = settings.threads or usable_cores()
        self.draining = self.faulted = False
        self.on_fault: Callable[[], None] = lambda: None
        self._log_notes = log_notes
        self.models: dict[str, ServedModel] = {}  # in the order of settings.models
        if load:
            self.load()

    def load(self) -> None:
        self.decoder = Decoder(self.limits.decoding, round(self.settings.max_megapixels * 1e6), self.threads)
        models: dict[str, ServedModel] = {}
        for source in self.settings.models:
            model = self._load(source)
            if model.name in models:
                raise BplatError(f"two models are called {model.name}: tell them apart with --model NAME=PATH")
            models[model.name] = model
        self.models, self.names = models, list(models)

    async def close(self) -> None:
        """Write what is waiting, and give back the models' memory and every thread."""
        models, self.models = self.models, {}
        await asyncio.gather(*filter(None, [model.release() for model in models.values()]))
        for finish in (self.decoder.close, self.unsure.flush):
            await asyncio.to_thread(finish)

    @property
    def ready(self) -> bool:
        return bool(self.models) and not (self.draining or self.faulted)

    @property
    def sources(self) -> tuple[ModelSource, ...]:
        """What another process must open, to serve these models under the same names and in the same way."""
        return tuple(
            replace(source, name=model.name, backend=model.loaded.backend, device=model.loaded.device)
            for source, model in zip(self.settings.models, self.models.values(), strict=True)
        )

    def loaded_models(self) -> dict[str, ServedModel]:
        if not self.models:
            raise Refusal(503, "the model is still loading: try again shortly")
        return self.models

    def model(self, name: str | None) -> ServedModel:
        model = self.loaded_models().get(self.names[0] if name is None else name)
        if model is None:
            raise Refusal(404, f"no such model: this service has {', '.join(self.names)}")
        return model

    def fault(self, error: DeviceFaultError) -> None:
        if not self.faulted:
            log("the GPU failed: exiting, so that the service is restarted", "critical", cause=str(error))
            self.faulted = True
            self.on_fault()

    async def reload(self) -> set[str]:
        """Returns the names of the models that failed to load, and stay as they were. One call at a time."""
        log("reloading")
        failed = set()
        for name, source in zip(self.names, self.settings.models, strict=True):
            old = self.models[name]
            # A new file may suit another backend, but must not leave the GPU for the CPU.
            await self._reload(name, ModelSource(source.path, name, device=old.loaded.device))
            if self.models[name] is old:
                failed.add(name)
        return failed

    async def _reload(self, name: str, source: ModelSource) -> None:
        try:
            new = await asyncio.to_thread(self._load, source)
        except DeviceFaultError as error:
            self.fault(error)
        except Exception as error:
            details = {} if isinstance(error, BplatError | OSError) else {"traceback": traceback.format_exc()}
            self.metrics.reloads.labels(name, "failed").inc()
            log("reload failed: keeping the old model", "error", model=name, cause=str(error), **details)
        else:
            old, self.models[name] = self.models[name], new
            old.release()
            self.metrics.reloads.labels(name, "ok").inc()
            log("reloaded", **new.identity)

    def _load(self, source: ModelSource) -> ServedModel:
        settings = self.settings
        loaded = LoadedModel(
            source.file(),
            backend=source.backend or settings.backend,
            device=source.device or settings.device,
            threads=self.threads,
            precision=settings.precision,
            max_batch=settings.max_batch,
            concurrent=True,
        )
        model = ServedModel(loaded, source.name or loaded.card.name, settings.max_batch, self.limits, self.metrics)
        if self._log_notes:
            for note in loaded.notes:
                log(note, model=model.name, artifact=loaded.artifact)
        release_freed_memory()
        return model
