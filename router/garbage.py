"""Collects garbage by the clock, so that each pause is short.

Python collects when objects grow in number. In a router they only turn over, so all of them would
be young by then, and any collection would walk every open stream.
"""

import asyncio
import contextlib
import gc
import time
from collections.abc import AsyncIterator

from router.tasks import cancel_all, every

YOUNG_EVERY_S = 0.1
# A request leaves no cycles, so a full collection is only for what an unusual error may leave.
# It takes 50 µs for each open stream: with 2,000 there is one in half an hour.
MIN_FULL_EVERY_S, FULL_TIME_SHARE = 60.0, 1 / 20_000


def collect_young() -> None:
    gc.collect(1)


async def _collect_all_rarely() -> None:
    took_s = 0.0
    while True:
        await asyncio.sleep(max(MIN_FULL_EVERY_S, took_s / FULL_TIME_SHARE))
        began_s = time.thread_time()
        gc.collect()
        took_s = time.thread_time() - began_s


@contextlib.asynccontextmanager
async def collecting() -> AsyncIterator[None]:
    """For a process that has loaded all its modules."""
    gc.freeze()
    gc.disable()
    schedules = every(YOUNG_EVERY_S, collect_young), _collect_all_rarely()
    tasks = [asyncio.create_task(one) for one in schedules]
    try:
        yield
    finally:
        gc.enable()
        await cancel_all(tasks)


def drop_tracebacks(error: BaseException) -> None:
    """Of one that has been dealt with. Its frames may refer to it, and keep a body in a cycle."""
    chain: list[BaseException | None] = [error]
    while chain:
        if (one := chain.pop()) and one.__traceback__:
            one.__traceback__ = None
            chain += one.__cause__, one.__context__
            chain += one.exceptions if isinstance(one, BaseExceptionGroup) else ()
