"""The parent of the workers. It owns the port and the signals, and never loads a model."""

import gc
import math
import os
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Sequence
from multiprocessing.connection import wait
from typing import BinaryIO

from bplat.serve.http.server import DEVICE_FAULT, grace_seconds, log_ready
from bplat.serve.monitoring.logs import log
from bplat.serve.scheduling.limits import Limits
from bplat.serve.settings import BACKLOG, Settings
from bplat.serve.signals import INTERRUPTED
from bplat.serve.workers.placeholder import Placeholder
from bplat.serve.workers.pool import Pool
from bplat.serve.workers.process import SIGNALS, WorkerProcess

FLUSH_SECONDS = 3  # for a worker that has answered its last request to write what it still holds
TICK_SECONDS = 0.1  # the longest that a signal, or a worker that is due, waits
RETRY_SECONDS = 0.005  # for a connection that no worker could take
ACCEPTS_AT_ONCE = 256  # so that a flood of connections cannot hold up a signal


def supervise(settings: Settings, count: int, listener: socket.socket, placeholder: Placeholder) -> int:
    """Returns the exit status."""
    gc.freeze()  # a collection in a worker would write to, and so copy, every page of what is imported
    with _nameless_file() as lock_file:
        acceptor = _Acceptor(listener, placeholder)
        pool = Pool(settings, count, Limits(settings, count, lock_file.fileno()), acceptor.close)
        return _Supervisor(settings, pool, acceptor).run()


def _nameless_file() -> BinaryIO:
    """On Linux it needs no folder: a container may have none that can be written to."""
    return os.fdopen(os.memfd_create("bplat"), "wb") if sys.platform == "linux" else tempfile.TemporaryFile()


class _Supervisor:
    def __init__(self, settings: Settings, pool: Pool, acceptor: "_Acceptor") -> None:
        self._settings, self._pool, self._acceptor = settings, pool, acceptor
        self._signals: list[int] = []  # received, and not yet acted on
        self._status, self._ending = 0, False
        self._stop_at = self._kill_at = math.inf  # on time.monotonic's clock
        self._watched_at = time.monotonic()

    def run(self) -> int:
        for number in SIGNALS:
            signal.signal(number, lambda received, _: self._signals.append(received))
        try:
            while (self._pool.living or not self._ending) and time.monotonic() < self._kill_at:
                self._step()
        finally:
            for worker in list(self._pool.living):
                worker.process.kill()
                self._pool.remove(worker)
        return self._status

    def _step(self) -> None:
        if not self._ending:
            self._pool.start_due()
        self._watch()
        reporting = self._wait()
        while self._signals:
            self._on_signal(self._signals.pop(0))
        for worker in reporting:
            self._on_message(worker)
        self._acceptor.deal(self._pool.living)
        if time.monotonic() >= self._stop_at:
            self._stop()

    def _watch(self) -> None:
        """Time in which this process could not run does not count against a worker, which may have fared no better."""
        now = time.monotonic()
        for worker in self._pool.living:
            worker.watch(min(now - self._watched_at, 2 * TICK_SECONDS))
        self._watched_at = now

    def _wait(self) -> list[WorkerProcess]:
        """Until a connection, a message or the next tick comes. Returns the workers that have a message."""
        workers, acceptor = self._pool.living, self._acceptor
        listeners = [acceptor.listener] if acceptor.listening and not acceptor.waiting else []
        seconds = min(RETRY_SECONDS if acceptor.waiting else TICK_SECONDS, self._stop_at - time.monotonic())
        ready = wait([*listeners, *(worker.reports for worker in workers)], seconds)
        return [worker for worker in workers if worker.reports in ready]

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGHUP:
            self._pool.send_signal(number)
        elif not self._pool.started:
            self._status = INTERRUPTED if number == signal.SIGINT else 0
            self._stop()
        elif number == signal.SIGINT and self._kill_at < math.inf:
            self._kill_at = 0  # a second Ctrl-C abandons the requests that are not yet answered
        elif number == signal.SIGINT:
            self._stop()
        elif not self._ending:
            self._drain()

    def _on_message(self, worker: WorkerProcess) -> None:
        earlier = worker.report
        if not worker.read_message():
            self._on_exit(worker, self._pool.remove(worker))
        elif worker.report is not earlier and not (self._ending or worker.stopping):
            self._pool.on_report(worker, is_new=earlier is None)
        if self._pool.started and not self._ending:
            self._open()

    def _open(self) -> None:
        """Not before all have started, or the first worker would get every long-lived connection."""
        was_listening = self._acceptor.listening
        self._acceptor.listen()
        for worker in self._pool.living:
            worker.open_grpc()
        if not was_listening:
            description = next(each.report.description for each in self._pool.living if each.report)
            log_ready(self._acceptor.listener, **description, workers=self._pool.count)

    def _on_exit(self, worker: WorkerProcess, status: int) -> None:
        if status == DEVICE_FAULT:
            log("a worker's GPU failed: stopping the others, so that the service is restarted", "critical")
            self._status = DEVICE_FAULT
            self._stop()
        elif not self._ending:
            self._pool.replace(worker, status)

    def _drain(self) -> None:
        self._ending = True
        self._stop_at = time.monotonic() + self._settings.drain_seconds
        if not self._settings.drain_seconds:  # first, so that the workers still take the connections that are waiting
            self._stop()
            log("draining", seconds=0)
        else:
            self._pool.send_signal(signal.SIGTERM)

    def _stop(self) -> None:
        self._ending, self._stop_at = True, math.inf
        self._kill_at = min(self._kill_at, time.monotonic() + grace_seconds(self._settings) + FLUSH_SECONDS)
        self._acceptor.deal(self._pool.living, BACKLOG)
        self._acceptor.close()
        for worker in self._pool.living:
            worker.stop()


class _Acceptor:
    """Accepts connections and deals them to the workers in turn.

    Left to race for one socket, the quickest worker would take most of a load balancer's long-lived connections.
    """

    def __init__(self, listener: socket.socket, placeholder: Placeholder) -> None:
        self.listener, self.listening, self._placeholder = listener, False, placeholder
        self.waiting: socket.socket | None = None  # accepted, but no worker could take it yet
        self._turn = 0

    def listen(self) -> None:
        self._placeholder.close()
        self.listener.setblocking(False)
        self.listening = True

    def deal(self, workers: Sequence[WorkerProcess], limit: int = ACCEPTS_AT_ONCE) -> None:
        for _ in range(limit if self.listening else 0):
            try:
                self.waiting = self.waiting or self.listener.accept()[0]
            except OSError:  # nobody is there, or the caller has already left
                return
            if not self._hand_over(self.waiting, workers):
                return
            self.waiting.close()
            self.waiting = None

    def close(self) -> None:
        self.listening = False
        self.listener.close()
        if self.waiting:
            self.waiting.close()
            self.waiting = None

    def _hand_over(self, connection: socket.socket, workers: Sequence[WorkerProcess]) -> bool:
        for _ in workers:
            self._turn += 1
            if workers[self._turn % len(workers)].hand_over(connection):
                return True
        return False
