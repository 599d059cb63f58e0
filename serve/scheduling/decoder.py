"""Decoding and parsing off the event loop, within one memory budget.

A cheap image is decoded by the quick threads, which take their work in batches: a hand-over between threads costs a
large share of such a decode. Any other is left to the slow threads, so that it never holds up a cheap one.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

from PIL import Image

from bplat.errors import ImageError, ImageTooLargeError
from bplat.images.decode import as_seen, open_image
from bplat.images.fit import kernel
from bplat.images.formats import accepted_formats
from bplat.images.header import header_of
from bplat.images.memory import memory_needed
from bplat.serve.monitoring.series import Series
from bplat.serve.scheduling.batcher import Threads
from bplat.serve.scheduling.limits import Budget
from bplat.serve.settings import MIB

T = TypeVar("T")

# An image is cheap if it is small in all three ways. A file's size alone says nothing of its cost.
CHEAP_FILE_BYTES = 2**18
CHEAP_PIXELS = 2_500_000
CHEAP_MEMORY = 4 * MIB
QUICK_BATCH = 16

SMALL_BODY = 2**18  # parsing this much takes a few milliseconds at worst, so the event loop does it
PARSING_MEMORY = 8  # times the body's size, at most: as text, a byte can become four


@dataclass(frozen=True)
class Target(Generic[T]):
    """What to make of an image. `finish` gets it upright, in RGB, and reduced to no less than twice `size`."""

    size: int
    finish: Callable[[Image.Image], T]
    seconds: Series


@dataclass(slots=True)
class _File:
    data: bytes
    target: Target[Any]
    result: Any = None  # None until it is decoded, or found to be bad
    wanted: bool = True


class Decoder:
    def __init__(self, budget: Budget, max_pixels: int, threads: int) -> None:
        self._budget, self._max_pixels = budget, max_pixels
        self._quick_threads = Threads(threads, QUICK_BATCH)
        self.slow_threads = Threads(max(2, threads))
        # These load libraries, which takes descriptors that a busy server may lack.
        accepted_formats()
        kernel()

    async def decode(self, contents: Sequence[bytes], target: Target[T], deadline: float) -> list[T | ImageError]:
        """For each file's content, what `target` makes of it, or what is wrong with it."""
        files = [_File(data, target) for data in contents]
        try:
            small = [file for file in files if len(file.data) <= CHEAP_FILE_BYTES]
            await self._quick_threads.run([partial(self._attempt, file, quick=True) for file in small], deadline)
            if costly := [file for file in files if file.result is None]:
                await self.slow_threads.run([partial(self._attempt, file, quick=False) for file in costly], math.inf)
        finally:
            for file in files:
                file.wanted = False  # a thread may be waiting for the memory to decode it
        return [file.result for file in files]

    async def parse(self, parser: Callable[[bytes], T], body: bytes) -> T:
        if len(body) <= SMALL_BODY:
            return parser(body)

        def within_budget() -> T:
            with self._budget.holding(PARSING_MEMORY * len(body)):
                return parser(body)

        return await self.slow_threads.call(within_budget)

    def close(self) -> None:
        self._quick_threads.close()
        self.slow_threads.close()

    def _attempt(self, file: _File, quick: bool) -> Exception | None:
        try:
            self._decode(file, quick)
        except ImageError as error:
            file.result = type(error)(str(error))  # a fresh one, whose traceback keeps no image and no batch alive
        except Exception as error:
            return error  # it fails this request, and not the others in the thread's batch
        return None

    def _decode(self, file: _File, quick: bool) -> None:
        start, target, taken = time.perf_counter(), file.target, 0
        image = open_image(file.data, target.size, self._max_pixels)
        try:
            taken = self._take_memory(image, quick)
            if taken and file.wanted:
                file.result = target.finish(as_seen(image, target.size))
                target.seconds.observe(time.perf_counter() - start)
        finally:
            image.close()  # its memory must go before its share of the budget does
            self._budget.give_back(taken)

    def _take_memory(self, image: Image.Image, quick: bool) -> int:
        """Returns the bytes taken. A quick thread takes none for an image that is costly, or would have to wait."""
        needed, limit = memory_needed(image), self._budget.limit
        if needed > limit:
            raise ImageTooLargeError(
                f"decoding the image takes {needed // MIB} MiB, past the budget of {limit // MIB} MiB"
            )
        if quick:
            cheap = needed <= CHEAP_MEMORY and header_of(image).stored_pixels <= CHEAP_PIXELS
            return needed if cheap and self._budget.try_take(needed) else 0
        self._budget.take(needed)
        return needed
