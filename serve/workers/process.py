"""One worker as the supervisor sees it: what it has reported, and whether it still shows signs of life."""

import multiprocessing
import os
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress

from bplat.serve.monitoring.logs import log
from bplat.serve.scheduling import watchdog
from bplat.serve.workers.worker import CONNECTION, OPEN_GRPC, Notice, WorkerPlan, WorkerReport, run_worker

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
LATE_SECONDS = 2  # a worker that has been silent this long gets no new connections


class WorkerProcess:
    """It is forked, so that it starts quickly and shares the limits' counters."""

    def __init__(self, plan: WorkerPlan, inherited: list[Callable[[], None]]) -> None:
        self.index = plan.index
        self.report: WorkerReport | None = None  # None until it is ready
        self.failure: Exception | None = None  # why it did not start
        self.loading, self.stopping = True, False
        self._silent_seconds, self._killed, self._grpc_is_open = 0.0, False, False
        self._channel, channel = socket.socketpair()
        self._channel.setblocking(False)
        self.reports, reports = multiprocessing.Pipe(duplex=False)

        def run() -> None:
            for close in (*inherited, self.close):  # the fork copied the supervisor's sockets and pipes
                close()
            sys.exit(run_worker(plan, channel, reports))

        self.process = multiprocessing.get_context("fork").Process(target=run)
        signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)  # or the supervisor's handlers could run in the worker
        try:
            self.process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
            channel.close()
            reports.close()

    def read_message(self) -> bool:
        """False if there are no more: the worker has ended."""
        try:
            message = self.reports.recv()
        except (EOFError, OSError):
            return False
        self._silent_seconds = 0
        if isinstance(message, WorkerReport):
            self.report, self.loading = message, False
        elif isinstance(message, Exception):
            self.failure = message
        elif message is Notice.RELOADING:
            self.loading = True
        return True

    def watch(self, seconds: float) -> None:
        """Count so many more seconds of silence, and kill it if it is frozen."""
        self._silent_seconds += seconds
        if self._silent_seconds > LATE_SECONDS and self.loading and not self._is_suspended():
            # A load may take any time, inside a library that lets no other thread run.
            self._silent_seconds = LATE_SECONDS
        if self._silent_seconds >= watchdog.FROZEN_SECONDS and not self._killed:
            log("a worker is frozen: killing it", "error", worker=self.index, pid=self.process.pid)
            self._killed = self.stopping = True
            self.process.kill()

    def differences(self, other: WorkerReport) -> set[str]:
        """The names of the models for which it serves another file."""
        assert self.report
        return {name for name, artifact in self.report.artifacts.items() if artifact != other.artifacts[name]}

    def hand_over(self, connection: socket.socket) -> bool:
        """False if the worker is not ready, is stopping, is silent, or is far behind."""
        if self.report is None or self._silent_seconds >= LATE_SECONDS:
            return False
        try:
            return socket.send_fds(self._channel, [CONNECTION], [connection.fileno()]) > 0
        except OSError:
            return False

    def open_grpc(self) -> None:
        """Let it take gRPC connections, if it is ready. It listens for those itself."""
        if self.report and not self._grpc_is_open:
            self._grpc_is_open = True
            with suppress(OSError):  # it has ended
                self._channel.send(OPEN_GRPC)

    def send_signal(self, number: int) -> None:
        if self.process.pid and self.process.is_alive():
            os.kill(self.process.pid, number)

    def stop(self) -> None:
        """It answers the requests that it has, and exits."""
        self.stopping = True
        self._channel.close()
        if self.report is None:
            self.process.kill()

    def close(self) -> None:
        self._channel.close()
        self.reports.close()

    def _is_suspended(self) -> bool:
        """As by SIGSTOP. On macOS, Python can tell only from version 3.13."""
        assert self.process.pid
        if not (hasattr(os, "waitid") and self.process.is_alive()):
            return False
        return os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
