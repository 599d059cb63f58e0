"""Every failure as {"error": ...} under the fitting status."""

import errno
import os
import traceback
from collections.abc import Iterable

from pydantic_core import ErrorDetails
from starlette.responses import JSONResponse

from bplat.errors import (
    DeviceFaultError,
    ImageError,
    ImageTooLargeError,
    LackingError,
    OutOfMemoryError,
    QueryError,
    UnsupportedImageError,
)
from bplat.progress import printable
from bplat.serve.monitoring.logs import log

CALLER_GONE = 499  # nginx's status for it; logged and counted, never sent
FULL = "the service is full: try again shortly"

# For errors from code that knows nothing of HTTP, and whose words are fit for the caller. The first match counts.
STATUSES: dict[type[Exception], int] = {
    UnsupportedImageError: 415,
    ImageTooLargeError: 413,
    ImageError: 400,
    QueryError: 400,
    LackingError: 501,
}
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "5"}}


class Refusal(Exception):
    """An answer other than the one that was asked for. gRPC translates the status into a code."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def as_refusal(error: Exception, request_id: str) -> Refusal:
    """The details of a failure that is not the caller's go to the log, and never into the reply."""
    if isinstance(error, Refusal):
        return Refusal(error.status, str(error))  # a fresh one, whose traceback keeps nothing alive
    if isinstance(error, DeviceFaultError):
        return Refusal(503, "the GPU failed, and the service is restarting")
    if isinstance(error, OutOfMemoryError | MemoryError):
        log("out of memory", "error", request_id=request_id, cause=str(error))
        return Refusal(503, "the service ran out of memory for this request: try again shortly")
    if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
        log("the system refused a resource", "error", request_id=request_id, cause=str(error))
        return Refusal(503, f"the service is at a system limit ({os.strerror(error.errno)}): try again shortly")
    for kind, status in STATUSES.items():
        if isinstance(error, kind):
            return Refusal(status, str(error))
    log("request failed", "error", request_id=request_id, traceback="".join(traceback.format_exception(error)))
    return Refusal(500, f"internal error: the log has it under request {request_id}")


def error_reply(status: int, message: str) -> JSONResponse:
    return JSONResponse({"error": shortened(message)}, status, HEADERS.get(status))


def shortened(message: str) -> str:
    """It may quote the caller."""
    return printable(message[:500])


def in_one_line(faults: Iterable[ErrorDetails]) -> str:
    """What pydantic found wrong, and where."""
    return "; ".join(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in faults)
