"""Middleware that holds a request to the limits: admission, its body's size, its upload's time and its deadline.

The body is read here, and then handed on whole, so a route reads it in the ordinary way.
"""

import asyncio
import time
from collections.abc import Awaitable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from bplat.errors import DeviceFaultError
from bplat.serve.context import RequestContext, context_of
from bplat.serve.errors import CALLER_GONE, Refusal
from bplat.serve.service import Service
from bplat.serve.settings import MIB
from bplat.serve.watchdog import Watchdog

METHODS_WITH_BODIES = ("POST", "PUT", "PATCH")


class RequestLimits:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._service, self._settings = app, service, service.settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] not in METHODS_WITH_BODIES:
            return await self._app(scope, receive, send)
        if self._service.faulted:
            raise DeviceFaultError
        context, settings = context_of(scope), self._settings
        timeout, shortest = asyncio.timeout(None), min(settings.upload_seconds, settings.deadline_seconds)
        watchdog = Watchdog(timeout, time.monotonic() + settings.upload_seconds, first_check=shortest)
        try:
            self._admit(context)
            async with timeout:
                await self._run(scope, receive, send, watchdog)
        except TimeoutError:
            if watchdog.caller_gone:
                raise Refusal(CALLER_GONE, "") from None
            if context.upload_seconds is None:
                raise Refusal(408, f"the upload took longer than the limit of {settings.upload_seconds:g} s") from None
            raise Refusal(504, f"no answer within the deadline of {settings.deadline_seconds:g} s") from None
        finally:
            watchdog.stop()
            context.release()

    def _admit(self, context: RequestContext) -> None:
        declared = int(context.headers.get(b"content-length", 0))
        self._check_size(declared)
        if context.headers.get(b"content-encoding", b"identity") != b"identity":
            raise Refusal(415, "compressed bodies are not accepted: leave out Content-Encoding")
        self._service.admission.bytes.check(coming=declared)
        context.ticket.take_images(1)

    def _check_size(self, size: int) -> None:
        if size > self._settings.max_body_mib * MIB:
            raise Refusal(413, f"the body is past the limit of {self._settings.max_body_mib} MiB")

    async def _upload(self, context: RequestContext, receive: Receive) -> bytes:
        start, body, more = time.monotonic(), bytearray(), True
        while more:
            message = await receive()
            if message["type"] == "http.disconnect":
                raise Refusal(CALLER_GONE, "")
            chunk, more = message.get("body", b""), message.get("more_body", False)
            self._check_size(len(body) + len(chunk))
            context.ticket.take_bytes(len(chunk))
            body += chunk
        now = time.monotonic()
        context.upload_seconds, context.deadline = now - start, now + self._settings.deadline_seconds
        return bytes(body)

    async def _run(self, scope: Scope, receive: Receive, send: Send, watchdog: Watchdog) -> None:
        context = context_of(scope)
        unread: list[Message] = [{"type": "http.request", "body": await self._upload(context, receive)}]
        watchdog.body_read(context.deadline, receive)

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        def send_unwatched(message: Message) -> Awaitable[None]:
            watchdog.stop()  # a reply that has begun is not cut off
            return send(message)

        await self._app(scope, replay, send_unwatched)
