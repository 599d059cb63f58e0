"""One process's server: reloading on SIGHUP, draining on SIGTERM, and the exit status."""

import asyncio
import os
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import uvicorn

from bplat.serve.http.app import create_app
from bplat.serve.http.connections import Connections, HttpProtocol
from bplat.serve.http.exchange import DISCARD_SECONDS
from bplat.serve.logs import log
from bplat.serve.service import Service
from bplat.serve.settings import Settings
from bplat.serve.signals import exit_at_once, postponed

DEVICE_FAULT = 3  # the exit status
FIRST_BYTES_SECONDS = 0.1  # at shutdown, for a connection that was just accepted to show that it is not idle


def grace_seconds(settings: Settings) -> int:
    """How long a request that was accepted may take."""
    return int(settings.upload_seconds + settings.deadline_seconds) + DISCARD_SECONDS


def describe(service: Service) -> dict[str, object]:
    """For the line that says that the service is ready."""
    model = service.model(None)
    in_use = {"backend": model.loaded.backend, "device": model.loaded.device, "precision": model.loaded.precision}
    return model.identity | in_use | {"models": service.names}


def log_ready(listener: socket.socket, **fields: object) -> None:
    host, port = listener.getsockname()[:2]
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    log(f"ready on {url}", "info", url=url, **fields)


class Server(uvicorn.Server):
    def __init__(self, service: Service) -> None:
        settings = service.settings
        self.connections = Connections(settings.upload_seconds)
        config = uvicorn.Config(
            create_app(service),
            http=partial(HttpProtocol, self.connections),  # type: ignore[arg-type]
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_keep_alive=settings.keep_alive_seconds,  # type: ignore[arg-type]
            timeout_graceful_shutdown=grace_seconds(settings),
        )
        super().__init__(config)
        self.service, self._reloads = service, set[asyncio.Task[None]]()
        service.on_fault = self.stop

    @property
    def exit_status(self) -> int:
        return DEVICE_FAULT if self.service.faulted else 0

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or []:
            log_ready(listener, **describe(self.service), workers=1)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for server in self.servers:
            server.close()
        await asyncio.sleep(FIRST_BYTES_SECONDS)
        await super().shutdown(sockets)
        self.service.unsure.flush()
        if self._reloads or self.service.faulted or self.force_exit:
            exit_at_once(self.exit_status)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Uvicorn's own handlers refuse connections at once, and end by dying of the signal."""
        loop = asyncio.get_running_loop()
        actions = {signal.SIGTERM: self.drain, signal.SIGINT: self.interrupt}
        if os.name == "posix":
            actions[signal.SIGHUP] = self._start_reload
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

    def _start_reload(self) -> None:
        task = asyncio.create_task(self.reload())
        self._reloads.add(task)
        task.add_done_callback(self._reloads.discard)
