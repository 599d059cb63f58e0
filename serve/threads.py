"""Work for a thread, on behalf of a caller who may leave."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor
from typing import TypeVar

T = TypeVar("T")


async def run_in(pool: Executor, work: Callable[[], T]) -> T:
    """A pool's queue keeps cancelled work until its turn comes, so the work and its data are taken back out."""
    waiting = [work]
    try:
        return await asyncio.get_running_loop().run_in_executor(pool, lambda: waiting.pop()())
    finally:
        waiting.clear()
