"""Every failure as {"error": ...} under the fitting status."""

from starlette.responses import JSONResponse

from bplat.errors import DeviceFaultError, ImageError, ImageTooLargeError, OutOfMemoryError, UnsupportedImageError
from bplat.explain.maps import QueryError
from bplat.progress import printable
from bplat.runtime.routing import NoClustersError

CALLER_GONE = 499  # nginx's status for it; logged and counted, never sent


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class SlowDecodeError(Exception):
    """The image's header shows a cost, or the budget a wait, that would delay other requests."""


STATUSES: list[tuple[type[Exception], int]] = [
    (UnsupportedImageError, 415),
    (ImageTooLargeError, 413),
    (ImageError, 400),
    (QueryError, 400),
    (NoClustersError, 501),
]
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "5"}}


def as_refusal(error: Exception) -> Refusal | None:
    """None for a bug, whose details belong in the log and not in a reply."""
    if isinstance(error, Refusal):
        return Refusal(error.status, str(error))  # a fresh one, whose traceback does not keep the body alive
    if isinstance(error, DeviceFaultError):
        return Refusal(503, "the GPU failed, and the service is restarting")
    if isinstance(error, OutOfMemoryError | MemoryError):
        return Refusal(503, "the service ran out of memory for this request: try again shortly")
    return next((Refusal(status, str(error)) for kind, status in STATUSES if isinstance(error, kind)), None)


def error_reply(status: int, message: str) -> JSONResponse:
    return JSONResponse({"error": printable(message[:500])}, status, HEADERS.get(status))
