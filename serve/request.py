"""A request's life, by HTTP or by gRPC: its key, its admission, its deadlines, and the release of all that it held."""

import asyncio
import hashlib
import hmac
import math
import random
import re
import time
import traceback
from collections import defaultdict
from collections.abc import Awaitable, Callable
from typing import Any, Self

from bplat.errors import DeviceFaultError
from bplat.runtime.backend import Pixels, Prediction
from bplat.serve.errors import CALLER_GONE, Refusal, as_refusal
from bplat.serve.monitoring.logs import log
from bplat.serve.monitoring.metrics import NO_MODEL
from bplat.serve.scheduling.limits import SharedCounter
from bplat.serve.service import ImageOutputs, ServedModel, Service

REQUEST_ID = re.compile(rb"[\w.:-]{1,128}")
TRACEPARENT = re.compile(rb"[0-9a-f]{2}-([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}")  # W3C Trace Context

WATCH_AFTER_SECONDS = 0.1  # most requests are answered sooner, and so cost one timer and no task


class Call:
    """What every request has: its id, its key, its failure, and its count and log line."""

    def __init__(self, service: Service, headers: dict[bytes, bytes]) -> None:
        self.service, self.headers = service, headers
        given_id = headers.get(b"x-request-id", b"")
        self.id = given_id.decode() if REQUEST_ID.fullmatch(given_id) else f"{random.getrandbits(64):016x}"
        self.pending: PendingRequest | None = None  # of a request with a body, once it is admitted
        self.status = CALLER_GONE  # until a reply begins. It is HTTP's, for gRPC too, so that one alert covers both.
        self._start = time.perf_counter()

    def check_key(self) -> None:
        if not (keys := self.service.settings.api_key):
            return
        scheme, _, token = self.headers.get(b"authorization", b"").partition(b" ")
        given = token.strip() if scheme.lower() == b"bearer" else self.headers.get(b"x-api-key", b"")
        digest = hashlib.sha256(given).digest()  # of equal length, so that timing shows nothing
        if not sum(hmac.compare_digest(digest, hashlib.sha256(key.encode()).digest()) for key in keys):
            raise Refusal(401, "this needs an API key: send it as 'Authorization: Bearer KEY'")

    def failed(self, error: Exception) -> Refusal:
        """What to tell the caller."""
        if isinstance(error, DeviceFaultError):
            self.service.fault(error)
        traceback.clear_frames(error.__traceback__)  # or they keep the body until the next garbage collection
        return as_refusal(error, self.id)

    def record(self, method: str, path: str, route: str, is_probe: bool) -> None:
        """`route` is a metric's label, so it never holds a caller's own text. A probe is logged only if it fails."""
        seconds, pending, metrics = time.perf_counter() - self._start, self.pending, self.service.metrics
        model = pending.model if pending else None
        name = model.name if model else NO_MODEL
        metrics.requests.labels(name, route, self.status).inc()
        if pending and pending.upload_seconds is not None:
            metrics.stages.labels(name, "upload").observe(pending.upload_seconds)
            metrics.stages.labels(name, "total").observe(seconds)
        if not self.service.settings.access_log or (is_probe and self.status == 200):
            return
        fields: dict[str, Any] = model.identity | pending.answer if pending and model else {}
        if b"traceparent" in self.headers and (trace := TRACEPARENT.match(self.headers[b"traceparent"])):
            fields |= {"traceparent": trace[0].decode(), "trace_id": trace[1].decode()}
        ms = round(seconds * 1000, 1)
        log("request", request_id=self.id, ms=ms, method=method, path=path[:200], status=self.status, **fields)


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
