"""One process's state: its models, each with a name and a queue, and what their requests share."""

import asyncio
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from bplat.card import Card
from bplat.errors import BplatError, DeviceFaultError
from bplat.images.fit import Box, field_of_view, fit
from bplat.machine import release_freed_memory, usable_cores
from bplat.runtime.backend import Logits, Outputs, Pixels
from bplat.runtime.loaded import LoadedModel
from bplat.serve.errors import Refusal
from bplat.serve.monitoring.logs import log
from bplat.serve.monitoring.metrics import Metrics, ModelMetrics
from bplat.serve.monitoring.unsure import UnsureFolder
from bplat.serve.scheduling.batcher import Batcher, Threads
from bplat.serve.scheduling.decoder import Decoder, Target
from bplat.serve.scheduling.limits import Limits
from bplat.serve.settings import ModelSource, Settings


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
