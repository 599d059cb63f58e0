"""A worker process: an ordinary server, whose connections come from the supervisor."""

import asyncio
import os
import socket
import threading
import traceback
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

from bplat.errors import BplatError, UnavailableError, first_line
from bplat.machine import own_memory
from bplat.runtime import gpu
from bplat.runtime.gpu import parse_device
from bplat.serve.http.connections import HttpProtocol
from bplat.serve.http.server import Server, describe
from bplat.serve.monitoring.logs import common_fields, log, stray_output_as_json
from bplat.serve.monitoring.metrics import Metrics
from bplat.serve.scheduling.limits import Limits, SharedCounter
from bplat.serve.service import Service
from bplat.serve.settings import MAX_WORKERS, MIB, ModelSource, Settings
from bplat.serve.signals import exit_with_parent, handle_start_up_signals, load_interruptibly

CONNECTION, OPEN_GRPC = b"c", b"g"  # the supervisor's messages
ADOPTIONS_AT_ONCE = 8  # so that old connections are closed as fast as new ones take their descriptors

CONTEXT_BYTES = 600 * MIB  # a process's CUDA context, which already exists when free memory is first read
GPU_WORKERS = 4  # without MPS, processes take turns on a GPU, and each one more makes every batch smaller


@dataclass(frozen=True)
class WorkerPlan:
    index: int
    settings: Settings
    limits: Limits
    metrics: Metrics
    first: bool  # the one that tells the user about the models, and measures the memory


@dataclass(frozen=True, order=True)
class WorkerLimit:
    count: int
    reason: str


@dataclass(frozen=True)
class WorkerReport:
    """What a worker tells the supervisor when it is ready, and after each reload."""

    artifacts: dict[str, str]  # by the model's name
    failed: set[str]  # the models that it could not reload just now
    sources: tuple[ModelSource, ...]
    description: dict[str, object]
    limit: WorkerLimit | None  # if this worker measured it


class Notice(Enum):
    """What a worker tells the supervisor between its reports."""

    HEARTBEAT = auto()
    RELOADING = auto()


def run_worker(plan: WorkerPlan, channel: socket.socket, reports: Connection) -> int:
    """Returns the exit status. If the models do not load, the exception is the only report."""
    handle_start_up_signals()
    SharedCounter.worker = plan.index
    plan.metrics.start_worker(plan.index)
    common_fields.update(worker=plan.index, pid=os.getpid())
    threading.Thread(target=exit_with_parent, name="supervisor watch", daemon=True).start()
    with stray_output_as_json():
        try:
            service, limit = load_interruptibly(lambda: _load(plan))
        except (ModuleNotFoundError, OSError) as error:  # the command line has its own words for these
            reports.send(error)
            return 1
        except Exception as error:
            if not isinstance(error, BplatError):
                log("the worker failed to start", "error", traceback=traceback.format_exc())
            reports.send(BplatError(str(error) if isinstance(error, BplatError) else first_line(error)))
            return 1
        server = _WorkerServer(service, channel, reports, limit)
        server.run([])
    return server.exit_status


def _load(plan: WorkerPlan) -> tuple[Service, WorkerLimit | None]:
    """The service, and for the first worker of `auto`, how many workers there should be at most."""
    settings = plan.settings
    measuring = plan.first and settings.workers is None
    free_before = free_gpu_memory(settings.device) if measuring else None
    service = Service(settings, plan.limits, plan.metrics, log_notes=plan.first)
    if not measuring:
        return service, None
    if free_before is None or all(source.device == "cpu" for source in service.sources):
        return service, worker_limit(None)
    return service, worker_limit((free_before, free_gpu_memory(settings.device) or 0))


class _WorkerServer(Server):
    def __init__(
        self, service: Service, channel: socket.socket, reports: Connection, limit: WorkerLimit | None
    ) -> None:
        super().__init__(service)
        self._channel, self._reports, self._limit = channel, reports, limit
        self._adopting: set[asyncio.Task[object]] = set()

    async def on_listening(self, sockets: list[socket.socket]) -> None:
        self._channel.setblocking(False)
        asyncio.get_running_loop().add_reader(self._channel, self._adopt_connections)
        self._report(failed=set())

    async def reload(self) -> None:
        self._reports.send(Notice.RELOADING)
        self._report(failed=await self.service.reload())

    def heartbeat(self) -> None:
        self._reports.send(Notice.HEARTBEAT)

    def interrupt(self) -> None:
        """Ctrl-C reaches the supervisor too, which decides."""

    def stop(self) -> None:
        super().stop()
        with suppress(OSError):
            self._channel.shutdown(socket.SHUT_RD)  # what was sent still arrives; the rest goes to other workers

    def _exit_if_failed(self, task: asyncio.Task[None]) -> None:
        """The supervisor then starts another worker, which tries again."""
        if not task.cancelled() and task.exception():
            log(str(task.exception()), "error")
            self.stop()

    def _report(self, failed: set[str]) -> None:
        artifacts = {name: model.loaded.artifact for name, model in self.service.models.items()}
        self._reports.send(WorkerReport(artifacts, failed, self.service.sources, describe(self.service), self._limit))

    def _adopt_connections(self) -> None:
        loop = asyncio.get_running_loop()
        protocol = partial(HttpProtocol, self.connections, self.config, self.server_state, self.lifespan.state)
        with suppress(BlockingIOError):
            for _ in range(ADOPTIONS_AT_ONCE):
                message, descriptors, _, _ = socket.recv_fds(self._channel, 1, 1)
                if not message:  # the supervisor's way to say "stop"
                    loop.remove_reader(self._channel)
                    return self.stop()
                if message == OPEN_GRPC:
                    self._opening_grpc = loop.create_task(self.open_grpc())
                    self._opening_grpc.add_done_callback(self._exit_if_failed)
                elif not descriptors:
                    self.connections.warn_of_crowding()
                for descriptor in descriptors:
                    connection = socket.socket(fileno=descriptor)
                    connection.set_inheritable(False)
                    task = loop.create_task(loop.connect_accepted_socket(protocol, connection))
                    self._adopting.add(task)
                    task.add_done_callback(self._adopting.discard)


def worker_limit(free_on_gpu: tuple[int, int] | None) -> WorkerLimit:
    """How many workers `auto` starts at most. Each needs room for its models twice, since a reload opens them anew.

    `free_on_gpu` is from before and after this process loaded its models, or None if they are all on the CPU.
    """
    limits = [WorkerLimit(workers_in_container(), "the container's memory holds no more")]
    if free_on_gpu:
        limits.append(WorkerLimit(workers_on_gpu(*free_on_gpu), "the GPU's memory holds no more"))
        limits.append(WorkerLimit(GPU_WORKERS, "more would take turns on the GPU"))
    return min(limits)


def free_gpu_memory(device: str) -> int | None:
    """None without a GPU. It starts CUDA, so a process that will fork must not call it."""
    device = parse_device(device)
    try:
        return None if device == "cpu" else gpu.free_memory(gpu.gpu_index(device))
    except UnavailableError:
        return None


def workers_on_gpu(free_before: int, free_after: int) -> int:
    models = max(0, free_before - free_after)
    return max(1, (free_before + CONTEXT_BYTES) // (CONTEXT_BYTES + 2 * models))


def workers_in_container(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Of this process's size. A container often has a memory limit, no CPU quota, and a host of many cores."""
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        if (cgroup / name).exists() and (limit := (cgroup / name).read_text().strip()).isdigit():
            return max(1, int(limit) // (2 * own_memory()))
    return MAX_WORKERS
