"""The memory that all decodes share, over threads and worker processes."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from bplat.serve.counters import SharedCounter

POLL_SECONDS = 0.002


class Budget:
    """Takers wait their turn, so small ones cannot starve a large one.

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
