"""The protocol over gRPC. Import it only when that is on: it cannot share a process with Triton's gRPC client."""

import asyncio
import math
import sys
import time
from collections.abc import Awaitable, Callable
from functools import partial

import grpc
from grpc import StatusCode
from grpc.aio import ServicerContext
from open_inference.grpc import protocol as messages

from bplat import __version__
from bplat.machine import own_memory, release_freed_memory
from bplat.serve.errors import CALLER_GONE, FULL, Refusal, shortened
from bplat.serve.oip import grpc_codec, protocol
from bplat.serve.request import Call, PendingRequest, admit
from bplat.serve.service import Service
from bplat.serve.settings import MIB

INFERENCE, HEALTH = "inference.GRPCInferenceService", "grpc.health.v1.Health"
SERVING, NOT_SERVING = b"\x08\x01", b"\x08\x02"  # HealthCheckResponse, which Kubernetes' gRPC probes read
PUBLIC = ("ServerLive", "ServerReady", "Check")  # they need no key, and are logged only when they fail
DEADLINE_SLACK_SECONDS = 0.05  # a caller's clock starts first, so it gives up a little before our copy of its deadline
# A grpcio server accepts one call in a few turns of the event loop. Several on one port let each turn accept several,
# which saves a fifth of the loop's time under load. Only Linux deals a port's connections among its listeners.
LISTENERS = 8 if sys.platform == "linux" else 1
SERVER_METADATA = messages.ServerMetadataResponse(name="bplat", version=__version__, extensions=["classification"])
CODES = {
    400: StatusCode.INVALID_ARGUMENT,
    401: StatusCode.UNAUTHENTICATED,
    404: StatusCode.NOT_FOUND,
    408: StatusCode.DEADLINE_EXCEEDED,
    413: StatusCode.RESOURCE_EXHAUSTED,
    415: StatusCode.INVALID_ARGUMENT,
    429: StatusCode.RESOURCE_EXHAUSTED,
    499: StatusCode.CANCELLED,
    503: StatusCode.UNAVAILABLE,
    504: StatusCode.DEADLINE_EXCEEDED,
}

Method = Callable[[Call, ServicerContext], Awaitable[bytes]]

WATCH_SECONDS = 0.02
REFUSAL_SECONDS = 0.5


