"""Middleware that turns any exception into a JSON reply, in a way that reaches a client who is still sending."""

import asyncio
import traceback
from collections.abc import Awaitable
from contextlib import suppress

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from bplat.errors import DeviceFaultError, OutOfMemoryError
from bplat.serve.context import RequestContext, context_of
from bplat.serve.errors import CALLER_GONE, Refusal, as_refusal, error_reply
from bplat.serve.logs import log
from bplat.serve.request_limits import METHODS_WITH_BODIES
from bplat.serve.service import Service
from bplat.serve.settings import MIB

DISCARD_SECONDS = 2


class ErrorReplies:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._service = app, service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        context, exchange = context_of(scope), _Exchange(scope, receive, send)
        try:
            return await self._app(scope, exchange.receive, exchange.send)
        except Exception as error:
            refusal = self._refusal_for(error, context)
            traceback.clear_frames(error.__traceback__)  # or they keep the body until the next garbage collection
        if refusal.status != CALLER_GONE and not exchange.replying:
            await exchange.refuse(refusal, context.headers, discard=2 * self._service.settings.max_body_mib * MIB)

    def _refusal_for(self, error: Exception, context: RequestContext) -> Refusal:
        if isinstance(error, DeviceFaultError):
            self._service.fault(error)
        if isinstance(error, OutOfMemoryError | MemoryError):
            log("out of memory", "error", request_id=context.id, cause=str(error))
        if refusal := as_refusal(error):
            return refusal
        log("request failed", "error", request_id=context.id, traceback=traceback.format_exc())
        return Refusal(500, f"internal error: the log has it under request {context.id}")


class _Exchange:
    """Notes how far the request and its reply have come."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._receive, self._send = receive, send
        self._reading, self._unread = False, scope["method"] in METHODS_WITH_BODIES
        self.replying = False

    async def receive(self) -> Message:
        self._reading = True
        message = await self._receive()
        self._unread = message.get("more_body", False)
        return message

    def send(self, message: Message) -> Awaitable[None]:
        self.replying = True
        return self._send(message)

    async def refuse(self, refusal: Refusal, headers: dict[bytes, bytes], discard: int) -> None:
        """Answer at once, then discard a bounded part of the body: a client still sending would see a broken pipe."""
        reply = error_reply(refusal.status, str(refusal))
        waits_to_send = not self._reading and headers.get(b"expect", b"").lower() == b"100-continue"
        silent = waits_to_send or refusal.status == 408
        small = b"transfer-encoding" not in headers and int(headers.get(b"content-length", 0)) <= MIB
        if self._unread and (silent or not small):
            reply.headers["connection"] = "close"
        await self.send({"type": "http.response.start", "status": refusal.status, "headers": reply.raw_headers})
        await self.send({"type": "http.response.body", "body": reply.body, "more_body": True})
        with suppress(TimeoutError):
            async with asyncio.timeout(0 if silent else DISCARD_SECONDS):
                while self._unread and discard > 0:
                    discard -= len((await self.receive()).get("body", b""))
        await self.send({"type": "http.response.body"})
