"""A request's life, with a real service and no HTTP."""

import asyncio
import time
from contextlib import AsyncExitStack

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bplat.serve.errors import Refusal
from bplat.serve.request import admit
from bplat.serve.scheduling.limits import Limits
from bplat.serve.service import Service
from bplat.serve.settings import ModelSource, Settings

SECONDS = 0.3


def start(**limits):
    models = tuple(ModelSource(name=name) for name in "abc")
    chosen = Settings(models, backend="onnxruntime", device="cpu", threads=1, max_pending_images=60, **limits)
    return Service(chosen, Limits(chosen, workers=16))


@pytest.fixture(scope="module")
def service():
    return start()


@pytest.fixture(scope="module")
def impatient():
    return start(upload_seconds=SECONDS, deadline_seconds=SECONDS)


def held(service):
    quotas = service.limits.images, service.limits.bytes
    return [counter.total for quota in quotas for counter in (quota.used, *quota.used_by_model)]


def admitted(service, requests):
    """Whether each (model, images) gets in, while those before it are still there."""

    async def scenario():
        outcomes = []
        async with AsyncExitStack() as staying:
            for model, images in requests:
                try:
                    async with AsyncExitStack() as entering:
                        pending = await entering.enter_async_context(admit(service, 0))
                        pending.use_model(model)
                        pending.charge_model(images)
                        staying.push_async_exit(entering.pop_all())
                    outcomes.append(True)
                except Refusal as refusal:
                    assert refusal.status == 429
                    outcomes.append(False)
            assert service.limits.images.used.total <= 60
        return outcomes

    outcomes = asyncio.run(scenario())
    assert not any(held(service))
    return outcomes


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.sampled_from("ab"), st.integers(1, 8)), max_size=80))
def test_busy_models_leave_room_for_an_idle_one_and_the_total_holds(service, requests):
    assert all(admitted(service, requests + [("c", 1)] * 10)[-10:])


def test_a_request_as_large_as_the_limit_gets_in_however_many_workers_and_models_there_are(service):
    assert admitted(service, [("a", 61), ("a", 60), ("a", 1)]) == [False, True, False]


async def for_ever():
    await asyncio.Event().wait()


async def at_once():
    pass


@pytest.mark.parametrize(
    ("patient", "caller_leaves", "model", "error"),
    [
        (False, None, "a", "upload took longer"),
        (False, for_ever, "a", "within the deadline"),
        (True, at_once, "a", "caller has left"),
        (True, for_ever, "absent", "no such model"),
    ],
)
def test_however_a_request_ends_it_says_why_and_holds_nothing(service, impatient, patient, caller_leaves, model, error):
    async def scenario():
        with pytest.raises(Refusal, match=error):
            async with admit(chosen, 10) as pending:
                pending.take_bytes(10)
                if caller_leaves:
                    pending.uploaded(caller_leaves)
                pending.use_model(model)
                pending.charge_model(3)
                assert held(chosen) == [3, 3, 0, 0, 10, 10, 0, 0]
                await for_ever()
        await asyncio.sleep(0)
        assert asyncio.all_tasks() == {asyncio.current_task()}

    chosen = service if patient else impatient
    asyncio.run(scenario())
    assert not any(held(chosen))


def test_a_reply_that_has_begun_outlasts_the_deadline_and_its_caller(impatient):
    async def scenario():
        async with admit(impatient, 0) as pending:
            pending.uploaded(at_once)
            pending.replying()
            return await asyncio.sleep(1.5 * SECONDS, "sent")

    assert asyncio.run(scenario()) == "sent"


def test_charging_a_model_again_counts_nothing_twice(service):
    async def scenario():
        async with admit(service, 0) as pending:
            pending.take_bytes(10)
            pending.use_model("b")
            pending.charge_model(1)
            pending.charge_model(4)
            return held(service)

    assert asyncio.run(scenario()) == [4, 0, 4, 0, 10, 0, 10, 0]


def test_the_deadline_runs_from_the_end_of_a_slow_upload():
    async def scenario():
        with pytest.raises(Refusal, match="within the deadline"):
            async with admit(start(upload_seconds=60, deadline_seconds=SECONDS), 0) as pending:
                await asyncio.sleep(1.5 * SECONDS)
                pending.uploaded(for_ever)
                await for_ever()
        assert pending.deadline - 0.01 < time.monotonic() < pending.deadline + 30

    asyncio.run(scenario())


def test_a_cancellation_from_outside_stays_one(service):
    async def scenario():
        async with admit(service, 0):
            asyncio.current_task().cancel()
            await for_ever()

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(scenario())
    assert not any(held(service))
