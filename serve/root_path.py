"""Middleware for a service that a proxy shows under a path prefix."""

from starlette.types import ASGIApp, Receive, Scope, Send


class RootPath:
    """Some proxies strip the prefix and some pass it on. ASGI wants it in the path, so it is put back if missing."""

    def __init__(self, app: ASGIApp, prefix: str, routes: list[str]) -> None:
        self._app, self._prefix = app, "/" + prefix.strip("/")
        # Under a prefix such as /classify, a path that begins with it proves nothing, and is taken as stripped.
        self._recognisable = not any(_begins_with(route, self._prefix) for route in routes)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            outer = scope.get("root_path", "")  # Ray's route prefix
            path = scope["path"].removeprefix(outer)
            if not (self._recognisable and _begins_with(path, self._prefix)):
                path = self._prefix + path
            scope["root_path"], scope["path"] = outer + self._prefix, outer + path
        await self._app(scope, receive, send)


def _begins_with(path: str, prefix: str) -> bool:
    return f"{path}/".startswith(f"{prefix}/")
