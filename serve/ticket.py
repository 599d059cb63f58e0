"""A request's life: its admission, its deadlines, its cancelling, and the release of all that it held."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from bplat.errors import DeviceFaultError
from bplat.serve.scheduling.limits import SharedCounter
from bplat.serve.served_model import ServedModel
from bplat.serve.service import Service

WATCH_AFTER_SECONDS = 0.1  # most requests are answered sooner, and so cost no task that watches their caller


class SlowUploadError(Exception):
    """The request did not arrive in time."""


class DeadlineError(Exception):
    """The request arrived, and was not answered in time."""


class CallerGoneError(Exception):
    """Nobody is waiting for the answer."""


@asynccontextmanager
async def admit(service: Service, declared_bytes: int) -> AsyncIterator["Ticket"]:
    """The block is cancelled when its time is up or its caller leaves. However it ends, it holds nothing afterwards."""
    if service.faulted:
        raise DeviceFaultError
    service.limits.bytes.check(coming=declared_bytes)
    settings = service.settings
    timeout = asyncio.timeout(settings.upload_seconds)
    ticket = Ticket(service, timeout)
    try:
        ticket.take_images(1)
        async with timeout:
            yield ticket
    except TimeoutError:
        if ticket.caller_gone:
            raise CallerGoneError from None
        if ticket.upload_seconds is None:
            raise SlowUploadError(f"the upload took longer than the limit of {settings.upload_seconds:g} s") from None
        raise DeadlineError(f"no answer within the deadline of {settings.deadline_seconds:g} s") from None
    finally:
        ticket.release()


class Ticket:
    """What one request holds. Its methods stand in the order in which a request calls them."""

    def __init__(self, service: Service, timeout: asyncio.Timeout) -> None:
        self.model: ServedModel | None = None
        self.upload_seconds: float | None = None  # None until the whole request has arrived
        self.deadline = math.inf  # on time.monotonic's clock
        self.caller_gone = False
        self._service, self._limits, self._timeout = service, service.limits, timeout
        self._start = time.monotonic()
        self._charged = defaultdict[SharedCounter, int](int)
        self._watcher: asyncio.TimerHandle | asyncio.Task[None] | None = None

    def take_images(self, count: int) -> None:
        self._charge(self._limits.images.used, count)
        self._limits.images.check()

    def take_bytes(self, count: int) -> None:
        """Bytes are charged as they arrive, so a stalled upload holds only what it has sent."""
        self._charge(self._limits.bytes.used, count)
        self._limits.bytes.check()

    def uploaded(self, caller_leaves: Callable[[], Awaitable[object]]) -> None:
        """The upload's time limit gives way to the answer's. `caller_leaves` returns if the caller does."""

        async def watch() -> None:
            await caller_leaves()
            if not self._timeout.expired():
                self.caller_gone = True
                self._timeout.reschedule(0)

        def start_watching() -> None:
            self._watcher = asyncio.create_task(watch())

        loop, now, seconds = asyncio.get_running_loop(), time.monotonic(), self._service.settings.deadline_seconds
        self.upload_seconds, self.deadline = now - self._start, now + seconds
        self._timeout.reschedule(loop.time() + seconds)
        self._watcher = loop.call_later(WATCH_AFTER_SECONDS, start_watching)

    def use_model(self, name: str | None) -> ServedModel:
        """It stays open until the request ends, even if a reload replaces it."""
        self.model = self._service.model(name)
        self.model.hold()
        return self.model

    def charge_model(self, images: int) -> None:
        """Charge the request to its model's share of the limits, once it is known how many images it holds."""
        assert self.model
        if images > 1:  # the first was taken at admission
            self.take_images(images - 1)
        if len(self._service.names) > 1:
            index = self._service.names.index(self.model.name)
            for quota in (self._limits.images, self._limits.bytes):
                amount, by_model = self._charged[quota.used], quota.used_by_model[index]
                self._charge(by_model, amount - self._charged[by_model])  # a route may call this twice
                quota.check_model(index, amount)

    def replying(self) -> None:
        """A reply that has begun is not cut off."""
        if self._watcher:
            self._timeout.reschedule(None)
            self._stop_watching()

    def release(self) -> None:
        self._stop_watching()
        for counter, amount in self._charged.items():
            counter.add(-amount)
        if self.model:
            self.model.release()

    def _charge(self, counter: SharedCounter, amount: int) -> None:
        counter.add(amount)
        self._charged[counter] += amount

    def _stop_watching(self) -> None:
        if self._watcher:
            self._watcher.cancel()
            self._watcher = None
