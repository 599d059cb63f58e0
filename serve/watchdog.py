"""Ends a request whose time is up, or whose caller has left."""

import asyncio
import time

from starlette.types import Receive

CHECK_SECONDS = 0.1


class Watchdog:
    """Most requests are answered before its first check, and so cost one timer and no task."""

    def __init__(self, timeout: asyncio.Timeout, deadline: float, first_check: float) -> None:
        """It makes `timeout` expire. `deadline` is on time.monotonic's clock."""
        self.caller_gone = False
        self._timeout, self._deadline = timeout, deadline
        self._receive: Receive | None = None
        self._listener: asyncio.Task[None] | None = None
        self._loop = asyncio.get_running_loop()
        self._timer = self._loop.call_later(min(first_check, CHECK_SECONDS), self._check)

    def body_read(self, deadline: float, receive: Receive) -> None:
        """From now on, all that `receive` can bring is news that the caller has left."""
        self._deadline, self._receive = deadline, receive

    def stop(self) -> None:
        self._timer.cancel()
        if self._listener:
            self._listener.cancel()

    def _check(self) -> None:
        seconds_left = self._deadline - time.monotonic()
        if seconds_left <= 0:
            return self._expire()
        if self._receive and not self._listener:
            self._listener = asyncio.create_task(self._listen(self._receive))
        self._timer = self._loop.call_later(min(seconds_left, CHECK_SECONDS), self._check)

    async def _listen(self, receive: Receive) -> None:
        await receive()
        self.caller_gone, self._listener = True, None
        self._expire()

    def _expire(self) -> None:
        self.stop()
        self._timeout.reschedule(0)
