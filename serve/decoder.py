"""Decoding and parsing off the event loop, within one memory budget."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from PIL import Image

from bplat.errors import ImageTooLargeError
from bplat.images.decode import as_seen, memory_needed, open_image
from bplat.images.fit import Box, field_of_view, fit
from bplat.runtime.backend import Pixels
from bplat.serve.batcher import Batcher
from bplat.serve.budget import Budget
from bplat.serve.errors import SlowDecodeError
from bplat.serve.served_model import Input, ServedModel, pixels_or_error
from bplat.serve.settings import MIB
from bplat.serve.threads import run_in

T = TypeVar("T")

# A decode is quick if it is small in all three ways. A file's size alone says nothing of its cost.
QUICK_FILE_BYTES = 2**18
QUICK_PIXELS = 2_500_000
QUICK_MEMORY = 4 * MIB
QUICK_BATCH = 16

SMALL_BODY = 2**18  # parsing this much takes a few milliseconds at worst, so the event loop does it
PARSING_MEMORY = 8  # times the body's size, at most: as text, a byte can become four


@dataclass(frozen=True)
class Decoded:
    pixels: Pixels
    view: Box  # what the pixels cover of the upright image


class Decoder:
    def __init__(self, budget: Budget, max_pixels: int, threads: int) -> None:
        self._budget, self._max_pixels = budget, max_pixels
        self._pool = ThreadPoolExecutor(max(2, threads), "decode")
        # Quick decodes have threads of their own, so they never wait behind slow ones, and are handed over in batches.
        self.quick = Batcher[Input, Pixels](
            lambda calls: [pixels_or_error(call) for call in calls], threads, QUICK_BATCH
        )

    async def off_loop(self, work: Callable[[], T]) -> T:
        return await run_in(self._pool, work)

    async def parse(self, parser: Callable[[bytes], T], body: bytes) -> T:
        if len(body) <= SMALL_BODY:
            return parser(body)

        def within_budget() -> T:
            needed = min(PARSING_MEMORY * len(body), self._budget.limit)
            self._budget.take(needed)
            try:
                return parser(body)
            finally:
                self._budget.give_back(needed)

        return await self.off_loop(within_budget)

    async def decode(self, data: bytes, model: ServedModel) -> Decoded:
        return await self.render(data, model.card.size, partial(_to_input, model), model)

    async def render(self, data: bytes, size: int, finish: Callable[[Image.Image], T], model: ServedModel) -> T:
        """`finish` gets the upright RGB image, reduced as far as leaves the shorter side at least twice `size`."""
        abandoned = threading.Event()

        def work() -> T:
            start = time.perf_counter()
            image, needed = self._open(data, size)
            self._budget.take(needed)
            try:
                if abandoned.is_set():
                    raise CancelledError
                result = finish(as_seen(image, size))
            finally:
                self._close(image, needed)
            model.metrics.decode.observe(time.perf_counter() - start)
            return result

        try:
            return await self.off_loop(work)
        finally:
            abandoned.set()

    def decode_quickly(self, data: bytes, model: ServedModel) -> Pixels:
        """Decode in the calling thread, which others are waiting for, or raise SlowDecodeError."""
        start, card = time.perf_counter(), model.card
        image, needed = self._open(data, card.size)
        if needed > QUICK_MEMORY or image.info["stored_pixels"] > QUICK_PIXELS or not self._budget.try_take(needed):
            image.close()
            raise SlowDecodeError
        try:
            pixels = fit(as_seen(image, card.size), card.size, card.resize)
        finally:
            self._close(image, needed)
        model.metrics.decode.observe(time.perf_counter() - start)
        return pixels

    def _open(self, data: bytes, size: int) -> tuple[Image.Image, int]:
        """The image with only its header read, and the memory that decoding it takes."""
        image = open_image(data, size, self._max_pixels)
        needed, limit = memory_needed(image), self._budget.limit
        if needed > limit:
            image.close()
            raise ImageTooLargeError(
                f"decoding the image takes {needed // MIB} MiB, past the budget of {limit // MIB} MiB"
            )
        return image, needed

    def _close(self, image: Image.Image, needed: int) -> None:
        image.close()  # its memory must go before its share of the budget does
        self._budget.give_back(needed)


def _to_input(model: ServedModel, seen: Image.Image) -> Decoded:
    card = model.card
    return Decoded(fit(seen, card.size, card.resize), field_of_view(*seen.size, card.resize))
