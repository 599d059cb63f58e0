"""The batcher alone, on a clock that the tests move."""

import asyncio
import threading
import weakref
from types import SimpleNamespace

import pytest

from bplat.serve.monitoring.metrics import Metrics, ModelMetrics
from bplat.serve.scheduling import batcher
from bplat.serve.scheduling.limits import Limits
from bplat.serve.settings import Settings
from tests.serve.process import until

LATER = 10**6


class Rig:
    """Each item takes `seconds_each`, and gives itself back."""

    def __init__(self, monkeypatch, seconds_each, threads=1, max_batch=4, guess=None):
        self.now, self.seconds_each, self.batches, self.open = 0.0, seconds_each, [], threading.Event()
        clock = SimpleNamespace(monotonic=lambda: self.now, perf_counter=lambda: self.now)
        monkeypatch.setattr(batcher, "time", clock)
        metrics = ModelMetrics(Metrics(Limits(Settings())), "m")
        self.batcher = batcher.Batcher(self.run_batch, threads, max_batch, guess or seconds_each, metrics)

    def run_batch(self, items):
        self.batches.append(items)
        assert self.open.wait(30)
        self.now += self.seconds_each * len(items)
        if "crash" in items:
            raise RuntimeError
        return [ValueError() if item == "bad" else item for item in items]

    async def queue(self, items, seconds_left=None):
        """One request for each item. The first begins at once, and holds up the rest."""
        deadlines = [self.now + left for left in seconds_left or [LATER] * len(items)]
        tasks = []
        for item, end in zip(items, deadlines, strict=True):
            tasks.append(asyncio.create_task(self.batcher.run([item], end)))
            await asyncio.sleep(0)
            await asyncio.sleep(0)
        return tasks

    async def finish(self, tasks):
        self.open.set()
        results = await asyncio.gather(*tasks, return_exceptions=True)
        self.batcher.close()
        return [type(result) if isinstance(result, BaseException) else result[0] for result in results]

    def play(self, items, seconds_left=None):
        async def scenario():
            return await self.finish(await self.queue(items, seconds_left))

        return asyncio.run(scenario())


def test_a_lone_item_starts_at_once_and_those_that_wait_are_batched_in_order(monkeypatch):
    rig = Rig(monkeypatch, 0.001)
    assert rig.play(list(range(7))) == list(range(7))
    assert rig.batches == [[0], [1, 2, 3, 4], [5, 6]]


def test_requests_that_arrive_together_share_a_batch_from_the_first(monkeypatch):
    async def scenario():
        await rig.finish([asyncio.create_task(rig.batcher.run([item], 0.12)) for item in range(3)])

    rig = Rig(monkeypatch, 0.001)
    asyncio.run(scenario())
    assert rig.batches == [[0, 1, 2]]


def test_a_slow_models_batches_stay_short(monkeypatch):
    rig = Rig(monkeypatch, 0.04)
    rig.play(list(range(5)))
    assert rig.batches == [[0], [1, 2], [3, 4]]


def test_a_wrong_first_guess_gives_way_to_what_is_measured(monkeypatch):
    rig = Rig(monkeypatch, 0.001, guess=0.2)
    rig.play(list(range(30)))
    assert (len(rig.batches[1]), max(map(len, rig.batches))) == (1, 4)


@pytest.mark.parametrize("threads", [1, 2, 16])
def test_an_hours_pause_in_every_threads_batch_fails_no_later_request(monkeypatch, threads):
    async def scenario():
        suspended = await rig.queue(range(threads))
        await asyncio.to_thread(until, lambda: len(rig.batches) == threads)
        rig.now += 3600
        rig.open.set()
        await asyncio.gather(*suspended)
        assert await rig.batcher.run(range(64), rig.now + 30) == list(range(64))
        rig.batcher.close()

    rig = Rig(monkeypatch, 0.001, threads)
    asyncio.run(scenario())
    assert max(map(len, rig.batches)) == 4


def test_one_requests_items_are_split_between_the_idle_threads(monkeypatch):
    async def scenario():
        rig.open.set()
        assert await rig.batcher.run(range(6), LATER) == list(range(6))
        rig.batcher.close()

    rig = Rig(monkeypatch, 0.001, threads=2, max_batch=32)
    asyncio.run(scenario())
    assert sorted(rig.batches) == [[0, 1, 2], [3, 4, 5]]


def test_an_error_among_the_results_fails_one_item_and_a_raised_one_its_batch(monkeypatch):
    results = Rig(monkeypatch, 0.001, max_batch=2).play([0, "bad", 2, "crash", 4, 5])
    assert results == [0, ValueError, 2, RuntimeError, RuntimeError, 5]


@pytest.mark.parametrize(
    ("seconds_left", "outcome"),
    [
        ([9, 2.4, 9], [0, TimeoutError, 2]),
        ([9, 2.6, 9], [0, 1, 2]),
        ([9, 9, 2.1], [0, 1, 2]),
        ([9, 9, 1.9], [0, 1, TimeoutError]),
    ],
    ids=["shed while others wait", "enough time", "the last is tried", "the last has expired"],
)
def test_an_item_that_would_hardly_finish_in_time_gives_way_to_those_behind_it(monkeypatch, seconds_left, outcome):
    rig = Rig(monkeypatch, 1)
    assert rig.play([0, 1, 2], seconds_left) == outcome
    assert rig.batches == [[item] for item in outcome if item is not TimeoutError]


def test_the_item_of_a_caller_who_leaves_is_freed_at_once_and_never_run(monkeypatch):
    async def scenario():
        item = {"a body"}
        kept = weakref.ref(item)
        tasks = await rig.queue([0, item, 2])
        del item
        tasks.pop(1).cancel()
        await asyncio.sleep(0)
        await asyncio.sleep(0)
        assert kept() is None
        return await rig.finish(tasks)

    rig = Rig(monkeypatch, 0.001)
    assert asyncio.run(scenario()) == [0, 2]
    assert rig.batches == [[0], [2]]
