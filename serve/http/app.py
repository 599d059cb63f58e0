"""The FastAPI application, and the middleware that every request passes through on its way to a route and back."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI, Request, Security
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Receive, Scope, Send

from bplat import __version__
from bplat.serve.errors import Refusal, error_reply
from bplat.serve.http import explain, page, protocols, routes, schemas
from bplat.serve.http.exchange import SCOPE_KEY, Exchange
from bplat.serve.http.protocols import vertex_health_route
from bplat.serve.http.routes import classify
from bplat.serve.request import admit
from bplat.serve.service import Service

PUBLIC = re.compile(r"/?|/(page|docs)/[\w.-]+|/docs|/openapi\.json")  # like the health routes, they need no key
HEALTH_ROUTES = ("/v2/health/live", "/v2/health/ready", "/ping")
IMAGE_ROUTES = ("/classify", "/classify/batch", "/explain", "/embed", "/preview", "/invocations")
FAST_PATHS: tuple[str, ...] = ("/classify", "/invocations")  # they skip FastAPI's dispatch, unless it traces them


def build_app(service: Service, owns_models: bool = False) -> FastAPI:
    """With `owns_models`, the end of the app's lifespan closes them, and another lifespan loads them again."""

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        if not service.models:
            await asyncio.to_thread(service.load)
        try:
            yield
        finally:
            await service.close()

    settings = service.settings
    # Guard checks the key. This only describes it, which gives /docs its Authorize button.
    security = [Security(HTTPBearer(auto_error=False))] if settings.api_key else []
    app = FastAPI(
        title="bplat",
        version=__version__,
        docs_url=None,
        redoc_url=None,
        dependencies=security,
        lifespan=lifespan if owns_models else None,
    )
    app.state.service = service
    foreign = [protocols.v2, protocols.vertex_router(), protocols.v1]  # Vertex AI's may look like v1's
    for router in (routes.router, explain.router, protocols.router, *foreign):
        app.include_router(router, responses=schemas.REFUSALS)
    app.include_router(page.router)
    app.mount("/page", StaticFiles(directory=page.PAGE))
    app.mount("/docs", StaticFiles(directory=page.SWAGGER_UI))

    @app.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        return Response(await asyncio.to_thread(service.metrics.exposition), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(HTTPException)
    async def bad_route(request: Request, error: HTTPException) -> Response:
        root = request.scope.get("app_root_path", request.scope.get("root_path", ""))
        reply = error_reply(error.status_code, f"{error.detail}: {root}/docs lists the routes")
        reply.headers.update(error.headers or {})
        return reply

    app.add_middleware(Guard, service=service)  # the innermost: each middleware wraps those added before it
    if settings.root_path.strip("/"):
        paths = [*app.openapi()["paths"], "/page", "/docs", "/preview"]
        app.add_middleware(RootPath, prefix=settings.root_path, routes=paths)
    if origins := settings.cors_origin:  # outermost, so that a browser can read refusals too
        exposed = ["Retry-After", "X-Request-ID"]
        app.add_middleware(
            CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"], expose_headers=exposed
        )
    return app


class Guard:
    """Checks the key, runs the route within the limits, turns any exception into a reply, and records it all."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._service, self._settings = app, service, service.settings
        self._health_routes = {*HEALTH_ROUTES, vertex_health_route()}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        exchange = scope[SCOPE_KEY] = Exchange(self._service, scope, receive, send)
        path = exchange.path
        is_health = not exchange.has_body and path in self._health_routes
        try:
            if refusal := await self._attempt(scope, exchange, is_health):
                await exchange.refuse(refusal)
        finally:
            del scope[SCOPE_KEY]  # an idle connection keeps its last scope, which must not keep a replaced model
            route = path if path in IMAGE_ROUTES else getattr(scope.get("route"), "path", "other")
            exchange.record(scope["method"], path, route, is_probe=is_health or path == "/metrics")

    async def _attempt(self, scope: Scope, exchange: Exchange, is_health: bool) -> Response | None:
        """Returns the reply to a failure, if there is one."""
        try:
            if self._settings.api_key and not (is_health or self._is_public(exchange)):
                exchange.check_key()
            await self._answer(scope, exchange)
        except Exception as error:
            refusal, exchange.body = exchange.failed(error), b""
            return error_reply(refusal.status, str(refusal))
        return None

    async def _answer(self, scope: Scope, exchange: Exchange) -> None:
        if not exchange.has_body:
            return await self._app(scope, exchange.receive, exchange.send)
        exchange.check_size(exchange.declared_bytes)
        if exchange.headers.get(b"content-encoding", b"identity") != b"identity":
            raise Refusal(415, "compressed bodies are not accepted: leave out Content-Encoding")
        async with admit(self._service, exchange.declared_bytes) as pending:
            await exchange.upload(pending)
            # It is FastAPI's dispatch that gives a span its route's name.
            if scope["method"] == "POST" and exchange.path in FAST_PATHS and not scope.get("fastapi.telemetry"):
                reply = await classify(Request(scope))
                await reply(scope, exchange.receive, exchange.send)
            else:
                await self._app(scope, exchange.receive, exchange.send)

    def _is_public(self, exchange: Exchange) -> bool:
        if exchange.has_body:
            return False
        return bool(PUBLIC.fullmatch(exchange.path)) or (exchange.path == "/metrics" and self._settings.public_metrics)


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
