"""The process: listening, reloading on SIGHUP, draining on SIGTERM, and the exit status."""

import asyncio
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import uvicorn

from bplat.errors import BplatError
from bplat.serve.app import create_app
from bplat.serve.gate import DISCARD_SECONDS
from bplat.serve.logs import log, log_as_json
from bplat.serve.service import Service
from bplat.serve.settings import Settings

DEVICE_FAULT = 3  # the exit status


def serve(settings: Settings) -> int:
    log_as_json()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # as a container's first process it would be ignored
    if hasattr(signal, "SIGHUP"):
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with _bind(settings) as listener:  # first, since loading may take minutes
        service = Service(settings)
        _Server(service).run([listener])
    return DEVICE_FAULT if service.faulted else 0


def _bind(settings: Settings) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in settings.host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    if sys.platform != "win32":
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((settings.host, settings.port))
    except OSError as error:
        listener.close()
        raise BplatError(f"cannot listen on {settings.host}:{settings.port}: {error.strerror}") from error
    return listener


class _Server(uvicorn.Server):
    def __init__(self, service: Service) -> None:
        settings = service.settings
        grace = int(settings.upload_seconds + settings.deadline_seconds) + DISCARD_SECONDS
        app = create_app(service)
        super().__init__(
            uvicorn.Config(
                app, log_config=None, access_log=False, server_header=False, ws="none", timeout_graceful_shutdown=grace
            )
        )
        self._service, self._reloads = service, set[asyncio.Task[None]]()
        service.on_fault = self._stop

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        assert sockets
        host, port = sockets[0].getsockname()[:2]
        url, classifier = f"http://{f'[{host}]' if ':' in host else host}:{port}", self._service.model.classifier
        in_use: dict[str, Any] = {
            "backend": classifier.backend,
            "device": classifier.device,
            "precision": classifier.precision,
        }
        log(f"ready on {url}", url=url, **self._service.model.identity, **in_use)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Uvicorn's own handlers refuse connections at once, and end by dying of the signal."""
        loop = asyncio.get_running_loop()
        for name, action in {"SIGTERM": self._drain, "SIGINT": self._interrupt, "SIGHUP": self._reload}.items():
            if hasattr(signal, name):
                signal.signal(getattr(signal, name), lambda *_, action=action: loop.call_soon_threadsafe(action))
        yield
        signal.signal(signal.SIGTERM, signal.SIG_IGN)

    def _drain(self) -> None:
        self._service.draining = True
        log("draining", seconds=self._service.settings.drain_seconds)
        asyncio.get_running_loop().call_later(self._service.settings.drain_seconds, self._stop)

    def _interrupt(self) -> None:
        self.force_exit = self.should_exit  # a second Ctrl-C abandons the requests in hand
        self._stop()

    def _stop(self) -> None:
        self._service.draining = self.should_exit = True

    def _reload(self) -> None:
        task = asyncio.create_task(self._service.reload())
        self._reloads.add(task)
        task.add_done_callback(self._reloads.discard)
