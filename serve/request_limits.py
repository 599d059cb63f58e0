"""Middleware that holds a request to the limits: admission, its body's size, its upload's time and its deadline.

The body is read here, and then handed on whole, so a route reads it in the ordinary way.
"""

import asyncio
import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from bplat.errors import DeviceFaultError
from bplat.serve.context import RequestContext, context_of
from bplat.serve.errors import CALLER_GONE, Refusal
from bplat.serve.service import Service
from bplat.serve.settings import MIB

METHODS_WITH_BODIES = ("POST", "PUT", "PATCH")


class RequestLimits:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._service, self._settings = app, service, service.settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] not in METHODS_WITH_BODIES:
            return await self._app(scope, receive, send)
        if self._service.faulted:
            raise DeviceFaultError
        context = context_of(scope)
        try:
            self._admit(context)
            unread: list[Message] = [{"type": "http.request", "body": await self._upload(context, receive)}]

            async def replay() -> Message:
                return unread.pop() if unread else await receive()

            await self._run_route(scope, replay, send, disconnect=receive)
        finally:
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
        start, seconds = time.monotonic(), self._settings.upload_seconds
        body, more = bytearray(), True
        try:
            async with asyncio.timeout(seconds):
                while more:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        raise Refusal(CALLER_GONE, "")
                    chunk, more = message.get("body", b""), message.get("more_body", False)
                    self._check_size(len(body) + len(chunk))
                    context.ticket.take_bytes(len(chunk))
                    body += chunk
        except TimeoutError:
            raise Refusal(408, f"the upload took longer than the limit of {seconds:g} s") from None
        now = time.monotonic()
        context.upload_seconds, context.deadline = now - start, now + self._settings.deadline_seconds
        return bytes(body)

    async def _run_route(self, scope: Scope, receive: Receive, send: Send, disconnect: Receive) -> None:
        """Cancel the route at the deadline, or when its caller leaves, unless it has begun to reply."""
        seconds, replying, caller_gone = self._settings.deadline_seconds, False, False

        async def watch() -> None:
            nonlocal caller_gone
            await disconnect()  # with the body read, nothing else is left to arrive
            if not replying and not timeout.expired():
                caller_gone = True
                timeout.reschedule(0)

        async def send_without_deadline(message: Message) -> None:
            nonlocal replying
            if not replying and not timeout.expired():
                replying = True
                timeout.reschedule(None)
            await send(message)

        try:
            async with asyncio.timeout(seconds) as timeout:
                watcher = asyncio.create_task(watch())
                try:
                    await self._app(scope, receive, send_without_deadline)
                finally:
                    watcher.cancel()
        except TimeoutError:
            raise Refusal(
                CALLER_GONE if caller_gone else 504, f"no answer within the deadline of {seconds:g} s"
            ) from None
