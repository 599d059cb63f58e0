"""Writing that must never hold up a request, because whatever is written to may be slow or stuck."""

import threading
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import Generic, TypeVar

T = TypeVar("T")

GATHER_SECONDS = 0.05  # between two writes, so that under load each takes many items
FLUSH_SECONDS = 1


class Backlog(Generic[T]):
    """Items wait here for a thread that writes them in batches. `write` must not raise.

    The thread starts with the first item, and does not keep the process from ending.
    """

    def __init__(self, write: Callable[[list[T]], None], limit: int) -> None:
        self._write, self._limit = write, limit
        self._queue = SimpleQueue[tuple[T, int]]()
        self._size, self._started = 0, False
        self._lock = threading.RLock()  # a signal's handler or a finalizer may log in the middle of `put`

    def put(self, item: T, size: int = 1) -> bool:
        """False if what is already waiting has reached the limit."""
        with self._lock:
            if self._size >= self._limit:
                return False
            self._size += size
            self._queue.put((item, size))
            if not self._started:
                self._started = True
                threading.Thread(target=self._run, name="backlog", daemon=True).start()
        return True

    def flush(self, seconds: float = FLUSH_SECONDS) -> bool:
        """Wait until all is written. False if that takes too long."""
        deadline = time.monotonic() + seconds
        while self._size and time.monotonic() < deadline:
            time.sleep(0.002)
        return not self._size

    def _run(self) -> None:
        while True:
            self._write_what_waits()
            time.sleep(GATHER_SECONDS)

    def _write_what_waits(self) -> None:
        waiting = [self._queue.get()]
        waiting += [self._queue.get() for _ in range(self._queue.qsize())]
        self._write([item for item, _ in waiting])
        with self._lock:
            self._size -= sum(size for _, size in waiting)
