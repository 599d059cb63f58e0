"""Middleware that calls /classify's own function without FastAPI's dispatch. docs/service-performance.md has the gain.

The function reads and checks its own parameters, so nothing is repeated here, and the service works the same without.
"""

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from bplat.serve.context import context_of
from bplat.serve.routes import classify


class FastPath:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") == "POST" and context_of(scope).path == "/classify":
            reply = await classify(Request(scope, receive))
            await reply(scope, receive, send)
        else:
            await self._app(scope, receive, send)
