"""What every request passes through, on its way to a route and back."""

import hashlib
import hmac
import re
import time
import traceback

from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from bplat.errors import DeviceFaultError
from bplat.serve.http.errors import Refusal, reply_to
from bplat.serve.http.exchange import SCOPE_KEY, Exchange, UploadedRequest
from bplat.serve.http.routes import ANSWER_KEY, classify
from bplat.serve.logs import log
from bplat.serve.monitoring.metrics import NO_MODEL
from bplat.serve.pending import admit
from bplat.serve.service import Service

PUBLIC = re.compile(r"/?|/(page|docs)/[\w.-]+|/docs|/openapi\.json|/v2/health/(live|ready)")  # they need no key
IMAGE_ROUTES = ("/classify", "/classify/batch", "/explain", "/embed", "/preview")
PROBES = ("/v2/health/", "/metrics")  # logged only when they fail
FAST_PATH = "/classify"  # its function is called without FastAPI's dispatch; docs/performance.md has the gain


class Guard:
    """Checks the key, runs the route within the limits, turns any exception into a reply, and records it all."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._service, self._settings = app, service, service.settings
        self._key_digests = [hashlib.sha256(key.encode()).digest() for key in self._settings.api_key]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start = time.perf_counter()
        exchange = scope[SCOPE_KEY] = Exchange(self._service, scope, receive, send)
        try:
            if refusal := await self._attempt(scope, exchange):
                await exchange.refuse(refusal)
        finally:
            del scope[SCOPE_KEY]  # an idle connection keeps its last scope, which must not keep a replaced model
            self._record(scope, exchange, time.perf_counter() - start)

    async def _attempt(self, scope: Scope, exchange: Exchange) -> Response | None:
        """Returns the reply to a failure, if there is one."""
        try:
            await self._answer(scope, exchange)
        except Exception as error:
            if isinstance(error, DeviceFaultError):
                self._service.fault(error)
            traceback.clear_frames(error.__traceback__)  # or they keep the body until the next garbage collection
            return reply_to(error, exchange.id)
        return None

    async def _answer(self, scope: Scope, exchange: Exchange) -> None:
        if self._key_digests and not self._is_allowed(exchange):
            raise Refusal(401, "this needs an API key: send it as 'Authorization: Bearer KEY'")
        if not exchange.has_body:
            return await self._app(scope, exchange.receive, exchange.send)
        exchange.check_size(exchange.declared_bytes)
        if exchange.headers.get(b"content-encoding", b"identity") != b"identity":
            raise Refusal(415, "compressed bodies are not accepted: leave out Content-Encoding")
        async with admit(self._service, exchange.declared_bytes) as pending:
            await exchange.upload(pending)
            if scope["method"] == "POST" and exchange.path == FAST_PATH:
                reply = await classify(UploadedRequest(scope, exchange.receive))
                await reply(scope, exchange.receive, exchange.send)
            else:
                await self._app(scope, exchange.receive, exchange.send)

    def _is_allowed(self, exchange: Exchange) -> bool:
        if PUBLIC.fullmatch(exchange.path) or (exchange.path == "/metrics" and self._settings.public_metrics):
            return True
        scheme, _, token = exchange.headers.get(b"authorization", b"").partition(b" ")
        given = token.strip() if scheme.lower() == b"bearer" else exchange.headers.get(b"x-api-key", b"")
        digest = hashlib.sha256(given).digest()  # of equal length, so that timing shows nothing
        return sum(hmac.compare_digest(digest, known) for known in self._key_digests) > 0

    def _record(self, scope: Scope, exchange: Exchange, seconds: float) -> None:
        path, status, pending = exchange.path, exchange.status, exchange.pending
        model = pending.model if pending else None
        # A label never holds a caller's own text, or there would be no end of time series.
        route = path if path in IMAGE_ROUTES else getattr(scope.get("route"), "path", "other")
        name, metrics = model.name if model else NO_MODEL, self._service.metrics
        metrics.requests.labels(name, route, status).inc()
        if pending and pending.upload_seconds is not None:
            metrics.stages.labels(name, "upload").observe(pending.upload_seconds)
            metrics.stages.labels(name, "total").observe(seconds)
        if self._settings.access_log and not (status == 200 and path.startswith(PROBES)):
            log(
                "request",
                request_id=exchange.id,
                ms=round(seconds * 1000, 1),
                method=scope["method"],
                path=path[:200],
                status=status,
                **(model.identity if model else {}),
                **scope.get(ANSWER_KEY, {}),
            )


class RootPath:
    """Some proxies strip the prefix and some pass it on. ASGI wants it in the path, so it is put back if missing."""

    def __init__(self, app: ASGIApp, prefix: str, routes: list[str]) -> None:
        self._app, self._prefix = app, "/" + prefix.strip("/")
        # Under a prefix such as /classify, a path that begins with it proves nothing, and is taken as stripped.
        self._recognisable = not any(map(self._has_prefix, routes))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            outer = scope.get("root_path", "")  # Ray's route prefix
            path = scope["path"].removeprefix(outer)
            if not (self._recognisable and self._has_prefix(path)):
                path = self._prefix + path
            scope["root_path"], scope["path"] = outer + self._prefix, outer + path
        await self._app(scope, receive, send)

    def _has_prefix(self, path: str) -> bool:
        return f"{path}/".startswith(f"{self._prefix}/")
