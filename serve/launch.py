"""`bplat serve`: take the port, and run one server in this process or several workers under it."""

import os
import socket
import sys
from contextlib import closing, suppress
from dataclasses import replace
from importlib import import_module

from bplat.errors import BplatError
from bplat.machine import usable_cores
from bplat.serve.monitoring.logs import log_as_json, stray_output_as_json
from bplat.serve.settings import BACKLOG, MAX_WORKERS, Settings
from bplat.serve.signals import handle_start_up_signals, load_interruptibly


def serve(settings: Settings) -> int:
    """Returns the exit status."""
    handle_start_up_signals()  # before the imports below, which take a second
    _raise_file_limit()
    workers = _worker_count(settings)
    with _listen(settings.host, settings.port) as listener:  # first, since loading may take minutes
        settings = replace(settings, host=listener.getsockname()[0])
        if settings.grpc_port is not None:
            import_module("bplat.serve.oip.grpc_server")  # a missing extra is named before any model loads
            # grpcio would share a port that another gRPC server has, so we try it first.
            with _listen(settings.host, settings.grpc_port) as trial:
                settings = replace(settings, grpc_port=trial.getsockname()[1])
        log_as_json()
        from bplat.serve.http.server import Server
        from bplat.serve.service import Service
        from bplat.serve.workers.placeholder import Placeholder

        with closing(Placeholder(settings, listener)) as placeholder:
            if workers > 1:
                from bplat.serve.workers.supervisor import supervise

                return supervise(settings, workers, listener, placeholder)
            with stray_output_as_json():
                server = Server(load_interruptibly(lambda: Service(settings)))
                placeholder.close()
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


def _listen(host: str, port: int) -> socket.socket:
    """`::` stands for every address that the machine has, whether or not it has IPv6."""
    dual_stack = host == "::" and socket.has_dualstack_ipv6()
    address = "0.0.0.0" if host == "::" and not dual_stack else host
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        made = socket.create_server((address, port), family=family, backlog=BACKLOG, dualstack_ipv6=dual_stack)
    except OSError as error:
        cause = str(error.strerror).partition(" (while attempting")[0]
        raise BplatError(f"cannot listen on {host}:{port}: {cause}") from error
    return socket.socket(proto=socket.IPPROTO_TCP, fileno=made.detach())  # asyncio sets TCP_NODELAY only on such a one
