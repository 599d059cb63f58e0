"""Signals while the models load, which can take minutes inside one call to a library."""

import multiprocessing
import os
import signal
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import NoReturn, TypeVar

from bplat.serve.monitoring.logs import flush_log

T = TypeVar("T")

INTERRUPTED = 130  # the exit status that a shell gives for Ctrl-C

postponed: set[int] = set()  # signals that came while the models loaded, for the server to act on when it is ready


def handle_start_up_signals() -> None:
    """SIGTERM and Ctrl-C end the process at once, and SIGHUP is postponed."""
    signal.signal(signal.SIGTERM, lambda *_: exit_at_once(0))  # as a container's first process it would be ignored
    signal.signal(signal.SIGINT, lambda *_: exit_at_once(INTERRUPTED))
    if os.name == "posix":
        signal.signal(signal.SIGHUP, lambda number, _: postponed.add(number))
        signal.pthread_sigmask(signal.SIG_SETMASK, [])  # a worker is forked with them blocked


def exit_at_once(status: int) -> NoReturn:
    """An ordinary exit would wait for a thread that builds an engine, or hangs in CUDA."""
    flush_log()
    os._exit(status)


def exit_with_parent() -> None:
    """For a thread of a forked process, which must not outlive a parent that is killed."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    exit_at_once(1)


def load_interruptibly(load: Callable[[], T]) -> T:
    """Python runs a signal's handler in the main thread, between two instructions. So another thread does the work."""
    postponed.clear()  # this load answers any SIGHUP so far
    with ThreadPoolExecutor(1, "load") as thread:
        loading = thread.submit(load)
        while not loading.done():
            wait([loading], timeout=0.1)  # a signal that another thread receives does not end a wait
        return loading.result()
