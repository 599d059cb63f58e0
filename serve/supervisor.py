"""The parent of the workers. It owns the port and the signals, has one thread, and never loads a model."""

import gc
import math
import os
import selectors
import signal
import socket
import tempfile
import time
from pathlib import Path

from bplat.serve.acceptor import BACKLOG, Acceptor
from bplat.serve.limits import SharedLimits
from bplat.serve.logs import log
from bplat.serve.server import DEVICE_FAULT, grace_seconds, log_ready
from bplat.serve.settings import Settings
from bplat.serve.signals import INTERRUPTED
from bplat.serve.worker_process import SIGNALS, WorkerProcess
from bplat.serve.workers import Workers

SHARED_MEMORY = "/dev/shm"  # writable even in a container whose root is read-only
TICK_SECONDS = 0.1
RETRY_SECONDS = 0.005  # for a connection that no worker could take


def supervise(settings: Settings, count: int, listener: socket.socket) -> int:
    """Returns the exit status."""
    gc.freeze()  # a collection in a worker would write to, and so copy, every page of what is imported
    place = SHARED_MEMORY if os.access(SHARED_MEMORY, os.W_OK) else None
    with (
        tempfile.TemporaryDirectory(prefix="bplat-", dir=place) as folder,
        Path(folder, "decode.lock").open("wb") as lock_file,
    ):
        limits = SharedLimits(settings, count, lock_file.fileno())
        return _Supervisor(settings, count, limits, Path(folder), listener).run()


class _Supervisor:
    def __init__(
        self, settings: Settings, count: int, limits: SharedLimits, folder: Path, listener: socket.socket
    ) -> None:
        self._settings, self._acceptor = settings, Acceptor(listener)
        self._workers = Workers(settings, count, limits, folder, close_inherited=self._close_sockets)
        self._signals, self._signal_sink = socket.socketpair()
        self._status, self._ending = 0, False
        self._stop_at = self._kill_at = math.inf  # on time.monotonic's clock

    def run(self) -> int:
        self._signal_sink.setblocking(False)
        signal.set_wakeup_fd(self._signal_sink.fileno())  # each signal's number arrives as a byte
        for number in SIGNALS:
            signal.signal(number, lambda *_: None)
        try:
            while (self._workers.living or not self._ending) and time.monotonic() < self._kill_at:
                self._step()
        finally:
            for worker in list(self._workers.living):
                worker.process.kill()
                self._workers.remove(worker)
            signal.set_wakeup_fd(-1)
            self._close_sockets()
        return self._status

    def _step(self) -> None:
        if not self._ending:
            self._workers.start_due()
        for event in self._wait():
            if event.fileobj is self._signals:
                for number in self._signals.recv(64):
                    self._on_signal(number)
            elif event.data:
                self._on_report(event.data)
        self._acceptor.deal(self._workers.living)
        if time.monotonic() >= self._stop_at:
            self._stop()

    def _wait(self) -> list[selectors.SelectorKey]:
        with selectors.PollSelector() as selector:
            selector.register(self._signals, selectors.EVENT_READ)
            for worker in self._workers.living:
                selector.register(worker.reports, selectors.EVENT_READ, worker)
            if self._acceptor.listening and not self._acceptor.waiting:
                selector.register(self._acceptor.listener, selectors.EVENT_READ)
            seconds = min(RETRY_SECONDS if self._acceptor.waiting else TICK_SECONDS, self._stop_at - time.monotonic())
            return [key for key, _ in selector.select(seconds)]

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGHUP:
            self._workers.send_signal(number)
        elif not self._workers.started:
            self._status = INTERRUPTED if number == signal.SIGINT else 0
            self._stop()
        elif number == signal.SIGINT and self._kill_at < math.inf:
            self._kill_at = 0  # a second Ctrl-C abandons the requests that are not yet answered
        elif number == signal.SIGINT:
            self._stop()
        elif not self._ending:
            self._drain()

    def _on_report(self, worker: WorkerProcess) -> None:
        was_ready = worker.report is not None
        if not worker.read_report():
            self._on_exit(worker, self._workers.remove(worker))
        elif worker.report and not was_ready and not self._ending:
            self._workers.on_ready(worker)
            if self._workers.started and not self._acceptor.listening:
                self._acceptor.listen()
                log_ready(self._acceptor.listener, **worker.report.description, workers=self._workers.count)

    def _on_exit(self, worker: WorkerProcess, status: int) -> None:
        if status == DEVICE_FAULT:
            log("a worker's GPU failed: stopping the others, so that the service is restarted", "critical")
            self._status = DEVICE_FAULT
            self._stop()
        elif not self._ending:
            self._workers.replace(worker, status)

    def _drain(self) -> None:
        self._ending = True
        self._stop_at = time.monotonic() + self._settings.drain_seconds
        if not self._settings.drain_seconds:  # first, so that the workers still take the connections that are waiting
            self._stop()
            log("draining", seconds=0)
        else:
            self._workers.send_signal(signal.SIGTERM)

    def _stop(self) -> None:
        self._ending, self._stop_at = True, math.inf
        self._kill_at = min(self._kill_at, time.monotonic() + grace_seconds(self._settings) + 1)
        self._acceptor.deal(self._workers.living, BACKLOG)
        self._acceptor.close()
        for worker in self._workers.living:
            worker.stop()

    def _close_sockets(self) -> None:
        self._acceptor.close()
        self._signals.close()
        self._signal_sink.close()
