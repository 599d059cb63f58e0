"""What every request passes through: its id, the API key, admission, the limits, the deadline, metrics and the log."""

import asyncio
import hashlib
import hmac
import logging
import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from bplat.errors import DeviceFaultError
from bplat.serve.admission import Ticket
from bplat.serve.errors import Refusal, as_refusal, error_reply
from bplat.serve.logs import log
from bplat.serve.service import Service
from bplat.serve.settings import MIB

PUBLIC = re.compile(r"/|/page/[\w.]+|/docs|/openapi\.json|/v2/health/(live|ready)")
REQUEST_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
CALLER_GONE = 499  # nginx's status for it; logged and counted, never sent
DISCARD_SECONDS = 2


@dataclass(frozen=True)
class Admitted:
    """A request that has been read whole. Routes find it in their scope."""

    body: bytes
    ticket: Ticket
    deadline: float


class Gate:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._service = app, service
        self._keys = [hashlib.sha256(key.encode()).digest() for key in service.settings.api_key]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        exchange, service = _Exchange(scope, receive, send), self._service
        ticket = Ticket(service.admission)
        try:
            self._authorise(exchange)
            if scope["method"] == "POST":
                await self._work(exchange, ticket)
            else:
                await self._app(scope, receive, exchange.send)
        except Exception as error:
            if isinstance(error, DeviceFaultError):
                service.fault(error)
            refusal = as_refusal(error)
            if refusal is None:
                log("request failed", logging.ERROR, traceback=True, request_id=exchange.id)
                refusal = Refusal(500, f"internal error: the log has it under request {exchange.id}")
        else:
            refusal = None
        finally:
            ticket.release()
        if refusal:
            await exchange.refuse(refusal, 2 * service.settings.max_body_mib * MIB)
        self._record(exchange)

    def _authorise(self, exchange: "_Exchange") -> None:
        path, settings = exchange.path, self._service.settings
        if not self._keys or PUBLIC.fullmatch(path) or (path == "/metrics" and settings.public_metrics):
            return
        scheme, _, token = exchange.headers.get("authorization", "").partition(" ")
        given = token.strip() if scheme.lower() == "bearer" else exchange.headers.get("x-api-key", "")
        digest = hashlib.sha256(given.encode()).digest()  # of equal length, so that timing shows nothing
        if not sum(hmac.compare_digest(digest, key) for key in self._keys):
            raise Refusal(401, "this needs an API key: send it as 'Authorization: Bearer KEY'")

    async def _work(self, exchange: "_Exchange", ticket: Ticket) -> None:
        if self._service.faulted:
            raise DeviceFaultError
        body, seconds = await self._upload(exchange, ticket), self._service.settings.deadline_seconds
        exchange.scope["bplat"] = Admitted(body, ticket, time.monotonic() + seconds)

        async def watch() -> None:
            await exchange.receive()  # with the body read, only a disconnect is left to arrive
            if not exchange.status and not timeout.expired():
                exchange.status = CALLER_GONE
                timeout.reschedule(0)

        async def send(message: Message) -> None:
            if message["type"] == "http.response.start" and not timeout.expired():
                timeout.reschedule(None)
            await exchange.send(message)

        try:
            async with asyncio.timeout(seconds) as timeout:
                watcher = asyncio.create_task(watch())
                try:
                    await self._app(exchange.scope, exchange.receive, send)
                finally:
                    watcher.cancel()
        except TimeoutError:
            raise Refusal(504, f"no answer within the deadline of {seconds:g} s") from None

    async def _upload(self, exchange: "_Exchange", ticket: Ticket) -> bytes:
        settings, start = self._service.settings, time.perf_counter()
        limit, declared = settings.max_body_mib * MIB, int(exchange.headers.get("content-length", 0))
        too_large = f"the body is past the limit of {settings.max_body_mib} MiB"
        if declared > limit:
            raise Refusal(413, too_large)
        if exchange.headers.get("content-encoding", "identity") != "identity":
            raise Refusal(415, "compressed bodies are not accepted: leave out Content-Encoding")
        self._service.admission.require_room(size=declared)
        ticket.take(images=1)
        body = bytearray()
        try:
            async with asyncio.timeout(settings.upload_seconds):
                while exchange.unread:
                    chunk = await exchange.read()
                    if len(body) + len(chunk) > limit:
                        raise Refusal(413, too_large)
                    ticket.take(size=len(chunk))
                    body += chunk
        except TimeoutError:
            raise Refusal(408, f"the upload took longer than the limit of {settings.upload_seconds:g} s") from None
        if exchange.status == CALLER_GONE:
            raise Refusal(CALLER_GONE, "")
        self._service.metrics.stage("upload", time.perf_counter() - start)
        return bytes(body)

    def _record(self, exchange: "_Exchange") -> None:
        scope, metrics, seconds = exchange.scope, self._service.metrics, time.perf_counter() - exchange.start
        # A label never holds a caller's own text, or there would be no end of time series.
        known = exchange.path in ("/classify", "/classify/batch", "/explain")
        route = exchange.path if known else getattr(scope.get("route"), "path", "other")
        metrics.requests.labels(route, exchange.status).inc()
        if scope.pop("bplat", None):
            metrics.stage("total", seconds)
        probe = exchange.status == 200 and exchange.path.startswith(("/v2/health/", "/metrics"))
        if self._service.settings.access_log and not probe:
            fields = {"method": scope["method"], "path": exchange.path[:200], "status": exchange.status}
            log("request", request_id=exchange.id, ms=round(seconds * 1000, 1), **fields)


class _Exchange:
    """One request's side of the connection."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.scope, self.receive, self._send = scope, receive, send
        self.path: str = scope["path"].removeprefix(scope.get("root_path", ""))
        self.headers, self.start, self.status = Headers(scope=scope), time.perf_counter(), 0
        given = self.headers.get("x-request-id", "")
        self.id = given if REQUEST_ID.fullmatch(given) else os.urandom(8).hex()
        self.unread, self._reading = scope["method"] == "POST", False

    async def read(self) -> bytes:
        self._reading = True
        message = await self.receive()
        if message["type"] == "http.disconnect":
            self.status = CALLER_GONE
        self.unread = message.get("more_body", False)
        return message.get("body", b"")

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            extra = [(b"x-request-id", self.id.encode()), (b"x-content-type-options", b"nosniff")]
            message["headers"] = [*message["headers"], *extra]
        await self._send(message)

    async def refuse(self, refusal: Refusal, most: int) -> None:
        """Answer at once, then discard a bounded part of the body: a client still sending would see a broken pipe."""
        if self.status:
            return
        reply = error_reply(refusal.status, str(refusal))
        waiting = not self._reading and self.headers.get("expect", "").lower() == "100-continue"
        small = "transfer-encoding" not in self.headers and int(self.headers.get("content-length", 0)) <= MIB
        if self.unread and (waiting or not small or refusal.status == 408):
            reply.headers["connection"] = "close"
        await self.send({"type": "http.response.start", "status": refusal.status, "headers": reply.raw_headers})
        await self.send({"type": "http.response.body", "body": reply.body, "more_body": True})
        with suppress(TimeoutError):
            async with asyncio.timeout(0 if waiting or refusal.status == 408 else DISCARD_SECONDS):
                while self.unread and most > 0:
                    most -= len(await self.read())
        self.status = refusal.status
        await self.send({"type": "http.response.body"})
