"""Counters and histograms in memory that the workers share, so that any of them can report for all.

prometheus_client's multiprocess mode would do, but it costs several times as much for each request, and depends on an
environment variable and on a folder that can fill up.
"""

import json
import math
import mmap
import threading
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray
from prometheus_client import Metric
from prometheus_client.utils import floatToGoString

CELLS = 20  # in a series: its sum, and then a histogram's buckets
NAME_BYTES = 2048  # of room for each series' name and labels, on average
SUFFIXES = {"counter": "_total", "gauge": "", "histogram": "_sum"}  # of the first cell's sample

Key = tuple[str, ...]  # a metric's name, and its labels' values


class Series:
    def __init__(self, cells: "memoryview[float]", buckets: Sequence[float], lock: "threading.RLock") -> None:
        self._cells, self._buckets, self._lock = cells, buckets, lock

    def inc(self, amount: float = 1) -> None:
        with self._lock:
            self._cells[0] += amount

    def observe(self, value: float) -> None:
        bucket = 1 + bisect_left(self._buckets, value)
        with self._lock:
            self._cells[0] += value
            self._cells[bucket] += 1


class SeriesStore:
    """One process's series. Only it writes here, so there is no lock for a dying worker to leave held.

    Line n of the names belongs to row n of the cells. Memory that is never written takes no room.
    """

    def __init__(self, capacity: int) -> None:
        self._names = mmap.mmap(-1, capacity * NAME_BYTES)
        memory = mmap.mmap(-1, capacity * CELLS * 8)
        self._cells = memoryview(memory).cast("d")  # quicker than an array, one cell at a time
        self._array = np.frombuffer(memory).reshape(capacity, CELLS)
        self._lock = threading.RLock()
        self._rows: dict[Key, int] = {}
        self._end = 0  # of the last whole line

    def take_over(self) -> None:
        """A worker goes on from the counts of the one that it replaces, so that no counter falls."""
        lines = self._lines()
        self._rows = {_parse(name): row for row, name in enumerate(lines)}
        self._end = sum(len(line) + 1 for line in lines)

    def series(self, key: Key, buckets: Sequence[float]) -> Series:
        with self._lock:
            if key not in self._rows:
                self._append(key)
            start = self._rows[key] * CELLS
            return Series(self._cells[start : start + CELLS], buckets, self._lock)

    def rows(self) -> Iterator[tuple[bytes, NDArray[np.float64]]]:
        return zip(self._lines(), self._array, strict=False)

    def zero(self, metric: str) -> None:
        for name, cells in self.rows():
            if _parse(name)[0] == metric:
                cells[:] = 0

    def _append(self, key: Key) -> None:
        name = json.dumps(key).encode()
        end = self._end + len(name)
        self._names[self._end : end] = name
        self._names[end] = ord("\n")  # last, since readers pass over a line that has no end
        self._rows[key], self._end = len(self._rows), end + 1

    def _lines(self) -> list[bytes]:
        return self._names[: self._names.find(b"\0")].split(b"\n")[:-1]


class Family:
    """A metric, whose `labels(...)` gives the series with those values. `kind` is counter, gauge or histogram."""

    def __init__(
        self, store: SeriesStore, kind: str, name: str, help: str, label_names: Sequence[str], buckets: Sequence[float]
    ) -> None:
        assert len(buckets) + 2 <= CELLS
        self.kind, self.name, self.help, self._label_names, self._buckets = kind, name, help, label_names, buckets
        self.count_in(store)

    def count_in(self, store: SeriesStore) -> None:
        @cache
        def labels(*values: object) -> Series:
            return store.series((self.name, *map(str, values)), self._buckets)

        self.labels = labels

    def add_samples(self, metric: Metric, values: Sequence[str], cells: NDArray[np.float64]) -> None:
        labels = dict(zip(self._label_names, values, strict=True))
        if self.kind == "histogram":
            counts = cells[1:].cumsum()
            for bound, count in zip([*self._buckets, math.inf], counts, strict=False):
                metric.add_sample(f"{self.name}_bucket", labels | {"le": floatToGoString(bound)}, count)
            metric.add_sample(f"{self.name}_count", labels, counts[-1])
        metric.add_sample(self.name + SUFFIXES[self.kind], labels, cells[0])


def add_up(stores: Sequence[SeriesStore]) -> dict[Key, NDArray[np.float64]]:
    totals: dict[bytes, NDArray[np.float64]] = {}
    for store in stores:
        for name, cells in store.rows():
            totals[name] = totals.get(name, 0) + cells
    return {_parse(name): cells for name, cells in totals.items()}


def _parse(name: bytes) -> Key:
    return tuple(json.loads(name))
