"""The supervisor's handle on one worker."""

import multiprocessing
import os
import signal
import socket
import sys
from collections.abc import Callable

from bplat.serve.worker import WorkerPlan, WorkerReport, run_worker

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class WorkerProcess:
    """Forked, so that it starts quickly, and shares the limits' counters and the memory of what was imported."""

    def __init__(self, plan: WorkerPlan, close_inherited: Callable[[], None]) -> None:
        self.index = plan.index
        self.report: WorkerReport | None = None  # None until it is ready
        self.failure: Exception | None = None  # why it did not start
        self._connections, connections = socket.socketpair()
        self._connections.setblocking(False)
        self.reports, reports = multiprocessing.Pipe(duplex=False)

        def run() -> None:
            signal.set_wakeup_fd(-1)
            close_inherited()
            self.close()
            sys.exit(run_worker(plan, connections, reports))

        self.process = multiprocessing.get_context("fork").Process(target=run)
        signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)  # or the supervisor's handlers could run in the worker
        try:
            self.process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
            connections.close()
            reports.close()

    def read_report(self) -> bool:
        """False if there are no more: the worker has ended."""
        try:
            message = self.reports.recv()
        except (EOFError, OSError):
            return False
        if isinstance(message, WorkerReport):
            self.report = message
        else:
            self.failure = message
        return True

    def hand_over(self, connection: socket.socket) -> bool:
        """False if the worker is not ready, is stopping, or is far behind."""
        try:
            return self.report is not None and socket.send_fds(self._connections, [b"c"], [connection.fileno()]) > 0
        except OSError:
            return False

    def send_signal(self, number: int) -> None:
        if self.process.pid and self.process.is_alive():
            os.kill(self.process.pid, number)

    def stop(self) -> None:
        """It answers the requests that it has, and exits."""
        self._connections.close()
        if self.report is None:
            self.process.kill()

    def close(self) -> None:
        self._connections.close()
        self.reports.close()
