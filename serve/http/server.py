"""One process's server: reloading on SIGHUP, draining on SIGTERM, watching its threads, and the exit status."""

import asyncio
import os
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

import uvicorn

from bplat.serve.http.app import build_app
from bplat.serve.http.connections import Connections, HttpProtocol
from bplat.serve.http.exchange import DISCARD_SECONDS
from bplat.serve.monitoring.logs import log
from bplat.serve.scheduling import watchdog
from bplat.serve.service import Service
from bplat.serve.settings import Settings
from bplat.serve.signals import exit_at_once, postponed

if TYPE_CHECKING:
    from bplat.serve.oip.grpc_server import GrpcServer

DEVICE_FAULT, FROZEN = 3, 4  # exit statuses
WATCH_SECONDS = 0.5
FIRST_BYTES_SECONDS = 0.1  # at shutdown, for a connection that was just accepted to show that it is not idle


def grace_seconds(settings: Settings) -> int:
    """How long a request that was accepted may take."""
    return int(settings.upload_seconds + settings.deadline_seconds) + DISCARD_SECONDS


def describe(service: Service) -> dict[str, object]:
    """For the line that says that the service is ready."""
    model = service.model(None)
    in_use = {"backend": model.loaded.backend, "device": model.loaded.device, "precision": model.loaded.precision}
    ports = {"grpc_port": service.settings.grpc_port} if service.settings.grpc_port else {}
    return model.identity | in_use | {"models": service.names} | ports


def log_ready(listener: socket.socket, **fields: object) -> None:
    host, port = listener.getsockname()[:2]
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    log(f"ready on {url}", "info", url=url, **fields)


class Server(uvicorn.Server):
    def __init__(self, service: Service) -> None:
        settings = service.settings
        self.connections = Connections(settings.upload_seconds)
        config = uvicorn.Config(
            build_app(service),
            http=partial(HttpProtocol, self.connections),  # type: ignore[arg-type]
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_keep_alive=settings.keep_alive_seconds,  # type: ignore[arg-type]
            timeout_graceful_shutdown=grace_seconds(settings),
        )
        super().__init__(config)
        self.service, self._tasks = service, list[asyncio.Task[None]]()
        self._reload_wanted = asyncio.Event()
        self._reloading = self._frozen = False
        self._grpc: GrpcServer | None = None
        service.on_fault = self.stop

    @property
    def exit_status(self) -> int:
        if self.service.faulted:
            return DEVICE_FAULT
        return FROZEN if self._frozen else 0

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        await self.on_listening(sockets or [])
        self._tasks += [asyncio.create_task(self._watch()), asyncio.create_task(self._reload_when_asked())]

    async def on_listening(self, sockets: list[socket.socket]) -> None:
        await self.open_grpc()
        log_ready(sockets[0], **describe(self.service), workers=1)

    async def open_grpc(self) -> None:
        if self.service.settings.grpc_port and not self.should_exit:
            from bplat.serve.oip.grpc_server import GrpcServer

            self._grpc = GrpcServer(self.service)
            await self._grpc.start()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for server in self.servers:
            server.close()
        grpc_stopped = self._grpc and asyncio.create_task(self._grpc.stop(grace_seconds(self.service.settings)))
        await asyncio.sleep(FIRST_BYTES_SECONDS)
        await super().shutdown(sockets)
        while grpc_stopped and not grpc_stopped.done() and not self.force_exit:
            await asyncio.wait([grpc_stopped], timeout=WATCH_SECONDS)
        self.service.unsure.flush()
        if self._reloading or watchdog.any_call_is_running() or self.service.faulted or self.force_exit:
            exit_at_once(self.exit_status)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Uvicorn's own handlers refuse connections at once, and end by dying of the signal."""
        loop = asyncio.get_running_loop()
        actions = {signal.SIGTERM: self.drain, signal.SIGINT: self.interrupt}
        if os.name == "posix":
            actions[signal.SIGHUP] = self._reload_wanted.set
        for number, action in actions.items():
            signal.signal(number, lambda *_, action=action: loop.call_soon_threadsafe(action))
        for postponed_number in postponed:
            signal.raise_signal(postponed_number)
        yield
        for number in actions:
            signal.signal(number, signal.SIG_IGN)

    def drain(self) -> None:
        if not self.service.draining:
            self.service.draining = True
            log("draining", seconds=self.service.settings.drain_seconds)
            asyncio.get_running_loop().call_later(self.service.settings.drain_seconds, self.stop)

    def interrupt(self) -> None:
        self.force_exit = self.should_exit  # a second Ctrl-C abandons the requests that are not yet answered
        self.stop()

    def stop(self) -> None:
        self.service.draining = self.should_exit = True

    async def reload(self) -> None:
        await self.service.reload()

    def heartbeat(self) -> None:
        """Called in every WATCH_SECONDS for which the event loop runs."""

    async def _watch(self) -> None:
        while watchdog.check(WATCH_SECONDS, self.service.settings.deadline_seconds):
            self.heartbeat()
            await asyncio.sleep(WATCH_SECONDS)
        self._frozen = self.force_exit = True
        self.stop()

    async def _reload_when_asked(self) -> None:
        """However many signals come during a reload, one more answers them all."""
        while await self._reload_wanted.wait():
            self._reload_wanted.clear()
            self._reloading = True
            await self.reload()
            self._reloading = False
