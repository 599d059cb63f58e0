"""Finds a thread whose call will never return. Python cannot stop a thread, so the cure is a new process.

A call's age is counted in checks, and not read from a clock. So time in which the whole process could not run does not
count: a paused container, a starved machine, or a library that holds the interpreter's lock while a model loads.
"""

import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from bplat.serve.monitoring.logs import log

T = TypeVar("T")
R = TypeVar("R")

FROZEN_SECONDS = 20  # with no sign of life
RESTART_SECONDS = 10  # a call is given up this long before the deadline, so that a caller's retry finds a new worker


@dataclass(slots=True)
class _Call:
    allowed_seconds: float
    seconds: float = 0


_calls: dict[int, _Call] = {}  # by thread


def watched(function: Callable[[T], R], argument: T, allowed_seconds: float) -> R:
    """Call it. It is allowed longer if FROZEN_SECONDS or the requests' deadline is longer."""
    thread = threading.get_ident()
    _calls[thread] = _Call(allowed_seconds)
    try:
        return function(argument)
    finally:
        del _calls[thread]


def any_call_is_running() -> bool:
    return bool(_calls)


def check(interval: float, deadline_seconds: float) -> bool:
    """To be called once in each `interval`. False if a call is overdue, and then the log shows where it stands."""
    for thread, call in _calls.copy().items():
        if call.seconds >= max(call.allowed_seconds, FROZEN_SECONDS, deadline_seconds - RESTART_SECONDS):
            stack = "".join(traceback.format_stack(sys._current_frames().get(thread)))
            log("a call has not returned: exiting, to be restarted", "critical", seconds=call.seconds, traceback=stack)
            return False
        call.seconds += interval
    return True
