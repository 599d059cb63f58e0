"""The set of workers: starting them, keeping them on the same models, and replacing one that dies or freezes."""

import signal
import time
from collections.abc import Callable
from dataclasses import replace

from bplat.errors import BplatError
from bplat.machine import usable_cores
from bplat.serve.monitoring.logs import log
from bplat.serve.monitoring.metrics import Metrics
from bplat.serve.scheduling.limits import Limits
from bplat.serve.settings import Settings
from bplat.serve.workers.process import WorkerProcess
from bplat.serve.workers.worker import WorkerPlan, WorkerReport

LONGEST_RETRY_SECONDS = 30


class Pool:
    """The first starts alone: it builds any engine, finds any mistake once, and shows how many fit in memory."""

    def __init__(self, settings: Settings, count: int, limits: Limits, close_listener: Callable[[], None]) -> None:
        self.count, self.living = count, list[WorkerProcess]()
        self.started = False  # whether all that could start have been ready
        self._settings, self._close_listener = settings, close_listener
        self._limits, self._metrics = limits, Metrics(limits, workers=count)
        self._due = {0: 0.0}  # when to start each missing worker, on time.monotonic's clock
        self._first_is_ready = False
        self._retry_seconds = 1

    def start_due(self) -> None:
        for index in [index for index, due in self._due.items() if due <= time.monotonic()]:
            del self._due[index]
            threads = max(1, (self._settings.threads or usable_cores()) // self.count)
            settings = replace(self._settings, threads=threads)
            plan = WorkerPlan(index, settings, self._limits, self._metrics, first=not self._first_is_ready)
            self.living.append(WorkerProcess(plan, [self._close_listener, *(other.close for other in self.living)]))

    def send_signal(self, number: int) -> None:
        for worker in self.living:
            worker.send_signal(number)

    def on_report(self, worker: WorkerProcess, is_new: bool) -> None:
        """It has loaded its models, for the first time or again."""
        assert worker.report
        # Later workers take these names, backends and devices, so that none can quietly serve from the CPU.
        self._settings = replace(self._settings, models=worker.report.sources)
        if not self._first_is_ready:
            self._after_first(worker, worker.report)
        if is_new and self.started:
            self._retry_seconds = 1
            log("a worker is ready", worker=worker.index, pid=worker.process.pid)
        self._converge(worker, worker.report)
        self._note_if_all_are_ready()

    def remove(self, worker: WorkerProcess) -> int:
        """Clear up after one that has ended. Returns its exit status, which is negative for a signal."""
        worker.process.join()
        worker.close()
        self.living.remove(worker)
        self._limits.forget(worker.index)
        self._metrics.forget(worker.index)
        return worker.process.exitcode or 0

    def replace(self, worker: WorkerProcess, status: int) -> None:
        """Raises the cause if it never became ready, and the service cannot go on without it."""
        which = {"worker": worker.index, "pid": worker.process.pid, "status": status}
        if worker.report:
            log("a worker ended: starting another", "warning", **which)
            self._due[worker.index] = 0
            return
        cause = worker.failure or BplatError(f"a worker ended as it started, {_ending(status)}")
        if not self.started and self.living:  # as on a GPU in exclusive mode, or whose memory is full
            self.count -= 1
            log(f"a worker failed to start: going on with {self.count}", "warning", **which, cause=str(cause))
            self._note_if_all_are_ready()
            return
        if not any(each.report for each in self.living):
            raise cause
        log("a worker failed to start: trying again", "error", **which, cause=str(cause), seconds=self._retry_seconds)
        self._due[worker.index] = time.monotonic() + self._retry_seconds
        self._retry_seconds = min(2 * self._retry_seconds, LONGEST_RETRY_SECONDS)

    def _note_if_all_are_ready(self) -> None:
        self.started = self.started or sum(each.report is not None for each in self.living) == self.count

    def _after_first(self, worker: WorkerProcess, report: WorkerReport) -> None:
        self._first_is_ready = True
        if report.limit and report.limit.count < self.count:
            log(f"starting {report.limit.count} workers, not {self.count}: {report.limit.reason}")
            self.count = report.limit.count
            worker.process.kill()  # it starts again with its larger share of the cores
            self.remove(worker)
        self._due = dict.fromkeys(range(len(self.living), self.count), 0.0)

    def _converge(self, worker: WorkerProcess, report: WorkerReport) -> None:
        """Have all serve the same files. `worker` read them last, and one that is still reading will report later."""
        settled = [other for other in self.living if not (other.loading or other.stopping)]
        differing = [other for other in settled if other.differences(report)]
        if any(other.differences(report) & report.failed for other in differing):
            which = {"worker": worker.index, "pid": worker.process.pid}
            log("a worker could not reload, and differs from the others: replacing it", "warning", **which)
            worker.stop()
        elif differing:
            log("a model's file has changed since the other workers loaded it: reloading them to match", "warning")
            for other in differing:
                other.send_signal(signal.SIGHUP)


def _ending(status: int) -> str:
    return f"by signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"with status {status}"
