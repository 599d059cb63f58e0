"""The limits that hold for the whole service, however many workers it has."""

import mmap
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from bplat.serve.errors import FULL, Refusal
from bplat.serve.settings import MIB, Settings

POLL_SECONDS = 0.002


class Limits:
    def __init__(self, settings: Settings, workers: int = 1, lock_file: int | None = None) -> None:
        self.images = Quota(settings.max_pending_images, len(settings.models), workers)
        self.bytes = Quota(settings.max_pending_mib * MIB, len(settings.models), workers)
        self.decoding = Budget(settings.decode_mib * MIB, workers, lock_file)

    def forget(self, worker: int) -> None:
        """Free whatever a dead worker held."""
        by_model = *self.images.used_by_model, *self.bytes.used_by_model
        for counter in (self.images.used, self.bytes.used, self.decoding.used, *by_model):
            counter.forget(worker)


class Quota:
    """A bound on what is admitted and not yet answered. Half of it is reserved for the models, in equal parts.

    Amounts are added first and checked afterwards, so two workers can never both take the last place.
    Used only from the event loop.
    """

    def __init__(self, limit: int, models: int, workers: int) -> None:
        self._limit, self._reserved = limit, limit // (2 * models)
        self.used = SharedCounter(workers)
        self.used_by_model = [SharedCounter(workers) for _ in range(models)]

    def check(self, coming: int = 0) -> None:
        if self.used.total + coming > self._limit:
            raise Refusal(429, FULL)

    def check_model(self, model: int, amount: int) -> None:
        """Refuse an `amount`, already added, that reaches into what is reserved for the other models."""
        used = [counter.total for counter in self.used_by_model]
        if used[model] <= max(amount, self._reserved):  # a model's only request may be as large as the whole limit
            return
        if sum(max(each, self._reserved) for each in used) > self._limit:
            raise Refusal(429, "this model's queue is full: try again shortly")


class Budget:
    """The memory that all decodes share. Takers wait their turn, so small ones cannot starve a large one.

    The taker whose turn it is counts its bytes while it waits. The budget then looks full to everyone who comes later.
    """

    def __init__(self, limit: int, workers: int = 1, lock_file: int | None = None) -> None:
        """With several workers, `lock_file` is a file descriptor that they all inherit."""
        self.limit, self.used = limit, SharedCounter(workers)
        self._counting, self._thread_turn, self._lock_file = threading.Lock(), threading.Lock(), lock_file

    def try_take(self, amount: int) -> bool:
        with self._counting:
            self.used.add(amount)
            if self.used.total <= self.limit:
                return True
            self.used.add(-amount)
            return False

    def give_back(self, amount: int) -> None:
        with self._counting:
            self.used.add(-amount)

    def take(self, amount: int) -> None:
        """Blocks until the bytes are free."""
        if self.try_take(amount):
            return
        with self._thread_turn, self._worker_turn():
            with self._counting:
                self.used.add(amount)
            while self.used.total > self.limit:
                time.sleep(POLL_SECONDS)

    @contextmanager
    def holding(self, amount: int) -> Iterator[None]:
        """For work that cannot be refused: it takes the whole budget at most."""
        amount = min(amount, self.limit)
        self.take(amount)
        try:
            yield
        finally:
            self.give_back(amount)

    @contextmanager
    def _worker_turn(self) -> Iterator[None]:
        """A file lock, which the system releases if its holder dies."""
        if self._lock_file is None:
            yield
            return
        os.lockf(self._lock_file, os.F_LOCK, 0)
        try:
            yield
        finally:
            os.lockf(self._lock_file, os.F_ULOCK, 0)


class SharedCounter:
    """A count that adds up over the workers. It is made before they are forked, and each writes only its own cell.

    So there is no lock for a dying worker to leave held, and what it had counted can be taken off again.
    """

    worker = 0  # which cell is this process's; a worker sets it as it starts

    def __init__(self, workers: int) -> None:
        self._cells = memoryview(mmap.mmap(-1, 8 * workers)).cast("q")

    @property
    def total(self) -> int:
        return sum(self._cells)

    def add(self, amount: int) -> None:
        """Threads of one process must take turns at this."""
        self._cells[SharedCounter.worker] += amount

    def forget(self, worker: int) -> None:
        self._cells[worker] = 0
