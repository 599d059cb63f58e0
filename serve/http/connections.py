"""A connection between its requests: how long it may stay silent, and which one gives way when there are too many."""

import asyncio
import math
import os
import sys
import time
from collections import OrderedDict
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from bplat.serve.errors import error_reply
from bplat.serve.monitoring.logs import log
from bplat.serve.settings import MIB

MAX_HEADER_BYTES = MIB
SPARE_DESCRIPTORS = 256  # for all else that the process opens; half of the limit, if that is fewer
FIRST_REQUEST_SECONDS = 1  # a new connection gets this long, however short the keep-alive is
WARNING_SECONDS = 10  # between two log lines about the same crowd


class Connections:
    """What the connections of one process share."""

    def __init__(self, transfer_seconds: float) -> None:
        self.transfer_seconds = transfer_seconds  # for a caller to send its headers, or to take a reply
        self.idle: OrderedDict[HttpProtocol, None] = OrderedDict()  # with no request to answer; the longest first
        self._warned_at = -math.inf

    def make_room(self, count: int) -> None:
        """For a new connection, which brings them to `count`. If all the others are busy, it is the one to go."""
        limit = os.sysconf("SC_OPEN_MAX") if os.name == "posix" else math.inf
        if count > max(limit - SPARE_DESCRIPTORS, limit / 2):
            self.warn_of_crowding()
            next(iter(self.idle)).refuse(503, "the service has too many connections: try again shortly")

    def warn_of_crowding(self) -> None:
        if time.monotonic() > self._warned_at + WARNING_SECONDS:
            self._warned_at = time.monotonic()
            limit = os.sysconf("SC_OPEN_MAX")
            log("short of file descriptors: closing connections. Raise ulimit -n", "warning", limit=limit)


class HttpProtocol(HttpToolsProtocol):
    """Uvicorn's HTTP/1.1, which by itself times a connection only from a reply to the next byte.

    It is also made to ignore an offer to upgrade, which Java's HttpClient and `curl --http2` send. The parser stops
    after such a request's headers, and the body would be lost. Uvicorn's two hooks for WebSockets are called at that
    point, and here they parse the request again.
    """

    def __init__(self, shared: Connections, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._shared = shared
        self._header_timer: asyncio.TimerHandle | None = None
        self._header_bytes = 0
        self._reply_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        seconds = max(self.timeout_keep_alive, FIRST_REQUEST_SECONDS)
        self.timeout_keep_alive_task = self.loop.call_later(seconds, self.timeout_keep_alive_handler)
        self._shared.idle[self] = None
        self._shared.make_room(len(self.connections))

    def data_received(self, data: bytes) -> None:
        self._received = data
        super().data_received(data)
        self._received = b""
        if self._is_answering():
            self._end_idleness()
        else:
            self._await_headers(len(data))

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if not self._is_answering() and self in self.connections:
            self._shared.idle[self] = None

    def pause_writing(self) -> None:
        """The caller is not reading. Its next request would wait for that, and hold its place in the limits."""
        super().pause_writing()
        self._reply_timer = self.loop.call_later(self._shared.transfer_seconds, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._reply_timer:
            self._reply_timer.cancel()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._reply_timer:
            self._reply_timer.cancel()
        self._end_idleness()

    def refuse(self, status: int, message: str) -> None:
        """Close an idle connection, with a reply for the request that may be on its way."""
        self._end_idleness()
        if self.transport.is_closing() or self.transport.get_write_buffer_size():
            return self.transport.abort()  # closing waits for the caller to read the last reply, which it may never do
        reply = error_reply(status, message)
        headers = [b"%b: %b\r\n" % header for header in [*reply.raw_headers, (b"connection", b"close")]]
        self.transport.write(b"".join([STATUS_LINE[status], *headers, b"\r\n", reply.body]))
        self.transport.close()

    def handle_websocket_upgrade(self) -> None:
        stopped = sys.exception()
        assert isinstance(stopped, httptools.HttpParserUpgrade)
        rest = self._received[stopped.args[0] :]
        lines = [b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())]
        lines += [name + b": " + value for name, value in self.headers if name != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn sets it
        self.data_received(b"\r\n".join([*lines, b"", rest]))

    def _should_upgrade(self) -> bool:
        return any(name == b"upgrade" for name, _ in self.headers)

    def _is_answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _await_headers(self, received: int) -> None:
        """Their time runs from the first byte, so a trickle does not prolong it."""
        self._header_bytes += received
        if self._header_bytes > MAX_HEADER_BYTES:
            self.refuse(431, f"the headers are past the limit of {MAX_HEADER_BYTES // MIB} MiB")
        elif not self._header_timer:
            seconds = self._shared.transfer_seconds
            message = f"the headers took longer than the limit of {seconds:g} s"
            self._header_timer = self.loop.call_later(seconds, self.refuse, 408, message)

    def _end_idleness(self) -> None:
        self._shared.idle.pop(self, None)
        if self._header_timer:
            self._header_timer.cancel()
            self._header_timer, self._header_bytes = None, 0
