"""Counters that add up over worker processes, so that a limit holds for the whole service."""

import mmap


class SharedCounter:
    """Made before the workers are forked. Each worker writes only its own cell.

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
