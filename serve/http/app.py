"""The FastAPI application."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI, Request, Security
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.staticfiles import StaticFiles

from bplat import __version__
from bplat.serve.errors import error_reply
from bplat.serve.http import explain, page, protocols, routes, schemas
from bplat.serve.http.middleware import Guard, RootPath
from bplat.serve.service import Service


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
