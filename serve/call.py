"""What every request goes through, by HTTP or by gRPC: its id, its key, its failure, and its count and log line."""

import hashlib
import hmac
import random
import re
import time
import traceback
from typing import Any

from bplat.errors import DeviceFaultError
from bplat.serve.http.errors import CALLER_GONE, Refusal, as_refusal
from bplat.serve.logs import log
from bplat.serve.monitoring.metrics import NO_MODEL
from bplat.serve.pending import PendingRequest
from bplat.serve.service import Service

REQUEST_ID = re.compile(rb"[\w.:-]{1,128}")
TRACEPARENT = re.compile(rb"[0-9a-f]{2}-([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}")  # W3C Trace Context


class Call:
    def __init__(self, service: Service, headers: dict[bytes, bytes]) -> None:
        self.service, self.headers = service, headers
        given_id = headers.get(b"x-request-id", b"")
        self.id = given_id.decode() if REQUEST_ID.fullmatch(given_id) else f"{random.getrandbits(64):016x}"
        self.pending: PendingRequest | None = None  # of a request with a body, once it is admitted
        self.status = CALLER_GONE  # until a reply begins. It is HTTP's, for gRPC too, so that one alert covers both.
        self._start = time.perf_counter()

    def check_key(self) -> None:
        if not (keys := self.service.settings.api_key):
            return
        scheme, _, token = self.headers.get(b"authorization", b"").partition(b" ")
        given = token.strip() if scheme.lower() == b"bearer" else self.headers.get(b"x-api-key", b"")
        digest = hashlib.sha256(given).digest()  # of equal length, so that timing shows nothing
        if not sum(hmac.compare_digest(digest, hashlib.sha256(key.encode()).digest()) for key in keys):
            raise Refusal(401, "this needs an API key: send it as 'Authorization: Bearer KEY'")

    def failed(self, error: Exception) -> Refusal:
        """What to tell the caller."""
        if isinstance(error, DeviceFaultError):
            self.service.fault(error)
        traceback.clear_frames(error.__traceback__)  # or they keep the body until the next garbage collection
        return as_refusal(error, self.id)

    def record(self, method: str, path: str, route: str, is_probe: bool) -> None:
        """`route` is a metric's label, so it never holds a caller's own text. A probe is logged only if it fails."""
        seconds, pending, metrics = time.perf_counter() - self._start, self.pending, self.service.metrics
        model = pending.model if pending else None
        name = model.name if model else NO_MODEL
        metrics.requests.labels(name, route, self.status).inc()
        if pending and pending.upload_seconds is not None:
            metrics.stages.labels(name, "upload").observe(pending.upload_seconds)
            metrics.stages.labels(name, "total").observe(seconds)
        if not self.service.settings.access_log or (is_probe and self.status == 200):
            return
        fields: dict[str, Any] = model.identity | pending.answer if pending and model else {}
        if b"traceparent" in self.headers and (trace := TRACEPARENT.match(self.headers[b"traceparent"])):
            fields |= {"traceparent": trace[0].decode(), "trace_id": trace[1].decode()}
        ms = round(seconds * 1000, 1)
        log("request", request_id=self.id, ms=ms, method=method, path=path[:200], status=self.status, **fields)
