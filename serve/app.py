"""The FastAPI application."""

import asyncio

from fastapi import FastAPI, Request, Security
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response

from bplat import __version__
from bplat.serve import oip, routes
from bplat.serve.access_log import AccessLog
from bplat.serve.api_keys import ApiKeys
from bplat.serve.error_replies import ErrorReplies
from bplat.serve.errors import error_reply
from bplat.serve.fast_path import FastPath
from bplat.serve.pages import add_pages
from bplat.serve.request_limits import RequestLimits
from bplat.serve.root_path import RootPath
from bplat.serve.service import Service


def create_app(service: Service) -> FastAPI:
    # ApiKeys checks the key. This only describes it, which gives /docs its Authorize button.
    security = [Security(HTTPBearer(auto_error=False))] if service.settings.api_key else []
    app = FastAPI(title="bplat", version=__version__, docs_url=None, redoc_url=None, dependencies=security)
    app.include_router(routes.router)
    app.include_router(oip.router)
    add_pages(app)

    @app.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        return Response(await asyncio.to_thread(service.metrics.exposition), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(RequestValidationError)
    async def bad_parameter(_: Request, error: RequestValidationError) -> Response:
        return error_reply(400, "; ".join(f"{fault['loc'][-1]}: {fault['msg']}" for fault in error.errors()))

    @app.exception_handler(HTTPException)
    async def bad_route(request: Request, error: HTTPException) -> Response:
        root = request.scope.get("app_root_path", request.scope.get("root_path", ""))
        reply = error_reply(error.status_code, f"{error.detail}: {root}/docs lists the routes")
        reply.headers.update(error.headers or {})
        return reply

    _add_middleware(app, service)
    return app


def _add_middleware(app: FastAPI, service: Service) -> None:
    """From the innermost outward."""
    settings = service.settings
    app.add_middleware(FastPath)
    app.add_middleware(RequestLimits, service=service)
    if settings.api_key:
        app.add_middleware(ApiKeys, settings=settings)
    app.add_middleware(ErrorReplies, service=service)
    app.add_middleware(AccessLog, service=service)
    if settings.root_path.strip("/"):
        paths = [*app.openapi()["paths"], "/page", "/docs", "/preview"]
        app.add_middleware(RootPath, prefix=settings.root_path, routes=paths)
    if origins := settings.cors_origin:  # outside the rest, so that a browser can read refusals too
        exposed = ["Retry-After", "X-Request-ID"]
        app.add_middleware(
            CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"], expose_headers=exposed
        )
