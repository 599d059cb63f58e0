"""Middleware that asks for an API key."""

import hashlib
import hmac
import re

from starlette.types import ASGIApp, Receive, Scope, Send

from bplat.serve.context import RequestContext, context_of
from bplat.serve.errors import Refusal
from bplat.serve.settings import Settings

PUBLIC = re.compile(r"/?|/(page|docs)/[\w.-]+|/docs|/openapi\.json|/v2/health/(live|ready)")


class ApiKeys:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._public_metrics = app, settings.public_metrics
        self._digests = [hashlib.sha256(key.encode()).digest() for key in settings.api_key]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and not self._allows(context_of(scope)):
            raise Refusal(401, "this needs an API key: send it as 'Authorization: Bearer KEY'")
        await self._app(scope, receive, send)

    def _allows(self, context: RequestContext) -> bool:
        if PUBLIC.fullmatch(context.path) or (context.path == "/metrics" and self._public_metrics):
            return True
        scheme, _, token = context.headers.get(b"authorization", b"").partition(b" ")
        given = token.strip() if scheme.lower() == b"bearer" else context.headers.get(b"x-api-key", b"")
        digest = hashlib.sha256(given).digest()  # of equal length, so that timing shows nothing
        return sum(hmac.compare_digest(digest, known) for known in self._digests) > 0
