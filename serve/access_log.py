"""Middleware that gives each request its id and context, and then counts and logs it."""

import random
import re
import time
from collections.abc import Awaitable
from functools import cache

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from bplat.serve.admission import Ticket
from bplat.serve.context import SCOPE_KEY, RequestContext
from bplat.serve.errors import CALLER_GONE
from bplat.serve.logs import log
from bplat.serve.metrics import NO_MODEL
from bplat.serve.service import Service

REQUEST_ID = re.compile(rb"[\w.:-]{1,128}")
IMAGE_ROUTES = ("/classify", "/classify/batch", "/explain", "/embed", "/preview")
PROBES = ("/v2/health/", "/metrics")  # logged only when they fail


class AccessLog:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._service = app, service
        self._counter, self._stage = cache(service.metrics.requests.labels), cache(service.metrics.stages.labels)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start, status = time.perf_counter(), CALLER_GONE  # unless a reply is sent
        headers = dict(scope["headers"])
        request_id = headers.get(b"x-request-id", b"")
        if not REQUEST_ID.fullmatch(request_id):
            request_id = b"%016x" % random.getrandbits(64)
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        context = RequestContext(self._service, request_id.decode(), path, headers, Ticket(self._service.admission))
        scope[SCOPE_KEY] = context

        def send_with_id(message: Message) -> Awaitable[None]:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                added = [(b"x-request-id", request_id), (b"x-content-type-options", b"nosniff")]
                if self._service.draining:  # so that the caller's next request goes elsewhere
                    added.append((b"connection", b"close"))
                message["headers"] = [*message["headers"], *added]
            return send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            del scope[SCOPE_KEY]  # an idle connection keeps its last scope, which must not keep a replaced model
            self._record(scope, context, status, time.perf_counter() - start)

    def _record(self, scope: Scope, context: RequestContext, status: int, seconds: float) -> None:
        # A label never holds a caller's own text, or there would be no end of time series.
        route = context.path if context.path in IMAGE_ROUTES else getattr(scope.get("route"), "path", "other")
        model = context.model.name if context.model else NO_MODEL
        self._counter(model, route, status).inc()
        if context.upload_seconds is not None:
            self._stage(model, "upload").observe(context.upload_seconds)
            self._stage(model, "total").observe(seconds)
        if self._service.settings.access_log and not (status == 200 and context.path.startswith(PROBES)):
            log(
                "request",
                request_id=context.id,
                ms=round(seconds * 1000, 1),
                method=scope["method"],
                path=context.path[:200],
                status=status,
                **(context.model.identity if context.model else {}),
            )
