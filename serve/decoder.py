"""Decoding off the event loop, within one memory budget."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from bplat.card import Card
from bplat.errors import ImageTooLargeError
from bplat.images.decode import as_seen, memory_needed, open_image
from bplat.images.fit import Box, field_of_view, fit
from bplat.runtime.backend import Pixels
from bplat.serve.metrics import Metrics
from bplat.serve.settings import MIB, Settings

T = TypeVar("T")


class Budget:
    """Bytes shared between threads. Takers wait their turn, so small ones cannot starve a large one."""

    def __init__(self, total: int) -> None:
        self._free = total
        self._turn, self._released = threading.Lock(), threading.Condition()

    @contextmanager
    def holding(self, amount: int) -> Iterator[None]:
        with self._turn, self._released:
            self._released.wait_for(lambda: self._free >= amount)
            self._free -= amount
        try:
            yield
        finally:
            with self._released:
                self._free += amount
                self._released.notify()


@dataclass(frozen=True)
class Decoded:
    pixels: Pixels
    view: Box  # what the pixels cover of the upright image


class Decoder:
    def __init__(self, settings: Settings, threads: int, metrics: Metrics) -> None:
        self._settings, self._metrics = settings, metrics
        self._budget = Budget(settings.decode_mib * MIB)
        self._pool = ThreadPoolExecutor(threads, "decode")
        # Work waits here and not in the pool's queue, which would keep the bytes of callers who have gone.
        self._slots = asyncio.Semaphore(4 * threads)

    async def off_loop(self, work: Callable[[], T]) -> T:
        async with self._slots:
            return await asyncio.get_running_loop().run_in_executor(self._pool, work)

    async def decode(self, data: bytes, card: Card) -> Decoded:
        abandoned = threading.Event()
        try:
            return await self.off_loop(lambda: self.decode_here(data, card, abandoned))
        finally:
            abandoned.set()

    def decode_here(self, data: bytes, card: Card, abandoned: threading.Event | None = None) -> Decoded:
        """Blocks, so it is for a worker thread."""
        start, limit = time.perf_counter(), self._settings.decode_mib
        image = open_image(data, card.size, round(self._settings.max_megapixels * 1e6))
        needed = memory_needed(image)
        if needed > limit * MIB:
            raise ImageTooLargeError(f"decoding the image takes {needed // MIB} MiB, past the budget of {limit} MiB")
        with self._budget.holding(needed):
            if abandoned and abandoned.is_set():
                raise CancelledError
            try:
                seen = as_seen(image, card.size)
                decoded = Decoded(fit(seen, card.size, card.resize), field_of_view(*seen.size, card.resize))
            finally:
                image.close()  # its memory must go before its share of the budget does
        self._metrics.stage("decode", time.perf_counter() - start)
        return decoded
