"""A request's life: its admission, its deadlines, its cancelling, and the release of all that it held."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from typing import Self

from bplat.errors import DeviceFaultError
from bplat.runtime.backend import Pixels
from bplat.runtime.predictions import Prediction
from bplat.serve.http.errors import CALLER_GONE, Refusal
from bplat.serve.scheduling.limits import SharedCounter
from bplat.serve.served_model import ImageOutputs, ServedModel
from bplat.serve.service import Service

WATCH_AFTER_SECONDS = 0.1  # most requests are answered sooner, and so cost one timer and no task


def admit(service: Service, declared_bytes: int) -> "PendingRequest":
    """For `async with`, whose block is cancelled when its time is up or its caller leaves."""
    if service.faulted:
        raise DeviceFaultError
    service.loaded_models()
    service.limits.images.check(coming=1)
    service.limits.bytes.check(coming=declared_bytes)
    return PendingRequest(service)


class PendingRequest:
    """What one request holds, and however it ends, gives back. Its methods stand in the order of a request's life."""

    def __init__(self, service: Service) -> None:
        self.model: ServedModel | None = None
        self.upload_seconds: float | None = None  # None until the whole request has arrived
        self.deadline = math.inf  # on time.monotonic's clock
        self.answer: dict[str, object] = {}  # what the log says of it
        self.service, self._limits, self._settings = service, service.limits, service.settings
        self._start = time.monotonic()
        self._charged: dict[SharedCounter, int] = defaultdict(int)
        self._caller_leaves: Callable[[], Awaitable[object]] | None = None
        self._watcher: asyncio.Task[None] | None = None
        self._watched = self._cancelled = False
        self._cause: Exception | None = None  # of its cancelling, if not a time limit

    async def __aenter__(self) -> Self:
        self._loop, self._task = asyncio.get_running_loop(), asyncio.current_task()
        delay = min(WATCH_AFTER_SECONDS, self._settings.upload_seconds, self._settings.deadline_seconds)
        self._timer = self._loop.call_later(delay, self._watch)
        return self

    def take_bytes(self, count: int) -> None:
        """Bytes are charged as they arrive, so a stalled upload holds only what it has sent, and no image's place."""
        self._charge(self._limits.bytes.used, count)
        self._limits.bytes.check()

    def uploaded(
        self, caller_leaves: Callable[[], Awaitable[object]] | None = None, seconds_left: float = math.inf
    ) -> None:
        """The upload's time limit gives way to the answer's, or to the caller's own `seconds_left` if that is less.

        `caller_leaves` returns if the caller does. gRPC needs none, since it cancels the task itself.
        """
        now = time.monotonic()
        self.upload_seconds, self.deadline = now - self._start, now + min(self._settings.deadline_seconds, seconds_left)
        self._caller_leaves = caller_leaves
        self._take_images(1)
        if self._watched:
            self._watch()

    def use_model(self, name: str | None) -> ServedModel:
        """It stays open until the request ends, even if a reload replaces it."""
        self.model = self.service.model(name)
        self.model.hold()
        return self.model

    def charge_model(self, images: int) -> None:
        """Charge the request to its model's share of the limits, once it is known how many images it holds."""
        assert self.model
        self._take_images(images)
        if len(self.service.names) > 1:
            index = self.service.names.index(self.model.name)
            for quota in (self._limits.images, self._limits.bytes):
                amount, by_model = self._charged[quota.used], quota.used_by_model[index]
                self._charge(by_model, amount - self._charged[by_model])  # a route may call this twice
                quota.check_model(index, amount)

    def record_answer(self, original: bytes | Pixels, best: Prediction, outputs: ImageOutputs, alone: bool) -> None:
        """Count it, keep the image if the model is unsure, and log it if the image is `alone` in its request."""
        assert self.model
        score = 0.0 if math.isnan(best.score) else best.score  # or the histogram's sum would be lost for good
        self.model.metrics.count_answer(best.index, score, outputs.unfamiliar)
        self.service.unsure.offer(self.model.name, original, best.label, score, outputs.unfamiliar)
        if alone:
            self.answer = {"label": best.label, "score": score}
            if outputs.unfamiliar is not None:
                self.answer["unfamiliar"] = outputs.unfamiliar

    def cancel(self, cause: Exception | None = None) -> None:
        """The `async with` block ends with `cause`, or else with the error for the time limit that applies."""
        assert self._task
        if not self._cancelled:
            self._cancelled, self._cause = True, cause
            self._stop_watching()
            self._task.cancel()

    def replying(self) -> None:
        """A reply that has begun is not cut off."""
        self._stop_watching()

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        assert self._task
        cancelled_only_here = self._cancelled and not self._task.uncancel()  # and not by a shutdown as well
        self._release()
        # The batcher raises TimeoutError for an image that it cannot finish in time.
        if isinstance(error, TimeoutError) or (cancelled_only_here and isinstance(error, asyncio.CancelledError)):
            raise self._reason() from None

    def _take_images(self, total: int) -> None:
        quota = self._limits.images
        if (more := total - self._charged[quota.used]) > 0:
            self._charge(quota.used, more)
            quota.check()

    def _charge(self, counter: SharedCounter, amount: int) -> None:
        counter.add(amount)
        self._charged[counter] += amount

    def _watch(self) -> None:
        """Set the time limit that now applies, and after the upload, listen for the caller's leaving."""
        self._watched = True
        end = self._start + self._settings.upload_seconds if self.upload_seconds is None else self.deadline
        self._timer.cancel()
        self._timer = self._loop.call_later(end - time.monotonic(), self.cancel)
        if self._caller_leaves:
            self._watcher = self._loop.create_task(self._cancel_after(self._caller_leaves))

    async def _cancel_after(self, caller_leaves: Callable[[], Awaitable[object]]) -> None:
        await caller_leaves()
        self.cancel(Refusal(CALLER_GONE, "the caller has left"))

    def _stop_watching(self) -> None:
        self._timer.cancel()
        if self._watcher:
            self._watcher.cancel()
            self._watcher = None

    def _release(self) -> None:
        self._stop_watching()
        self._task = self._caller_leaves = None
        for counter, amount in self._charged.items():
            counter.add(-amount)
        if self.model:
            self.model.release()

    def _reason(self) -> Exception:
        cause, self._cause = self._cause, None  # its traceback will lead back here, and that cycle would keep the body
        if cause:
            return cause
        if self.upload_seconds is None:
            return Refusal(408, f"the upload took longer than the limit of {self._settings.upload_seconds:g} s")
        allowed = self.deadline - self._start - self.upload_seconds
        return Refusal(504, f"no answer within the deadline of {round(allowed, 3):g} s")
