"""`bplat serve`: take the port, and run one server in this process or several workers under it."""

import os
import socket
import sys
from contextlib import suppress

from bplat.errors import BplatError
from bplat.machine import usable_cores
from bplat.serve.logs import log_as_json, stray_output_as_json
from bplat.serve.settings import MAX_WORKERS, Settings
from bplat.serve.signals import handle_start_up_signals, load_interruptibly


def serve(settings: Settings) -> int:
    """Returns the exit status."""
    handle_start_up_signals()  # before the imports below, which take a second
    _raise_file_limit()
    workers = _worker_count(settings)
    with _bind(settings) as listener:  # first, since loading may take minutes
        log_as_json()
        if workers > 1:
            from bplat.serve.workers.supervisor import supervise

            return supervise(settings, workers, listener)
        with stray_output_as_json():
            from bplat.serve.http.server import Server
            from bplat.serve.service import Service

            server = Server(load_interruptibly(lambda: Service(settings)))
            server.run([listener])
        return server.exit_status


def _raise_file_limit() -> None:
    """Each connection is an open file, and Docker and systemd start a process with a soft limit of 1,024."""
    if sys.platform != "win32":
        import resource

        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError):  # macOS calls its hard limit infinite, and refuses that as a soft one
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _worker_count(settings: Settings) -> int:
    """For `auto`, the most there will be: the memory may allow fewer."""
    can_fork = hasattr(os, "fork")
    if settings.workers is None:
        return min(settings.threads or usable_cores(), MAX_WORKERS) if can_fork else 1
    if settings.workers > 1 and not can_fork:
        raise BplatError("--workers above 1 is not available on Windows: run the service in WSL or in a container")
    return settings.workers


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