class GrpcServer:
    """It runs on the HTTP server's event loop. Every worker has one, and the kernel deals connections among them."""

    def __init__(self, service: Service) -> None:
        self._service, self._uploads, settings = service, Uploads(service), service.settings
        options = {
            "grpc.so_reuseport": 1,
            # From version 1.86, grpcio checks this against a message's first bytes, and while it decompresses.
            "grpc.max_receive_message_length": min(settings.max_body_mib * MIB, 2**31 - 1),
            "grpc.max_connection_idle_ms": round(1000 * max(1, min(settings.keep_alive_seconds, 10**6))),
            "grpc.http2.bdp_probe": 0,  # or it would take in megabytes of a call that has not been admitted
            "grpc.enable_channelz": 0,
        }
        self._servers = [grpc.aio.server(options=list(options.items())) for _ in range(LISTENERS)]
        questions = {
            "ServerLive": lambda _: messages.ServerLiveResponse(live=not service.faulted).SerializeToString(),
            "ServerReady": lambda _: messages.ServerReadyResponse(ready=service.ready).SerializeToString(),
            "ServerMetadata": lambda _: SERVER_METADATA.SerializeToString(),
            "ModelReady": self._model_ready,
            "ModelMetadata": self._model_metadata,
        }
        methods: dict[str, Method] = {name: partial(self._answer, question) for name, question in questions.items()}
        self._add(INFERENCE, methods | {"ModelInfer": self._infer})
        self._add(HEALTH, {"Check": partial(self._answer, lambda _: SERVING if service.ready else NOT_SERVING)})

    async def start(self) -> None:
        host, port = self._service.settings.host, self._service.settings.grpc_port
        for server in self._servers:
            server.add_insecure_port(f"[{host}]:{port}" if ":" in host else f"{host}:{port}")
            await server.start()

    async def stop(self, grace_seconds: float) -> None:
        """Refuses new calls at once, and waits for those that it has accepted."""
        await asyncio.gather(*(server.stop(grace_seconds) for server in self._servers))

    def _add(self, service_name: str, methods: dict[str, Method]) -> None:
        handlers = {name: self._handler(f"/{service_name}/{name}", method) for name, method in methods.items()}
        # Not as registered methods, for which grpcio waits on a future for each of them at every call.
        for server in self._servers:
            server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service_name, handlers)])

    def _handler(self, path: str, method: Method) -> grpc.RpcMethodHandler:
        is_public = path.endswith(PUBLIC)

        async def handle(_: object, context: ServicerContext) -> bytes:
            given = context.invocation_metadata()
            call = Call(self._service, {key.encode(): text.encode() for key, text in given if isinstance(text, str)})
            context.set_trailing_metadata((("x-request-id", call.id),))
            try:
                if not is_public:
                    call.check_key()
                reply = await method(call, context)
                call.status = 200
                return reply
            except Exception as error:
                refusal = call.failed(error)
                call.status = refusal.status
                context.set_code(CODES.get(refusal.status, StatusCode.INTERNAL))
                context.set_details(shortened(str(refusal)))
                return b""
            except asyncio.CancelledError:  # the caller has left, or its deadline has passed
                if _seconds_left(context) < DEADLINE_SLACK_SECONDS:
                    call.status = 504
                raise
            finally:
                call.record("gRPC", path, path, is_probe=is_public)

        # As a stream, so that a call reaches us at its headers, and can be refused before its message is read.
        return grpc.stream_unary_rpc_method_handler(handle)

    async def _infer(self, call: Call, context: ServicerContext) -> bytes:
        service = self._service
        async with admit(service, 0) as pending:
            call.pending = pending
            body = await self._uploads.read(context, pending)
            pending.uploaded(seconds_left=_seconds_left(context))
            message = await service.decoder.parse(partial(grpc_codec.parse, messages.ModelInferRequest), body)
            model = pending.use_model(protocol.addressed_model(service, message.model_name, message.model_version).name)
            limits = model.card.size, service.settings.files_per_request
            request, images = await service.decoder.parse(lambda _: grpc_codec.read_request(message, *limits), body)
            return await protocol.infer(pending, request, images, partial(grpc_codec.write_reply, model, request))

    async def _answer(self, question: Callable[[bytes], bytes], call: Call, context: ServicerContext) -> bytes:
        """For a call without images. It is answered even when the service is full, or still loading."""
        async with PendingRequest(self._service) as pending:
            return question(await self._uploads.read(context, pending, charged=False))

    def _model_ready(self, body: bytes) -> bytes:
        asked = grpc_codec.parse(messages.ModelReadyRequest, body)
        try:
            protocol.addressed_model(self._service, asked.name, asked.version)
        except Refusal:  # Triton, too, answers so for a model that it lacks
            return messages.ModelReadyResponse(ready=False).SerializeToString()
        return messages.ModelReadyResponse(ready=self._service.ready).SerializeToString()

    def _model_metadata(self, body: bytes) -> bytes:
        asked = grpc_codec.parse(messages.ModelMetadataRequest, body)
        described = protocol.metadata(protocol.addressed_model(self._service, asked.name, asked.version))
        properties = {name: str(value) for name, value in described.pop("parameters").items()}
        return messages.ModelMetadataResponse(**described, properties=properties).SerializeToString()


def _seconds_left(context: ServicerContext) -> float:
    seconds = context.time_remaining()
    return math.inf if seconds is None else seconds


class Uploads:
    """Holds the messages that are still arriving to `--max-pending-mib`.

    grpcio tells nothing of a message until it is whole, so what they take is read from the growth of the process.
    """

    def __init__(self, service: Service) -> None:
        self._settings, self._decoding = service.settings, service.limits.decoding.used
        self._always_fit = self._settings.max_pending_mib // self._settings.max_body_mib  # however large each is
        self._arriving: dict[PendingRequest, None] = {}  # the oldest first
        self._watcher: asyncio.Task[None] | None = None

    async def read(self, context: grpc.aio.ServicerContext, pending: PendingRequest, charged: bool = True) -> bytes:
        self._arriving[pending], start = None, time.monotonic()
        if len(self._arriving) > self._always_fit and not self._watcher and sys.platform == "linux":
            self._watcher = asyncio.create_task(self._watch())
        try:
            body = await context.read()
        finally:
            del self._arriving[pending]
        if body is grpc.aio.EOF:
            # grpcio has ended the call, and does not say why. It refuses a message for its size at the first bytes.
            if time.monotonic() - start > REFUSAL_SECONDS:
                raise Refusal(CALLER_GONE, "the caller has left")
            raise Refusal(413, f"the call has no message within the limit of {self._settings.max_body_mib} MiB")
        if charged:
            pending.take_bytes(len(body))
        return body

    async def _watch(self) -> None:
        """For as long as there are more than always fit. Past the limit, the newest of the slow ones give way."""
        before = own_memory()
        while len(watched := list(self._arriving)) > self._always_fit:
            await asyncio.sleep(WATCH_SECONDS)
            if own_memory() - before - self._decoding.total > self._settings.max_pending_mib * MIB:
                for pending in [each for each in watched if each in self._arriving][self._always_fit :]:
                    pending.cancel(Refusal(429, FULL))
                await asyncio.sleep(WATCH_SECONDS)
                release_freed_memory()
        self._watcher = None
