"""The decoder and its memory budget alone, in one process and over several."""

import asyncio
import math
import subprocess
import sys
import threading

from PIL import Image

from bplat.errors import UnsupportedImageError
from bplat.serve.monitoring.series import SeriesStore
from bplat.serve.scheduling.decoder import Decoder, Target
from bplat.serve.scheduling.limits import Budget
from tests.images import encode
from tests.serve.process import until

BUDGET = 2**26
FOUR_WORKERS_COMPETE = """
import os, time
from bplat.serve.scheduling.limits import Budget, SharedCounter

with open("lock", "wb") as lock:
    budget, held = Budget(10, 4, lock.fileno()), SharedCounter(4)
    for worker, amount in enumerate([10, 6, 4, 1]):
        if not os.fork():
            SharedCounter.worker, most = worker, 0
            for _ in range(40):
                budget.take(amount)
                held.add(amount)
                time.sleep(0.001)
                most = max(most, held.total)
                held.add(-amount)
                budget.give_back(amount)
            os._exit(most)
    print(max(os.waitstatus_to_exitcode(os.wait()[1]) for _ in range(4)), budget.used.total)
"""


def png(side):
    return encode(Image.new("L", (side, side)))


def target(finish):
    return Target(32, finish, SeriesStore(1).series(("decode",), [1]))


def test_cheap_costly_and_bad_files_each_get_their_own_result_in_order():
    budget, files = Budget(BUDGET), [png(1600), png(8), b"text", png(9).ljust(2**19), bytes(2**19)]
    results = asyncio.run(Decoder(budget, 10**7, 1).decode(files, target(lambda image: image.width), math.inf))
    kinds = [result if isinstance(result, int) else type(result) for result in results]
    assert kinds == [64, 8, UnsupportedImageError, 9, UnsupportedImageError]
    assert budget.used.total == 0


def test_a_cheap_image_waits_for_memory_too_and_is_not_decoded_if_its_caller_has_left():
    async def scenario():
        budget.take(BUDGET)
        leaving = asyncio.create_task(decoder.decode([png(8)], noting, math.inf))
        await asyncio.to_thread(until, lambda: budget.used.total > BUDGET)
        leaving.cancel()
        await asyncio.wait([leaving])
        budget.give_back(BUDGET)
        await decoder.decode([png(9)], noting, math.inf)
        await asyncio.to_thread(decoder.slow_threads.close)

    def note(image):
        decoded.append(image.width)
        return image.width

    budget, decoded = Budget(BUDGET), []
    decoder, noting = Decoder(budget, 10**7, 1), target(note)
    asyncio.run(scenario())
    assert (decoded, budget.used.total) == ([9], 0)


def test_decodes_wait_their_turn_for_memory():
    budget, order = Budget(10), []

    def take(amount):
        budget.take(amount)
        order.append(amount)
        budget.give_back(amount)

    large, small = (threading.Thread(target=take, args=[amount]) for amount in (10, 1))
    budget.take(5)
    large.start()
    until(lambda: budget.used.total == 15)
    small.start()
    small.join(0.2)
    assert order == []
    budget.give_back(5)
    large.join(), small.join()
    assert order == [10, 1]


def test_workers_never_hold_more_than_the_budget_between_them_and_all_get_their_turn():
    output = subprocess.check_output([sys.executable, "-c", FOUR_WORKERS_COMPETE], text=True, timeout=60)
    assert output.split() == ["10", "0"]
