"""Gathers waiting work into batches. It never waits for one to fill, and knows nothing of tensors."""

import asyncio
import math
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any, Generic, TypeVar

from bplat.serve.monitoring.metrics import ModelMetrics
from bplat.serve.scheduling.watchdog import watched

T = TypeVar("T")
R = TypeVar("R")

BATCH_SECONDS = 0.1  # a batch that takes longer than this gains no throughput, and delays all its members
FROZEN_FACTOR = 20  # a batch that takes this many times as long as expected is taken never to end
FUNCTION_SECONDS = 0.001  # the first guess for one of the functions that `Threads` runs
LONGEST_FUNCTION_SECONDS = 300  # they differ too much to be judged by their median, and some wait for memory


@dataclass(slots=True, eq=False)
class _Job(Generic[T, R]):
    item: T
    answer: asyncio.Future[R]
    deadline: float
    since: float


class Batcher(Generic[T, R]):
    """Runs up to `threads` batches at once. Used only from the event loop.

    An exception among `run_batch`'s results fails that item alone. `seconds_each` is what an item is expected to take,
    until some have been timed.
    """

    def __init__(
        self,
        run_batch: Callable[[list[T]], Sequence[R | Exception]],
        threads: int,
        max_batch: int,
        seconds_each: float,
        metrics: ModelMetrics | None = None,
    ) -> None:
        self._run_batch, self._threads, self._max_batch, self._metrics = run_batch, threads, max_batch, metrics
        self._pool = ThreadPoolExecutor(threads, "batch")
        self._queue: OrderedDict[_Job[T, R], None] = OrderedDict()  # a queue that can be left at any place
        self._running = 0
        self._first_guess = self._seconds_each = seconds_each
        # The latest batches' seconds an item, whose median is what the next is expected to take. If the process is
        # suspended, each thread's batch seems to take all that time, and the others must outnumber those.
        window = 2 * threads + 3
        self._timings = deque([seconds_each] * window, window)

    async def run(self, items: Sequence[T], deadline: float) -> list[R]:
        """`deadline` is on time.monotonic's clock. If the caller is cancelled, its items leave the queue at once."""
        loop, now = asyncio.get_running_loop(), time.monotonic()
        jobs: list[_Job[T, R]] = [_Job(item, loop.create_future(), deadline, now) for item in items]
        self._queue.update(dict.fromkeys(jobs))
        self._count_waiting(len(jobs))
        if len(self._queue) == len(jobs):  # otherwise a dispatch is due already, or every thread is busy
            loop.call_soon(self._dispatch)  # not at once, so that requests which woke together share a batch
        try:
            return [await job.answer for job in jobs]
        except BaseException:
            while jobs:  # emptied, since the exception's traceback keeps this list
                self._withdraw(jobs.pop())
            raise

    def close(self) -> None:
        """Blocks until the running batches end."""
        self._pool.shutdown()

    def _count_waiting(self, change: int) -> None:
        if self._metrics:
            self._metrics.queue_depth.inc(change)

    def _withdraw(self, job: _Job[T, R]) -> None:
        if job in self._queue:
            del self._queue[job]
            self._count_waiting(-1)
        if not job.answer.cancel() and not job.answer.cancelled():
            job.answer.exception()  # one failure is reported for the request; asyncio would log the others

    def _dispatch(self) -> None:
        while self._queue and self._running < self._threads:
            if jobs := self._take():
                self._running += 1
                # Not run_in_executor, whose second future costs a turn of the event loop, twice for each image.
                call = self._pool.submit(self._timed, [job.item for job in jobs])
                call.add_done_callback(partial(self._tell_loop, asyncio.get_running_loop(), jobs))

    def _take(self) -> list[_Job[T, R]]:
        share = math.ceil(len(self._queue) / (self._threads - self._running))
        size = min(share, self._max_batch, max(1, int(BATCH_SECONDS / self._seconds_each)))
        now, waiting = time.monotonic(), len(self._queue)
        jobs: list[_Job[T, R]] = []
        while self._queue and len(jobs) < size:
            job, _ = self._queue.popitem(last=False)
            if job.answer.done():
                continue
            # Under overload the oldest job is always about to expire: starting it would waste the thread's whole turn.
            if job.deadline <= now + (1.5 * size * self._seconds_each if self._queue else 0):
                job.answer.set_exception(TimeoutError())
            else:
                jobs.append(job)
                if self._metrics:
                    self._metrics.queue.observe(now - job.since)
        self._count_waiting(len(self._queue) - waiting)
        return jobs

    def _timed(self, items: list[T]) -> tuple[Sequence[R | Exception], float]:
        start = time.perf_counter()
        results = watched(self._run_batch, items, self._allowed_seconds(len(items)))
        return results, time.perf_counter() - start

    def _allowed_seconds(self, items: int) -> float:
        """The median alone could mislead: a lone request to a CPU runs on every core, and a batch on one."""
        return FROZEN_FACTOR * items * max(self._seconds_each, self._first_guess)

    def _tell_loop(self, loop: asyncio.AbstractEventLoop, jobs: list[_Job[T, R]], call: Future[Any]) -> None:
        with suppress(RuntimeError):  # the loop is closed: the callers had left, and the service has stopped
            loop.call_soon_threadsafe(self._finish, jobs, call)

    def _finish(self, jobs: list[_Job[T, R]], call: Future[tuple[Sequence[R | Exception], float]]) -> None:
        self._running -= 1
        if error := call.exception():
            for job in jobs:
                if not job.answer.done():
                    job.answer.set_exception(error)
        else:
            results, seconds = call.result()
            self._timings.append(max(seconds, 1e-6) / len(jobs))
            self._seconds_each = median(self._timings)
            for job, result in zip(jobs, results, strict=True):
                if job.answer.done():
                    continue
                if isinstance(result, Exception):
                    job.answer.set_exception(result)
                else:
                    job.answer.set_result(result)
        self._dispatch()


class Threads(Batcher[Callable[[], Any], Any]):
    """Runs functions. A plain pool's queue would keep the work of a caller who has left, and all its data."""

    def __init__(self, threads: int, max_batch: int = 1) -> None:
        super().__init__(lambda calls: [call() for call in calls], threads, max_batch, FUNCTION_SECONDS)

    async def call(self, work: Callable[[], R]) -> R:
        (result,) = await self.run([work], math.inf)
        return result

    def _allowed_seconds(self, items: int) -> float:
        return LONGEST_FUNCTION_SECONDS
