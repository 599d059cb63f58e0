"""A process with no models, which answers on the service's ports while they load: live, and not ready.

The process that loads them could not be relied on to answer, since a library may hold its interpreter's lock.
"""

import asyncio
import multiprocessing
import os
import socket
import threading
from dataclasses import replace

from bplat.serve.http.server import Server
from bplat.serve.service import Service
from bplat.serve.settings import Settings
from bplat.serve.signals import exit_at_once, exit_with_parent

LAST_REPLIES_SECONDS = 0.05


class Placeholder:
    """Where processes cannot fork, there is none, and connections wait for the models."""

    def __init__(self, settings: Settings, listener: socket.socket) -> None:
        self._process = None
        if hasattr(os, "fork"):
            self._process = multiprocessing.get_context("fork").Process(target=_run, args=[settings, listener])
            self._process.start()

    def close(self) -> None:
        """When it returns, the ports are free for the real servers."""
        if self._process:
            self._process.terminate()
            self._process.join(5)
            self._process.kill()
            self._process = None


def _run(settings: Settings, listener: socket.socket) -> None:
    threading.Thread(target=exit_with_parent, daemon=True).start()
    # These two, or it would repeat a warning about them.
    quiet = replace(settings, unsure_below=Settings.unsure_below, keep_unsure_mib=Settings.keep_unsure_mib)
    _PlaceholderServer(Service(quiet, load=False)).run([listener])


class _PlaceholderServer(Server):
    async def on_listening(self, sockets: list[socket.socket]) -> None:
        await self.open_grpc()

    def drain(self) -> None:
        for server in getattr(self, "servers", []):
            server.close()
        asyncio.get_running_loop().call_later(LAST_REPLIES_SECONDS, exit_at_once, 0)

    def interrupt(self) -> None:
        """Ctrl-C reaches the parent too, which decides."""

    async def reload(self) -> None:
        """As does a SIGHUP to the whole group."""
