"""An engine build's progress bar, through which a signal can also stop it."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rich.progress import TaskID

from bplat.progress import progress_bar
from bplat.runtime.tensorrt.library import tensorrt


@contextmanager
def monitored(config: Any) -> Iterator[None]:
    with _deferred_signals() as received, progress_bar() as bar:
        tasks: dict[str, TaskID] = {}

        class Monitor(tensorrt().IProgressMonitor):  # type: ignore[misc]
            def phase_start(self, phase: str, parent: str | None, steps: int) -> None:
                tasks[phase] = bar.add_task(phase, total=steps)

            def step_complete(self, phase: str, step: int) -> bool:
                bar.update(tasks[phase], completed=step + 1)
                return not received  # False cancels the build

            def phase_finish(self, phase: str) -> None:
                bar.remove_task(tasks.pop(phase))

        monitor = Monitor()  # the config holds no reference of its own
        config.progress_monitor = monitor
        yield


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Python runs a handler inside one of TensorRT's callbacks, which swallow its exception. So it runs afterwards."""
    received: list[int] = []
    handlers = {}
    if threading.current_thread() is threading.main_thread():  # elsewhere, no handler runs in a callback
        for number in (signal.SIGINT, signal.SIGTERM):
            if callable(signal.getsignal(number)):
                handlers[number] = signal.signal(number, lambda number, _: received.append(number))
    try:
        yield received
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for pending in received:
            signal.raise_signal(pending)
