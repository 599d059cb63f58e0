"""The FastAPI application."""

import re
from pathlib import Path

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import FileResponse, Response
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Receive, Scope, Send

from bplat import __version__
from bplat.serve import oip, routes
from bplat.serve.errors import error_reply
from bplat.serve.gate import Gate
from bplat.serve.service import Service

PAGE = Path(__file__).with_name("page")
PAGE_POLICY = "default-src 'self'; img-src 'self' blob: data:; frame-ancestors 'none'"


class Shortcut:
    """Takes a well-formed /classify straight to its route: FastAPI's dispatch costs a tenth of the whole request."""

    QUERY = re.compile(rb"(?:top_k=([1-9][0-9]{0,8}))?")

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        ours = scope.get("path") == "/classify" and scope.get("method") == "POST"
        if not (ours and (query := self.QUERY.fullmatch(scope["query_string"]))):
            return await self._app(scope, receive, send)
        reply = await routes.classify(Request(scope), int(query[1] or routes.TOP_K))
        await reply(scope, receive, send)


def create_app(service: Service) -> FastAPI:
    app = FastAPI(title="bplat", version=__version__, redoc_url=None)
    app.state.service = service
    app.include_router(routes.router)
    app.include_router(oip.router)
    app.mount("/page", StaticFiles(directory=PAGE))

    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        return FileResponse(PAGE / "index.html", headers={"Content-Security-Policy": PAGE_POLICY})

    @app.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(RequestValidationError)
    async def bad_parameter(_: Request, error: RequestValidationError) -> Response:
        return error_reply(400, "; ".join(f"{fault['loc'][-1]}: {fault['msg']}" for fault in error.errors()))

    @app.exception_handler(HTTPException)
    async def bad_route(_: Request, error: HTTPException) -> Response:
        reply = error_reply(error.status_code, f"{error.detail}: /docs lists the routes")
        reply.headers.update(error.headers or {})
        return reply

    app.add_middleware(Shortcut)
    app.add_middleware(Gate, service=service)
    if origins := service.settings.cors_origin:  # outside the gate, so that a browser can read its refusals too
        exposed = ["Retry-After", "X-Request-ID"]
        app.add_middleware(
            CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"], expose_headers=exposed
        )
    return app
