"""Holds the gRPC messages that are still arriving to `--max-pending-mib`.

grpcio tells nothing of a message until it is whole, so what they take is read from the growth of the process's memory.
"""

import asyncio
import sys
import time

import grpc

from bplat.machine import release_freed_memory
from bplat.serve.http.errors import CALLER_GONE, FULL, Refusal
from bplat.serve.pending import PendingRequest
from bplat.serve.service import Service
from bplat.serve.settings import MIB
from bplat.serve.workers.memory import own_memory

WATCH_SECONDS = 0.02
REFUSAL_SECONDS = 0.5


class Uploads:
    def __init__(self, service: Service) -> None:
        self._settings, self._decoding = service.settings, service.limits.decoding.used
        self._always_fit = self._settings.max_pending_mib // self._settings.max_body_mib  # however large each is
        self._arriving: dict[PendingRequest, None] = {}  # the oldest first
        self._watcher: asyncio.Task[None] | None = None

    async def read(self, context: grpc.aio.ServicerContext, pending: PendingRequest, charged: bool = True) -> bytes:
        self._arriving[pending], start = None, time.monotonic()
        if len(self._arriving) > self._always_fit and not self._watcher and sys.platform == "linux":
            self._watcher = asyncio.create_task(self._watch())
        try:
            body = await context.read()
        finally:
            del self._arriving[pending]
        if body is grpc.aio.EOF:
            # grpcio has ended the call, and does not say why. It refuses a message for its size at the first bytes.
            if time.monotonic() - start > REFUSAL_SECONDS:
                raise Refusal(CALLER_GONE, "the caller has left")
            raise Refusal(413, f"the call has no message within the limit of {self._settings.max_body_mib} MiB")
        if charged:
            pending.take_bytes(len(body))
        return body

    async def _watch(self) -> None:
        """For as long as there are more than always fit. Past the limit, the newest of the slow ones give way."""
        before = own_memory()
        while len(watched := list(self._arriving)) > self._always_fit:
            await asyncio.sleep(WATCH_SECONDS)
            if own_memory() - before - self._decoding.total > self._settings.max_pending_mib * MIB:
                for pending in [each for each in watched if each in self._arriving][self._always_fit :]:
                    pending.cancel(Refusal(429, FULL))
                await asyncio.sleep(WATCH_SECONDS)
                release_freed_memory()
        self._watcher = None
