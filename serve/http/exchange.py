"""One request and its reply as ASGI's messages: reading the body, marking the reply, and refusing."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from bplat.serve.errors import CALLER_GONE, Refusal
from bplat.serve.request import Call, PendingRequest
from bplat.serve.service import Service
from bplat.serve.settings import MIB

SCOPE_KEY = "bplat"
METHODS_WITH_BODIES = ("POST", "PUT", "PATCH")
DISCARD_SECONDS = 2


class Exchange(Call):
    pending: PendingRequest  # by the time that a route with a body runs

    def __init__(self, service: Service, scope: Scope, receive: Receive, send: Send) -> None:
        super().__init__(service, dict(scope["headers"]))
        self.path: str = scope["path"].removeprefix(scope.get("root_path", ""))
        self.has_body = scope["method"] in METHODS_WITH_BODIES
        self.declared_bytes = int(self.headers.get(b"content-length", 0))
        self._receive, self._send = receive, send
        self._reading, self._unread = False, self.has_body
        self.body = b""

    def check_size(self, size: int) -> None:
        if size > self.service.settings.max_body_mib * MIB:
            raise Refusal(413, f"the body is past the limit of {self.service.settings.max_body_mib} MiB")

    async def upload(self, pending: PendingRequest) -> None:
        """Read the whole body within the limits. A route then takes it from `body`."""
        self.pending, gathered, body = pending, bytearray(), b""
        while self._unread:
            message = await self.receive()
            if message["type"] == "http.disconnect":
                raise Refusal(CALLER_GONE, "the caller has left")
            chunk = message.get("body", b"")
            self.check_size(len(gathered) + len(chunk))
            pending.take_bytes(len(chunk))
            if gathered or self._unread:
                gathered += chunk
            else:  # a small body comes in one piece, and needs no copying
                body = chunk
        self.body = body or bytes(gathered)
        pending.uploaded(caller_leaves=self._receive)  # after the body, that is the only news that ASGI brings

    async def receive(self) -> Message:
        self._reading = True
        message = await self._receive()
        self._unread = message.get("more_body", False)
        return message

    def send(self, message: Message) -> Awaitable[None]:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            if self.pending:
                self.pending.replying()
            added = [(b"x-request-id", self.id.encode()), (b"x-content-type-options", b"nosniff")]
            if not self.service.ready:  # so that the caller's next request goes elsewhere
                added.append((b"connection", b"close"))
            message["headers"] = [*message["headers"], *added]
        return self._send(message)

    async def refuse(self, reply: Response) -> None:
        """Answer at once, then discard a bounded part of the body: a client still sending would see a broken pipe."""
        if reply.status_code == CALLER_GONE or self.status != CALLER_GONE:  # nobody to tell, or another reply has begun
            return
        waits_to_send = not self._reading and self.headers.get(b"expect", b"").lower() == b"100-continue"
        silent = waits_to_send or reply.status_code == 408
        small = b"transfer-encoding" not in self.headers and self.declared_bytes <= MIB
        if self._unread and (silent or not small):
            reply.headers["connection"] = "close"
        await self.send({"type": "http.response.start", "status": reply.status_code, "headers": reply.raw_headers})
        await self.send({"type": "http.response.body", "body": reply.body, "more_body": True})
        discard = 2 * self.service.settings.max_body_mib * MIB
        with suppress(TimeoutError):
            async with asyncio.timeout(0 if silent else DISCARD_SECONDS):
                while self._unread and discard > 0:
                    discard -= len((await self.receive()).get("body", b""))
        await self.send({"type": "http.response.body"})


def exchange_of(request: Request) -> Exchange:
    return request.scope[SCOPE_KEY]


def service_of(request: Request) -> Service:
    return exchange_of(request).service
