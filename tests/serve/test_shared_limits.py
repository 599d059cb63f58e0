"""Admission and the decode budget alone, in one process and over several."""

import subprocess
import sys
import threading

from hypothesis import given, settings
from hypothesis import strategies as st

from bplat.serve.admission import Admission, Ticket
from bplat.serve.budget import Budget
from bplat.serve.errors import Refusal
from tests.serve.process import until

FOUR_WORKERS_COMPETE = """
import os, time
from bplat.serve.budget import Budget
from bplat.serve.counters import SharedCounter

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


def admit(admission, model, images):
    ticket = Ticket(admission)
    try:
        ticket.assign(model, images)
    except Refusal:
        ticket.release()
        return None
    return ticket


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.sampled_from([0, 1]), st.integers(1, 8)), max_size=80))
def test_busy_models_leave_room_for_an_idle_one_and_the_total_holds(requests):
    admission = Admission(60, 1, models=3)
    tickets = [admit(admission, model, images) for model, images in requests]
    tickets += [admit(admission, 2, 1) for _ in range(10)]
    assert all(tickets[-10:])
    assert admission.images.used.total <= 60
    for ticket in filter(None, tickets):
        ticket.release()
    assert [counter.total for counter in (admission.images.used, *admission.images.used_by_model)] == [0] * 4


def test_a_request_as_large_as_the_limit_gets_in_however_many_workers_and_models_there_are():
    admission = Admission(60, 1, models=3, workers=16)
    assert admit(admission, 0, 61) is None
    assert admit(admission, 0, 60)
    assert admit(admission, 0, 1) is None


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
